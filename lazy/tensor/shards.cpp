#include "blockgraph/lazy/tensor/shards.h"

namespace blockgraph::detail {
namespace {

/// The deleter by which an on-demand storage is known. Its context owns itself.
void leave_on_demand(void* /*context*/) {}

}  // namespace

OnDemand* OnDemand::of(const at::Storage& storage) {
  return storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().cast_context<OnDemand>(
      &leave_on_demand);
}

at::DataPtr OnDemand::data_ptr(void* data, at::Device device) {
  return {data, this, &leave_on_demand, device};
}

at::Tensor as_shard(const at::Tensor& parameter, const at::Tensor& rows,
                    std::optional<at::Device> device, std::optional<at::ScalarType> dtype) {
  const at::Tensor& like = shards_of(parameter)->leaves.begin()->second.tensor;
  return at::empty_strided(
             like.sizes(), like.strides(),
             at::device(device.value_or(like.device())).dtype(dtype.value_or(like.scalar_type())))
      .copy_(rows);
}

at::Tensor own_rows(const at::Tensor& parameter, const at::Tensor& whole,
                    std::optional<at::Device> device) {
  const ShardLayout& layout = shards_of(parameter)->layout;
  return as_shard(parameter, layout.rows_of(whole, layout.replica), device);
}

void give_rows(const at::Tensor& parameter, const at::Tensor& rows) {
  for (const auto& [key, leaf] : shards_of(parameter)->leaves)
    is_lazy(leaf.tensor) ? leaf.tensor.set_data(rows) : void(leaf.tensor.detach().copy_(rows));
  LazyState& state = *lazy_state(parameter);
  state.recipe.reset();
  state.absence = "is sharded over the replicas";
  poison(parameter.storage(), kSharded);
}

void follow_shard_device(std::span<const at::Tensor> tied) {
  const at::Device device = held_part_of(tied.front()).device();
  if (tied.front().device() == device) return;
  const at::Tensor moved = lazy_like(tied.front(), device);
  lazy_state(moved)->shards = lazy_state(tied.front())->shards;
  lazy_state(moved)->absence = lazy_state(tied.front())->absence;
  poison(moved.storage(), kSharded);
  for (const at::Tensor& parameter : tied) parameter.set_data(moved);
}

}  // namespace blockgraph::detail
