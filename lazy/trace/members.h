#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "blockgraph/lazy/graph/tensor_type.h"

// C++ has no reflection, so a module's members are watched as the words of its object. A word that
// points at a TensorImpl is a Tensor member, which can be read, restored and assigned. Of any other
// word it is only known whether it has changed. docs/architecture.md has the reasoning.
namespace blockgraph::detail {

using Word = uintptr_t;
inline constexpr size_t kVectorWords = 3;

/// Reads through the kernel, which reports a bad address instead of raising a signal.
bool try_read(Word address, std::span<Word> into);
/// The elements of the std::vector that starts at the first of `words`; empty if none can.
std::span<Word> vector_at(std::span<const Word> words);

struct Region {
  std::span<Word> words;
  /// The module that it belongs to, as an index into the outline.
  int owner = 0;
  /// Whether to look for Tensor members, and vectors of them, among the words.
  bool search = false;
  /// Set for a module that is not in the tree, which the region keeps alive.
  std::shared_ptr<const void> unregistered;
  /// For heap memory: the words of the container that owns it, in an earlier region. The region
  /// exists only while they stay the same.
  std::span<const Word> container;
};

/// Tells whether the members are still as a trace needs them.
class MemberGuard {
 public:
  /// The owner of the first member that is not.
  std::optional<int> find_change() const;

 private:
  friend class Members;
  /// A member that forward assigns may hold any tensor of the type that it had.
  struct Assigned {
    const at::Tensor* slot;
    std::optional<TensorType> type;
  };

  std::vector<Region> regions_;
  std::vector<Word> words_;
  std::unordered_map<const void*, Assigned> assigned_;
};

/// The members before a trace, against which to find what forward did to them.
class Members {
 public:
  struct Write {
    at::Tensor* slot = nullptr;
    int owner = 0;
    at::Tensor before, after;
    /// Whether no other member held `before`, so that any read of it was a read of this one.
    bool sole_holder = false;
  };
  struct Changes {
    std::vector<Write> writes;
    /// The owner of a changed word that is no Tensor member.
    std::optional<int> plain;
  };

  /// `known` has tensors that the words may point at, which spares asking the kernel about them.
  Members(std::vector<Region> regions, std::span<const at::Tensor> known);

  /// Calls `visit(tensor, owner)` for each Tensor member that the search found at the start.
  void for_each_member(c10::function_ref<void(const at::Tensor&, int)> visit) const;

  /// `tensor_at` gives the new tensor that lives at an address, if any.
  Changes find_changes(c10::function_ref<at::Tensor(const void*)> tensor_at) const;

  /// Guards the words as they are now, but for the members in `free`.
  MemberGuard guard(std::span<const Write* const> free) const;

 private:
  bool pin(Word word);
  bool exists(size_t region) const;

  struct Pinned {
    at::Tensor tensor;
    int holders = 0;
  };

  std::vector<Region> regions_;
  /// For each region, its words and its container's.
  std::vector<std::pair<std::vector<Word>, std::vector<Word>>> before_;
  /// Held so that a tensor that forward drops can be put back.
  std::unordered_map<Word, Pinned> pinned_;
};

}  // namespace blockgraph::detail
