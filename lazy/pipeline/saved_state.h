#pragma once

#include "blockgraph/lazy/run/plan.h"
#include "blockgraph/lazy/tensor/history.h"

namespace blockgraph::detail {

/// A stage's next forward comes before this one's backward, and writes to the same buffers and
/// parameters. So what autograd saved of those is copied when the forward ends.
class SavedState {
 public:
  /// `written` has those tensors.
  explicit SavedState(std::vector<at::Tensor> written) : written_(std::move(written)) {}

  /// For the forward, inside `outer`. This must outlive the result.
  Around watch(Around outer);
  void copy() const;

 private:
  bool is_state(const at::Tensor& tensor) const;

  std::vector<at::Tensor> written_;
  /// They own the variables.
  std::vector<AutogradNode> nodes_;
  std::vector<std::pair<torch::autograd::SavedVariable*, VersionCheck>> saved_;
};

}  // namespace blockgraph::detail
