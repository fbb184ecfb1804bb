#pragma once

#include <vector>

#include "blockgraph/scope/platform/words.h"

namespace blockgraph::detail {

struct Region;

/// A copy of the heap memory behind the members that are a shared_ptr, a string, a map, a set, a
/// vector<bool> or an AnyModule, and behind such members and vectors in there. Other threads may
/// free that memory, so it is read through the kernel.
class Pointees {
 public:
  Pointees() = default;
  /// Leaves out what the regions themselves cover.
  explicit Pointees(std::span<const Region> regions);

  /// The module that leads to the first block that has changed, as an index into the outline.
  std::optional<int> find_change() const;

  struct Change {
    int owner = 0;
    /// The words of the object of a shared_ptr, as they are and as they were. Empty for any other
    /// block, and for one that is gone.
    std::span<Word> now;
    std::span<const Word> before;
  };
  std::vector<Change> changes() const;

 private:
  class Search;
  std::vector<MemoryRange> blocks_;
  std::vector<int> owners_;
  /// For each block, the control block of the shared_ptr that owns it, or 0.
  std::vector<Word> controls_;
  /// The words of all heap blocks, one after the other.
  std::vector<Word> words_;
};

}  // namespace blockgraph::detail
