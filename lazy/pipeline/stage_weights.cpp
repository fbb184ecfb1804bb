#include "blockgraph/lazy/pipeline/stage_weights.h"

#include <c10/util/hash.h>
#include <c10/util/strides.h>

#include <algorithm>
#include <set>

#include "blockgraph/lazy/graph/type_checks.h"
#include "blockgraph/lazy/run/plan.h"
#include "blockgraph/lazy/run/replay.h"
#include "blockgraph/lazy/tensor/history.h"
#include "blockgraph/lazy/tensor/shards.h"
#include "blockgraph/lazy/tensor/storage.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

void add_to(at::Tensor& sum, const at::Tensor& gradient, at::Device device) {
  if (!gradient.defined()) return;
  const at::Tensor part = gradient.to(device);
  sum = !sum.defined() ? part : sum.is_sparse() ? part + sum : sum.add_(part);
}

}  // namespace

StageWeights::StageWeights(const PipelineStep& step) : step_(step) {
  std::set<const StagedGraph*> seen;
  for (const MicroBatch& batch : step.batches) {
    if (batch.given.empty() && !seen.insert(batch.staged.get()).second) continue;
    for (int stage = 0; stage < step.stages(); ++stage) {
      const Plan& plan = batch.staged->stages()[stage].plan;
      for (size_t i = 0; i < plan.sources().size(); ++i) {
        const ValueData& value = batch.staged->graph()[plan.sources()[i]];
        if (value.producer || value.role == Role::kInput || value.source.temporary ||
            batch.given.contains(plan.sources()[i]))
          continue;
        const at::Tensor tensor = value.source.get();
        const auto [position, is_new] =
            positions_.try_emplace(tensor.unsafeGetTensorImpl(), weights_.size());
        if (is_new)
          weights_.push_back({held_part_of(tensor), value.name, shards_of(tensor) != nullptr});
        Weight& weight = weights_[position->second];
        weight.written |= plan.writes(i);
        weight.registered |= value.role != Role::kConstant;
        weight.copies[stage];
      }
    }
  }
  // Tensors over the same memory each have a gradient, and an optimizer's step on one changes both.
  std::map<Extent, std::vector<Weight*>> tied;
  for (Weight& weight : weights_) tied[Extent(weight.tensor)].push_back(&weight);
  bool moved = false;
  for (const auto& [extent, group] : tied) {
    for (Weight* weight : group) {
      for (const Weight* other : group) {
        if (other != weight) weight->copies.insert(other->copies.begin(), other->copies.end());
      }
    }
    moved |= move_home(group);
  }
  if (moved) step.after_moving();
  for (Weight& weight : weights_) prepare(weight);
}

bool StageWeights::move_home(std::span<Weight* const> tied) const {
  const Weight& first = *tied.front();
  const auto home =
      std::ranges::find_if(first.copies, [&](auto& c) { return step_.is_local(c.first); });
  const auto belongs = [](const Weight* weight) { return weight->registered || weight->written; };
  if (home == first.copies.end() || std::ranges::none_of(tied, belongs)) return false;
  std::vector<at::Tensor> tensors;
  for (const Weight* weight : tied) tensors.push_back(weight->tensor);
  return !step_.devices.empty() && move_to_device(tensors, step_.devices[home->first]);
}

void StageWeights::prepare(Weight& weight) {
  const at::Tensor& tensor = weight.tensor;
  const auto home =
      std::ranges::find_if(weight.copies, [&](auto& c) { return step_.is_local(c.first); });
  if (home == weight.copies.end()) return;
  const bool trained = step_.train && tensor.requires_grad();
  for (auto& [stage, copy] : weight.copies) {
    if (!step_.is_local(stage)) continue;
    const at::Tensor there = step_.bring(tensor, stage);
    const bool accumulates_itself =
        weight.copies.size() == 1 && tensor.is_leaf() && !step_.holds_gradients_back();
    if (there.is_same(tensor) && (!trained || accumulates_itself)) continue;
    copy = there.variable_data().set_requires_grad(tensor.requires_grad());
  }
  if (weight.written) backups_.emplace_back(tensor);
  if (!trained || home->second.defined()) return;
  earlier_gradients_.emplace_back(tensor, tensor.grad());
  if (tensor.grad().defined()) backups_.emplace_back(tensor.grad());
}

at::Tensor StageWeights::get(const ValueData& value, int stage) const {
  const at::Tensor tensor = fetch_source(value);
  if (value.source.temporary) return step_.bring(tensor, stage);
  const Weight& weight = weights_[positions_.at(tensor.unsafeGetTensorImpl())];
  const at::Tensor& copy = weight.copies.at(stage);
  return copy.defined() && !weight.sharded ? copy : tensor;
}

