#include "blockgraph/blocks/weights.h"

#include <ATen/ops/allclose.h>
#include <ATen/ops/empty_strided.h>

#include <algorithm>
#include <unordered_set>

#include "blockgraph/blocks/loading.h"
#include "blockgraph/blocks/part_access.h"
#include "blockgraph/blocks/recurrent_weights.h"
#include "blockgraph/blocks/ties.h"
#include "blockgraph/blocks/tree.h"
#include "blockgraph/blocks/weight_matching.h"
#include "blockgraph/blocks/weights/safetensors.h"
#include "blockgraph/lazy/defer/recipe.h"
#include "blockgraph/lazy/tensor/lazy_tensor.h"
#include "blockgraph/scope/logger.h"
#include "blockgraph/scope/text.h"

namespace blockgraph {
namespace {

using detail::Load;
using detail::Tree;

at::Tensor read(const detail::Checkpoint& checkpoint, const detail::StoredWeight& weight) {
  const at::Tensor data = checkpoint.read(*weight.stored);
  return weight.transpose ? data.t() : data;
}

void require_same_values(const detail::Checkpoint& checkpoint, const Load& load,
                         const at::Tensor& data) {
  const auto bytes_in_model = [&](const at::Tensor& stored) {
    return stored.to(load.target.scalar_type()).contiguous().view({-1}).view(at::kByte);
  };
  for (const detail::StoredWeight& other : load.tied) {
    if (bytes_in_model(read(checkpoint, other)).equal(bytes_in_model(data))) continue;
    detail::fail(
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
  detail::fail(
      "load_weights: {} has rows that differ, but the model's tensor is expanded and holds them "
      "once. Register a clone of it. The model is unchanged.",
      load.source.stored->key);
}

/// No checkpoint has a mask that a constructor left in a plain member.
void add_unregistered_tensors(const Part& part, std::vector<at::Tensor>& tensors) {
  const auto storage = [](const at::Tensor& lazy) { return lazy.storage().unsafeGetStorageImpl(); };
  std::unordered_set<const at::StorageImpl*> registered;
  for (const detail::BlockData& block : Tree::of(PartAccess::block(part)).blocks) {
    if (block.type != BlockType::kModule && is_lazy(block.tensor()))
      registered.insert(storage(block.tensor()));
  }
  for (const at::Tensor& tensor : PartAccess::all_tensors(part)) {
    if (is_lazy(tensor) && !registered.contains(storage(tensor))) tensors.push_back(tensor);
  }
}

}  // namespace

LoadReport load_weights(const Part& part, const std::filesystem::path& source,
                        const LoadOptions& options) {
  return detail::load_into(part, source, options, nullptr);
}

LoadReport detail::load_into(const Part& part, const std::filesystem::path& source,
                             const LoadOptions& options, const KeepData& keep) {
  if (is_lazy_mode())
    detail::fail("load_weights: this thread is tracing or deferring. Call it afterwards.");
  const detail::Checkpoint checkpoint(source);
  const detail::Matching matching = detail::match_weights(part, checkpoint, options, source);

  // All is read before anything is written, so that a failure on the way changes nothing.
  const at::NoGradGuard no_grad;
  Progress progress;
  for (const Load& load : matching.loads) progress.bytes_total += load.source.stored->bytes;
  detail::log(LogLevel::kPhases, "loading {} from {}", detail::byte_size(progress.bytes_total),
              source.string());
  std::vector<at::Tensor> computed = keep ? std::vector<at::Tensor>() : matching.replaced;
  std::vector<at::Tensor> all_data;
  for (const Load& load : matching.loads) {
    at::Tensor& data = all_data.emplace_back(read(checkpoint, load.source));
    require_same_values(checkpoint, load, data);
    require_room(load, data);
    if (detail::can_adopt_data(load.target)) {
      data = conform(data, load.target, options.device.value_or(load.target.device()));
      if (keep && keep(load.target, data)) data.reset();
    } else if (is_lazy(load.target)) {
      computed.push_back(load.target);
    }
    progress.path = Tree::of(PartAccess::block(part)).blocks[load.source.block].scope->path();
    progress.bytes_done += load.source.stored->bytes;
    if (options.progress) options.progress(progress);
  }
  add_unregistered_tensors(part, computed);
  PartAccess::note_ties(part);
  detail::fill_deferred(computed, nullptr, options.device);
  for (size_t i = 0; const Load& load : matching.loads) {
    const at::Tensor data = std::move(all_data[i++]);
    if (!data.defined()) continue;
    if (detail::can_adopt_data(load.target)) {
      detail::adopt_data(load.target, data);
    } else {
      std::optional<c10::InferenceMode> mode;
      if (load.target.is_inference()) mode.emplace();
      without_repeats(load.target, load.target).copy_(without_repeats(data, load.target));
    }
  }
  if (options.device) detail::flatten_recurrent_weights(PartAccess::block(part));
  return matching.report;
}

void save_weights(const Part& part, const std::filesystem::path& file, const SaveOptions& options) {
  if (is_lazy_mode())
    detail::fail("save_weights: this thread is tracing or deferring. Call it afterwards.");
  std::vector<std::pair<std::string, at::Tensor>> tensors;
  Progress progress;
  const Tree& tree = Tree::of(PartAccess::block(part));
  const detail::Ties ties(tree);
  std::unordered_set<int> saved;
  for (const Block& block : part.tensors()) {
    const int index = Tree::index_of(block);
    if ((options.filter && !options.filter(block)) || !saved.insert(ties.first(index)).second)
      continue;
    const at::Tensor tensor = tree.blocks[ties.live(index)].tensor();
    if (is_lazy(tensor)) {
      detail::fail(
          "save_weights: {} has no data yet. Call blockgraph::materialize or load_weights first.",
          block.path());
    }
    progress.bytes_total += tensor.numel() * tensor.element_size();
    tensors.emplace_back(block.path(), tensor);
  }
  if (options.filter && tensors.empty())
    detail::fail("save_weights: the filter accepts no tensor, so {} is not written.",
                 file.string());
  detail::write_checkpoint(
      file, tensors, options.max_shard_bytes,
      [&](const std::string& key, int64_t bytes) {
        progress.path = key;
        progress.bytes_done += bytes;
        if (options.progress) options.progress(progress);
      },
      options.metadata);
}

}  // namespace blockgraph
