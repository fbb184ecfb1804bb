// The passes that remove nodes.

#include <c10/util/hash.h>

#include <bit>
#include <ranges>

#include "blockgraph/lazy/graph/type_checks.h"
#include "blockgraph/lazy/passes/rewriting.h"
#include "blockgraph/lazy/run/plan.h"
#include "blockgraph/lazy/run/sandbox.h"

namespace blockgraph {
namespace detail {
namespace {

/// By type and bits: 1, 1.0 and true differ, and so do the two zeros.
bool same_constant(const c10::IValue& a, const c10::IValue& b) {
  if (a.tagKind() != b.tagKind()) return false;
  if (a.isDouble())
    return std::bit_cast<uint64_t>(a.toDouble()) == std::bit_cast<uint64_t>(b.toDouble());
  if (a.isList()) return std::ranges::equal(a.toListRef(), b.toListRef(), same_constant);
  if (a.isTensor()) return a.toTensor().is_same(b.toTensor());
  return (a.isNone() || a.isInt() || a.isBool() || a.isString() || a.isDevice()) && a == b;
}

size_t hash_constant(const c10::IValue& value) {
  if (value.isInt()) return value.toInt();
  if (value.isDouble()) return std::bit_cast<uint64_t>(value.toDouble());
  size_t hash = 0;
  if (value.isList()) {
    for (const c10::IValue& item : value.toListRef())
      hash = c10::hash_combine(hash, hash_constant(item));
  }
  return hash;
}

bool same_call(const NodeData& a, const NodeData& b) {
  return a.op == b.op && a.modes == b.modes &&
         std::ranges::equal(a.arguments, b.arguments, [](const Argument& x, const Argument& y) {
           return x.kind == y.kind && x.values == y.values && same_constant(x.constant, y.constant);
         });
}

/// Whether one tensor may serve for it and for others, in this call or in several.
bool can_share(const Draft& draft, ValueId value, const std::vector<bool>& returned) {
  const auto gives_history = [&](NodeId reader) {
    return draft[reader].kind == NodeData::Kind::kFunction || draft[reader].is("retain_grad");
  };
  return !is_written(draft, value) && !returned[draft[value].storage] &&
         draft[value].hooks.empty() && std::ranges::none_of(draft.readers(value), gives_history);
}

bool is_plain_op(const Draft& draft, NodeId node, const std::vector<bool>& returned) {
  return draft[node].kind == NodeData::Kind::kOp && draft.is_pure(node) &&
         std::ranges::all_of(draft[node].outputs,
                             [&](ValueId id) { return can_share(draft, id, returned); });
}

void merge_equal_calls(Draft& draft, const std::vector<NodeId>& order, Rewrites& rewrites) {
  const std::vector<bool> returned = returned_storages(draft.graph());
  // For each storage, how many writes it has had so far.
  std::vector<size_t> versions(returned.size());
  std::unordered_multimap<size_t, std::pair<NodeId, size_t>> earlier;
  for (const NodeId id : order) {
    const NodeData& node = draft[id];
    for (const ValueId value : node.writes) ++versions[draft[value].storage];
    if (!is_plain_op(draft, id, returned)) continue;
    size_t version = 0;
    size_t hash = std::hash<c10::OperatorHandle>()(*node.op);
    for (const ValueId input : node.inputs) {
      version += versions[draft[input].storage];
      hash = c10::hash_combine(hash, index(input));
    }
    for (const Argument& argument : node.arguments)
      hash = c10::hash_combine(hash, hash_constant(argument.constant));
    hash = c10::hash_combine(hash, version);
    const auto [first, last] = earlier.equal_range(hash);
    const auto proxy = std::find_if(first, last, [&](const auto& entry) {
      return entry.second.second == version && same_call(draft[entry.second.first], node);
    });
    if (proxy == last) {
      earlier.emplace(hash, std::pair(id, version));
      continue;
    }
    rewrites.attempt(id, [&] {
      for (size_t i = 0; i < node.outputs.size(); ++i)
        draft.rewire(node.outputs[i], draft[proxy->second.first].outputs[i]);
      draft.erase(id);
    });
  }
}

void fold(Draft& draft, const std::vector<NodeId>& order, Rewrites& rewrites) {
  constexpr int64_t kMostBytes = int64_t{64} << 20;
  const std::vector<bool> returned = returned_storages(draft.graph());
  const auto is_literal = [&](ValueId id) {
    const ValueData& value = draft[id];
    return value.source.literal && !value.type.requires_grad && !is_written(draft, id);
  };
  for (const NodeId id : order) {
    const auto is_small = [&](ValueId value) {
      return draft[value].view_of || bytes_of(draft[value].type) <= kMostBytes;
    };
    if (!std::ranges::all_of(draft[id].inputs, is_literal) || !is_plain_op(draft, id, returned) ||
        !std::ranges::all_of(draft[id].outputs, is_small)) {
      continue;
    }
    rewrites.attempt(id, [&] {
      const std::vector outputs(draft[id].outputs.begin(), draft[id].outputs.end());
      const Plan plan(draft.graph(), {&id, 1}, outputs);
      std::vector<at::Tensor> sources;
      for (const ValueId source : plan.sources()) sources.push_back(draft[source].source.kept);
      const std::vector<at::Tensor> results =
          Sandbox().run(draft.graph(), plan, std::move(sources));
      for (size_t i = 0; i < outputs.size(); ++i) {
        // A view of a weight is still that weight.
        const ValueData base = draft.graph().base_of(outputs[i]);
        draft.rewire(outputs[i], base.producer
                                     ? draft.add_constant(results[i])
                                     : draft.add_constant(results[i], base.name, base.role));
      }
      draft.erase(id);
    });
  }
}

}  // namespace
}  // namespace detail

PassReport eliminate_dead_code(GraphEditor& editor) {
  using detail::Draft;
  return detail::run_pass(
      editor, "dead code", [](Draft& draft, const auto& order, detail::Rewrites& rewrites) {
        const auto is_used = [&](ValueId value) { return draft.uses(value) > 0; };
        for (const NodeId node : std::views::reverse(order)) {
          if (draft.is_pure(node) && std::ranges::none_of(draft[node].outputs, is_used))
            rewrites.attempt(node, [&] { draft.erase(node); });
        }
      });
}

PassReport eliminate_common_subexpressions(GraphEditor& editor) {
  return detail::run_pass(editor, "common sub-expressions", detail::merge_equal_calls);
}

PassReport fold_constants(GraphEditor& editor) {
  return detail::run_pass(editor, "constant folding", detail::fold);
}

}  // namespace blockgraph
