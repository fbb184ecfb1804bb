#include "blockgraph/lazy/planning/places.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "blockgraph/lazy/graph/config_use.h"

namespace blockgraph::detail {
namespace {

using CallsByBlock = std::unordered_map<const BlockConfig*, std::vector<const BlockCall*>>;

/// Returns for each node the earlier nodes that make its inputs, write to them, or read what it
/// overwrites.
std::vector<std::vector<size_t>> predecessors_of(const GraphData& graph) {
  std::vector<std::vector<size_t>> predecessors(graph.nodes.size());
  std::vector<std::optional<size_t>> last_write(graph.writers.size());
  std::vector<std::vector<size_t>> reads(graph.writers.size());
  for (size_t n = 0; n < graph.nodes.size(); ++n) {
    for (const ValueId input : graph.nodes[n].inputs) {
      const ValueData& value = graph[input];

      // All uses of the model's written tensors, such as a norm's statistics, share a stage anyway.
      if (graph.is_written_state(input)) continue;
      if (value.producer) predecessors[n].push_back(index(*value.producer));
      if (const auto writer = last_write[value.storage]) predecessors[n].push_back(*writer);
      reads[value.storage].push_back(n);
    }
    for (const ValueId written : graph.nodes[n].writes) {
      const uint32_t storage = graph[written].storage;
      std::ranges::remove_copy(std::exchange(reads[storage], {}),
                               std::back_inserter(predecessors[n]), n);
      last_write[storage] = n;
    }
  }
  return predecessors;
}

/// Whether the `calls` of one block can share their places. They must read parameters and run the
/// same inner blocks in the same order, and none may need a result of another.
bool can_overlay(const GraphData& graph, std::span<const BlockCall* const> calls,
                 std::span<const std::vector<size_t>> predecessors) {
  const BlockCall& first = *calls.front();
  const auto nodes_of = [&](const BlockCall& call) {
    return std::span(graph.nodes).subspan(call.begin, call.end - call.begin);
  };
  const auto block_of = [](const NodeData& node) { return &node.site.scope->config(); };
  const auto reads_parameter = [&](const NodeData& node) {
    return std::ranges::any_of(node.inputs,
                               [&](ValueId id) { return graph[id].role == Role::kParameter; });
  };
  if (std::ranges::none_of(nodes_of(first), reads_parameter)) return false;
  std::vector<bool> follows(first.end - first.begin, true);
  for (const BlockCall* call : calls.subspan(1)) {
    if (!std::ranges::equal(nodes_of(first), nodes_of(*call), {}, block_of, block_of)) return false;
    for (size_t n = first.begin + follows.size(); n < call->end; ++n) {
      const bool is_fed = std::ranges::any_of(predecessors[n], [&](size_t earlier) {
        return earlier >= first.begin && earlier < std::min(n, call->begin) &&
               follows[earlier - first.begin];
      });
      if (is_fed && n >= call->begin) return false;
      follows.push_back(is_fed || n >= call->begin);
    }
  }
  return true;
}

/// Returns each node's place, such that it shares the place of its twin and lies no earlier than
/// its predecessors. In `twins`, a node of a block's later call has the matching node of the first
/// call, and any other node has itself.
std::vector<size_t> overlaid_places(std::span<const size_t> twins,
                                    std::span<const std::vector<size_t>> predecessors) {
  std::vector<size_t> places(twins.begin(), twins.end());
  for (bool moved = true; std::exchange(moved, false);) {
    const auto pull = [&](size_t node, size_t place) {
      moved |= std::exchange(places[node], std::min(places[node], place)) > place;
    };
    for (size_t n = places.size(); n-- > 0;) {
      pull(n, places[twins[n]]);
      pull(twins[n], places[n]);
      for (const size_t earlier : predecessors[n]) pull(earlier, places[n]);
    }
  }
  return places;
}

/// Adds to the nodes' `places` the stretch that each block covers. A block is left out unless all
/// its calls cover the same stretch.
Places with_blocks(std::vector<size_t> places, std::span<const BlockCall> calls,
                   const CallsByBlock& by_block) {
  const auto stretch_of = [&](const BlockCall* call) {
    const auto [first, last] =
        std::ranges::minmax(std::span(places).subspan(call->begin, call->end - call->begin));
    return std::pair(first, last + 1);
  };
  std::vector<BlockCall> blocks;
  for (const BlockCall& call : calls) {
    const auto all = by_block.find(&call.scope->config());
    if (all == by_block.end() || all->second.front() != &call) continue;
    const std::pair stretch = stretch_of(&call);
    if (std::ranges::all_of(all->second,
                            [&](const BlockCall* other) { return stretch_of(other) == stretch; }))
      blocks.push_back({stretch.first, stretch.second, call.scope});
  }
  std::ranges::stable_sort(blocks, {}, &BlockCall::begin);
  return {std::move(places), std::move(blocks)};
}

/// The places of some nodes that belong together. A stage that begins after `first` and no later
/// than `last` would separate them.
struct Stretch {
  size_t first = SIZE_MAX, last = 0;
  void add(size_t place) { *this = {std::min(first, place), std::max(last, place)}; }
};

/// How the nodes use one storage.
struct StorageUses {
  /// For each value over the storage, the places of the nodes that make or read it.
  std::vector<Stretch> values;
  Stretch all;
  size_t last_write = 0;
  /// The last place at which a node needs the storage itself and not a copy, as `as_strided` does.
  size_t last_needed_in_place = 0;
};

std::vector<StorageUses> uses_of_storages(const GraphData& graph, std::span<const size_t> places) {
  std::vector<StorageUses> storages(graph.writers.size());
  std::vector<Stretch> values(graph.values.size());
  for (size_t n = 0; n < graph.nodes.size(); ++n) {
    const NodeData& node = graph.nodes[n];
    for (const ValueId output : node.outputs) values[index(output)].add(places[n]);
    for (const ValueId written : node.writes) {
      size_t& last = storages[graph[written].storage].last_write;
      last = std::max(last, places[n]);
    }
    for (const ValueId input : node.inputs) values[index(input)].add(places[n]);
    if (node.inputs.empty() || !graph[node.inputs[0]].producer) continue;
    const uint32_t storage = graph[node.inputs[0]].storage;
    if (node.has(Fact::kReadsOffsets) || (node.is("data") && !graph.writers[storage].empty())) {
      size_t& last = storages[storage].last_needed_in_place;
      last = std::max(last, places[n]);
    }
  }
  // The caller sees a result after the last write to its memory, so it lives until then.
  for (const ValueId output : graph.outputs) {
    Stretch& life = values[index(output)];
    life.last = std::max(life.last, storages[graph[output].storage].last_write);
  }
  for (uint32_t v = 0; v < values.size(); ++v) {
    if (values[v].first == SIZE_MAX) continue;
    StorageUses& uses = storages[graph.values[v].storage];
    uses.values.push_back(values[v]);
    uses.all.add(values[v].first);
    uses.all.add(values[v].last);
    if (graph.is_written_state(ValueId{v})) uses.last_needed_in_place = uses.all.last;
    if (graph.base_of(ValueId{v}).role == Role::kInput)
      uses.last_needed_in_place = std::max(uses.last_needed_in_place, uses.last_write);
  }
  return storages;
}

}  // namespace

std::vector<bool> barred_places(const GraphData& graph, std::span<const size_t> places) {
  std::vector<int> bars(graph.nodes.size() + 2);
  const auto bar = [&](const Stretch& stretch) {
    if (stretch.first >= stretch.last) return;
    ++bars[stretch.first + 1];
    --bars[stretch.last + 1];
  };
  for (StorageUses& uses : uses_of_storages(graph, places)) {
    bar({uses.all.first, uses.last_needed_in_place});
    // A stage gets a copy of each value, so a write to one would not show in another.
    std::ranges::sort(uses.values, {}, &Stretch::first);
    for (size_t reach = 0; const Stretch& value : uses.values) {
      bar({value.first, std::min({value.last, reach, uses.last_write})});
      reach = std::max(reach, value.last);
    }
  }
  std::unordered_map<const c10::GeneratorImpl*, Stretch> draws;
  for (size_t n = 0; n < graph.nodes.size(); ++n) {
    for (const Argument& argument : graph.nodes[n].arguments) {
      if (argument.constant.isGenerator())
        draws[argument.constant.toGenerator().unsafeGetGeneratorImpl()].add(places[n]);
    }
  }
  // NOLINTNEXTLINE(bugprone-nondeterministic-pointer-iteration-order): the bars are added up.
  for (const auto& [generator, stretch] : draws) bar(stretch);
  std::partial_sum(bars.begin(), bars.end(), bars.begin());
  return {bars.begin(), bars.end()};
}

std::vector<Places> ways_to_place(const GraphData& graph, const ConfigSet& eligible) {
  const std::vector<BlockCall> calls = block_calls(graph);
  const ConfigSet unsure = blocks_with_unsure_borders(graph);
  CallsByBlock by_block;
  for (const BlockCall& call : calls) {
    const BlockConfig* config = &call.scope->config();
    if (eligible.contains(config) && !unsure.contains(config)) by_block[config].push_back(&call);
  }
  std::vector<size_t> twins(graph.nodes.size());
  std::iota(twins.begin(), twins.end(), 0);
  std::vector<Places> ways{with_blocks(twins, calls, by_block)};

  const std::vector<std::vector<size_t>> predecessors = predecessors_of(graph);
  size_t covered = 0;
  for (const BlockCall& call : calls) {
    const auto all = by_block.find(&call.scope->config());
    if (call.begin < covered || all == by_block.end() || all->second.size() == 1 ||
        all->second.front() != &call || !can_overlay(graph, all->second, predecessors))
      continue;
    for (const BlockCall* later : all->second)
      std::iota(twins.begin() + later->begin, twins.begin() + later->end, call.begin);
    covered = call.end;
  }
  if (covered > 0)
    ways.push_back(with_blocks(overlaid_places(twins, predecessors), calls, by_block));
  return ways;
}

}  // namespace blockgraph::detail
