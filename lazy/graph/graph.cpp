#include <mutex>
#include <range/v3/range/conversion.hpp>
#include <range/v3/view/transform.hpp>

#include "blockgraph/lazy/graph/graph_data.h"
#include "blockgraph/scope/text.h"

namespace blockgraph {

const TensorType& Value::type() const { return (*graph_)[id_].type; }
Role Value::role() const { return (*graph_)[id_].role; }
const std::string& Value::name() const { return (*graph_)[id_].name; }
std::optional<NodeId> Value::producer() const { return (*graph_)[id_].producer; }
std::optional<ValueId> Value::view_of() const { return (*graph_)[id_].view_of; }

const std::string& Node::op_name() const { return (*graph_)[id_].name(); }
std::span<const ValueId> Node::inputs() const { return (*graph_)[id_].inputs; }
std::span<const ValueId> Node::outputs() const { return (*graph_)[id_].outputs; }
const Scope& Node::scope() const { return *(*graph_)[id_].site.scope; }
SourceLocation Node::location() const { return (*graph_)[id_].site.location; }
Placement Node::placement() const { return (*graph_)[id_].site.placement; }

std::vector<Attribute> Node::attributes() const {
  std::vector<Attribute> attributes;
  for (size_t i = 0; i < (*graph_)[id_].arguments.size(); ++i) {
    const detail::Argument& argument = (*graph_)[id_].arguments[i];
    if (argument.kind != detail::Argument::Kind::kConstant || argument.constant.isTensor())
      continue;
    attributes.push_back({(*graph_)[id_].op->schema().arguments()[i].name(), argument.constant});
  }
  return attributes;
}

std::vector<std::string> Node::candidates() const {
  if (!(*graph_)[id_].site.candidates) return {};
  return *(*graph_)[id_].site.candidates |
         ranges::views::transform([](const auto& label) { return label->path; }) |
         ranges::to_vector;
}

std::span<const ValueId> Node::writes() const { return (*graph_)[id_].writes; }
bool Node::is_random() const { return (*graph_)[id_].random; }

std::optional<Graph> Node::subgraph() const {
  const auto& backward = (*graph_)[id_].backward;
  if (!backward) return std::nullopt;
  detail::GraphData copy = *backward;
  copy.root = (*graph_)[id_].site.scope;
  std::erase(copy.outputs, detail::kNoValue);
  return detail::GraphAccess::make(std::move(copy));
}

struct Graph::Contents {
  detail::GraphData data;
  std::vector<Node> nodes;
  std::vector<Value> values;
  mutable std::once_flag readers_found;
  mutable std::vector<c10::SmallVector<NodeId, 2>> readers;
};

Graph::Graph(detail::GraphData data) {
  auto contents = std::make_shared<Contents>(std::move(data));
  const detail::GraphData& kept = contents->data;
  for (uint32_t id = 0; id < kept.nodes.size(); ++id)
    contents->nodes.push_back(detail::GraphAccess::handle(kept, NodeId{id}));
  for (uint32_t id = 0; id < kept.values.size(); ++id)
    contents->values.push_back(detail::GraphAccess::handle(kept, ValueId{id}));
  contents_ = std::move(contents);
}

Items<Node> Graph::nodes() const { return Items<Node>({contents_, &contents_->nodes}); }
Items<Value> Graph::values() const { return Items<Value>({contents_, &contents_->values}); }
std::span<const ValueId> Graph::inputs() const { return contents_->data.inputs; }
std::span<const ValueId> Graph::outputs() const { return contents_->data.outputs; }

const Node& Graph::node(NodeId id) const {
  if (detail::index(id) >= nodes().size()) {
    detail::fail("node: id {} is not among this graph's {}.", detail::index(id), nodes().size());
  }
  return contents_->nodes[detail::index(id)];
}

const Value& Graph::value(ValueId id) const {
  if (detail::index(id) >= values().size()) {
    detail::fail("value: id {} is not among this graph's {}.", detail::index(id), values().size());
  }
  return contents_->values[detail::index(id)];
}

std::vector<Node> Graph::readers(const Value& value) const {
  const ValueId id = detail::GraphAccess::own(contents_->data, value, "readers");
  auto& readers = contents_->readers;
  std::call_once(contents_->readers_found, [&] {
    readers.resize(contents_->values.size());
    for (const Node& node : contents_->nodes) {
      for (const ValueId input : node.inputs()) {
        auto& list = readers[detail::index(input)];
        if (list.empty() || list.back() != node.id()) list.push_back(node.id());
      }
    }
  });
  std::vector<Node> found;
  for (const NodeId reader : readers[detail::index(id)]) found.push_back(node(reader));
  return found;
}

namespace detail {

void GraphAccess::refuse_stranger(std::string_view operation, const Node& node) {
  fail("{}: {} in {} belongs to another graph. Import it, or look it up in this one.", operation,
       node.op_name(), where(owner(node)[node.id()].site));
}

void GraphAccess::refuse_stranger(std::string_view operation, const Value& value) {
  fail("{}: {} belongs to another graph. Import it, or look it up in this one.", operation,
       owner(value).describe(value.id()));
}

std::string GraphData::describe(ValueId id) const {
  const ValueData& value = (*this)[id];
  if (!value.producer)
    return fmt::format("%{} ({})", index(id), value.name.empty() ? "a constant" : value.name);
  return fmt::format("%{} from {}", index(id), describe(*value.producer));
}

std::string GraphData::describe(NodeId id) const {
  return fmt::format("{} in {}", (*this)[id].name(), where((*this)[id].site));
}

at::Tensor Source::get() const { return live ? at::Tensor(live->lock()) : kept; }

bool rests_on_values(const GraphData& graph) {
  return std::ranges::any_of(graph.nodes, [](const NodeData& node) {
    return node.can_miss() && !node.assumed && !node.assumes_sizes;
  });
}

void GraphData::drop_expressions() {
  if (std::exchange(notes, {}).empty()) return;
  for (ValueData& value : values) value.type.expressions.clear();
  for (NodeData& node : nodes) {
    for (Argument& argument : node.arguments) argument.expression.clear();
  }
}

NodeId GraphData::append(NodeData node) {
  const NodeId id{static_cast<uint32_t>(nodes.size())};
  for (const Argument& argument : node.arguments) {
    for (const ValueId value : argument.values) {
      if (value != kNoValue) node.inputs.push_back(value);
    }
  }
  for (const ValueId value : node.results) {
    if (value == kNoValue) continue;
    node.outputs.push_back(value);
    (*this)[value].producer = id;
  }
  for (const ValueId value : node.writes) writers[(*this)[value].storage].push_back(id);
  nodes.push_back(std::move(node));
  return id;
}

bool has_same_ops(const GraphData& a, const GraphData& b) {
  return std::ranges::equal(a.nodes, b.nodes, [](const NodeData& x, const NodeData& y) {
    return x.op == y.op && x.inputs == y.inputs && x.outputs == y.outputs;
  });
}

const GraphData& GraphAccess::data(const Graph& graph) { return graph.contents_->data; }

std::shared_ptr<const GraphData> GraphAccess::share(const Graph& graph) {
  return {graph.contents_, &graph.contents_->data};
}

}  // namespace detail
}  // namespace blockgraph
