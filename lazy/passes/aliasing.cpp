#include "blockgraph/lazy/passes/aliasing.h"

#include <unordered_set>

#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

/// The uses of some values that share memory.
struct Accesses {
  std::vector<NodeId> reads, writes;
  bool returned = false;
};

/// Through `top` and its views, but for `except` and its views. The readers of `except` that
/// `stays` count all the same; those of `top` do not.
Accesses accesses_through(const Draft& draft, ValueId top, ValueId except,
                          c10::function_ref<bool(NodeId)> stays) {
  Accesses found;
  std::unordered_set<ValueId> seen{top};
  for (std::vector<ValueId> open{top}; !open.empty();) {
    const ValueId value = open.back();
    open.pop_back();
    found.returned |= value != except && draft.is_output(value);
    for (const NodeId reader : draft.readers(value)) {
      if (value == except ? !stays(reader) : except == kNoValue && value == top && stays(reader))
        continue;
      const NodeData& node = draft[reader];
      found.reads.push_back(reader);
      if (std::ranges::count(node.writes, value) > 0) found.writes.push_back(reader);
      for (const ValueId output : node.outputs) {
        if (draft.alias_of(output) == value && seen.insert(output).second) open.push_back(output);
      }
    }
  }
  return found;
}

ValueId root_of(const Draft& draft, ValueId value) {
  for (size_t steps = 0; draft.alias_of(value) && steps < draft.graph().values.size(); ++steps)
    value = *draft.alias_of(value);
  return value;
}

bool is_after_making(const Draft& draft, NodeId node, ValueId value) {
  return !draft[value].producer || draft.is_before(*draft[value].producer, node);
}

bool never(NodeId /*node*/) { return false; }

}  // namespace

void check_replacement(const Draft& draft, ValueId old, ValueId replacement,
                       uint32_t except_batch) {
  const auto stays = [&](NodeId node) { return draft.batch_of(node) == except_batch; };
  const Accesses moved = accesses_through(draft, old, kNoValue, stays);
  const Accesses left = accesses_through(draft, root_of(draft, old), old, stays);
  const Accesses joined = accesses_through(draft, root_of(draft, replacement), old, stays);
  const auto refuse = [&](NodeId writer, ValueId value) {
    fail(
        "replace: {} writes in place to the memory of {}, and other readers than before would see "
        "that. Replace the write with an op that returns a new tensor first, or add a clone.",
        draft.graph().describe(writer), draft.graph().describe(value));
  };
  for (const NodeId writer : left.writes) {
    if (is_after_making(draft, writer, old)) refuse(writer, old);
  }
  for (const NodeId writer : joined.writes) {
    if (is_after_making(draft, writer, replacement) && writer != draft[old].producer)
      refuse(writer, replacement);
  }
  for (const NodeId reader : moved.reads) {
    if (draft[reader].has(Fact::kReadsOffsets) &&
        draft[old].storage_offset != draft[replacement].storage_offset)
      fail("replace: {} addresses the memory of {}, and the replacement lies at another offset.",
           draft.graph().describe(reader), draft.graph().describe(old));
  }
  if (moved.writes.empty()) return;
  const NodeId first =
      std::ranges::min(moved.writes, [&](NodeId a, NodeId b) { return draft.is_before(a, b); });
  const auto is_seen = [&](const Accesses& others, ValueId value) {
    return others.returned || !draft[root_of(draft, value)].producer ||
           std::ranges::any_of(others.reads,
                               [&](NodeId read) { return !draft.is_before(read, first); });
  };
  if (is_seen(left, old)) refuse(first, old);
  if (is_seen(joined, replacement)) refuse(first, replacement);
}

bool is_overwritten(const Draft& draft, ValueId value) {
  const Accesses all = accesses_through(draft, root_of(draft, value), kNoValue, never);
  return std::ranges::any_of(all.writes,
                             [&](NodeId node) { return is_after_making(draft, node, value); });
}

}  // namespace blockgraph::detail
