#include "blockgraph/lazy/trace/backward.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/function.h>

#include "blockgraph/lazy/shapes/dispatch.h"
#include "blockgraph/lazy/tensor/lazy_tensor.h"
#include "blockgraph/lazy/trace/recorder.h"

namespace blockgraph::detail {
namespace {

const ModelTensors& no_model() {
  static const ModelTensors none;
  return none;
}

/// Takes every tensor that it has not made from the recorder of the forward.
class BackwardRecorder : public Recorder {
 public:
  BackwardRecorder(const void* entry, Recorder& outer, ValueIds& captured)
      : Recorder(entry, nullptr, no_model()), outer_(outer), captured_(captured) {}

  at::Tensor stand_in(const at::Tensor& tensor) override {
    const bool ours = bindings.find_lazy(tensor) != nullptr ||
                      (bindings.knows_storage(tensor) && !outer_.bindings.knows_storage(tensor));
    if (ours) return Recorder::stand_in(tensor);
    const Interception interception(outer_);
    at::Tensor lazy = outer_.stand_in(tensor);
    if (bindings.find_lazy(lazy) != nullptr) return lazy;
    captured_.push_back(outer_.read(lazy));
    graph.inputs.push_back(bindings.define(lazy, Role::kInput));
    graph[graph.inputs.back()].name = "a saved tensor";
    autograd().note_source(lazy, lazy, graph.inputs.back());
    return lazy;
  }

 private:
  Recorder& outer_;
  ValueIds& captured_;
};

}  // namespace

std::shared_ptr<GraphData> trace_backward(Recorder& outer, torch::autograd::Node& function,
                                          std::span<const at::Tensor> results, ValueIds& captured) {
  // A backward may apply its own Function, which would go on without end.
  thread_local int depth = 0;
  if (depth == 2) return nullptr;
  ++depth;
  const auto leave = c10::make_scope_exit([] { --depth; });

  // With grad, as under create_graph; a plain backward then runs the same nodes without.
  const ModesGuard modes{Modes{}};
  BackwardRecorder recorder(&modes, outer, captured);
  std::vector<at::Tensor> gradients;
  for (const at::Tensor& result : results) {
    gradients.emplace_back();
    if (!result.defined()) continue;
    const at::Tensor example = lazy_tensor(result.sizes(), result.options());
    gradients.back() = recorder.add_input(example, "a gradient");
    recorder.graph.inputs.push_back(recorder.bindings.value_of(gradients.back()));
  }
  const Interception interception(recorder);
  gradients = function(std::move(gradients));
  recorder.autograd().poll();
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (!function.next_edge(i).is_valid()) continue;
    recorder.graph.outputs.push_back(gradients[i].defined() ? recorder.read(gradients[i])
                                                            : kNoValue);
  }
  gradients.clear();
  recorder.release();
  bool keeps = false;
  for (const at::Tensor& lazy : recorder.bindings.alive()) {
    if (outer.bindings.knows_storage(lazy)) continue;
    // Known there, it can be taken back out of a member.
    outer.bindings.define(lazy, Role::kConstant);
    keeps = true;
  }
  TORCH_CHECK(!keeps, "it keeps a tensor. Keep gradients with a hook, or copy_ them to a buffer.");
  TORCH_CHECK(!recorder.refusal(), "it ", recorder.refusal()->text);
  return std::make_shared<GraphData>(std::move(recorder.graph));
}

}  // namespace blockgraph::detail
