#include "blockgraph/blocks/compare/call_values.h"

#include <range/v3/view/enumerate.hpp>
#include <range/v3/view/iota.hpp>

#include "blockgraph/lazy/program/runner.h"

namespace blockgraph::detail {
namespace {

/// What to keep at one node: pairs of a call and a value.
struct Crossings {
  std::vector<std::pair<size_t, ValueId>> entering, leaving;
};

/// Returns the crossings at each node, for all calls but the root's.
std::vector<Crossings> find_crossings(const GraphData& graph, std::span<const CallValues> calls) {
  std::vector<size_t> last_read(graph.values.size());
  for (const auto [position, node] : ranges::views::enumerate(graph.nodes)) {
    for (const ValueId input : node.inputs) last_read[index(input)] = position;
  }
  for (const ValueId output : graph.outputs) last_read[index(output)] = graph.nodes.size();

  std::vector<Crossings> crossings(graph.nodes.size());
  for (const size_t number : ranges::views::iota(size_t{1}, calls.size())) {
    const BlockCall& call = calls[number].call;
    std::unordered_set<ValueId> seen;
    for (const size_t position : ranges::views::iota(call.begin, call.end)) {
      for (const ValueId id : graph.nodes[position].inputs) {
        const ValueData& value = graph[id];
        const bool enters =
            value.producer ? index(*value.producer) < call.begin : value.role == Role::kInput;
        if (enters && seen.insert(id).second) crossings[position].entering.emplace_back(number, id);
      }
      for (const ValueId id : graph.nodes[position].outputs) {
        if (last_read[index(id)] >= call.end)
          crossings[call.end - 1].leaving.emplace_back(number, id);
      }
    }
  }
  return crossings;
}

}  // namespace

std::vector<CallValues> values_of_calls(const Graph& graph, std::span<const at::Tensor> inputs) {
  const GraphData& data = GraphAccess::data(graph);
  std::vector<CallValues> calls;
  for (const BlockCall& call : block_calls(data)) calls.push_back({call});
  if (calls.empty()) calls.push_back({{.scope = data.root.get()}});
  const std::vector<Crossings> crossings = find_crossings(data, calls);
  std::unordered_map<ValueId, at::Tensor> waiting;
  for (const Crossings& at_node : crossings) {
    for (const auto& [call, id] : at_node.leaving) waiting[id];
  }
  const auto keep = [&](ValueId id, const at::Tensor& tensor) {
    return data.writers[data[id].storage].empty() ? tensor.detach() : tensor.detach().clone();
  };

  const Runner runner(graph);
  calls[0].inputs.assign(inputs.begin(), inputs.end());
  calls[0].outputs = runner.replay().rehearse(
      runner.for_rehearsal(inputs),
      [&](NodeId id, std::span<const at::Tensor> operands, RunNode run) {
        const NodeData& node = data[id];
        for (const auto& [call, value] : crossings[index(id)].entering) {
          const size_t position = std::ranges::find(node.inputs, value) - node.inputs.begin();
          calls[call].inputs.push_back(keep(value, operands[position]));
        }
        const std::span<const at::Tensor> results = run();
        for (auto result = results.begin(); const ValueId value : node.outputs) {
          if (const auto wanted = waiting.find(value); wanted != waiting.end())
            wanted->second = *result;
          ++result;
        }
        for (const auto& [call, value] : crossings[index(id)].leaving)
          calls[call].outputs.push_back(keep(value, waiting.at(value)));
      });
  return calls;
}

}  // namespace blockgraph::detail
