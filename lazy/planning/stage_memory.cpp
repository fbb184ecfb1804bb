#include "blockgraph/lazy/planning/stage_memory.h"

#include <algorithm>
#include <numeric>

#include "blockgraph/lazy/graph/type_checks.h"

namespace blockgraph::detail {

StageMemory::StageMemory(const GraphData& graph, const MemoryModel& model,
                         std::vector<NodeId> nodes, c10::function_ref<bool(ValueId)> is_sharded,
                         Setting setting)
    : graph_(&graph), model_(&model), nodes_(std::move(nodes)), setting_(setting) {
  for (const ParameterUse& use : parameter_uses(graph, nodes_, [](ValueId) { return true; })) {
    const TensorType& type = graph[use.value].type;
    if (is_sharded(use.value) && !type.sizes.empty()) {
      sharded_.insert(use.value);
      parameters_.sharded += bytes_of(type);
      if (type.requires_grad) parameters_.sharded_trained += bytes_of(type);
    } else {
      (type.requires_grad ? parameters_.whole_trained : whole_frozen_) += bytes_of(type);
      if (type.requires_grad) whole_.push_back(use);
    }
  }
}

int64_t StageMemory::kept_bytes() const {
  return shard_of(parameters_.sharded) + parameters_.whole_trained + whole_frozen_ +
         (1 + setting_.optimizer_tensors) * trained_bytes();
}

std::vector<int64_t> StageMemory::parameter_bytes(const ConfigSet& checkpointed) const {
  const size_t nodes = nodes_.size();
  std::vector<int64_t> changes(2 * nodes + 2);
  const auto backward_of = [&](const ParameterUse& use) { return 2 * nodes - 1 - use.last; };
  const auto keep_gradient = [&](size_t moment, int64_t bytes) {
    changes[setting_.accumulates ? 0 : moment] += bytes;
  };
  for (const ParameterUse& use : whole_)
    keep_gradient(backward_of(use), bytes_of((*graph_)[use.value].type));

  const std::vector<ParameterUse> uses = parameter_uses(
      *graph_, nodes_, [&](ValueId id) { return sharded_.contains(id); }, checkpointed);
  // A gradient that is being reduced has beside it this replica's rows from each of the others.
  std::deque<int64_t> reducing;
  int64_t under_way = 0;
  for (const ShardPass pass : {ShardPass::kForward, ShardPass::kBackward}) {
    for (const auto& [time, kind, item] : shard_events(*graph_, uses, nodes, pass)) {
      const size_t moment = pass == ShardPass::kForward ? time : nodes + time;
      const TensorType& type = (*graph_)[uses[item].value].type;
      const int64_t bytes = bytes_of(type);
      if (kind == ShardEvent::Kind::kFetch) changes[moment] += bytes;
      if (kind != ShardEvent::Kind::kRetire) continue;
      changes[moment] -= bytes;
      if (pass == ShardPass::kForward || !type.requires_grad) continue;
      changes[backward_of(uses[item])] += bytes;
      changes[moment] += bytes - shard_of(bytes);
      reducing.push_back(bytes);
      for (under_way += bytes; reducing.size() > 1 && under_way > kShardWindowBytes;
           reducing.pop_front()) {
        under_way -= reducing.front();
        changes[moment] -= 2 * reducing.front() - shard_of(reducing.front());
        keep_gradient(moment, shard_of(reducing.front()));
      }
    }
  }
  for (const int64_t bytes : reducing) keep_gradient(2 * nodes, shard_of(bytes));
  std::partial_sum(changes.begin(), changes.end(), changes.begin());
  return changes;
}

StageMemory::Prediction StageMemory::predict(const ConfigSet& checkpointed) const {
  const MemoryUse use = model_->simulate(nodes_, checkpoint_regions(*graph_, nodes_, checkpointed));
  Prediction prediction{.weights =
                            use.weights - parameters_.sharded + shard_of(parameters_.sharded)};
  const int64_t lasting = prediction.weights + setting_.optimizer_tensors * trained_bytes();
  std::vector<int64_t> bytes = parameter_bytes(checkpointed);
  for (size_t moment = 0; moment < use.working_at.size(); ++moment)
    bytes[moment] += use.working_at[moment];
  for (size_t n = 0; n < nodes_.size(); ++n)
    prediction.at_node.push_back(lasting + std::max(bytes[n], bytes[2 * nodes_.size() - 1 - n]));
  prediction.peak = lasting + std::ranges::max(bytes) + (setting_.under_way - 1) * use.held;
  return prediction;
}

}  // namespace blockgraph::detail
