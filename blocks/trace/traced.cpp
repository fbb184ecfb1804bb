#include "blockgraph/blocks/traced.h"

#include "blockgraph/lazy/graph/block_calls.h"
#include "blockgraph/lazy/graph/queries.h"
#include "blockgraph/lazy/passes/draft.h"
#include "blockgraph/scope/text.h"

namespace blockgraph {

using detail::GraphAccess;

namespace {

/// Adds the block's outputs as they leave it: after its own writes to them, and before later ones.
void tap_block(GraphEditor& editor, const Graph& graph, const std::string& path) {
  const detail::GraphData& data = GraphAccess::data(graph);
  std::vector<detail::BlockCall> calls = detail::block_calls(data);
  std::erase_if(calls, [&](const detail::BlockCall& call) { return call.scope->path() != path; });
  auto call = calls.begin();
  for (const Value& value : outputs_of(graph, path)) {
    while (call->end <= detail::index(*value.producer())) ++call;
    const std::vector<NodeId>& writers = data.writers[data[value.id()].storage];
    if (!writers.empty() && detail::index(writers.back()) >= call->end) {
      detail::add_copy_as_output(editor, graph.node(NodeId(call->end)), value);
    } else {
      detail::Draft::of(editor).add_output(value.id());
    }
  }
}

}  // namespace

detail::TracedFunction::Pointer TracedGraph::edited(std::function<void(GraphEditor&)> edit) const {
  return traced_->edited([edit = std::move(edit)](const Graph& graph) {
    GraphEditor editor(graph);
    edit(editor);
    return editor.finish().graph;
  });
}

detail::TracedFunction::Pointer TracedGraph::tapped(std::vector<Tap> taps) const {
  for (const Tap& tap : taps) {
    if (const auto* path = std::get_if<std::string>(&tap)) {
      if (nodes_in(graph(), *path).empty())
        traced_->root()[*path];  // Throws with the nearest path.
    } else {
      GraphAccess::own(GraphAccess::data(graph()), std::get<Value>(tap), "with_outputs");
    }
  }
  const auto rewrite = [taps = std::move(taps), requested = graph()](const Graph& graph) {
    GraphEditor editor(graph);
    for (const Tap& tap : taps) {
      if (const auto* path = std::get_if<std::string>(&tap)) {
        tap_block(editor, graph, *path);
      } else if (&GraphAccess::data(requested) == &GraphAccess::data(graph) ||
                 detail::has_same_ops(GraphAccess::data(requested), GraphAccess::data(graph))) {
        editor.add_output(graph.value(std::get<Value>(tap).id()));
      } else {
        detail::fail(
            "traced: this call takes other ops than the traced one, so it has no {}. Trace in this "
            "mode, or tap a block.",
            GraphAccess::data(requested).describe(std::get<Value>(tap).id()));
      }
    }
    return editor.finish().graph;
  };
  return traced_->edited(rewrite);
}

}  // namespace blockgraph
