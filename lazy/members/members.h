#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "blockgraph/lazy/graph/tensor_type.h"
#include "blockgraph/lazy/members/pointees.h"

// C++ has no reflection, so a trace watches a module's members as the words of its object. It can
// put back Tensors, vectors of them and plain values. Of any other word it is only known whether it
// has changed. docs/architecture.md has the reasoning.
namespace blockgraph::detail {

struct Region {
  std::span<Word> words;
  /// The module that it belongs to, as an index into the outline.
  int owner = 0;
  /// Whether to look for Tensor members, and for vectors, among the words.
  bool search = false;
  /// Whether to watch what the words point to, as far as `Pointees` can.
  bool follow = false;
  /// Whether the words may point to modules, which those of libtorch's plain layers do not.
  bool holds_modules = false;
  /// Whether it is a parameter's grad(), of which a trace depends only on whether it is defined.
  bool gradient = false;
  /// What the words belong to, where the tree does not keep that alive.
  std::shared_ptr<const void> keeps;
  /// For heap memory: the words of the container that owns it, in an earlier region. The region
  /// exists only while they stay the same, and while the region `parent` exists.
  std::span<const Word> container;
  std::optional<size_t> parent;
};

/// Tells whether the members are still as a trace needs them.
class MemberGuard {
 public:
  /// The region of the first member that is not, or null.
  const Region* find_change() const;
  const Pointees& pointees() const { return pointees_; }

 private:
  friend class Members;
  /// A member that forward assigns may hold any tensor of the type that it had.
  struct Assigned {
    const Region* region = nullptr;
    const at::Tensor* slot = nullptr;
    std::optional<TensorType> type;
  };

  std::shared_ptr<std::vector<Region>> regions_ = std::make_shared<std::vector<Region>>();
  std::vector<Word> words_;
  std::unordered_map<const void*, Assigned> assigned_;
  Pointees pointees_;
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
    /// Whether something that is no member has taken hold of `before`.
    bool captured = false;
    /// Set if the slot is in an optional that was empty: the word that lay there.
    std::optional<Word> stale;
    /// If the slot is an item of a vector: that vector, and the position there.
    std::vector<at::Tensor>* list = nullptr;
    size_t position = 0;
  };
  struct ListWrite {
    std::vector<at::Tensor>* slot = nullptr;
    int owner = 0;
    std::vector<at::Tensor> before, after;
    bool had_memory = false;
  };
  struct PlainWrite {
    Word* slot = nullptr;
    int owner = 0;
    Word before = 0, after = 0;
  };
  struct Changes {
    std::vector<Write> writes;
    std::vector<ListWrite> lists;
    std::vector<PlainWrite> plain;
    /// The owner of a change that cannot be undone. No plain one is listed then, since it may be a
    /// part of that.
    std::optional<int> irreversible;
  };
  /// What the recording knows.
  struct Recording {
    /// The new tensor that lives at an address, if any.
    c10::function_ref<at::Tensor(const void*)> tensor_at;
    /// How many references it holds to an outside tensor.
    c10::function_ref<int(const at::Tensor&)> references_to;
  };

  /// Whether the words are followed into the heap. If not, any change to them counts as
  /// irreversible.
  enum class Sight : uint8_t { kOwnWords, kHeap };

  Members() = default;
  /// `known` has tensors that the words may point at, which spares asking the kernel about them.
  Members(std::vector<Region> regions, std::vector<at::Tensor> known, Sight sight);

  /// Calls `visit(tensor, owner)` for each Tensor member that the search found at the start.
  void for_each_member(c10::function_ref<void(const at::Tensor&, int)> visit) const;
  std::vector<const at::Tensor*> gradients() const;

  Changes find_changes(const Recording& recording) const;
  /// Waits a moment, and tells whether all words have stayed as they are. If not, another thread is
  /// writing to the model.
  bool are_at_rest() const;
  /// These alone write to a member through a guess at its type. None may be irreversible.
  static void undo(const Changes& changes);
  /// Makes changes again that were undone, until `take_back`. If a member has changed since, this
  /// does nothing and returns false. A vector and its `after` are swapped, so that no item moves in
  /// memory.
  static bool redo(Changes& changes);
  static void take_back(Changes& changes);

  /// Guards the words as they are now, with the restored `lists`, but for the members in `free`.
  MemberGuard guard(std::span<const Write* const> free, std::span<const ListWrite> lists) const;

 private:
  class Comparison;
  struct Pinned {
    at::Tensor tensor;
    int holders = 0;
    int references = 0;
  };
  struct Snapshot {
    std::vector<Word> words, container;
  };

  bool pin(Word word);
  void search(size_t region);
  std::vector<bool> existing() const;

  Sight sight_ = Sight::kOwnWords;
  std::vector<Region> regions_;
  std::vector<Snapshot> before_;
  Pointees pointees_;
  /// Held so that a tensor that forward drops can be put back.
  std::unordered_map<Word, Pinned> pinned_;
  /// What the other pointers pointed at.
  std::unordered_map<Word, Head> heads_;
  /// The regions of the vectors that the search found, by the vector's address.
  std::unordered_map<const Word*, size_t> vectors_;
};

}  // namespace blockgraph::detail
