// Brings nodes into an editor: from another graph, or by tracing a function.

#include "blockgraph/lazy/graph/block_calls.h"
#include "blockgraph/lazy/graph/slice.h"
#include "blockgraph/lazy/graph/type_checks.h"
#include "blockgraph/lazy/passes/draft.h"
#include "blockgraph/lazy/trace/record_function.h"
#include "blockgraph/scope/text.h"

namespace blockgraph {
namespace detail {
namespace {

class Import {
 public:
  Import(Draft& draft, const GraphData& from) : draft_(draft), from_(from) {}

  void bind(ValueId theirs, ValueId ours, std::string_view operation) {
    if (const auto producer = draft_[ours].producer; producer && draft_.is_erased(*producer))
      fail("{}: {} has been removed from the graph.", operation, draft_.graph().describe(ours));
    if (const auto why = difference(draft_[ours].type, from_[theirs].type))
      fail("{}: {} cannot stand for {}: {}.", operation, draft_.graph().describe(ours),
           from_.describe(theirs), *why);
    values_[theirs] = ours;
    bound_.push_back(ours);
  }

  std::vector<Value> run(NodeId place, std::span<const NodeId> nodes,
                         std::span<const ValueId> outputs) {
    check_inputs(nodes, outputs);
    std::vector<Value> results;
    draft_.atomically([&] {
      Draft::Batch batch = draft_.begin_batch(place, bound_);
      for (const NodeId id : nodes) copy_node(batch, from_[id], draft_[place].modes);
    });
    for (const ValueId output : outputs)
      results.push_back(GraphAccess::handle(draft_.graph(), copy_value(output)));
    return results;
  }

 private:
  bool is_missing(ValueId value) const {
    return from_[value].role == Role::kInput && !values_.contains(value);
  }

  void check_inputs(std::span<const NodeId> nodes, std::span<const ValueId> outputs) const {
    // Backwards, each value with the one that it leads to.
    std::unordered_map<ValueId, ValueId> next;
    for (const ValueId output : outputs) next[output] = kNoValue;
    const auto first = std::ranges::find_if(outputs, [&](ValueId id) { return is_missing(id); });
    std::optional<ValueId> missing = first != outputs.end() ? std::optional(*first) : std::nullopt;
    for (auto node = nodes.rbegin(); node != nodes.rend() && !missing; ++node) {
      const ValueIds& made = from_[*node].outputs;
      const auto used = std::ranges::find_if(made, [&](ValueId id) { return next.contains(id); });
      for (const ValueId input : from_[*node].inputs) {
        next.try_emplace(input, used != made.end() ? *used : made.empty() ? kNoValue : made[0]);
        if (is_missing(input)) missing = input;
      }
    }
    if (!missing) return;
    constexpr size_t kShown = 8;
    std::vector<std::string> chain;
    for (ValueId at = *missing; next.contains(at) && next[at] != kNoValue; at = next[at]) {
      if (chain.size() == kShown) chain.emplace_back("...");
      if (chain.size() > kShown + 1) chain.pop_back();
      chain.push_back(from_.describe(next[at]));
    }
    fail(
        "import: the input {} has no binding{}{}. Bind it, or one of the values between it and the "
        "output.",
        from_.describe(*missing), chain.empty() ? "" : ", and it leads to ",
        fmt::join(chain, ", then "));
  }

  ValueId copy_value(ValueId id) {
    if (id == kNoValue) return id;
    if (const auto known = values_.find(id); known != values_.end()) return known->second;
    ValueData value = from_[id];
    if (value.source.member != nullptr)
      fail("import: {} is a member that its forward replaces. Bind it to a value.",
           from_.describe(id));
    // The name would be taken for a path of this graph's model.
    value.role = value.producer ? Role::kActivation : Role::kConstant;
    value.view_of.reset();
    const auto [storage, is_new] = storages_.try_emplace(value.storage);
    if (is_new) storage->second = draft_.new_storage();
    return values_[id] = draft_.add_value(std::move(value), storage->second);
  }

  void copy_node(Draft::Batch& batch, const NodeData& original, const Modes& here) {
    NodeData node = original;
    if (node.modes == from_.modes) node.modes = here;
    for (Argument& argument : node.arguments) {
      for (ValueId& value : argument.values) value = copy_value(value);
    }
    for (ValueId& value : node.writes) value = copy_value(value);
    for (ValueId& value : node.results) {
      // One result of several may be bound, and then stays so.
      auto bound = values_.extract(value);
      value = copy_value(value);
      if (bound) values_[bound.key()] = bound.mapped();
    }
    draft_.insert(batch, std::move(node), aliases_of(from_, original));
  }

  Draft& draft_;
  const GraphData& from_;
  std::unordered_map<ValueId, ValueId> values_;
  std::unordered_map<uint32_t, uint32_t> storages_;
  std::vector<ValueId> bound_;
};

}  // namespace
}  // namespace detail

std::vector<Value> GraphEditor::add(const Node& place, const std::vector<Value>& inputs,
                                    const std::function<Tensors(const Tensors&)>& compute) {
  const NodeId beside = draft_->own(place, "add");
  std::vector<TensorType> types;
  for (const Value& input : inputs) types.push_back((*draft_)[draft_->own(input, "add")].type);
  const detail::GraphData made = detail::record_function(types, (*draft_)[beside].modes, compute);
  detail::Import import(*draft_, made);
  for (size_t i = 0; i < inputs.size(); ++i) import.bind(made.inputs[i], inputs[i].id(), "add");
  return import.run(beside, detail::all_nodes(made), made.outputs);
}

std::vector<Value> GraphEditor::import(const Node& place, const Graph& from,
                                       const std::vector<Value>& outputs,
                                       const std::vector<std::pair<Value, Value>>& bindings) {
  const detail::GraphData& data = detail::GraphAccess::data(from);
  if (data.refusal) throw Error(*data.refusal);
  detail::Import import(*draft_, data);
  std::vector<ValueId> given;
  std::vector<ValueId> wanted;
  for (const auto& [theirs, ours] : bindings) {
    given.push_back(detail::GraphAccess::own(data, theirs, "import"));
    import.bind(given.back(), draft_->own(ours, "import"), "import");
  }
  for (const Value& output : outputs)
    wanted.push_back(detail::GraphAccess::own(data, output, "import"));
  const std::vector<NodeId> nodes = detail::slice_between(data, given, wanted);
  for (const detail::NodeData& node : data.nodes) {
    if (!node.can_miss()) continue;
    detail::fail("import: {} {}, so its graph holds only for that call. Trace the part alone.",
                 detail::where(node.site), node.read);
  }
  std::vector<Value> imported = import.run(draft_->own(place, "import"), nodes, wanted);
  draft_->add_origins(data);
  return imported;
}

}  // namespace blockgraph
