#include "blockgraph/blocks/deferred.h"

#include "blockgraph/blocks/part_access.h"
#include "blockgraph/blocks/recurrent_weights.h"
#include "blockgraph/lazy/defer/recipe.h"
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
  detail::fill_deferred(PartAccess::all_tensors(part), whole, options.device);
  if (options.device) detail::flatten_recurrent_weights(PartAccess::block(part));
}

}  // namespace blockgraph
