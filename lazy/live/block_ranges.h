#pragma once

#include <ATen/record_function.h>

#include <memory>
#include <vector>

#include "blockgraph/scope/scope.h"

namespace blockgraph::detail {

/// Gives libtorch's profiler a range for each call of a block, named by the block's path.
class BlockRanges {
 public:
  BlockRanges() = default;
  BlockRanges(const BlockRanges&) = delete;
  BlockRanges& operator=(const BlockRanges&) = delete;
  ~BlockRanges() { move_to(nullptr); }

  /// Whether the profiler is running on this thread.
  static bool are_wanted();
  /// Ends and begins ranges, so that those of `innermost` and the scopes around it are open.
  void move_to(const ScopePtr& innermost);

 private:
  std::vector<std::pair<ScopePtr, std::unique_ptr<at::RecordFunction>>> open_;
};

}  // namespace blockgraph::detail
