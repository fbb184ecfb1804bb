#include "blockgraph/blocks/train/sharding.h"

#include <c10/util/hash.h>

#include <unordered_set>

#include "blockgraph/blocks/tree.h"
#include "blockgraph/lazy/defer/recipe.h"
#include "blockgraph/lazy/shapes/dispatch.h"
#include "blockgraph/lazy/tensor/dispatch_keys.h"
#include "blockgraph/lazy/tensor/history.h"
#include "blockgraph/lazy/tensor/storage.h"
#include "blockgraph/scope/logger.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

/// Whether these are all the tensors over a memory, and each row is one stretch of it.
bool can_shard(const std::vector<at::Tensor>& tied) {
  const at::Tensor& first = tied.front();
  return first.is_non_overlapping_and_dense() && first.nbytes() == first.storage().nbytes() &&
         first.stride(0) * first.size(0) == first.numel() &&
         first.storage().use_count() == tied.size() && (!is_lazy(first) || can_adopt_data(first)) &&
         std::ranges::all_of(
             tied, [&](const at::Tensor& other) { return Extent(other) == Extent(first); });
}

/// Returns the dtype in which a parameter is gathered, if autocast rounds it to that anyway.
std::optional<at::ScalarType> smaller_dtype(const Block& parameter) {
  const std::optional<at::ScalarType> precision = parameter.scope()->precision();
  if (precision != at::kBFloat16 && precision != at::kHalf) return std::nullopt;
  const Tree& tree = Tree::of(parameter);
  const Identity* identity = tree.blocks[Tree::index_of(parameter)].identity.get();
  const std::string& layer = parameter.prev_scope()->class_name();
  const auto is_elsewhere = [&](const BlockData& other) {
    return other.identity.get() == identity && (other.scope->precision() != precision ||
                                                other.scope->previous()->class_name() != layer);
  };
  const bool is_matrix = parameter.name() == "weight" && (layer == "Linear" || layer == "Conv1d" ||
                                                          layer == "Conv2d" || layer == "Conv3d");
  return is_matrix && !identity->builder && parameter.origin().tensor.scalar_type() == at::kFloat &&
                 std::ranges::none_of(tree.blocks, is_elsewhere)
             ? precision
             : std::nullopt;
}

void shard(const std::vector<at::Tensor>& tied, Shards described) {
  const ShardLayout layout = described.layout;
  const at::Tensor whole = tied.front().variable_data();
  at::DimVector sizes(whole.sizes());
  sizes[0] = layout.own_rows(whole.size(0));
  const at::Tensor rows = make_lazy(sizes, whole.strides(), whole.scalar_type(), whole.device());
  poison(rows.storage(), kDeferred);
  const at::Tensor lazy = is_lazy(whole) ? whole : lazy_like(whole, whole.device());
  const auto shards = std::make_shared<Shards>(std::move(described));
  for (const at::Tensor& parameter : tied) {
    shards->leaves[parameter.unsafeGetTensorImpl()] = {
        rows.variable_data().set_requires_grad(parameter.requires_grad()),
        parameter.requires_grad()};
    if (!is_lazy(whole)) parameter.set_data(lazy);
  }
  lazy_state(lazy)->shards = shards;
  if (is_lazy(whole)) return;
  give_rows(lazy, own_rows(lazy, whole, std::nullopt));
  for (const at::Tensor& parameter : tied) {
    const at::Tensor gradient = std::exchange(parameter.mutable_grad(), {});
    if (gradient.defined())
      held_part_of(parameter).mutable_grad() = own_rows(lazy, gradient.to_dense(), std::nullopt);
  }
}

}  // namespace

