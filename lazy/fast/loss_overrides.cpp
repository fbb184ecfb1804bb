#include <ATen/ops/cross_entropy_loss_compositeimplicitautograd_dispatch.h>

#include "blockgraph/lazy/fast/fused_node.h"
#include "blockgraph/lazy/fast/overrides.h"
#include "blockgraph/lazy/tensor/shards.h"

namespace blockgraph::detail {
namespace {

/// Whether nothing but `tensor` can reach its memory, not even a checkpoint's weak reference.
bool is_sole_owner(const at::Tensor& tensor) {
  if (tensor.use_count() != 1 || tensor.storage().use_count() != 1 || !tensor.storage().resizable())
    return false;
  return tensor.storage().getWeakStorageImpl().weak_use_count() == 2;
}

/// The cross-entropy of each row of some logits. It keeps two numbers a row in place of their
/// log-softmax, and writes their gradient over them if it can.
struct RowLosses {
  using Tensors = FusedBackward::Tensors;

  at::Tensor forward(const at::Tensor& logits, const at::Tensor& targets) const {
    const int64_t rows = logits.size(0);
    const int64_t width = logits.size(1);
    const at::Tensor sums = empty_floats({rows, 2});
    const at::Tensor means = smoothing != 0 ? logits.detach().mean(1) : at::Tensor();
    const at::Tensor losses = empty_floats(rows);
    const float* x = floats_in(logits);
    kernels::log_sums({x, rows, width}, room_in(sums));
    const float* sum = floats_in(sums);
    float* loss = room_in(losses);
    for (const int64_t target : std::span(targets.const_data_ptr<int64_t>(), rows)) {
      *loss = target == ignored ? 0 : (1 - smoothing) * (sum[1] - (x[target] - sum[0]));
      if (target != ignored && smoothing != 0)
        *loss += smoothing * (sum[1] - (floats_in(means)[loss - floats_in(losses)] - sum[0]));
      x += width, sum += 2, ++loss;
    }
    FusedBackward{"FastCrossEntropyBackward", std::bind_front(&RowLosses::backward, *this),
                  std::bind_front(&RowLosses::reference, *this)}
        .attach({logits}, {targets, sums}, {losses});
    return losses;
  }

  Tensors backward(const Tensors& saved, const Tensors& gradients) const {
    const at::Tensor& logits = saved[0];
    const int64_t rows = logits.size(0);
    const int64_t width = logits.size(1);
    const at::Tensor dy = gradients[0].masked_fill(saved[1] == ignored, 0).contiguous();
    const at::Tensor dx =
        is_sole_owner(logits) ? logits.variable_data() : empty_floats(logits.sizes());
    float* row = room_in(dx);
    const float* factor = floats_in(dy);
    kernels::log_sums_gradient({floats_in(logits), rows, width}, floats_in(saved[2]),
                               smoothing / static_cast<float>(width), factor, row);
    for (const int64_t target : std::span(saved[1].const_data_ptr<int64_t>(), rows)) {
      if (target != ignored) row[target] -= (1 - smoothing) * *factor;
      row += width, ++factor;
    }
    return {dx};
  }

  Tensors reference(const Tensors& saved) const {
    return {at::compositeimplicitautograd::cross_entropy_loss(
        saved[0], saved[1], {}, at::Reduction::None, ignored, smoothing)};
  }

  int64_t ignored;
  float smoothing;
};

OptionalTensor fast_cross_entropy(const at::Tensor& logits, const at::Tensor& given,
                                  const OptionalTensor& weight, int64_t reduction,
                                  const c10::SymInt& ignore_index, double smoothing) {
  constexpr int64_t kLeastLogits = 16384;
  constexpr int64_t kLeastClasses = 32;
  if (!FusedBackward::can_take(logits) || logits.dim() != 2 || !logits.is_contiguous() ||
      logits.numel() < kLeastLogits || logits.size(1) < kLeastClasses ||
      (weight && weight->defined()) || std::isnan(smoothing) || smoothing < 0 || smoothing >= 1 ||
      !given.defined() || !given.is_cpu() || given.layout() != at::kStrided ||
      given.scalar_type() != at::kLong || given.sizes() != at::IntArrayRef(logits.size(0)) ||
      (logits.key_set().has(kUpperKey) && OnDemand::of(logits) != nullptr))
    return {};
  const int64_t ignored = ignore_index.expect_int();
  const at::Tensor targets = given.clone(at::MemoryFormat::Contiguous);
  int64_t count = 0;
  for (const int64_t target : std::span(targets.const_data_ptr<int64_t>(), targets.numel())) {
    if (target == ignored) continue;
    if (target < 0 || target >= logits.size(1)) return {};
    ++count;
  }
  if (count == 0) return {};
  const at::Tensor losses =
      RowLosses{ignored, static_cast<float>(smoothing)}.forward(logits, targets);
  return reduction == at::Reduction::None  ? losses
         : reduction == at::Reduction::Sum ? losses.sum()
                                           : losses.sum() / count;
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, AutogradCPU, library) {
  override_composite<at::_ops::cross_entropy_loss, fast_cross_entropy,
                     at::compositeimplicitautograd::cross_entropy_loss_symint>(library);
}

}  // namespace blockgraph::detail
