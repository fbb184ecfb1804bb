#include "blockgraph/blocks/sharding.h"

#include <c10/util/hash.h>

#include <map>

#include "blockgraph/lazy/defer/recipe.h"
#include "blockgraph/lazy/pipeline/collectives.h"
#include "blockgraph/lazy/tensor/history.h"
#include "blockgraph/lazy/tensor/storage.h"
#include "blockgraph/scope/logger.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

constexpr std::string_view kSharded =
    "this parameter is sharded over the replicas, so here it has a shape and no data. Give the "
    "optimizer pipeline.parameters(), run the model through a pipeline with those replicas, and "
    "save it with pipeline.save.";

/// Whether these are all the tensors over a memory, and each row is one stretch of it.
bool can_shard(const std::vector<at::Tensor>& tied) {
  const at::Tensor& first = tied.front();
  return first.is_non_overlapping_and_dense() && first.nbytes() == first.storage().nbytes() &&
         first.stride(0) * first.size(0) == first.numel() &&
         first.storage().use_count() == tied.size() && (!is_lazy(first) || can_adopt_data(first)) &&
         std::ranges::all_of(
             tied, [&](const at::Tensor& other) { return Extent(other) == Extent(first); });
}

void shard(const std::vector<at::Tensor>& tied, ShardLayout layout) {
  const at::Tensor whole = tied.front().variable_data();
  at::DimVector sizes(whole.sizes());
  sizes[0] = layout.first_row(whole.size(0), layout.replica + 1) -
             layout.first_row(whole.size(0), layout.replica);
  const at::Tensor rows = make_lazy(sizes, whole.strides(), whole.scalar_type(), whole.device());
  poison(rows.storage(), kDeferred);
  const at::Tensor lazy = is_lazy(whole) ? whole : lazy_like(whole, whole.device());
  const auto shards = std::make_shared<Shards>(Shards{layout});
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

/// Returns a copy of `rows` in the dtype and the layout of the parameter's shard.
at::Tensor as_shard(const at::Tensor& parameter, const at::Tensor& rows,
                    std::optional<at::Device> device) {
  const at::Tensor& like = shards_of(parameter)->leaves.begin()->second.tensor;
  return at::empty_strided(like.sizes(), like.strides(),
                           like.options().device(device.value_or(like.device())))
      .copy_(rows);
}

}  // namespace

at::Tensor own_rows(const at::Tensor& parameter, const at::Tensor& whole,
                    std::optional<at::Device> device) {
  const ShardLayout& layout = shards_of(parameter)->layout;
  return as_shard(parameter, layout.rows_of(whole, layout.replica), device);
}

at::Tensor own_rows(const at::Tensor& parameter, const Checkpoint& checkpoint,
                    const StoredTensor& stored, std::optional<at::Device> device) {
  const ShardLayout& layout = shards_of(parameter)->layout;
  const auto first_row = [&](int replica) { return layout.first_row(parameter.size(0), replica); };
  return as_shard(
      parameter,
      checkpoint.read_rows(stored, first_row(layout.replica), first_row(layout.replica + 1)),
      device);
}

void give_rows(const at::Tensor& parameter, const at::Tensor& rows) {
  for (const auto& [key, leaf] : shards_of(parameter)->leaves)
    is_lazy(leaf.tensor) ? leaf.tensor.set_data(rows) : void(leaf.tensor.detach().copy_(rows));
  lazy_state(parameter)->recipe.reset();
  poison(parameter.storage(), kSharded);
}

uint64_t Sharding::plan(const Part& part, const PipelineStep& step) {
  pending_.clear();
  std::unordered_set<const at::TensorImpl*> known;
  for (const at::Tensor& parameter : sharded_) known.insert(parameter.unsafeGetTensorImpl());
  std::vector<at::Tensor> sharded;
  // Tied parameters are sharded if the config says so for any of them.
  struct Group {
    std::vector<at::Tensor> tied;
    std::string path;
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
    groups[entry->second].tied.push_back(tensor);
    groups[entry->second].wanted |= layout_.replicas > 1 && block.scope()->sharded();
  }
  uint64_t digest = 0;
  for (auto& [tied, path, wanted] : groups) {
    const Shards* shards = shards_of(tied.front());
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
                           shards == nullptr);
    shards != nullptr ? void(sharded.insert(sharded.end(), tied.begin(), tied.end()))
                      : pending_.push_back(std::move(tied));
  }
  sharded_ = std::move(sharded);
  if (has_shards()) refuse_writes(step);
  return digest;
}

void Sharding::refuse_writes(const PipelineStep& step) const {
  std::unordered_set<const at::StorageImpl*> storages;
  for (const at::Tensor& parameter : sharded_) storages.insert(storage_of(parameter));
  for (const auto& tied : pending_) storages.insert(storage_of(tied.front()));
  for (const StagedGraph* staged : step.plans()) {
    const GraphData& graph = staged->graph();
    for (const ValueData& value : graph.values) {
      if (value.role != Role::kParameter || value.producer ||
          graph.writers[value.storage].empty() ||
          !storages.contains(storage_of(value.source.get())))
        continue;
      fail(
          "pipeline: {} writes to {}, which is sharded. Set sharded(false) on it before the first "
          "call.",
          where(graph[graph.writers[value.storage].front()].site), value.name);
    }
  }
}

bool Sharding::apply(Link* link) {
  if (pending_.empty()) return false;
  const at::NoGradGuard no_grad;
  const c10::InferenceMode for_training(false);
  for (const std::vector<at::Tensor>& tied : std::exchange(pending_, {})) {
    if (!is_lazy(tied.front())) broadcast(*link, {&tied.front(), 1});
    shard(tied, layout_);
    sharded_.insert(sharded_.end(), tied.begin(), tied.end());
  }
  mark_gradients();
  return true;
}

void Sharding::follow_model() const {
  for (const at::Tensor& parameter : sharded_) {
    Shards* shards = shards_of(parameter);
    if (shards == nullptr) continue;
    auto& [tensor, trained] = shards->leaves.at(parameter.unsafeGetTensorImpl());
    if (!parameter.grad().defined()) tensor.mutable_grad().reset();
    trained =
        parameter.requires_grad() != trained ? parameter.requires_grad() : tensor.requires_grad();
    parameter.set_requires_grad(trained);
    tensor.set_requires_grad(trained);
  }
}

void Sharding::mark_gradients() const {
  for (const at::Tensor& parameter : sharded_) {
    if (parameter.grad().defined() || !held_part_of(parameter).grad().defined()) continue;
    parameter.mutable_grad() = lazy_like(parameter, parameter.device());
    poison(parameter.grad().storage(), kSharded);
  }
}

}  // namespace blockgraph::detail
