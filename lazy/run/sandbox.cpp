#include "blockgraph/lazy/run/sandbox.h"

#include <unordered_map>

#include "blockgraph/lazy/tensor/history.h"
#include "blockgraph/lazy/tensor/storage.h"

namespace blockgraph::detail {

std::vector<at::Tensor> run_in_sandbox(const GraphData& graph, const Plan& plan,
                                       std::vector<at::Tensor> sources, const Around& around) {
  const ModesGuard modes(graph.modes);
  std::unordered_map<const at::StorageImpl*, at::Storage> copies;
  for (size_t i = 0; i < sources.size(); ++i) {
    if (!plan.writes(i)) continue;
    at::Storage& copy = copies[sources[i].storage().unsafeGetStorageImpl()];
    if (!copy) copy = copy_of(sources[i].storage());
  }
  for (at::Tensor& source : sources) {
    if (!source.has_storage()) continue;
    const auto copy = copies.find(source.storage().unsafeGetStorageImpl());
    if (copy == copies.end()) continue;
    source = with_grad_like(over_storage(source, copy->second), GradFlags::of(source));
  }
  return plan.run(std::move(sources), around);
}

}  // namespace blockgraph::detail
