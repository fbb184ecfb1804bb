#pragma once

#include <torch/csrc/autograd/edge.h>

#include <map>
#include <unordered_map>

#include "blockgraph/lazy/graph/graph_data.h"

namespace blockgraph::detail {

class Recorder;

/// Finds what forward adds to the autograd graph without an op: custom Functions and hooks. To the
/// dispatcher a Function is some ops without grad, whose results then get a grad_fn from nowhere.
class AutogradWatch {
 public:
  explicit AutogradWatch(Recorder& recorder) : recorder_(recorder) {}

  void note_source(const at::Tensor& original, const at::Tensor& proxy, ValueId value);
  void note_result(const at::Tensor& lazy, ValueId value);
  void note_write(const at::Tensor& lazy);

  /// Records the Functions that have returned. Doing so before the next op with grad keeps the
  /// order of autograd's nodes, on which the order of summing gradients depends.
  void poll();
  /// Does the same if the history of `lazy`, which is about to be used, has changed.
  void check(const at::Tensor& lazy);
  /// Polls a last time, and hands each gradient hook to its value.
  void finish();
  void release();

 private:
  using Function = decltype(torch::autograd::Edge::function);
  struct Target {
    Function function;
    ValueId value = kNoValue;
    /// Whether a replay has this very edge right after it makes the value.
    bool hookable = false;
  };

  void note_history(const at::Tensor& lazy, ValueId value, bool hookable);
  bool has_new_history(const at::Tensor& lazy) const;
  void scan_pending();
  void explain_history(const at::Tensor& lazy);
  void record_function(const Function& function);
  ValueId value_behind(const torch::autograd::Edge& edge);

  Recorder& recorder_;
  std::unordered_map<const at::TensorImpl*, const torch::autograd::Node*> histories_;
  std::map<std::pair<const torch::autograd::Node*, uint32_t>, Target> edges_;
  /// Made without grad since the last op with it.
  std::vector<WeakTensor> pending_;
  std::vector<at::Tensor> leaves_;
  bool scanning_ = false;
};

}  // namespace blockgraph::detail
