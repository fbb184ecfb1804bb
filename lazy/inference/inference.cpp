#include "blockgraph/lazy/inference/inference.h"

#include <unordered_set>

#include "blockgraph/lazy/graph/devices.h"
#include "blockgraph/lazy/inference/inference_steps.h"
#include "blockgraph/lazy/tensor/lazy_storage.h"
#include "blockgraph/lazy/tensor/storage.h"

namespace blockgraph::detail {
namespace {

/// Gives the graph memory of its own for the literals that still lie in the model's.
Graph take_snapshot(const Graph& optimized, const Graph& traced) {
  std::unordered_map<const at::StorageImpl*, at::Storage> copies;
  for (const ValueData& value : GraphAccess::data(traced).values) {
    const at::Tensor tensor = value.source.literal ? at::Tensor() : value.source.get();
    if (tensor.defined() && tensor.has_storage()) copies[tensor.storage().unsafeGetStorageImpl()];
  }
  GraphData data = GraphAccess::data(optimized);
  for (ValueData& value : data.values) {
    at::Tensor& kept = value.source.kept;
    if (!value.source.literal || kept.is_mkldnn()) continue;
    if (!has_lazy_form(kept)) {
      kept = kept.clone();
    } else if (const auto copy = copies.find(kept.storage().unsafeGetStorageImpl());
               copy != copies.end()) {
      if (!copy->second) copy->second = copy_of(kept.storage());
      kept = over_storage(kept, copy->second);
    }
  }
  return GraphAccess::make(std::move(data));
}

Graph optimize(const Graph& traced) {
  const Graph frozen = freeze(traced);
  const ModesGuard modes(GraphAccess::data(frozen).modes);
  GraphEditor editor(frozen);
  Draft& draft = Draft::of(editor);
  purify(draft);
  eliminate_dead_code(editor);
  eliminate_common_subexpressions(editor);
  fold_constants(editor);
  {
    const ModesGuard exact({.grad = false});
    fold_into_layers(draft);
  }
  eliminate_dead_code(editor);
  rewrite_in_place(editor);
  return take_snapshot(editor.finish().graph, traced);
}

}  // namespace

Inference::Inference(const Graph& traced) : runner_(optimize(traced)) {
  // Calls may come on other streams than the one that computes the folded weights.
  std::unordered_set<at::Device> devices;
  for (const ValueData& value : GraphAccess::data(graph()).values) {
    if (devices.insert(value.type.device).second) synchronize(value.type.device);
  }
}

std::vector<at::Tensor> Inference::operator()(std::span<const at::Tensor> inputs) const {
  const GraphData& data = GraphAccess::data(graph());
  const ModesGuard modes({.grad = false,
                          .inference = c10::InferenceMode::is_enabled(),
                          .autocast = data.modes.autocast});
  runner_.check_call(inputs);
  const std::vector<at::Tensor> conformed = conform_inputs(data, inputs);
  std::vector<at::Tensor> outputs;
  engine_.run([&] { outputs = runner_.replay()(conformed); });
  return outputs;
}

}  // namespace blockgraph::detail
