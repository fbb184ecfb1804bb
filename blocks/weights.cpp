#include "blockgraph/blocks/weights.h"

#include <ATen/ops/allclose.h>
#include <ATen/ops/empty_strided.h>

#include <algorithm>
#include <range/v3/view/take.hpp>
#include <unordered_set>

#include "blockgraph/blocks/part_access.h"
#include "blockgraph/blocks/recurrent_weights.h"
#include "blockgraph/blocks/tree.h"
#include "blockgraph/blocks/weights/safetensors.h"
#include "blockgraph/lazy/defer/recipe.h"
#include "blockgraph/lazy/tensor/lazy_tensor.h"
#include "blockgraph/scope/logger.h"
#include "blockgraph/scope/text.h"

namespace blockgraph {
namespace {

using detail::StoredTensor;
using detail::Tree;

struct Load {
  const StoredTensor* stored = nullptr;
  bool transpose = false;
  /// The block that the key named, which for a tied tensor may be any of its blocks.
  int block = 0;
  at::Tensor target, data;
};

struct Matching {
  /// The tensors to load, in the order of the checkpoint.
  std::vector<Load> loads;
  LoadReport report;
  std::vector<std::string> misfits;
};

std::optional<std::string> misfit(const Load& load) {
  TensorType stored{.sizes = at::DimVector(load.stored->sizes), .dtype = load.stored->dtype};
  if (load.transpose && stored.sizes.size() != 2)
    return stored.to_string() + " is no matrix to transpose";
  if (load.transpose) std::swap(stored.sizes[0], stored.sizes[1]);
  // Floating-point types convert; any other change of type is likelier a wrong key.
  const bool convertible = stored.dtype == load.target.scalar_type() ||
                           (at::isFloatingType(stored.dtype) && load.target.is_floating_point());
  if (convertible && load.target.sizes().equals(stored.sizes)) return std::nullopt;
  return fmt::format("{}{} for {}", stored.to_string(), load.transpose ? " when transposed" : "",
                     TensorType::of(load.target).to_string());
}

Matching match(const Part& part, const detail::Checkpoint& checkpoint, const LoadOptions& options) {
  const Tree& tree = Tree::of(PartAccess::block(part));
  const auto identity = [&](int block) { return tree.blocks[block].identity.get(); };
  std::unordered_map<const detail::Identity*, std::optional<size_t>> wanted;
  for (const Block& block : part.tensors()) wanted[identity(Tree::index_of(block))];

  Matching result;
  for (const StoredTensor& stored : checkpoint.tensors()) {
    const auto mapping = options.map_key ? options.map_key(stored.key) : KeyMapping{stored.key};
    if (!mapping) continue;
    const auto found = tree.by_path.find(mapping->path);
    if (found == tree.by_path.end() || tree.blocks[found->second].type == BlockType::kModule) {
      result.report.unexpected.push_back(stored.key);
      continue;
    }
    const auto entry = wanted.find(identity(found->second));
    if (entry == wanted.end()) continue;
    Load load{&stored, mapping->transpose, found->second, tree.blocks[found->second].tensor()};
    if (const auto why = misfit(load))
      result.misfits.push_back(fmt::format("{} ({})", stored.key, *why));
    if (!entry->second) {
      entry->second = result.loads.size();
      result.loads.push_back(std::move(load));
    } else if (Load& earlier = result.loads[*entry->second]; earlier.block == load.block) {
      detail::fail("load_weights: map_key sends both {} and {} to {}.", earlier.stored->key,
                   stored.key, mapping->path);
    } else if (load.block < earlier.block) {
      earlier = std::move(load);
    }
  }
  for (const Block& block : part.tensors()) {
    if (!wanted[identity(Tree::index_of(block))]) result.report.missing.push_back(block.path());
  }
  return result;
}

std::string list(std::string_view title, const std::vector<std::string>& keys,
                 std::string_view remedy) {
  constexpr size_t kShown = 20;
  if (keys.empty()) return {};
  return fmt::format("\n  {} {}: {}{}. {}", keys.size(), title,
                     fmt::join(keys | ranges::views::take(kShown), ", "),
                     keys.size() > kShown ? ", ..." : "", remedy);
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

void require_room(const Load& load) {
  const at::Tensor once = without_repeats(load.data, load.target);
  if (once.is_same(load.data)) return;
  if (at::allclose(once.expand_as(load.data), load.data, 0, 0, /*equal_nan=*/true)) return;
  detail::fail(
      "load_weights: {} has rows that differ, but the model's tensor is expanded and holds them "
      "once. Register a clone of it. The model is unchanged.",
      load.stored->key);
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
  if (is_lazy_mode())
    detail::fail("load_weights: this thread is tracing or deferring. Call it afterwards.");
  const detail::Checkpoint checkpoint(source);
  Matching matching = match(part, checkpoint, options);
  std::string faults = list("of another shape or type", matching.misfits,
                            "Check the model's sizes, or transpose in map_key.");
  if (!options.allow_missing)
    faults += list("missing", matching.report.missing, "Rename in map_key, or set allow_missing.");
  if (!options.allow_unexpected)
    faults += list("unexpected", matching.report.unexpected,
                   "Skip or rename in map_key, or set allow_unexpected.");
  if (!faults.empty())
    detail::fail("load_weights: {} does not fit the model, which is unchanged.{}", source.string(),
                 faults);

  // All is read before anything is written, so that a failure on the way changes nothing.
  const at::NoGradGuard no_grad;
  Progress progress;
  for (const Load& load : matching.loads) progress.bytes_total += load.stored->bytes;
  detail::log(LogLevel::kPhases, "loading {} from {}", detail::byte_size(progress.bytes_total),
              source.string());
  std::vector<at::Tensor> computed;
  for (Load& load : matching.loads) {
    load.data = load.transpose ? checkpoint.read(*load.stored).t() : checkpoint.read(*load.stored);
    require_room(load);
    if (detail::can_adopt_data(load.target)) {
      load.data = conform(load.data, load.target, options.device.value_or(load.target.device()));
    } else if (is_lazy(load.target)) {
      computed.push_back(load.target);
    }
    progress.path = Tree::of(PartAccess::block(part)).blocks[load.block].scope->path();
    progress.bytes_done += load.stored->bytes;
    if (options.progress) options.progress(progress);
  }
  add_unregistered_tensors(part, computed);
  PartAccess::note_ties(part);
  detail::fill_deferred(computed, nullptr, options.device);
  for (Load& load : matching.loads) {
    const at::Tensor data = std::move(load.data);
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
  for (const Block& block : part.tensors()) {
    const at::Tensor tensor = block.origin().tensor;
    if (is_lazy(tensor)) {
      detail::fail(
          "save_weights: {} has no data yet. Call blockgraph::materialize or load_weights first.",
          block.path());
    }
    progress.bytes_total += tensor.numel() * tensor.element_size();
    tensors.emplace_back(block.path(), tensor);
  }
  detail::write_checkpoint(file, tensors, options.max_shard_bytes,
                           [&](const std::string& key, int64_t bytes) {
                             progress.path = key;
                             progress.bytes_done += bytes;
                             if (options.progress) options.progress(progress);
                           });
}

}  // namespace blockgraph
