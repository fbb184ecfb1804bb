#include "blockgraph/lazy/pipeline/replica_gradients.h"

#include <c10/util/strides.h>

#include <ranges>

namespace blockgraph::detail {
namespace {

/// A bucket is closed once it has this size. Smaller ones would cost more messages, and larger ones
/// leave more to send after backward has ended.
constexpr int64_t kBucketBytes = 8 << 20;

/// A gradient of this size is a bucket by itself, and so need not be copied.
constexpr size_t kAloneBytes = 1 << 20;

/// Backward waits for a bucket only once this much more has been sent. Without such slack, each
/// replica would wait for every passing delay of the others.
constexpr size_t kLagBytes = 32 << 20;

/// Each gradient begins where kernels like it to.
int64_t room_for(const at::Tensor& parameter) {
  constexpr int64_t kMultiple = 32;
  return (parameter.numel() + kMultiple - 1) / kMultiple * kMultiple;
}

/// Returns a parameter's gradient within a bucket, with the strides that autograd would give it.
at::Tensor gradient_in(const at::Tensor& bucket, int64_t offset, const at::Tensor& parameter) {
  const at::DimVector strides = parameter.is_non_overlapping_and_dense()
                                    ? at::DimVector(parameter.strides())
                                    : c10::contiguous_strides(parameter.sizes());
  return bucket.as_strided(parameter.sizes(), strides, bucket.storage_offset() + offset)
      .variable_data();
}

struct AfterAccumulating : torch::autograd::PostAccumulateGradHook {
  explicit AfterAccumulating(std::function<void()> function) : call(std::move(function)) {}
  void operator()(const at::Tensor& /*leaf*/) override { call(); }
  std::function<void()> call;
};

}  // namespace

ReplicaGradients::ReplicaGradients(const PipelineStep& step, StageWeights& weights)
    : step_(step), weights_(weights) {
  Bucket open;
  const auto close = [&] {
    if (!open.parameters.empty()) buckets_.push_back(std::exchange(open, {}));
  };
  // Backward comes to the last parameters first.
  for (const at::Tensor& parameter : step.replicated_parameters | std::views::reverse) {
    if (parameter.nbytes() >= kAloneBytes) {
      buckets_.push_back({{parameter}, parameter.numel()});
      continue;
    }
    if (!open.parameters.empty() && open.parameters[0].dtype() != parameter.dtype()) close();
    open.parameters.push_back(parameter);
    open.elements += room_for(parameter);
    if (open.elements * parameter.element_size() >= kBucketBytes) close();
  }
  close();
}

ReplicaGradients::~ReplicaGradients() {
  for (const at::Tensor& leaf : hooked_)
    torch::autograd::impl::set_post_acc_grad_hooks(leaf, nullptr);
}

void ReplicaGradients::begin_last_backward(int stage) {
  for (Bucket& bucket : buckets_) {
    for (const at::Tensor& parameter : bucket.parameters) {
      const at::Tensor leaf = weights_.stand_in(parameter, stage);
      if (!leaf.defined()) continue;
      ++bucket.awaited;
      hooked_.push_back(leaf);
      torch::autograd::impl::set_post_acc_grad_hooks(leaf, std::make_unique<AfterAccumulating>([&] {
                                                       --bucket.awaited;
                                                       send_ready_buckets();
                                                     }));
    }
  }
  send_ready_buckets();
}

void ReplicaGradients::send_ready_buckets() {
  while (sent_ < buckets_.size() && buckets_[sent_].awaited == 0) send_next_bucket();
}

void ReplicaGradients::fill(Bucket& bucket) {
  int64_t offset = 0;
  for (const at::Tensor& parameter : bucket.parameters) {
    const at::Tensor gradient = weights_.take_gradient(parameter);
    present_.push_back(gradient.defined() ? 1 : 0);
    if (gradient.defined() && !gradient.is_sparse() && gradient.numel() == bucket.elements &&
        bucket.parameters.size() == 1 && gradient.is_non_overlapping_and_dense() &&
        gradient.strides() == parameter.strides()) {
      bucket.data = gradient.as_strided({bucket.elements}, {1});
      return;
    }
    if (!bucket.data.defined()) bucket.data = at::zeros({bucket.elements}, parameter.options());
    if (gradient.defined()) gradient_in(bucket.data, offset, parameter).copy_(gradient.to_dense());
    offset += room_for(parameter);
  }
}

void ReplicaGradients::send_next_bucket() {
  const at::NoGradGuard no_grad;
  Bucket& bucket = buckets_[sent_];
  fill(bucket);
  bucket.reducing.emplace(*step_.link, even_parts(*step_.link, bucket.data));
  ++sent_;
  bytes_under_way_ += bucket.data.nbytes();
  share_sums(kLagBytes + bucket.data.nbytes());
}

void ReplicaGradients::share_sums(size_t left_bytes) {
  while (summed_ < sent_ && (bytes_under_way_ > left_bytes || left_bytes == 0)) {
    Bucket& bucket = buckets_[summed_++];
    bytes_under_way_ -= bucket.data.nbytes();
    std::move(*bucket.reducing).finish();
    bucket.gathering = start_all_gather(*step_.link, even_parts(*step_.link, bucket.data));
  }
}

void ReplicaGradients::finish() {
  const at::NoGradGuard no_grad;
  while (sent_ < buckets_.size()) send_next_bucket();
  if (buckets_.empty()) return;
  share_sums(0);
  for (Bucket& bucket : buckets_) step_.link->finish_swap(std::move(bucket.gathering));
  step_.link->confirm_transfers();
  all_reduce(*step_.link, at::from_blob(present_.data(), {std::ssize(present_)}, at::kInt));
  auto is_present = present_.begin();
  for (const Bucket& bucket : buckets_) {
    int64_t offset = 0;
    for (const at::Tensor& parameter : bucket.parameters) {
      if (*is_present++ > 0)
        weights_.give_gradient(parameter, gradient_in(bucket.data, offset, parameter));
      offset += room_for(parameter);
    }
  }
}

}  // namespace blockgraph::detail
