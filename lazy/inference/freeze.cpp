#include <unordered_set>

#include "blockgraph/lazy/graph/type_checks.h"
#include "blockgraph/lazy/inference/inference.h"
#include "blockgraph/lazy/inference/inference_steps.h"
#include "blockgraph/lazy/program/runner.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

/// `relu_(x)` as `relu(x)`, if nothing else can see what becomes of `x`.
void make_functional(Draft& draft, NodeId id) {
  NodeData node = draft[id];
  if (node.kind != NodeData::Kind::kOp || node.writes.size() != 1 || node.results.size() != 1 ||
      node.random || !node.name().ends_with('_') || !node.op->hasTag(at::Tag::pointwise) ||
      node.modes.any_autocast()) {
    return;
  }
  const ValueId target = node.writes[0];
  const auto op = find_variant(*node.op, node.name().substr(0, node.name().size() - 1));
  if (!op || target != node.inputs[0] || !draft[target].producer || draft.alias_of(target) ||
      draft.is_output(target))
    return;
  for (const ValueId input : node.inputs) {
    if (draft[input].type.dtype != draft[target].type.dtype) return;
  }
  for (const NodeId reader : draft.readers(target)) {
    const auto is_view = [&](ValueId output) { return draft.alias_of(output) == target; };
    if (reader != id &&
        (draft.is_before(id, reader) || std::ranges::any_of(draft[reader].outputs, is_view)))
      return;
  }
  const ValueId result = node.results[0];
  node.op = op;
  node.writes.clear();
  Draft::Batch batch = draft.begin_batch(id);
  draft.rewire(result, draft.emit(batch, std::move(node), TensorType(draft[result].type)));
  draft.erase(id);
}

}  // namespace

Graph freeze(const Graph& graph) {
  Runner(graph).require_data({});
  GraphData data = GraphAccess::data(graph);
  data.modes.grad = data.modes.inference = false;
  data.rewired = true;
  for (NodeData& node : data.nodes) node.modes.grad = node.modes.inference = false;
  for (ValueData& value : data.values) {
    value.type.requires_grad = false;
    value.hooks.clear();
  }
  const Graph without_grad = GraphAccess::make(std::move(data));
  const GraphEditor editor(without_grad);
  Draft& draft = Draft::of(editor);
  for (const NodeId id : draft.refresh()) {
    const NodeData& node = draft[id];
    const bool function = node.kind == NodeData::Kind::kFunction;
    if (!function && !node.has(Fact::kSetsAutogradFlag)) continue;
    for (size_t i = 0; i < node.results.size(); ++i)
      draft.rewire(node.results[i], node.arguments[function].values[i]);
    draft.erase(id);
  }
  data = GraphAccess::data(editor.finish().graph);
  std::unordered_set<ValueId> statistics;
  for (const NodeData& node : data.nodes) {
    if (node.has(Fact::kUpdatesStatistics))
      statistics.insert(node.inputs.begin() + 1, node.inputs.end());
  }
  for (uint32_t v = 0; ValueData& value : data.values) {
    const bool is_weight = statistics.contains(ValueId{v++}) || value.role == Role::kParameter;
    const bool is_state = !is_weight && value.source.live;
    if (is_state || value.producer || value.role == Role::kInput || value.source.temporary ||
        !data.writers[value.storage].empty())
      continue;
    const at::Tensor tensor = value.source.get();
    const bool wrapped = tensor.unsafeGetTensorImpl()->is_wrapped_number();
    value.source = {.kept = wrapped ? tensor : tensor.tensor_data(), .literal = true};
  }
  return GraphAccess::make(std::move(data));
}

void purify(Draft& draft) {
  const std::vector<NodeId> order = draft.refresh();
  // Only the one tensor takes on the new shape, so the others over its memory must stay apart.
  std::unordered_set<uint32_t> reshaped;
  for (const NodeId id : order) {
    if (reshapes_in_place(draft[id])) reshaped.insert(draft[draft[id].inputs[0]].storage);
  }
  for (const NodeId id : order) {
    make_functional(draft, id);
    if (draft.is_erased(id) || !draft.is_pure(id) || draft[id].outputs.size() != 1) continue;
    const ValueId output = draft[id].outputs[0];
    const auto input = draft.alias_of(output);
    if (!draft[id].has(Fact::kMayReturnInput) || !input || draft.is_output(output) ||
        reshaped.contains(draft[output].storage) ||
        difference(draft[*input].type, draft[output].type))
      continue;
    draft.rewire(output, *input);
    draft.erase(id);
  }
}

}  // namespace blockgraph::detail
