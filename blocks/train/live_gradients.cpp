#include "blockgraph/blocks/train/live_gradients.h"

#include <c10/util/hash.h>

#include "blockgraph/lazy/tensor/storage.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {

LiveGradients::LiveGradients(std::vector<at::Tensor> trained, bool holds_back)
    : holds_back_(holds_back), slots_(holds_back) {
  for (at::Tensor& leaf : trained) {
    // Holding a sharded parameter's lazy gradient would keep zero_grad from reaching its shard.
    at::Tensor gradient = is_lazy(leaf) ? at::Tensor() : leaf.grad();
    earlier_.emplace_back(std::move(leaf), std::move(gradient));
  }
}

void LiveGradients::before_forward() {
  seen_.clear();
  for (const auto& [leaf, earlier] : earlier_) {
    const at::Tensor& gradient = leaf.grad();
    seen_.push_back(
        gradient.defined() && !is_lazy(gradient) ? Seen{gradient, VersionCheck(gradient)} : Seen());
  }
}

void LiveGradients::after_forward(std::vector<StepWatch::Outside> found, bool is_split) {
  std::ranges::move(found, std::back_inserter(found_));
  for (size_t i = 0; is_split && i < earlier_.size(); ++i) {
    const at::Tensor& gradient = earlier_[i].first.grad();
    if (!gradient.defined() || is_lazy(gradient) ||
        (gradient.is_same(seen_[i].gradient) && !seen_[i].version.is_stale()) ||
        !gradient.to_dense().any().item<bool>())
      continue;
    fail(
        "pipeline: the function adds to a parameter's grad(), as by calling backward, where it "
        "sees only a part of the batch. Return one loss, and use torch::autograd::grad for any "
        "other gradient.");
  }
  seen_.clear();
}

GradientSlots::InPlace LiveGradients::in_place() {
  const auto add = [&](const at::Tensor& leaf) {
    const at::Tensor& earlier = leaf.grad();
    slots_.add(leaf, holds_back_ || !earlier.defined() ? at::Tensor() : earlier.detach().clone());
  };
  // By now the function has had its turn to call zero_grad.
  while (known_slots_ < earlier_.size()) add(earlier_[known_slots_++].first);
  while (found_slots_ < found_.size()) add(found_[found_slots_++].leaf);
  return GradientSlots::InPlace(slots_);
}

std::vector<at::Tensor> LiveGradients::collect(std::optional<Gradients> sums) {
  of_known_ = slots_.take();
  of_found_.assign(
      std::make_move_iterator(of_known_.begin() + static_cast<ptrdiff_t>(known_slots_)),
      std::make_move_iterator(of_known_.end()));
  of_known_.resize(known_slots_);
  if (sums) of_known_ = std::move(*sums);
  for (size_t i = 0; i < of_found_.size(); ++i) of_found_[i].first = std::move(found_[i].tensor);
  found_.clear();
  // The function has made such a leaf for itself, by a way that is no op.
  std::erase_if(of_found_, [](const auto& entry) {
    return entry.first.use_count() == 1 && entry.first.is_leaf();
  });
  std::vector<at::Tensor> leaves;
  for (const auto& [tensor, gradient] : of_found_) {
    if (tensor.is_leaf()) leaves.push_back(tensor);
  }
  return leaves;
}

uint64_t LiveGradients::digest_of_found() const {
  uint64_t digest = 0;
  for (const auto& [tensor, gradient] : of_found_)
    digest = c10::get_hash(digest, digest_of_values(tensor));
  return digest;
}

void LiveGradients::sum_found(Group& replicas) {
  for (auto& [tensor, gradient] : of_found_) {
    // The last element says whether any replica has a gradient.
    const at::Tensor message = at::zeros({tensor.numel() + 1}, tensor.options());
    const at::Tensor values = message.narrow(0, 0, tensor.numel()).view(tensor.sizes());
    if (gradient.defined()) {
      values.copy_(gradient.to_dense());
      message[-1].fill_(1);
    }
    replicas.finish(replicas.all_reduce(message));
    gradient = message[-1].is_nonzero() ? values : at::Tensor();
  }
}

bool LiveGradients::commits_through_autograd() const {
  const auto runs_code = [](const auto& entry) {
    return !entry.first.is_leaf() || has_gradient_hooks(held_part_of(entry.first));
  };
  return std::ranges::any_of(of_known_, runs_code) || std::ranges::any_of(of_found_, runs_code);
}

Gradients LiveGradients::release(Gradients others) {
  for (Gradients* gradients : {&of_known_, &of_found_}) {
    for (auto& [tensor, gradient] : std::exchange(*gradients, {})) {
      if (holds_back_ || !tensor.is_leaf()) {
        others.emplace_back(held_part_of(tensor), std::move(gradient));
      } else if (at::Tensor& own = tensor.mutable_grad();
                 own.defined() && gradient.defined() && !own.is_sparse() && !gradient.is_sparse()) {
        own.detach().copy_(gradient);  // It may be a view of a buffer of the user's.
      } else if (gradient.defined()) {
        own = std::move(gradient);
      }
    }
  }
  return others;
}

void LiveGradients::roll_back() const {
  for (const auto& [leaf, gradient] : earlier_) {
    if (!is_lazy(leaf)) leaf.mutable_grad() = gradient;
  }
}

}  // namespace blockgraph::detail
