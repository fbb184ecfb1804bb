#include "blockgraph/lazy/onnx/obstacles.h"

#include <algorithm>

#include "blockgraph/scope/text.h"

namespace blockgraph::detail::lowering {
namespace {

/// libtorch's recurrent layers read the first of a packed sequence's batch sizes, which is always
/// the number of sequences.
bool reads_number_of_sequences(const GraphData& graph, const NodeData& guard) {
  const auto maker = [&](const NodeData& node) {
    const auto producer = graph[node.inputs[0]].producer;
    return producer ? &graph[*producer] : nullptr;
  };
  const NodeData* first =
      guard.is("item") || guard.is("_local_scalar_dense") ? maker(guard) : nullptr;
  if (first == nullptr || !first->is("select") || first->arguments[2].constant != 0) return false;
  const NodeData* pack = maker(*first);
  return pack != nullptr && pack->is("_pack_padded_sequence") &&
         pack->outputs[1] == first->inputs[0];
}

/// Whether a trace without values would assume the sizes of this node's results.
bool can_assume_sizes(const NodeData& node) {
  return node.has(Fact::kListsPositions) || node.is("nonzero_numpy") || node.is("where") ||
         (node.has(Fact::kSizedByIndices) && !node.is("narrow") && !node.is("tensor_split"));
}

/// Whether the masks or lengths that decide the sizes of a node's results are the model's own.
bool is_sized_by_constants(const GraphData& graph, NodeId id, const Constants& constants) {
  const NodeData& node = graph[id];
  if (!can_assume_sizes(node) || !node.has(Fact::kSizedByIndices)) return false;
  return std::ranges::none_of(node.arguments[1].values, [&](ValueId value) {
    if (value == kNoValue) return false;
    const at::ScalarType dtype = graph[value].type.dtype;
    const bool is_position = node.is("index") && dtype != at::kBool && dtype != at::kByte;
    return !is_position && constants.follows_data(value, id);
  });
}

}  // namespace

void Obstacles::add(const NodeData& node, std::string_view cause) {
  const std::string text = fmt::format("{} {}", node.name(), cause);
  const auto [entry, is_new] = sites_.try_emplace(text);
  if (is_new) order_.push_back(text);
  if (const std::string site = detail::where(node.site);
      std::ranges::count(entry->second, site) == 0)
    entry->second.push_back(site);
}

void Obstacles::throw_if_any() const {
  constexpr size_t kShown = 4;
  if (order_.empty()) return;
  std::string lines;
  for (const std::string& text : order_) {
    const std::span sites(sites_.at(text));
    lines += fmt::format("\n  {}: in {}", text,
                         fmt::join(sites.first(std::min(kShown, sites.size())), ", "));
    if (sites.size() > kShown) lines += fmt::format(" and {} more", sites.size() - kShown);
  }
  fail(
      "export_onnx: these ops cannot be exported.{}\nCompute those parts with other ops, or trace "
      "a function without them. An op that has no rule can get one in OnnxOptions::rules.",
      lines);
}

void require_no_values(const GraphData& graph, NodeId id, const Constants& constants,
                       bool will_assume_sizes) {
  const NodeData& node = graph[id];
  if (!constants.follows_data(id)) return;
  if (node.kind == NodeData::Kind::kGuard && !node.assumed &&
      !reads_number_of_sequences(graph, node))
    throw Unsupported(
        "hands a tensor's values to C++ code, which a file cannot run (use torch::where)");
  if (node.reads_values && !node.assumes_sizes && !(will_assume_sizes && can_assume_sizes(node)) &&
      !is_sized_by_constants(graph, id, constants))
    throw Unsupported("gives sizes that depend on values (give the sizes, or use a mask)");
}

}  // namespace blockgraph::detail::lowering
