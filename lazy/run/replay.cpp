#include "blockgraph/lazy/run/replay.h"

#include <algorithm>

#include "blockgraph/lazy/run/generators.h"
#include "blockgraph/lazy/run/random_streams.h"
#include "blockgraph/lazy/run/sandbox.h"
#include "blockgraph/lazy/tensor/backup.h"
#include "blockgraph/lazy/tensor/lazy_tensor.h"
#include "blockgraph/lazy/tensor/storage.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {

at::Tensor fetch_source(const ValueData& value) {
  at::Tensor tensor = value.source.get();
  if (!tensor.defined())
    fail("graph: {} has been replaced or destroyed. Keep its model alive, or trace again.",
         name_of(value));
  if (is_lazy(tensor))
    fail("graph: {} has no data yet. Call blockgraph::materialize or load_weights first.",
         name_of(value));
  if (!value.source.temporary) return tensor;
  return copy_with_storage(tensor).set_requires_grad(value.type.requires_grad);
}

Replay::Replay(const GraphData& graph)
    : graph_(graph), plan_(graph), input_positions_(graph.values.size(), kNone) {
  for (int position = 0; const ValueId input : graph.inputs) {
    input_positions_[index(input)] = position++;
  }
  const auto last_guard =
      std::find_if(graph.nodes.rbegin(), graph.nodes.rend(), std::mem_fn(&NodeData::can_miss));
  const size_t guarded = graph.nodes.rend() - last_guard;
  for (size_t i = 0; i < plan_.sources().size(); ++i) {
    const auto& writers = graph.writers[graph[plan_.sources()[i]].storage];
    if (!writers.empty() && index(writers.front()) < guarded) undo_sources_.push_back(i);
  }
  for (const NodeData& node : std::span(graph.nodes).first(guarded)) {
    if (!node.random) continue;
    const at::Generator generator = generator_of(graph, node);
    if (std::ranges::count(undo_generators_, generator) == 0) undo_generators_.push_back(generator);
  }
}

std::vector<at::Tensor> Replay::gather(std::span<const at::Tensor> inputs) const {
  std::vector<at::Tensor> sources;
  sources.reserve(plan_.sources().size());
  for (const ValueId id : plan_.sources()) {
    const int position = input_positions_[index(id)];
    sources.push_back(position != kNone ? inputs[position] : fetch_source(graph_[id]));
  }
  return sources;
}

std::vector<at::Tensor> Replay::rehearse(std::span<const at::Tensor> inputs,
                                         const Around& around) const {
  PrivateDraws draws(graph_.traced_draws);
  return Sandbox().run(graph_, plan_, gather(inputs), draws.around(graph_, around));
}

std::vector<at::Tensor> Replay::operator()(std::span<const at::Tensor> inputs,
                                           const Around& around) const {
  std::vector<at::Tensor> sources = gather(inputs);
  std::vector<Backup> backups;
  std::vector<at::Tensor> states;
  for (const size_t i : undo_sources_) backups.emplace_back(sources[i]);
  for (const at::Generator& generator : undo_generators_) states.push_back(state_of(generator));
  try {
    return plan_.run(std::move(sources), around);
  } catch (const GuardMiss&) {
    for (const Backup& backup : backups) backup.restore();
    for (size_t i = 0; i < states.size(); ++i) set_state(undo_generators_[i], states[i]);
    throw;
  }
}

}  // namespace blockgraph::detail
