#pragma once

#include "blockgraph/lazy/tensor/history.h"

namespace blockgraph::detail {

/// While one lives, it says whether this thread's ops go to the kernels of lazy/fast/. The nodes
/// that autograd makes meanwhile get the same kernels in backward, on whichever thread that runs.
class FastKernels {
 public:
  explicit FastKernels(bool on);
  FastKernels(const FastKernels&) = delete;
  FastKernels& operator=(const FastKernels&) = delete;
  ~FastKernels();

  /// Whether the op that this thread is about to run gets them.
  static bool are_on();
  static bool are_for(const torch::autograd::Node& node);
  /// Hands the choice on to the node that autograd has just made, as a backward with a graph does.
  static void extend_to_last_node();

  /// While one lives, this thread gets libtorch's kernels whatever else is said.
  class Ban {
   public:
    Ban();
    Ban(const Ban&) = delete;
    Ban& operator=(const Ban&) = delete;
    ~Ban();

   private:
    bool was_banned_;
  };

 private:
  bool was_on_;
  const torch::autograd::Node* outer_node_;
};

}  // namespace blockgraph::detail
