#include "blockgraph/blocks/traced.h"

#include "blockgraph/lazy/graph/graph_data.h"
#include "blockgraph/lazy/graph/queries.h"
#include "blockgraph/scope/text.h"

namespace blockgraph {

using detail::GraphAccess;

std::shared_ptr<detail::TraceCache> TracedGraph::edited(
    std::function<void(GraphEditor&)> edit) const {
  return std::make_shared<detail::TraceCache>(*cache_,
                                              [edit = std::move(edit)](const Graph& graph) {
                                                GraphEditor editor(graph);
                                                edit(editor);
                                                return editor.finish().graph;
                                              });
}

std::shared_ptr<detail::TraceCache> TracedGraph::tapped(std::vector<Tap> taps) const {
  for (const Tap& tap : taps) {
    if (const auto* path = std::get_if<std::string>(&tap)) {
      if (nodes_in(graph(), *path).empty()) cache_->root()[*path];  // Throws with the nearest path.
    } else {
      GraphAccess::own(GraphAccess::data(graph()), std::get<Value>(tap), "with_outputs");
    }
  }
  const auto rewrite = [taps = std::move(taps), stated = graph()](const Graph& graph) {
    GraphEditor editor(graph);
    for (const Tap& tap : taps) {
      if (const auto* path = std::get_if<std::string>(&tap)) {
        for (const Value& value : outputs_of(graph, *path)) editor.add_output(value);
      } else if (&GraphAccess::data(stated) == &GraphAccess::data(graph) ||
                 detail::has_same_ops(GraphAccess::data(stated), GraphAccess::data(graph))) {
        editor.add_output(graph.value(std::get<Value>(tap).id()));
      } else {
        detail::fail(
            "replay: this call takes other ops than the traced one, so it has no {}. Trace in this "
            "mode, or tap a block.",
            GraphAccess::data(stated).describe(std::get<Value>(tap).id()));
      }
    }
    return editor.finish().graph;
  };
  return std::make_shared<detail::TraceCache>(*cache_, rewrite);
}

}  // namespace blockgraph