std::vector<at::Tensor> StageWeights::stand_ins(const at::Tensor& tensor) const {
  std::vector<at::Tensor> leaves;
  const auto position = positions_.find(tensor.unsafeGetTensorImpl());
  if (position == positions_.end()) return leaves;
  for (const auto& [stage, copy] : weights_[position->second].copies) {
    if (copy.defined()) leaves.push_back(copy);
  }
  return leaves;
}

void StageWeights::give_gradient(const at::Tensor& parameter, at::Tensor gradient) {
  if (const std::vector<at::Tensor> leaves = stand_ins(parameter); !leaves.empty()) {
    leaves.front().mutable_grad() = std::move(gradient);
  } else {
    unread_.emplace_back(held_part_of(parameter), std::move(gradient));
  }
}

uint64_t StageWeights::digest_of_ties() const {
  uint64_t digest = 0;
  for (const Weight& weight : weights_) {
    if (!spans_ranks(weight)) continue;
    for (const auto& [stage, copy] : weight.copies) digest += c10::get_hash(weight.name, stage);
  }
  return digest;
}

bool StageWeights::spans_ranks(const Weight& weight) const {
  const int first = step_.worker_of(weight.copies.begin()->first);
  return step_.link != nullptr && weight.tensor.requires_grad() &&
         std::ranges::any_of(weight.copies,
                             [&](auto& c) { return step_.worker_of(c.first) != first; });
}

void StageWeights::check_ties() const {
  for (const Weight& weight : weights_) {
    if (!spans_ranks(weight)) continue;
    std::string own;
    if (std::ranges::any_of(weight.copies, [&](auto& c) { return step_.is_local(c.first); }))
      own = std::to_string(digest_of_values(weight.tensor));
    const std::vector<std::string> all = step_.ranks()->gather(own);
    // Replicas hold different shards, so each is compared with itself.
    std::set<std::pair<size_t, std::string>> values;
    for (size_t rank = 0; rank < all.size(); ++rank) {
      if (!all[rank].empty()) values.emplace(rank / step_.ranks()->workers(), all[rank]);
    }
    if (std::ssize(values) == step_.ranks()->replicas()) continue;
    fail(
        "pipeline: the ranks that share {} hold different values of it. Construct the model under "
        "one seed on every rank, or load it from one checkpoint.",
        weight.name);
  }
}

void StageWeights::exchange(int tag) {
  for (Weight& weight : weights_) {
    if (!step_.train || !weight.tensor.requires_grad()) continue;
    std::set<int> holders;
    for (const auto& [stage, copy] : weight.copies) {
      holders.insert(step_.worker_of(stage));
      if (copy.defined()) weight.gradients[stage] = copy.grad();
    }
    if (!spans_ranks(weight)) continue;
    if (!holders.contains(step_.ranks()->worker())) {
      tag += static_cast<int>(weight.copies.size() * holders.size());
      continue;
    }
    TensorType type = TensorType::of(weight.tensor);
    type.strides = c10::contiguous_strides(type.sizes);
    std::vector<std::pair<int, Route>> awaited;
    for (const auto& [stage, copy] : weight.copies) {
      for (const int to : holders) {
        const Route route{tag++, step_.worker_of(stage), to, {type}};
        if (route.from == to) continue;
        if (route.from == step_.ranks()->worker())
          step_.link->send(route, std::vector{copy.grad()});
        if (to != step_.ranks()->worker()) continue;
        step_.link->expect(route);
        awaited.emplace_back(stage, route);
      }
    }
    for (const auto& [stage, route] : awaited) {
      if (const Parcel parcel = step_.link->receive(route))
        weight.gradients[stage] = parcel->front();
    }
    // A sparse gradient has reached the others dense, and has to be summed here as it is there.
    for (auto& [stage, gradient] : weight.gradients) {
      if (gradient.defined() && gradient.is_sparse()) gradient = gradient.to_dense();
    }
  }
}

void StageWeights::commit(Gradients others, double factor) {
  for (Weight& weight : weights_) {
    at::Tensor sum;
    for (const auto& [stage, gradient] : std::exchange(weight.gradients, {}))
      add_to(sum, gradient, weight.tensor.device());
    weight.copies.clear();
    others.emplace_back(weight.tensor, std::move(sum));
  }
  std::ranges::move(unread_, std::back_inserter(others));
  if (step_.train) step_.loss_scale->commit(std::move(others), factor, step_.ranks());
}

void StageWeights::roll_back() const {
  for (const Backup& backup : backups_) backup.restore();
  for (const auto& [tensor, gradient] : earlier_gradients_) tensor.mutable_grad() = gradient;
}

}  // namespace blockgraph::detail
