#pragma once

#include "blockgraph/lazy/passes/draft.h"
#include "blockgraph/lazy/passes/passes.h"

// What the passes share.
namespace blockgraph::detail {

/// One run of a pass, which offers its rewrites one by one.
class Rewrites {
 public:
  /// Makes the edits, which concern `node`, unless they are vetoed or have failed validation.
  bool attempt(NodeId node, c10::function_ref<void()> edits);

 private:
  friend PassReport run_pass(
      GraphEditor& editor, std::string name,
      c10::function_ref<void(Draft&, const std::vector<NodeId>&, Rewrites&)> pass);
  Rewrites(Draft& draft, const std::vector<bool>& banned) : draft_(draft), banned_(banned) {}

  Draft& draft_;
  const std::vector<bool>& banned_;
  PassReport report_;
  /// Each rewrite's node, and the mark before it.
  std::vector<std::pair<NodeId, size_t>> made_;
};

/// Runs `pass` on the nodes in order. If the result fails validation, finds the first rewrite that
/// is to blame, and runs it again without that.
PassReport run_pass(GraphEditor& editor, std::string name,
                    c10::function_ref<void(Draft&, const std::vector<NodeId>&, Rewrites&)> pass);

/// Whether any node writes to the value's memory, as of the last `refresh`.
inline bool is_written(const Draft& draft, ValueId value) {
  return !draft.graph().writers[draft[value].storage].empty();
}

/// By storage: whether an output of the graph lies in it.
std::vector<bool> returned_storages(const GraphData& graph);

/// Whether the op gives a tensor another shape or other memory in place, as `t_` does.
inline bool reshapes_in_place(const NodeData& node) {
  return node.op && (node.op->hasTag(at::Tag::inplace_view) || node.is("set_data"));
}

/// The overload of `name` whose first arguments are those of `op`, with `more` after them.
std::optional<c10::OperatorHandle> find_variant(const c10::OperatorHandle& op,
                                                const std::string& name, size_t more = 0);

}  // namespace blockgraph::detail
