#include "blockgraph/lazy/planning/stage_memory.h"

#include <algorithm>
#include <deque>
#include <numeric>

#include "blockgraph/lazy/graph/type_checks.h"

namespace blockgraph::detail {

StageMemory::StageMemory(const GraphData& graph, const MemoryModel& model,
                         std::vector<NodeId> nodes, c10::function_ref<bool(ValueId)> is_sharded,
                         Setting setting)
    : graph_(&graph), model_(&model), nodes_(std::move(nodes)), setting_(setting) {
  std::vector<UnitMember> members;
  // This maps a parameter's storage to whether it is sharded, and to its position in `sharded_` or
  // in `whole_`.
  std::unordered_map<uint32_t, std::pair<bool, size_t>> known;
  units_at_.resize(nodes_.size());
  for (size_t n = 0; n < nodes_.size(); ++n) {
    for (const ValueId input : graph[nodes_[n]].inputs) {
      const ValueData& value = graph[input];
      if (value.role == Role::kParameter && !value.producer && !known.contains(value.storage)) {
        const int64_t bytes = bytes_of(value.type);
        const bool is_trained = value.type.requires_grad;
        const bool shards = is_sharded(input) && !value.type.sizes.empty();
        std::vector<Use>& uses = shards ? sharded_ : whole_;
        known[value.storage] = {shards, uses.size()};
        uses.push_back({bytes, is_trained, n});
        if (shards) members.push_back({bytes, value.type.dtype});
        (shards       ? parameters_.sharded
         : is_trained ? parameters_.whole_trained
                      : whole_frozen_) += bytes;
        if (shards && is_trained) parameters_.sharded_trained += bytes;
      }
      const auto found = known.find(value.storage);
      if (found == known.end()) continue;
      const auto [shards, position] = found->second;
      (shards ? sharded_ : whole_)[position].last = n;
      if (shards) units_at_[n].push_back(position);
    }
  }
  units_ = pack_into_units(members, setting.replicas);
  for (auto& read : units_at_) {
    for (size_t& position : read) position = units_.unit_of[position];
  }
}

int64_t StageMemory::kept_bytes() const {
  return shard_of(parameters_.sharded) + parameters_.whole_trained + whole_frozen_ +
         (1 + setting_.optimizer_tensors) * trained_bytes();
}

void StageMemory::add_gathers(const Reads& reads, size_t begin, size_t end,
                              std::vector<int64_t>& changes) const {
  Residency residency(units_);
  // The moment and the size of each gather.
  std::vector<std::pair<size_t, int64_t>> gathers;
  for (const auto& [moment, node, recomputed] : reads) {
    const auto drop = [&](size_t unit) { changes[moment] -= units_.bytes[unit]; };
    for (const size_t unit : units_at_[node]) {
      if (residency.acquire(unit, recomputed, drop))
        gathers.emplace_back(moment, units_.bytes[unit]);
    }
    for (const size_t unit : units_at_[node]) residency.release(unit);
  }
  residency.clear([&](size_t unit) { changes[end] -= units_.bytes[unit]; });
  // A unit takes up memory from the start of its gather, which is up to a window ahead of its use.
  int64_t ahead = 0;
  for (size_t arrived = 0, started = 0; started < gathers.size();) {
    if (const int64_t bytes = gathers[started].second;
        ahead == 0 || ahead + bytes <= kShardWindowBytes) {
      changes[arrived == 0 ? begin : gathers[arrived - 1].first] += bytes;
      ahead += bytes;
      ++started;
    } else {
      ahead -= gathers[arrived++].second;
    }
  }
}

std::vector<int64_t> StageMemory::parameter_bytes(const ConfigSet& checkpointed) const {
  const size_t nodes = nodes_.size();
  std::vector<int64_t> changes(2 * nodes + 2);
  const auto backward_of = [&](size_t node) { return 2 * nodes - 1 - node; };
  const auto keep_gradient = [&](size_t moment, int64_t bytes) {
    changes[setting_.accumulates ? 0 : moment] += bytes;
  };
  for (const Use& use : whole_) {
    if (use.is_trained) keep_gradient(backward_of(use.last), use.bytes);
  }

  if (!sharded_.empty()) {
    // This maps the last node of each outermost checkpointed region to its first node.
    std::unordered_map<size_t, size_t> regions;
    for (const BlockCall& region : checkpoint_regions(*graph_, nodes_, checkpointed)) {
      if (region.parent == kNone) regions[region.end - 1] = region.begin;
    }
    Reads forward;
    Reads backward;
    for (size_t n = 0; n < nodes; ++n) {
      if (!units_at_[n].empty()) forward.emplace_back(n, n, false);
      const size_t node = nodes - 1 - n;
      if (const auto region = regions.find(node); region != regions.end()) {
        for (size_t again = region->second; again <= node; ++again)
          backward.emplace_back(backward_of(node), again, true);
      }
      // The backward of a look-up does not read its table.
      if (!units_at_[node].empty() && !(*graph_)[nodes_[node]].is("embedding"))
        backward.emplace_back(backward_of(node), node, false);
    }
    add_gathers(forward, 0, nodes, changes);
    add_gathers(backward, nodes, 2 * nodes, changes);
  }

  // For each unit, the moment at which backward has completed it, and the size of its gradients.
  std::vector<std::pair<size_t, int64_t>> reductions;
  for (const std::vector<size_t>& members : units_.members) {
    auto& [moment, bytes] = reductions.emplace_back();
    for (const size_t member : members) {
      const Use& use = sharded_[member];
      if (!use.is_trained) continue;
      changes[backward_of(use.last)] += use.bytes;
      moment = std::max(moment, backward_of(use.first) + 1);
      bytes += use.bytes;
    }
  }
  std::ranges::sort(reductions);
  // While a unit's gradients are being summed, the replica holds both them and the shard that it
  // will keep.
  std::deque<int64_t> reducing;
  int64_t under_way = 0;
  const auto finish_oldest = [&](size_t moment) {
    under_way -= reducing.front();
    changes[moment] -= reducing.front() + shard_of(reducing.front());
    keep_gradient(moment, shard_of(reducing.front()));
    reducing.pop_front();
  };
  for (const auto& [moment, bytes] : reductions) {
    changes[moment] += shard_of(bytes);
    reducing.push_back(bytes);
    for (under_way += bytes; under_way > std::max(kShardWindowBytes, bytes);) finish_oldest(moment);
  }
  while (!reducing.empty()) finish_oldest(2 * nodes);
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
