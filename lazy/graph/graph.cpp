#include <range/v3/range/conversion.hpp>
#include <range/v3/view/transform.hpp>

#include "blockgraph/lazy/graph/graph_data.h"
#include "blockgraph/scope/text.h"

namespace blockgraph {

const TensorType& Value::type() const { return data_->type; }
Role Value::role() const { return data_->role; }
const std::string& Value::name() const { return data_->name; }
std::optional<NodeId> Value::producer() const { return data_->producer; }
std::optional<ValueId> Value::view_of() const { return data_->view_of; }

const std::string& Node::op_name() const { return data_->name(); }
std::span<const ValueId> Node::inputs() const { return data_->inputs; }
std::span<const ValueId> Node::outputs() const { return data_->outputs; }
const Scope& Node::scope() const { return *data_->site.scope; }
SourceLocation Node::location() const { return data_->site.location; }
Placement Node::placement() const { return data_->site.placement; }

std::vector<Attribute> Node::attributes() const {
  std::vector<Attribute> attributes;
  for (size_t i = 0; i < data_->arguments.size(); ++i) {
    const detail::Argument& argument = data_->arguments[i];
    if (argument.kind != detail::Argument::Kind::kConstant || argument.constant.isTensor())
      continue;
    attributes.push_back({data_->op->schema().arguments()[i].name(), argument.constant});
  }
  return attributes;
}

std::vector<std::string> Node::candidates() const {
  if (!data_->site.candidates) return {};
  return *data_->site.candidates |
         ranges::views::transform([](const auto& label) { return label->path; }) |
         ranges::to_vector;
}

struct Graph::Contents {
  detail::GraphData data;
  std::vector<Node> nodes;
  std::vector<Value> values;
};

Graph::Graph(detail::GraphData data) {
  auto contents = std::make_shared<Contents>(std::move(data));
  for (uint32_t id = 0; const auto& node : contents->data.nodes) {
    contents->nodes.push_back({node, NodeId{id++}});
  }
  for (uint32_t id = 0; const auto& value : contents->data.values) {
    contents->values.push_back({value, ValueId{id++}});
  }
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

namespace detail {

at::Tensor Source::get() const {
  if (member != nullptr) return *member;
  return live ? at::Tensor(live->lock()) : kept;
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

const GraphData& GraphAccess::data(const Graph& graph) { return graph.contents_->data; }

std::shared_ptr<const GraphData> GraphAccess::share(const Graph& graph) {
  return {graph.contents_, &graph.contents_->data};
}

}  // namespace detail
}  // namespace blockgraph
