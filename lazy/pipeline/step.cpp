#include "blockgraph/lazy/pipeline/step.h"

#include "blockgraph/lazy/graph/type_checks.h"

namespace blockgraph::detail {

at::Tensor PipelineStep::bring(const at::Tensor& tensor, int stage) const {
  if (devices.empty() || !tensor.defined() || tensor.device() == devices[stage] ||
      tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
    return tensor;
  }
  const at::NoGradGuard no_grad;
  at::Tensor moved;
  if (!tensor.has_storage() || tensor.is_non_overlapping_and_dense()) {
    moved = tensor.to(devices[stage]);
  } else {
    const int64_t extent = extent_of(TensorType::of(tensor)) / tensor.element_size();
    const at::Tensor span = tensor.as_strided({extent}, {1}).to(devices[stage]);
    moved = span.as_strided(tensor.sizes(), tensor.strides()).variable_data();
  }
  return moved.set_requires_grad(tensor.requires_grad());
}

void PipelineStep::time(const Timeline::Event& event, c10::function_ref<void()> work) const {
  if (timekeeper == nullptr) return work();
  timekeeper->time(event, batches[event.micro_batch].staged->stages()[event.stage].device, work);
}

}  // namespace blockgraph::detail
