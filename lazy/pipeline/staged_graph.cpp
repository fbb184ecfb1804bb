#include "blockgraph/lazy/pipeline/staged_graph.h"

#include <c10/util/hash.h>
#include <c10/util/strides.h>

#include <algorithm>

#include "blockgraph/lazy/graph/config_use.h"
#include "blockgraph/lazy/graph/devices.h"
#include "blockgraph/lazy/graph/print.h"
#include "blockgraph/lazy/graph/type_checks.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

/// Takes ops that were traced for one device to another.
struct Move {
  at::Device from, to;
};

void move_node(GraphData& graph, NodeData& node, Move move);

std::shared_ptr<GraphData> moved_backward(const GraphData& backward, Move move) {
  auto copy = std::make_shared<GraphData>(backward);
  for (NodeData& node : copy->nodes) move_node(*copy, node, move);
  for (ValueData& value : copy->values) {
    if (value.source.kept.defined() && value.source.kept.dim() > 0 && !is_absent(move.to))
      value.source.kept = value.source.kept.to(move.to);
  }
  return copy;
}

void move_node(GraphData& graph, NodeData& node, Move move) {
  if (node.modes.autocast_on(move.from) != node.modes.autocast_on(move.to)) {
    fail(
        "pipeline: {} runs under an autocast that differs between {} and {}. Switch it on around "
        "the call, with every stage on one kind of device.",
        where(node.site), move.from.str(), move.to.str());
  }
  // An op on tensors that forward made on the CPU keeps the dtypes that it has there.
  if (!node.outputs.empty() && graph[node.outputs[0]].type.device.is_cpu())
    node.modes.autocast_on(move.to) = node.modes.autocast_on(at::kCPU);
  for (const ValueId output : node.outputs) graph[output].type.device = move.to;
  if (node.backward) node.backward = moved_backward(*node.backward, move);
  if (!node.op) return;
  if (const auto position = node.op->schema().argumentIndexWithName("device"))
    node.arguments[*position].constant = move.to;
  // A move from the CPU gave a new tensor, to which forward may have written.
  const auto copy = node.op->schema().argumentIndexWithName("copy");
  if (copy && node.is("to") && !graph[node.outputs[0]].view_of)
    node.arguments[*copy].constant = true;
}

at::Device device_of(const GraphData& graph, std::span<const NodeId> nodes) {
  for (const NodeId node : nodes) {
    for (const ValueId output : graph[node].outputs) {
      if (!graph[output].type.device.is_cpu()) return graph[output].type.device;
    }
  }
  return at::kCPU;
}

uint64_t digest_of(const GraphData& graph, const Cut& cut) {
  uint64_t digest = c10::get_hash(cut.stages, cut.output_stages);
  const auto add = [&](const auto& part) {
    digest = c10::hash_combine(digest, c10::get_hash(part));
  };
  for (const NodeData& node : graph.nodes) {
    add(node.name());
    for (const ValueId input : node.inputs) add(index(input));
    for (const std::string& attribute : changed_attributes(node)) {
      if (!attribute.starts_with("device=") && !attribute.starts_with("generator=")) add(attribute);
    }
  }
  for (const ValueData& value : graph.values) {
    const TensorType& type = value.type;
    add(fmt::format("{} {} {} {}", value.name, fmt::join(type.sizes, ","),
                    static_cast<int>(type.dtype), type.requires_grad));
  }
  for (const Transfer& transfer : cut.transfers) {
    for (const ValueId value : transfer.values) add(at::IntArrayRef(graph[value].type.strides));
  }
  for (const ValueId output : graph.outputs) add(index(output));
  return digest;
}

}  // namespace

StagedGraph::StagedGraph(const Graph& graph, std::span<const at::Device> devices,
                         std::span<const Delivery> deliveries)
    : traced_(graph),
      cut_(cut_by_stage(GraphAccess::data(graph), deliveries)),
      graph_(GraphAccess::share(graph)) {
  if (!deliveries.empty()) {
    auto longer = std::make_shared<GraphData>(*graph_);
    for (const Delivery& delivery : deliveries)
      longer->outputs.push_back(graph_->outputs[delivery.output]);
    graph_ = std::move(longer);
  }
  if (graph_->modes.grad) check_guessed_checkpoints(*graph_);
  digest_ = digest_of(*graph_, cut_);
  random_ = std::ranges::any_of(graph_->nodes, [](const NodeData& node) {
    return node.random ||
           (node.backward && std::ranges::any_of(node.backward->nodes, &NodeData::random));
  });
  if (!devices.empty()) {
    if (devices.size() != cut_.nodes.size()) {
      fail("pipeline: the model has {} stages, but the options name {} devices.", cut_.nodes.size(),
           devices.size());
    }
    auto moved = std::make_shared<GraphData>(*graph_);
    const at::Device traced = (*graph_)[graph_->inputs.front()].type.device;
    for (size_t n = 0; n < moved->nodes.size(); ++n)
      move_node(*moved, moved->nodes[n], {traced, devices[cut_.stages[n]]});
    graph_ = std::move(moved);
  }

  struct Ends {
    std::vector<size_t> incoming, outgoing, results;
    std::vector<ValueId> outputs;
  };
  std::vector<Ends> ends(cut_.nodes.size());
  for (size_t t = 0; t < cut_.transfers.size(); ++t) {
    const auto& [from, to, values] = cut_.transfers[t];
    ends[to].incoming.push_back(t);
    ends[from].outgoing.push_back(t);
    ends[from].outputs.insert(ends[from].outputs.end(), values.begin(), values.end());
  }
  for (size_t i = 0; i < graph_->outputs.size(); ++i) {
    ends[cut_.output_stages[i]].results.push_back(i);
    ends[cut_.output_stages[i]].outputs.push_back(graph_->outputs[i]);
  }
  for (size_t s = 0; s < ends.size(); ++s) {
    stages_.push_back({Plan(*graph_, cut_.nodes[s], ends[s].outputs),
                       Checkpointing(graph_, cut_.nodes[s]), ends[s].incoming, ends[s].outgoing,
                       ends[s].results, device_of(*graph_, cut_.nodes[s])});
  }
}

std::vector<std::optional<TensorType>> StagedGraph::types_of(const Transfer& transfer,
                                                             bool backward) const {
  std::vector<std::optional<TensorType>> types;
  for (const ValueId id : transfer.values) {
    const ValueData& value = (*graph_)[id];
    TensorType& type = *types.emplace_back(value.type);
    if (!backward) continue;
    // A write through a view gives a tensor a history that its value does not show.
    const bool written = !graph_->writers[value.storage].empty() && can_require_grad(type);
    if (!type.requires_grad && !written) {
      types.back().reset();
    } else if (!is_dense(type)) {
      type.strides = c10::contiguous_strides(type.sizes);
    }
  }
  return types;
}

}  // namespace blockgraph::detail
