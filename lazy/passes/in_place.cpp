#include "blockgraph/lazy/graph/type_checks.h"
#include "blockgraph/lazy/passes/rewriting.h"
#include "blockgraph/lazy/planning/footprint.h"

namespace blockgraph {
namespace detail {
namespace {

/// An op's variant that writes to one of its operands.
struct InPlaceForm {
  c10::OperatorHandle op;
  /// The argument that becomes the first, and is written to.
  size_t target = 0;
};

std::vector<InPlaceForm> forms_of(const NodeData& node) {
  if (node.kind != NodeData::Kind::kOp || !node.writes.empty() || node.random ||
      node.results.size() != 1 || node.modes.any_autocast()) {
    return {};
  }
  const c10::OperatorName& name = node.op->operator_name();
  const auto op = is_elementwise(*node.op) ? find_variant(*node.op, name.name + "_") : std::nullopt;
  if (!op || node.arguments[0].kind != Argument::Kind::kTensor) return {};
  const bool commutes =
      name.overload_name == "Tensor" &&
      (node.is("mul") || (node.is("add") && node.arguments[2].constant.toScalar().equal(1)));
  if (commutes) return {{*op, 0}, {*op, 1}};
  return {{*op, 0}};
}

class InPlacePass {
 public:
  InPlacePass(Draft& draft, const std::vector<NodeId>& order, Rewrites& rewrites)
      : draft_(draft), order_(order), rewrites_(rewrites) {
    const GraphData& graph = draft.graph();
    const std::vector<Footprint> footprints = footprints_of(graph);
    memories_.resize(graph.writers.size());
    for (const NodeId id : order) {
      const NodeData& node = graph[id];
      for (const ValueId value : footprints[index(id)].saved) memory(value).saved = true;
      for (const ValueId value : node.inputs) {
        if (memory(value).uses.empty() || memory(value).uses.back() != draft.rank(id))
          memory(value).uses.push_back(draft.rank(id));
        memory(value).exposed |= node.has(Fact::kReadsOffsets);
        memory(value).special |= node.kind == NodeData::Kind::kFunction ||
                                 node.has(Fact::kSetsAutogradFlag) || node.is("set_data");
      }
      for (const ValueId value : node.outputs) {
        Memory& made = memory(value);
        // A custom op, which counts as random, may return a tensor that it keeps.
        made.special |= !graph[value].hooks.empty() || (node.random && !node.is_aten());
        // A view may conjugate or negate, which its type does not show.
        made.special |=
            graph[value].view_of &&
            (at::isComplexType(graph.base_of(value).type.dtype) || node.is("_neg_view"));
        made.has_views |=
            footprints[index(id)].gives_views || (graph[value].view_of && node.writes.empty());
        made.has_history |= graph[value].type.requires_grad;
      }
    }
    for (const ValueId output : graph.outputs)
      memory(output).returned = memory(output).exposed = true;
  }

  void run() {
    for (const NodeId id : order_) {
      if (draft_[id].is("copy_")) update_in_place(id);
    }
    for (const NodeId id : order_) {
      if (draft_.is_erased(id)) continue;
      for (const InPlaceForm& form : forms_of(draft_[id])) {
        if (fits(id, form) && is_dying(id, operand(id, form))) {
          rewrites_.attempt(id, [&] { rewrite(id, form); });
          break;
        }
      }
    }
  }

 private:
  struct Memory {
    /// The ranks of the nodes that read it.
    std::vector<size_t> uses;
    bool saved = false, returned = false, special = false, has_views = false, has_history = false;
    /// Whether it would show if a tensor over it were a view of something else.
    bool exposed = false;
  };

  /// A rewritten op's result goes on with the number, and so the uses, of the result that it
  /// replaced.
  Memory& memory(ValueId value) {
    const auto moved = numbers_.find(value);
    return memories_[moved != numbers_.end() ? moved->second : draft_[value].storage];
  }

  ValueId operand(NodeId id, const InPlaceForm& form) const {
    return draft_[id].arguments[form.target].values[0];
  }

