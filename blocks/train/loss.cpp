#include "blockgraph/blocks/loss.h"

#include "blockgraph/lazy/graph/tensor_type.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {

void require_well_formed(const Loss& loss) {
  for (const auto& [name, tensor] :
       {std::pair("sum", &loss.sum), std::pair("count", &loss.count)}) {
    if (tensor->defined() && tensor->dim() == 0) continue;
    fail("pipeline: the {} of a bg::Loss must be a scalar tensor, but it is {}. Set it to a sum().",
         name, tensor->defined() ? TensorType::of(*tensor).to_string() : "undefined");
  }
  if (loss.count.requires_grad())
    fail(
        "pipeline: the count of a bg::Loss requires grad, but a step treats it as a constant. "
        "Detach it.");
  for (const auto& [name, metric] : loss.metrics) {
    if (!metric.defined() || metric.is_complex())
      fail("pipeline: the metric {:?} is undefined or complex. Give it a tensor of real numbers.",
           name);
  }
}

}  // namespace blockgraph::detail
