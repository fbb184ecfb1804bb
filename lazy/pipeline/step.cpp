#include "blockgraph/lazy/pipeline/step.h"

#include <c10/util/hash.h>

#include "blockgraph/lazy/tensor/storage.h"

namespace blockgraph::detail {

uint64_t stream_seed(uint64_t seed, int replica, const Action& action) {
  // Streams that are near in (stage, micro-batch) must be far apart in the seed's low word.
  return c10::twang_mix64(
      seed ^ c10::twang_mix64((uint64_t(replica) << 49) + (uint64_t(action.stage) << 33) +
                              2 * uint64_t(action.micro_batch) + action.backward));
}

std::vector<const StagedGraph*> PipelineStep::plans() const {
  std::vector<const StagedGraph*> plans;
  for (const MicroBatch& batch : batches) {
    if (plans.empty() || plans.back() != batch.staged.get()) plans.push_back(batch.staged.get());
  }
  return plans;
}

at::Tensor PipelineStep::bring(const at::Tensor& tensor, int stage) const {
  return devices.empty() ? tensor : on_device(tensor, devices[stage]);
}

void PipelineStep::time(const Timeline::Event& event, c10::function_ref<void()> work) const {
  if (timekeeper == nullptr) return work();
  timekeeper->time(event, batches[event.micro_batch].staged->stages()[event.stage].device, work);
}

}  // namespace blockgraph::detail
