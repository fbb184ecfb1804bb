#include "blockgraph/blocks/traced.h"
#include "blockgraph/lazy/draw/activations/activations.h"
#include "blockgraph/lazy/graph/queries.h"
#include "blockgraph/lazy/program/runner.h"
#include "blockgraph/scope/text.h"

namespace blockgraph {

std::vector<std::filesystem::path> TracedGraph::draw_activations_of(
    const detail::Invocation& call, const std::filesystem::path& file,
    const ActivationOptions& options) const {
  if (is_lazy_mode()) detail::fail("draw_activations: this thread is tracing. Call it afterwards.");
  const auto current = traced_->again(call, "draw_activations");
  const Graph& graph = current->graph();
  for (const std::string& path : options.blocks) {
    if (!nodes_in(graph, path).empty()) continue;
    traced_->root()[path];  // Throws with the nearest path.
    detail::fail("draw_activations: no op ran in {}. The summary lists the blocks that ran.", path);
  }
  detail::ActivationPictures pictures(graph, file, options);
  const detail::Runner runner(graph);
  const std::vector<at::Tensor> inputs = runner.for_rehearsal(call.arguments.tensors);
  if (pictures.is_batch_empty()) return {};

  pictures.see_inputs(inputs);
  runner.replay().rehearse(
      inputs, [&](NodeId node, std::span<const at::Tensor> operands, detail::RunNode run) {
        pictures.see(node, operands, run());
      });
  return pictures.write();
}

}  // namespace blockgraph
