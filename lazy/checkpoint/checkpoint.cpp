#include "blockgraph/lazy/checkpoint/checkpoint.h"

#include <algorithm>

#include "blockgraph/lazy/graph/block_calls.h"
#include "blockgraph/lazy/run/generators.h"

namespace blockgraph::detail {

Checkpointing::Checkpointing(std::shared_ptr<const GraphData> graph, std::span<const NodeId> nodes)
    : graph_(std::move(graph)) {
  if (!graph_->modes.grad) return;
  std::vector<std::vector<ScopePtr>> regions;
  for (const NodeId node : nodes) regions.push_back(regions_around((*graph_)[node].site.scope));
  if (std::ranges::all_of(regions, &std::vector<ScopePtr>::empty)) return;
  regions_ = std::make_shared<std::vector<std::vector<ScopePtr>>>(std::move(regions));
}

Around Checkpointing::start(CheckpointFrame::Recompute recompute) const {
  if (!regions_) return {};
  return [*this, tape = std::make_shared<Tape>(Tape::Pointers::kNone, std::move(recompute)),
          turn = size_t{0}](NodeId id, std::span<const at::Tensor> inputs, RunNode run) mutable {
    const GraphData& graph = *graph_;
    const NodeData& node = graph[id];
    const auto origin_of = [&](size_t position) {
      const ValueData& base = graph.base_of(node.inputs[position]);
      // A norm changes its running statistics and leaves their version alone.
      const bool state = !base.producer && !base.source.literal &&
                         (base.role == Role::kBuffer || base.role == Role::kConstant);
      return Tape::Origin{.name = base.name, .steady = !state};
    };
    tape->enter((*regions_)[turn++]);
    tape->run({graph_, &node}, inputs, node.random ? generator_of(graph, node) : at::Generator(),
              origin_of, run);
  };
}

}  // namespace blockgraph::detail
