#include "blockgraph/lazy/trace/model_tensors.h"

#include "blockgraph/lazy/tensor/lazy_storage.h"

namespace blockgraph::detail {

at::Tensor ModelTensor::build(const at::Tensor& original, const Modes& modes) const {
  const ScopeGuard in_scope(scope);
  // The first use may be one without grad, and later ones need the history.
  const ModesGuard in_modes(modes);
  at::Tensor made = builder(original);
  TORCH_CHECK(made.defined(), "the lazy origin builder of ", name,
              " returned an undefined tensor.");
  const bool placeholder = is_lazy(made) && lazy_state(made)->session == 0 &&
                           made.sizes().equals(original.sizes()) &&
                           made.dtype() == original.dtype();
  return placeholder ? original : made;
}

}  // namespace blockgraph::detail
