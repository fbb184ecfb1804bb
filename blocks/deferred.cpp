#include "blockgraph/blocks/deferred.h"

#include "blockgraph/blocks/part_access.h"
#include "blockgraph/blocks/recurrent_weights.h"
#include "blockgraph/lazy/defer/recipe.h"
#include "blockgraph/lazy/tensor/shards.h"
#include "blockgraph/lazy/trace/construction.h"
#include "blockgraph/scope/text.h"

namespace blockgraph {

void detail::run_deferred(const std::function<const torch::nn::Module*()>& construct) {
  record_construction([&]() -> const void* { return construct(); });
}

void materialize(const Part& part, const MaterializeOptions& options) {
  if (is_lazy_mode()) detail::fail("materialize: this thread is tracing. Call it before or after.");
  const void* whole =
      PartAccess::is_stage(part) ? nullptr : PartAccess::block(part).origin().module.get();
  PartAccess::note_ties(part);
  const std::vector<at::Tensor> tensors = PartAccess::all_tensors(part);
  for (const at::Tensor& tensor : tensors) {
    if (detail::shards_of(tensor) == nullptr || !is_lazy(detail::held_part_of(tensor))) continue;
    const at::NoGradGuard no_grad;
    detail::give_rows(tensor,
                      detail::own_rows(tensor, detail::values_of_deferred(tensor), options.device));
  }
  detail::fill_deferred(tensors, whole, options.device);
  if (options.device) detail::flatten_recurrent_weights(PartAccess::block(part));
}

}  // namespace blockgraph
