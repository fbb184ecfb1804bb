#include "blockgraph/blocks/replicas.h"

#include <c10/util/hash.h>

#include "blockgraph/lazy/pipeline/collectives.h"
#include "blockgraph/lazy/tensor/shards.h"
#include "blockgraph/lazy/tensor/storage.h"

namespace blockgraph::detail {
namespace {

/// Calls `visit` for each tensor outside the graph that a stage of this process reads.
void for_each_source(const PipelineStep& step,
                     c10::function_ref<void(const ValueData&, bool written)> visit) {
  for (const StagedGraph* staged : step.plans()) {
    for (int stage = 0; stage < step.stages(); ++stage) {
      if (!step.is_local(stage)) continue;
      const Plan& plan = staged->stages()[stage].plan;
      for (size_t i = 0; i < plan.sources().size(); ++i) {
        const ValueData& value = staged->graph()[plan.sources()[i]];
        if (!value.producer && value.role != Role::kInput && !value.source.temporary)
          visit(value, plan.writes(i));
      }
    }
  }
}

}  // namespace

uint64_t Replicas::plan(const Holdings& holdings, PipelineStep& step) {
  copies_.clear();
  step.replicated_parameters.clear();
  uint64_t digest = 0;
  std::unordered_set<const at::TensorImpl*> seen;
  const auto add = [&](const at::Tensor& tensor, std::string_view name) {
    if (is_lazy(tensor) || !has_lazy_form(tensor) ||
        !seen.insert(tensor.unsafeGetTensorImpl()).second)
      return;
    if (tensor.is_leaf()) copies_.push_back(tensor);
    if (tensor.requires_grad()) step.replicated_parameters.push_back(tensor);
    digest = c10::get_hash(digest, name, tensor.sizes(), tensor.strides(), tensor.scalar_type(),
                           tensor.requires_grad());
  };
  for (const Block& block : holdings.part().tensors()) add(block.origin().tensor, block.path());
  for_each_source(step, [&](const ValueData& value, bool /*written*/) {
    if (value.role == Role::kConstant && value.source.get().requires_grad())
      add(value.source.get(), "");
  });
  return digest;
}

void Replicas::start() {
  if (!std::exchange(has_started_, true)) broadcast(link_, copies_);
}

void Replicas::conclude(const PipelineStep& step, std::span<at::Tensor* const> results) {
  std::unordered_set<const at::StorageImpl*> written;
  for_each_source(step, [&](const ValueData& value, bool is_written) {
    if (is_written) written.insert(storage_of(value.source.get()));
  });
  // One message has a flag for each of the model's tensors, and then the results.
  std::vector<at::Tensor> parts{at::empty({std::ssize(copies_)}, at::kDouble)};
  for (size_t i = 0; i < copies_.size(); ++i)
    parts[0].mutable_data_ptr<double>()[i] = written.contains(storage_of(copies_[i])) ? 1 : 0;
  for (const at::Tensor* result : results)
    parts.push_back(result->cpu().to(at::kDouble).reshape({-1}));
  const at::Tensor sums = at::cat(parts);
  all_reduce(link_, sums);
  int64_t offset = std::ssize(copies_);
  for (at::Tensor* result : results) {
    *result = sums.narrow(0, offset, result->numel())
                  .view(result->sizes())
                  .to(result->options(), /*non_blocking=*/false, /*copy=*/true);
    offset += result->numel();
  }
  std::vector<at::Tensor> changed;
  for (size_t i = 0; i < copies_.size(); ++i) {
    if (sums.const_data_ptr<double>()[i] > 0) changed.push_back(copies_[i]);
  }
  broadcast(link_, changed);
}

}  // namespace blockgraph::detail
