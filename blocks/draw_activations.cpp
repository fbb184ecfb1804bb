#include "blockgraph/blocks/trace.h"
#include "blockgraph/blocks/traced.h"
#include "blockgraph/lazy/draw/activations.h"
#include "blockgraph/lazy/graph/queries.h"
#include "blockgraph/scope/text.h"

namespace blockgraph {

std::vector<std::filesystem::path> TracedGraph::draw_activations_of(
    const detail::Invocation& call, const std::filesystem::path& file,
    const ActivationOptions& options) const {
  if (is_lazy_mode()) detail::fail("draw_activations: this thread is tracing. Call it afterwards.");
  for (const std::string& path : options.blocks) {
    if (!nodes_in(graph(), path).empty()) continue;
    cache_->root()[path];  // Throws with the nearest path.
    detail::fail("draw_activations: no op ran in {}. The summary lists the blocks that ran.", path);
  }
  detail::ActivationPictures pictures(graph(), file, options);

  const detail::Trace& trace = cache_->stated();
  if (const auto mismatch = trace.check(call); mismatch && !mismatch->incidental)
    throw Error(mismatch->text);
  const detail::Region* changed = trace.captured().members.find_change();
  if ((changed != nullptr && !changed->gradient) ||
      (trace.captured().changed_state && trace.check_model())) {
    detail::fail(
        "draw_activations: the model's members have changed since the trace, and forward may "
        "depend on them. Trace again.");
  }
  const detail::Runner& runner = cache_->runner();
  runner.require_data(call.arguments.tensors);
  if (pictures.is_batch_empty()) return {};

  const std::vector<at::Tensor> inputs =
      detail::conform_inputs(detail::GraphAccess::data(graph()), call.arguments.tensors);
  pictures.see_inputs(inputs);
  runner.replay().rehearse(
      inputs, [&](NodeId node, std::span<const at::Tensor> operands, detail::RunNode run) {
        pictures.see(node, operands, run());
      });
  return pictures.write();
}

}  // namespace blockgraph
