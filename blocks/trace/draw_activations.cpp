#include "blockgraph/blocks/trace/trace.h"
#include "blockgraph/blocks/traced.h"
#include "blockgraph/lazy/draw/activations/activations.h"
#include "blockgraph/lazy/graph/queries.h"
#include "blockgraph/lazy/run/plan.h"
#include "blockgraph/scope/text.h"

namespace blockgraph {

std::vector<std::filesystem::path> TracedGraph::draw_activations_of(
    const detail::Invocation& call, const std::filesystem::path& file,
    const ActivationOptions& options) const {
  if (is_lazy_mode()) detail::fail("draw_activations: this thread is tracing. Call it afterwards.");
  if (auto fixed = cache_->at(call))
    return TracedGraph(std::move(fixed)).draw_activations_of(call, file, options);
  for (const std::string& path : options.blocks) {
    if (!nodes_in(graph(), path).empty()) continue;
    cache_->root()[path];  // Throws with the nearest path.
    detail::fail("draw_activations: no op ran in {}. The summary lists the blocks that ran.", path);
  }
  detail::ActivationPictures pictures(graph(), file, options);

  if (const auto module = detail::allow_tolerable(cache_->requested().check(call))) {
    detail::fail(
        "draw_activations: a member of {} has changed since the trace, and forward may depend on "
        "it. Trace again.",
        *module);
  }
  const detail::Runner& runner = cache_->runner();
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