  /// Whether the operand has the result's type, and no other overlaps it but in the very same way.
  bool fits(NodeId id, const InPlaceForm& form) {
    const NodeData& node = draft_[id];
    const ValueId target = operand(id, form);
    const TensorType& type = draft_[target].type;
    const bool elementwise = node.is_aten();
    // A complex product rounds otherwise with its operands swapped.
    if (form.target != 0 && at::isComplexType(type.dtype)) return false;
    const auto is_apart = [&](ValueId other) { return &memory(other) != &memory(target); };
    const auto agrees = [&](ValueId other) {
      // A wider operand would make the op compute in another type.
      return !elementwise || draft_[other].type.dtype == type.dtype ||
             draft_[other].type.dtype == at::kBool;
    };
    return !difference(type, draft_[node.results[0]].type) && is_dense(type) &&
           !type.strides.empty() == !type.sizes.empty() &&
           std::ranges::all_of(node.inputs, agrees) &&
           std::ranges::count_if(node.inputs, is_apart) +
                   (elementwise ? std::ranges::count(node.inputs, target) : 1) ==
               std::ssize(node.inputs);
  }

  bool is_dying(NodeId id, ValueId value) {
    const NodeData& node = draft_[id];
    const Memory& old = memory(value);
    const auto maker = draft_.graph().base_of(value).producer;
    if (!maker || old.saved || old.returned || old.special || old.uses.back() != draft_.rank(id) ||
        draft_[*maker].modes.inference != node.modes.inference) {
      return false;
    }
    // A checkpoint region would have to copy what it overwrites.
    if (draft_.graph().modes.grad && node.site.scope->activation_checkpointing()) return false;
    // Autograd forbids some writes to views, and a write leaves a history where there is one.
    const bool trained = draft_[node.results[0]].type.requires_grad;
    const Memory& result = memory(node.results[0]);
    if (result.exposed && old.has_views) return false;
    return old.has_history ? trained && !old.has_views : !(result.has_history && old.has_views);
  }

  ValueId rewrite(NodeId id, const InPlaceForm& form) {
    NodeData node = draft_[id];
    const ValueId result = node.results[0];
    node.op = form.op;
    std::swap(node.arguments[0], node.arguments[form.target]);
    const ValueId target = node.arguments[0].values[0];
    node.writes = {target};
    Draft::Batch batch = draft_.begin_batch(id);
    const ValueId made = draft_.emit(batch, std::move(node), TensorType(draft_[result].type), 0);
    draft_.rewire(result, made);
    draft_.erase(id);
    memory(result).has_views |= memory(target).has_views;
    numbers_[made] = draft_[result].storage;
    return made;
  }

  /// `state.copy_(f(g(state)))`, where nothing else reads `state` or the steps on the way.
  void update_in_place(NodeId copy) {
    constexpr size_t kMaxSteps = 16;
    const ValueId state = draft_[copy].inputs[0];
    const Memory& kept = memory(state);
    if (kept.saved || kept.special || kept.has_history || draft_[state].type.requires_grad ||
        draft_.graph().base_of(state).role == Role::kInput || kept.uses.size() < 2) {
      return;
    }
    const auto use = std::ranges::lower_bound(kept.uses, draft_.rank(copy));
    if (use == kept.uses.begin()) return;
    std::vector<std::pair<NodeId, InPlaceForm>> steps;
    ValueId value = state;
    for (NodeId id = order_[use[-1]]; id != copy;) {
      if (draft_.is_erased(id)) return;
      const std::vector<InPlaceForm> forms = forms_of(draft_[id]);
      const auto form = std::ranges::find_if(
          forms, [&](auto& f) { return operand(id, f) == value && fits(id, f); });
      if (form == forms.end() || steps.size() == kMaxSteps ||
          draft_[id].modes.inference != draft_[copy].modes.inference)
        return;
      steps.emplace_back(id, *form);
      value = draft_[id].results[0];
      if (draft_.uses(value) != 1 || draft_.is_output(value) || draft_[value].type.requires_grad ||
          memory(value).saved)
        return;
      id = draft_.readers(value)[0];
    }
    if (value != draft_[copy].inputs[1]) return;
    rewrites_.attempt(copy, [&] {
      for (const auto& [id, form] : steps) value = rewrite(id, form);
      draft_.rewire(draft_[copy].results[0], value);
      draft_.erase(copy);
      numbers_[value] = draft_[state].storage;
    });
  }

  Draft& draft_;
  const std::vector<NodeId>& order_;
  Rewrites& rewrites_;
  std::vector<Memory> memories_;
  std::unordered_map<ValueId, uint32_t> numbers_;
};

}  // namespace
}  // namespace detail

PassReport rewrite_in_place(GraphEditor& editor) {
  return detail::run_pass(editor, "in place", [](auto& draft, const auto& order, auto& rewrites) {
    detail::InPlacePass(draft, order, rewrites).run();
  });
}

}  // namespace blockgraph