uint64_t Sharding::plan(const Part& part) {
  pending_.clear();
  std::unordered_set<const at::TensorImpl*> known;
  for (const at::Tensor& parameter : sharded_) known.insert(parameter.unsafeGetTensorImpl());
  std::vector<at::Tensor> sharded;
  // Tied parameters are sharded if the config says so for any of them.
  struct Group {
    std::vector<at::Tensor> tied;
    std::string path;
    std::optional<at::ScalarType> travels_as;
    bool wanted = false;
  };
  std::vector<Group> groups;
  std::unordered_map<const at::StorageImpl*, size_t> by_storage;
  for (const Block& block : part.tensors()) {
    if (block.type() != BlockType::kParameter) continue;
    const at::Tensor tensor = block.origin().tensor;
    if (known.contains(tensor.unsafeGetTensorImpl()) && shards_of(tensor) == nullptr) {
      fail(
          "pipeline: {} was converted or given other data after it had been sharded. Do that "
          "before the first call of a pipeline.",
          block.path());
    }
    if (!has_lazy_form(tensor) || tensor.dim() == 0 || tensor.numel() == 0) continue;
    const auto [entry, is_new] = by_storage.try_emplace(storage_of(tensor), groups.size());
    if (is_new) groups.push_back({.path = block.path()});
    groups[entry->second].travels_as = is_new ? smaller_dtype(block) : std::nullopt;
    groups[entry->second].tied.push_back(tensor);
    groups[entry->second].wanted |= layout_.replicas > 1 && block.scope()->sharded();
  }
  uint64_t digest = 0;
  for (auto& [tied, path, travels_as, wanted] : groups) {
    Shards* shards = shards_of(tied.front());
    if (shards != nullptr && (!wanted || shards->layout != layout_)) {
      fail(
          "pipeline: {} is sharded over {} replicas, and cannot be made whole or sharded "
          "otherwise. Call save, and load into a new model.",
          path, shards->layout.replicas);
    }
    if (!wanted) continue;
    if (std::ranges::any_of(tied, has_gradient_hooks))
      fail(
          "pipeline: {} has a hook, which would not see its whole gradient. Set sharded(false) on "
          "it before the first call.",
          path);
    if (shards == nullptr && !can_shard(tied)) {
      if (!std::exchange(has_warned_, true)) {
        log(LogLevel::kWarnings,
            "pipeline: {} is not sharded, since another tensor shares its memory or its rows are "
            "not stored one after the other. Set sharded(false) on it to accept that.",
            path);
      }
      continue;
    }
    digest = c10::get_hash(digest, path, tied.front().sizes(), is_lazy(held_part_of(tied.front())),
                           shards == nullptr, travels_as.value_or(at::kFloat));
    if (shards == nullptr) {
      pending_.emplace_back(std::move(tied), travels_as);
      continue;
    }
    shards->travels_as = travels_as;
    sharded.insert(sharded.end(), tied.begin(), tied.end());
  }
  sharded_ = std::move(sharded);
  return digest;
}

void Sharding::apply(Group& replicas) {
  if (pending_.empty()) return;
  const at::NoGradGuard no_grad;
  const c10::InferenceMode for_training(false);
  std::vector<at::Tensor> real;
  for (const auto& [tied, travels_as] : pending_) {
    if (!is_lazy(tied.front())) real.push_back(tied.front());
  }
  replicas.broadcast(real);
  for (const auto& [tied, travels_as] : std::exchange(pending_, {})) {
    shard(tied, {layout_, travels_as});
    sharded_.insert(sharded_.end(), tied.begin(), tied.end());
  }
  mark_gradients();
}

void Sharding::follow_model() const {
  for (const at::Tensor& parameter : sharded_) {
    Shards* shards = shards_of(parameter);
    if (shards == nullptr) continue;
    auto& [tensor, trained, mark] = shards->leaves.at(parameter.unsafeGetTensorImpl());
    // Something else holds the lazy gradient that the parameter has dropped.
    if (const auto held = mark.lock(); held && held->shard.defined() && !parameter.grad().defined())
      std::exchange(held->shard, {}).mutable_grad().reset();
    trained =
        parameter.requires_grad() != trained ? parameter.requires_grad() : tensor.requires_grad();
    parameter.set_requires_grad(trained);
    tensor.set_requires_grad(trained);
  }
}

void Sharding::mark_gradients() const {
  for (const at::Tensor& parameter : sharded_) {
    if (parameter.grad().defined() || !held_part_of(parameter).grad().defined()) continue;
    Shards::Leaf& leaf = shards_of(parameter)->leaves.at(parameter.unsafeGetTensorImpl());
    if (const auto earlier = leaf.mark.lock()) earlier->shard.reset();
    const at::Tensor lazy = lazy_like(parameter, parameter.device());
    leaf.mark = lazy_state(lazy)->mark = std::make_shared<GradientMark>(leaf.tensor);
    poison(lazy.storage(), kSharded);
    // The upper key's kernel passes zero_ on to the shard's gradient.
    claim_upper_key();
    add_upper_key(*lazy.unsafeGetTensorImpl());
    parameter.mutable_grad() = lazy;
  }
}

}  // namespace blockgraph::detail
