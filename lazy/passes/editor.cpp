#include "blockgraph/lazy/graph/compact.h"
#include "blockgraph/lazy/graph/type_checks.h"
#include "blockgraph/lazy/passes/aliasing.h"
#include "blockgraph/lazy/tensor/lazy_tensor.h"
#include "blockgraph/scope/text.h"

namespace blockgraph {
namespace {

using detail::Draft;
using detail::fail;
using detail::GraphAccess;

ValueId present_value(const Draft& draft, const Value& value, std::string_view operation) {
  const ValueId id = draft.own(value, operation);
  if (const auto producer = draft[id].producer; producer && draft.is_erased(*producer))
    fail("{}: {} has been removed from the graph.", operation, draft.graph().describe(id));
  return id;
}

std::vector<NodeId> checked_order(Draft& draft, std::span<const Ordering> extra) {
  const detail::GraphData& graph = draft.graph();
  const std::vector<NodeId> order = draft.refresh(extra);
  const auto check_defined = [&](ValueId id) {
    const detail::ValueData& value = graph[id];
    const bool defined = value.producer
                             ? !draft.is_erased(*value.producer)
                             : value.role != Role::kActivation && value.role != Role::kOutput;
    if (!defined) fail("lint: {} is in use, but nothing defines it.", graph.describe(id));
  };
  for (const NodeId id : order) {
    const detail::NodeData& node = graph[id];
    std::ranges::for_each(node.inputs, check_defined);
    const auto is_read = [&](ValueId value) { return std::ranges::count(node.inputs, value) > 0; };
    const auto is_own = [&](ValueId value) { return graph[value].producer == id; };
    if ((node.op && node.arguments.size() != node.op->schema().arguments().size()) ||
        !std::ranges::all_of(node.writes, is_read) || !std::ranges::all_of(node.outputs, is_own)) {
      fail("lint: the arguments, writes and outputs of {} do not agree.", graph.describe(id));
    }
  }
  std::ranges::for_each(graph.outputs, check_defined);
  return order;
}

std::vector<NodeId> validated_order(const GraphEditor& editor) {
  Draft& draft = Draft::of(editor);
  std::vector<Ordering> extra;
  for (const auto& observer : draft.observers) {
    for (const Ordering& ordering : observer->orderings(editor))
      extra.push_back({editor.node(ordering.before).id(), editor.node(ordering.after).id()});
  }
  std::vector<NodeId> order = checked_order(draft, extra);
  for (const auto& observer : draft.observers) observer->validate(editor);
  return order;
}

}  // namespace

GraphEditor::GraphEditor(const Graph& graph) : draft_(std::make_unique<Draft>(graph)) {}

GraphEditor::~GraphEditor() {
  for (const auto& observer : std::exchange(draft_->observers, {})) observer->on_detach(*this);
}

std::vector<Node> GraphEditor::nodes() const {
  std::vector<Node> nodes;
  for (const NodeId id : draft_->refresh()) nodes.push_back(node(id));
  return nodes;
}

Node GraphEditor::node(NodeId id) const {
  const size_t count = draft_->graph().nodes.size();
  if (detail::index(id) >= count)
    fail("node: id {} is not among this graph's {}.", detail::index(id), count);
  return GraphAccess::handle(draft_->graph(), id);
}

Value GraphEditor::value(ValueId id) const {
  const size_t count = draft_->graph().values.size();
  if (detail::index(id) >= count)
    fail("value: id {} is not among this graph's {}.", detail::index(id), count);
  return GraphAccess::handle(draft_->graph(), id);
}

std::vector<Node> GraphEditor::readers(const Value& value) const {
  std::vector<NodeId> ids = draft_->readers(draft_->own(value, "readers"));
  std::ranges::sort(ids, [&](NodeId a, NodeId b) { return draft_->is_before(a, b); });
  std::vector<Node> nodes;
  for (const NodeId id : ids) nodes.push_back(node(id));
  return nodes;
}

std::vector<Value> GraphEditor::outputs() const {
  std::vector<Value> values;
  for (const ValueId id : draft_->graph().outputs) values.push_back(value(id));
  return values;
}

Value GraphEditor::constant(const at::Tensor& tensor) {
  if (!tensor.defined() || is_lazy(tensor)) fail("constant: the tensor has no data.");
  return value(draft_->add_constant(tensor.detach().clone()));
}

void GraphEditor::replace(const Value& old, const Value& replacement) {
  Draft& draft = *draft_;
  const ValueId from = present_value(draft, old, "replace");
  const ValueId to = present_value(draft, replacement, "replace");
  if (from == to) return;
  if (const auto difference = detail::difference(draft[to].type, draft[from].type)) {
    fail("replace: {} cannot stand for {}: {}. Convert it with add first.",
         draft.graph().describe(to), draft.graph().describe(from), *difference);
  }
  const auto batch_of = [&](ValueId id) {
    return draft[id].producer ? draft.batch_of(*draft[id].producer) : 0;
  };
  const uint32_t except = batch_of(to) > batch_of(from) ? batch_of(to) : Draft::kEnd;
  detail::check_replacement(draft, from, to, except);
  draft.atomically([&] {
    draft.rewire(from, to, except);
    draft.prune(from);
  });
}

void GraphEditor::erase(const Node& node) {
  Draft& draft = *draft_;
  const NodeId id = draft.own(node, "erase");
  if (draft.is_erased(id)) return;
  for (const ValueId output : draft[id].outputs) {
    if (draft.uses(output) == 0) continue;
    const std::vector<NodeId> readers = draft.readers(output);
    fail("erase: {} still uses {}. Replace that first.",
         readers.empty() ? "the caller" : draft.graph().describe(readers[0]),
         draft.graph().describe(output));
  }
  draft.atomically([&] {
    draft.erase(id);
    for (const ValueId input : draft[id].inputs) draft.prune(input);
  });
}

void GraphEditor::add_output(const Value& value) {
  Draft& draft = *draft_;
  const ValueId id = present_value(draft, value, "add_output");
  if (!detail::is_overwritten(draft, id)) return draft.add_output(id);
  const NodeId place = draft[id].producer ? *draft[id].producer : draft.by_key().front();
  detail::add_copy_as_output(*this, node(place), value);
}

void detail::add_copy_as_output(GraphEditor& editor, const Node& place, const Value& value) {
  Draft& draft = Draft::of(editor);
  const ValueId id = draft.own(value, "add_output");
  const Modes modes = draft.graph().modes;
  const auto overwrites = [&](NodeId reader) {
    return std::ranges::count(draft[reader].writes, id) > 0;
  };
  // Autograd forbids writing to a leaf and to some views, but not to what forward itself
  // overwrites.
  const bool is_writable =
      draft[id].producer &&
      (!draft.alias_of(id) || std::ranges::any_of(draft.readers(id), overwrites));
  const bool leads_on = is_writable && modes.grad && draft[id].type.requires_grad;
  const auto copy = [&](const GraphEditor::Tensors& tensors) {
    const ModesGuard as_the_call(modes);
    const at::Tensor kept = tensors[0].clone();
    if (leads_on) tensors[0].copy_(kept);
    return GraphEditor::Tensors{kept};
  };
  draft.atomically([&] { draft.add_output(editor.add(place, {value}, copy)[0].id()); });
}

GraphEditor::Mark GraphEditor::mark() const { return Mark{draft_->mark()}; }

void GraphEditor::revert(Mark mark) {
  if (static_cast<size_t>(mark) > draft_->mark())
    fail("revert: the editor has already been reverted to before this mark.");
  draft_->revert(static_cast<size_t>(mark));
}

void GraphEditor::lint() const { checked_order(*draft_, {}); }
void GraphEditor::validate() const { validated_order(*this); }

void GraphEditor::attach(std::shared_ptr<GraphObserver> observer) {
  if (!observer || std::ranges::count(draft_->observers, observer) > 0)
    fail("attach: the observer is null, or attached already.");
  observer->on_attach(*this);
  draft_->observers.push_back(std::move(observer));
}

void GraphEditor::detach(const std::shared_ptr<GraphObserver>& observer) {
  if (std::erase(draft_->observers, observer) == 0) fail("detach: the observer is not attached.");
  observer->on_detach(*this);
}

Clone GraphEditor::finish() const {
  const std::vector<NodeId> order = validated_order(*this);
  const detail::GraphData& graph = draft_->graph();
  detail::Compacted made = detail::compact(graph, order, graph.inputs, graph.outputs);
  made.graph.output_names = graph.output_names;
  return {GraphAccess::make(std::move(made.graph)), std::move(made.nodes), std::move(made.values)};
}

Clone clone(const Graph& graph, const std::vector<Replacement>& replacements) {
  GraphEditor editor(graph);
  Draft& draft = Draft::of(editor);
  std::vector<std::pair<Value, Value>> pairs;
  for (const auto& [value, with] : replacements) {
    const auto* tensor = std::get_if<at::Tensor>(&with);
    pairs.emplace_back(value, tensor != nullptr ? editor.constant(*tensor) : std::get<Value>(with));
    draft.hold(draft.own(value, "clone"), 1);
    draft.hold(draft.own(pairs.back().second, "clone"), 1);
  }
  for (const auto& [value, with] : pairs) editor.replace(value, with);
  for (const auto& [value, with] : pairs) {
    for (const ValueId id : {value.id(), with.id()}) draft.hold(id, -1);
    draft.prune(value.id());
  }
  Clone made = editor.finish();
  for (const auto& [value, with] : pairs) {
    if (const auto now = made.values.find(with.id()); now != made.values.end())
      made.values.insert_or_assign(value.id(), ValueId(now->second));
  }
  return made;
}

}  // namespace blockgraph
