#include "blockgraph/lazy/pipeline/stage_weights.h"

#include <c10/util/hash.h>
#include <c10/util/strides.h>
#include <torch/csrc/autograd/autograd.h>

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

/// Whether autograd would do nothing but copy `gradient` to the tensor's grad().
bool can_become_gradient(const at::Tensor& tensor, const at::Tensor& gradient) {
  return tensor.is_leaf() && !tensor.grad().defined() && !gradient.is_sparse() &&
         gradient.strides() == tensor.strides() && !has_gradient_hooks(tensor);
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
        if (is_new) weights_.push_back({held_part_of(tensor), value.name});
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
  const at::Tensor moved = step_.bring(first.tensor, home->first);
  if (moved.is_same(first.tensor)) return false;
  for (const Weight* weight : tied) {
    const at::Tensor& tensor = weight->tensor;
    if (tensor.requires_grad()) tensor.mutable_grad() = step_.bring(tensor.grad(), home->first);
    tensor.set_data(moved);
  }
  return true;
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
  const at::Tensor tensor =
      shards_of(value.source.get()) != nullptr ? value.source.get() : fetch_source(value);
  if (value.source.temporary) return step_.bring(tensor, stage);
  const Weight& weight = weights_[positions_.at(tensor.unsafeGetTensorImpl())];
  const at::Tensor& copy = weight.copies.at(stage);
  return copy.defined() ? copy : weight.tensor;
}

at::Tensor StageWeights::stand_in(const at::Tensor& parameter, int stage) const {
  const auto position = positions_.find(parameter.unsafeGetTensorImpl());
  if (position == positions_.end()) return {};
  const auto copy = weights_[position->second].copies.find(stage);
  return copy != weights_[position->second].copies.end() ? copy->second : at::Tensor();
}

at::Tensor StageWeights::take_gradient(const at::Tensor& parameter) {
  at::Tensor sum;
  for (int stage = 0; stage < step_.stages(); ++stage) {
    const at::Tensor leaf = stand_in(parameter, stage);
    if (leaf.defined()) add_to(sum, std::exchange(leaf.mutable_grad(), {}), parameter.device());
  }
  return sum;
}

void StageWeights::give_gradient(const at::Tensor& parameter, at::Tensor gradient) {
  for (int stage = 0; stage < step_.stages(); ++stage) {
    const at::Tensor leaf = stand_in(parameter, stage);
    if (!leaf.defined()) continue;
    leaf.mutable_grad() = std::move(gradient);
    return;
  }
  unread_.emplace_back(parameter, gradient.to(parameter.device()));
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
    if (std::ranges::any_of(weight.copies, [&](auto& c) { return step_.is_local(c.first); })) {
      const at::Tensor data = weight.tensor.detach().cpu().contiguous();
      own = std::to_string(std::hash<std::string_view>()(
          {static_cast<const char*>(data.const_data_ptr()), data.nbytes()}));
    }
    const std::vector<std::string> all = step_.link->gather(own);
    // Replicas hold different shards, so each is compared with itself.
    std::set<std::pair<size_t, std::string>> values;
    for (size_t rank = 0; rank < all.size(); ++rank) {
      if (!all[rank].empty()) values.emplace(rank / step_.link->size(), all[rank]);
    }
    if (std::ssize(values) == step_.link->replicas()) continue;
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
    if (!holders.contains(step_.link->rank())) {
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
        if (route.from == step_.link->rank()) step_.link->send(route, std::vector{copy.grad()});
        if (to != step_.link->rank()) continue;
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

void StageWeights::commit(std::vector<at::Tensor> roots, std::vector<at::Tensor> gradients,
                          double factor) {
  for (at::Tensor& gradient : gradients) gradient = factor == 1 ? gradient : gradient * factor;
  const auto add = [&](const at::Tensor& tensor, at::Tensor sum) {
    if (!sum.defined()) return;
    if (factor != 1) sum.mul_(factor);
    if (can_become_gradient(tensor, sum)) {
      tensor.mutable_grad() = sum.variable_data();
    } else {
      roots.push_back(tensor);
      gradients.push_back(std::move(sum));
    }
  };
  for (Weight& weight : weights_) {
    at::Tensor sum;
    for (const auto& [stage, gradient] : std::exchange(weight.gradients, {}))
      add_to(sum, gradient, weight.tensor.device());
    weight.copies.clear();
    add(weight.tensor, std::move(sum));
  }
  for (const auto& [parameter, gradient] : unread_) add(parameter, gradient);
  if (!roots.empty()) torch::autograd::backward(roots, gradients);
}

void StageWeights::roll_back() const {
  for (const Backup& backup : backups_) backup.restore();
  for (const auto& [tensor, gradient] : earlier_gradients_) tensor.mutable_grad() = gradient;
}

}  // namespace blockgraph::detail
