#pragma once

#include <memory>
#include <typeinfo>
#include <vector>

#include "blockgraph/scope/platform/heap.h"

// Recognises libstdc++'s objects in raw memory. An empty optional and the slack of a heap block
// hold stale words, so each kind is known by something that those do not keep up.
namespace blockgraph::detail {

using Words = std::span<const Word>;
inline constexpr size_t kVectorWords = 3;

/// Returns the class of the polymorphic object that `address` points into, or null, and its start.
std::pair<const std::type_info*, Word> object_at(Word address);

struct SharedObject {
  const std::type_info* control_type = nullptr;
  /// These are the heap block that the object lies in, and where in that it starts.
  Word block = 0, start = 0;
};
/// Returns what the control block of a shared_ptr owns, if a live one is at that address.
std::optional<SharedObject> shared_object_at(Word control);
/// Returns the end of the heap block of the `type` at `start`, which `owner` owns. That is null
/// unless a plain `new` or make_shared made it.
std::byte* end_of_allocation(const std::shared_ptr<const void>& owner, const std::type_info& type,
                             const void* start);

/// Returns the words that cover the items of a vector that starts at `words`, if one can.
std::span<Word> vector_at(Words words);
/// Whether AddressSanitizer would stop the program for reading these words directly. It does for
/// the last word of a vector of three floats, for example.
bool is_poisoned(Words words);
bool is_empty_vector(Words words);
/// If a string, a vector<bool>, or a map or a set of up to 256 entries starts at `words`, returns
/// the heap blocks of its contents. The words are a copy of those at the address `here`.
std::vector<Word> blocks_owned_at(Word here, Words words);

}  // namespace blockgraph::detail
