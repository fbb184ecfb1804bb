#include "blockgraph/blocks/weights/loading.h"

#include <ATen/ops/allclose.h>
#include <ATen/ops/empty_strided.h>

#include <unordered_set>

#include "blockgraph/blocks/part_access.h"
#include "blockgraph/blocks/recurrent_weights.h"
#include "blockgraph/blocks/tree.h"
#include "blockgraph/blocks/weights/weight_matching.h"
#include "blockgraph/lazy/defer/recipe.h"
#include "blockgraph/lazy/tensor/shards.h"
#include "blockgraph/scope/logger.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

at::Tensor read(const Checkpoint& checkpoint, const StoredWeight& weight, at::ScalarType dtype) {
  const at::Tensor data =
      weight.reparametrization
          ? compute_weight(*weight.reparametrization, checkpoint, dtype, weight.output_axis)
          : checkpoint.read(*weight.stored);
  return weight.transpose ? data.t() : data;
}

void require_same_values(const Checkpoint& checkpoint, const Load& load, const at::Tensor& data) {
  const auto bytes_in_model = [&](const at::Tensor& stored) {
    return stored.to(load.target.scalar_type()).contiguous().view({-1}).view(at::kByte);
  };
  for (const StoredWeight& other : load.tied) {
    const at::Tensor others = read(checkpoint, other, load.target.scalar_type());
    if (bytes_in_model(others).equal(bytes_in_model(data))) continue;
    fail(
        "load_weights: {} and {} are tied in the model, which is unchanged, but have different "
        "values in the checkpoint. Untie them, or skip the one that is not wanted in map_key.",
        load.source.stored->key, other.stored->key);
  }
}

/// `stored` in the layout of `target`.
at::Tensor conform(const at::Tensor& stored, const at::Tensor& target, at::Device device) {
  if (stored.strides() == target.strides() && stored.dtype() == target.dtype() &&
      stored.device() == device)
    return stored;
  return at::empty_strided(target.sizes(), target.strides(), target.options().device(device))
      .copy_(stored);
}

/// The first of each row that an expanded `layout` repeats, since copy_ refuses to write those.
at::Tensor without_repeats(at::Tensor tensor, const at::Tensor& layout) {
  for (int64_t dim = 0; layout.has_storage() && dim < layout.dim(); ++dim) {
    if (layout.stride(dim) == 0 && layout.size(dim) > 1) tensor = tensor.narrow(dim, 0, 1);
  }
  return tensor;
}

void require_room(const Load& load, const at::Tensor& data) {
  const at::Tensor once = without_repeats(data, load.target);
  if (once.is_same(data)) return;
  if (at::allclose(once.expand_as(data), data, 0, 0, /*equal_nan=*/true)) return;
  fail(
      "load_weights: {} has rows that differ, but the model's tensor is expanded and holds them "
      "once. Register a clone of it. The model is unchanged.",
      load.source.stored->key);
}

/// Returns the data for a tensor, or for a sharded one its shard on `device`.
at::Tensor read_checked(const Checkpoint& checkpoint, const Load& load,
                        std::optional<at::Device> device) {
  const bool is_sharded = shards_of(load.target) != nullptr;
  if (is_sharded && !load.source.transpose && !load.source.reparametrization && load.tied.empty())
    return read_own_rows(load.target, checkpoint, *load.source.stored, device);
  const at::Tensor data = read(checkpoint, load.source, load.target.scalar_type());
  require_same_values(checkpoint, load, data);
  require_room(load, data);
  return is_sharded ? own_rows(load.target, data, device) : data;
}

/// No checkpoint has a mask that a constructor left in a plain member.
void add_unregistered_tensors(const Part& part, std::vector<at::Tensor>& tensors) {
  const auto storage = [](const at::Tensor& lazy) { return lazy.storage().unsafeGetStorageImpl(); };
  std::unordered_set<const at::StorageImpl*> registered;
  for (const BlockData& block : Tree::of(PartAccess::block(part)).blocks) {
    if (block.type != BlockType::kModule && is_lazy(block.tensor()))
      registered.insert(storage(block.tensor()));
  }
  for (const at::Tensor& tensor : PartAccess::all_tensors(part)) {
    if (is_lazy(tensor) && !registered.contains(storage(tensor))) tensors.push_back(tensor);
  }
}

}  // namespace

at::Tensor read_own_rows(const at::Tensor& parameter, const Checkpoint& checkpoint,
                         const StoredTensor& stored, std::optional<at::Device> device,
                         std::optional<at::ScalarType> dtype) {
  const ShardLayout& layout = shards_of(parameter)->layout;
  const auto first_row = [&](int replica) { return layout.first_row(parameter.size(0), replica); };
  return as_shard(
      parameter,
      checkpoint.read_rows(stored, first_row(layout.replica), first_row(layout.replica + 1)),
      device, dtype);
}

Loading::Loading(const Part& part, const std::filesystem::path& source, const LoadOptions& options,
                 const KeepData& keep)
    : part_(part), device_(options.device) {
  if (is_lazy_mode())
    fail("load_weights: this thread is tracing or deferring. Call it afterwards.");
  const Checkpoint checkpoint(source);
  const Matching matching = match_weights(part, checkpoint, options, source);
  report_ = matching.report;

  const at::NoGradGuard no_grad;
  Progress progress;
  for (const Load& load : matching.loads) progress.bytes_total += load.source.stored->bytes;
  log(LogLevel::kPhases, "loading {} from {}", byte_size(progress.bytes_total), source.string());
  if (!keep)
    std::ranges::copy_if(matching.replaced, std::back_inserter(computed_), std::not_fn(shards_of));
  for (const at::Tensor& counter : matching.kept) {
    if (is_lazy(counter)) computed_.push_back(counter);
  }
  for (const Load& load : matching.loads) {
    at::Tensor data = read_checked(checkpoint, load, options.device);
    const bool is_whole = shards_of(load.target) == nullptr;
    if (is_whole && can_adopt_data(load.target)) {
      data = conform(data, load.target, options.device.value_or(load.target.device()));
      if (keep && keep(load.target, data)) data.reset();
    } else if (is_whole && is_lazy(load.target)) {
      computed_.push_back(load.target);
    }
    if (data.defined()) loads_.emplace_back(load.target, std::move(data));
    progress.path = Tree::of(PartAccess::block(part)).blocks[load.source.block].scope->path();
    progress.bytes_done += load.source.stored->bytes;
    if (options.progress) options.progress(progress);
  }
}

LoadReport Loading::apply() && {
  const at::NoGradGuard no_grad;
  add_unregistered_tensors(part_, computed_);
  PartAccess::note_ties(part_);
  fill_deferred(computed_, nullptr, device_);
  for (auto& [target, read_data] : loads_) {
    const at::Tensor data = std::move(read_data);
    if (shards_of(target) != nullptr) {
      give_rows(target, data);
    } else if (can_adopt_data(target)) {
      adopt_data(target, data);
    } else {
      std::optional<c10::InferenceMode> mode;
      if (target.is_inference()) mode.emplace();
      without_repeats(target, target).copy_(without_repeats(data, target));
    }
  }
  if (device_) flatten_recurrent_weights(PartAccess::block(part_));
  return std::move(report_);
}

}  // namespace blockgraph::detail
