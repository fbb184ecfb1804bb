#include "blockgraph/lazy/run/sandbox.h"

#include "blockgraph/lazy/tensor/lazy_storage.h"
#include "blockgraph/lazy/tensor/storage.h"

namespace blockgraph::detail {

// A tensor without a plain storage, such as a sparse one, is copied by itself.
const void* Sandbox::memory_of(const at::Tensor& tensor) {
  if (has_lazy_form(tensor)) return storage_of(tensor);
  return tensor.unsafeGetTensorImpl();
}

void Sandbox::protect(const at::Tensor& tensor, at::Device device) {
  if (copies_.contains(memory_of(tensor))) return;
  copies_[memory_of(tensor)] = has_lazy_form(tensor)
                                   ? over_storage(tensor, copy_of(tensor.storage(), device))
                                   : tensor.detach().clone();
}

at::Tensor Sandbox::stand_in(const at::Tensor& tensor) const {
  const auto copy = copies_.find(memory_of(tensor));
  if (copy == copies_.end() || !copy->second.defined()) return tensor;
  if (!has_lazy_form(tensor)) return copy->second;
  return with_grad_like(over_storage(tensor, copy->second.storage()), GradFlags::of(tensor));
}

std::vector<at::Tensor> Sandbox::run(const GraphData& graph, const Plan& plan,
                                     std::vector<at::Tensor> sources, const Around& around) {
  const ModesGuard modes(graph.modes);
  for (size_t i = 0; i < sources.size(); ++i) {
    if (plan.writes(i)) protect(sources[i], sources[i].device());
  }
  for (at::Tensor& source : sources) source = stand_in(source);
  return plan.run(std::move(sources), around);
}

}  // namespace blockgraph::detail
