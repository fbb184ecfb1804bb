#include "blockgraph/lazy/trace/record_function.h"

#include "blockgraph/lazy/shapes/dispatch.h"
#include "blockgraph/lazy/tensor/history.h"
#include "blockgraph/lazy/tensor/lazy_storage.h"
#include "blockgraph/lazy/trace/recorder.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {

GraphData record_function(std::span<const TensorType> types, const Modes& modes,
                          const TensorFunction& compute) {
  if (Recorder::current() != nullptr) fail("add: this thread is already tracing.");
  const ModesGuard guard(modes);
  const ModelTensors none;
  Recorder recorder(&guard, nullptr, none);
  GraphData& graph = recorder.graph;
  std::vector<at::Tensor> inputs;
  for (const TensorType& type : types) {
    const at::Tensor example =
        with_grad_like(make_lazy(type.sizes, type.strides, type.dtype, type.device),
                       {type.requires_grad, /*leaf=*/false});
    inputs.push_back(recorder.add_input(example, fmt::format("input {}", inputs.size())));
    graph.inputs.push_back(recorder.bindings.value_of(inputs.back()));
  }
  try {
    const Interception interception(recorder);
    const std::vector<at::Tensor> results = compute(inputs);
    recorder.autograd().poll();
    for (const at::Tensor& result : results) {
      TORCH_CHECK(result.defined(), "it returned an undefined tensor");
      graph.outputs.push_back(recorder.read(result));
    }
    recorder.finish();
  } catch (const std::exception& error) {
    std::throw_with_nested(Error("add: the function failed: " + message_of(error)));
  }
  if (recorder.refusal()) fail("add: the function {}", recorder.refusal()->text);
  recorder.release();
  for (const auto& [impl, outside] : recorder.bindings.outside()) {
    Source& source = graph[outside.value].source;
    if (!source.kept.defined()) source.kept = outside.original;
  }
  return std::move(graph);
}

}  // namespace blockgraph::detail
