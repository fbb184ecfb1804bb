#pragma once

#include <c10/util/FunctionRef.h>

#include <memory>
#include <optional>
#include <span>
#include <typeinfo>

#include "blockgraph/scope/platform/words.h"

// Recognises libstdc++'s containers in raw memory. With another C++ library these functions find
// nothing that matters, since `heap_blindness` then keeps their callers from asking.
namespace blockgraph::detail {

inline constexpr size_t kVectorWords = 3;
/// No larger string, and no larger table of buckets, is followed.
inline constexpr size_t kMaxFollowedBlockBytes = size_t{32} << 10;

struct SharedObject {
  const std::type_info* control_type = nullptr;
  /// The heap block that the object lies in, unless it has a deleter or an allocator of its own.
  Word block = 0;
  Word start = 0;
};
/// What the control block of a shared_ptr owns, if a live one is at that address.
std::optional<SharedObject> shared_object_at(Word control);

/// Where the heap block ends that holds the object which `owner` points into. That object is a
/// `type`, and begins at `start`. The answer is null unless a plain `new` or make_shared made it.
std::byte* end_of_allocation(const std::shared_ptr<const void>& owner, const std::type_info& type,
                             const void* start);

/// The words that cover the elements of the std::vector which starts at the first of `words`. They
/// are empty if no vector can start there.
std::span<Word> vector_at(std::span<const Word> words);
/// The first word of the elements of such a vector, for far less than it takes to check them all.
std::optional<Word> first_item(std::span<const Word> words);
bool is_empty_vector(std::span<const Word> words);
/// Whether malloc's header shows a block of just the capacity of such a vector. Three ascending
/// pointers can be much else.
bool owns_its_block(std::span<const Word> words);

using AddBlock = c10::function_ref<void(Word address, size_t bytes)>;
/// If a string, a vector<bool>, or a map or a set of up to 256 entries starts at the first of
/// `words`, calls `add` for each heap block of its contents. The words lie at the address `here`.
void for_each_owned_block(Word here, std::span<const Word> words, AddBlock add);

}  // namespace blockgraph::detail
