#include <ATen/ops/rms_norm_compositeimplicitautograd_dispatch.h>

#include "blockgraph/lazy/fast/fused_node.h"
#include "blockgraph/lazy/fast/overrides.h"

namespace blockgraph::detail {
namespace {

/// With fewer elements in a plane or in a row, the vectors would be mostly empty.
constexpr int64_t kLeastNormed = 12;

std::optional<kernels::Norm> batch_norm_of(const at::Tensor& x, const at::Tensor& weight) {
  if (!is_contiguous_float(x) || x.dim() < 3 ||
      x.suggest_memory_format() != at::MemoryFormat::Contiguous || !is_absent_or(weight, x.size(1)))
    return {};
  const int64_t plane = x.numel() / x.size(0) / x.size(1);
  if (plane < kLeastNormed) return {};
  return {{floats_in(x), x.size(0), x.size(1), plane, floats_in(weight)}};
}

std::optional<ThreeTensors> fast_batch_norm(const at::Tensor& x, const OptionalTensor& weight,
                                            const OptionalTensor& given_bias,
                                            const OptionalTensor& given_mean,
                                            const OptionalTensor& given_variance, bool training,
                                            double momentum, double epsilon) {
  const auto norm = batch_norm_of(x, weight.value_or(at::Tensor()));
  const at::Tensor bias = given_bias.value_or(at::Tensor());
  const at::Tensor running_mean = given_mean.value_or(at::Tensor());
  const at::Tensor running_variance = given_variance.value_or(at::Tensor());
  if (!training || !norm || epsilon <= 0 || !is_absent_or(bias, norm->channels) ||
      !is_absent_or(running_mean, norm->channels) ||
      !is_absent_or(running_variance, norm->channels) ||
      running_mean.defined() != running_variance.defined())
    return {};
  ThreeTensors results{empty_floats(x.sizes()), empty_floats(norm->channels),
                       empty_floats(norm->channels)};
  float* means = room_in(std::get<1>(results));
  float* scales = room_in(std::get<2>(results));
  kernels::batch_norm(*norm, floats_in(bias), static_cast<float>(epsilon), means, scales,
                      room_in(std::get<0>(results)));
  const auto count = static_cast<double>(norm->batch * norm->plane);
  const auto follow = [&](float& average, double value) {
    average = static_cast<float>(momentum * value + (1 - momentum) * average);
  };
  float* mean_averages = room_in(running_mean);
  float* variance_averages = room_in(running_variance);
  for (int64_t c = 0; c < norm->channels; ++c) {
    if (mean_averages != nullptr) {
      follow(mean_averages[c], means[c]);
      follow(variance_averages[c], scales[c] * count / (count - 1));
    }
    scales[c] = static_cast<float>(1 / std::sqrt(scales[c] + epsilon));
  }
  return results;
}

/// Returns those of a norm's gradients that are `wanted`, from this `kernel`.
ThreeTensors norm_gradients(const kernels::Norm& norm, const at::Tensor& dy, at::IntArrayRef sizes,
                            std::array<bool, 3> wanted,
                            decltype(kernels::batch_norm_gradient) kernel) {
  const at::Tensor dx = wanted[0] ? empty_floats(dy.sizes()) : at::Tensor();
  const at::Tensor dweight = empty_floats(sizes);
  const at::Tensor dbias = empty_floats(sizes);
  kernel(norm, floats_in(dy.contiguous()), {room_in(dx), room_in(dweight), room_in(dbias)});
  return {dx, wanted[1] ? dweight : at::Tensor(), wanted[2] ? dbias : at::Tensor()};
}

std::optional<ThreeTensors> fast_batch_norm_gradient(
    const at::Tensor& dy, const at::Tensor& x, const OptionalTensor& weight,
    const OptionalTensor& /*running_mean*/, const OptionalTensor& /*running_variance*/,
    const OptionalTensor& means, const OptionalTensor& scales, bool training, double /*epsilon*/,
    std::array<bool, 3> wanted) {
  auto norm = batch_norm_of(x, weight.value_or(at::Tensor()));
  const auto fits = [&](const OptionalTensor& tensor) {
    return tensor && tensor->defined() && is_absent_or(*tensor, norm->channels);
  };
  if (!training || !norm || !is_plain_float(dy) || dy.sizes() != x.sizes() || !fits(means) ||
      !fits(scales))
    return {};
  norm->means = floats_in(*means);
  norm->scales = floats_in(*scales);
  return norm_gradients(*norm, dy, norm->channels, wanted, kernels::batch_norm_gradient);
}

/// Returns the width of the rows that a norm over these last `sizes` has, or 0 to leave it to
/// libtorch.
int64_t normed_width(const at::Tensor& x, at::IntArrayRef sizes, const at::Tensor& weight,
                     const at::Tensor& bias) {
  const bool fits = is_plain_float(x) && !sizes.empty() && std::ssize(sizes) <= x.dim() &&
                    x.sizes().slice(x.dim() - sizes.size()) == sizes &&
                    is_absent_or(weight, sizes) && is_absent_or(bias, sizes);
  return fits && c10::multiply_integers(sizes) >= kLeastNormed ? c10::multiply_integers(sizes) : 0;
}

/// Returns the normalized rows of a contiguous `x`, and their means and inverse roots as two rows.
TwoTensors normalize_rows(const at::Tensor& x, int64_t width, const at::Tensor& weight,
                          const at::Tensor& bias, bool centers, double epsilon) {
  using Kind = kernels::Step::Kind;
  c10::SmallVector<kernels::Step, 2> steps;
  if (weight.defined()) steps.push_back({Kind::kMultiply, {floats_in(weight), width}});
  if (bias.defined()) steps.push_back({Kind::kAdd, {floats_in(bias), width}});
  const at::Tensor y = empty_floats(x.sizes());
  const at::Tensor moments = empty_floats({2, x.numel() / width});
  kernels::normalize({floats_in(x), x.numel() / width, width}, centers, static_cast<float>(epsilon),
                     steps, room_in(y), room_in(moments));
  return {y, moments};
}

std::optional<ThreeTensors> fast_layer_norm(const at::Tensor& x, c10::SymIntArrayRef sizes,
                                            const OptionalTensor& given_weight,
                                            const OptionalTensor& given_bias, double epsilon) {
  const at::Tensor weight = given_weight.value_or(at::Tensor());
  const at::Tensor bias = given_bias.value_or(at::Tensor());
  const int64_t width = normed_width(x, C10_AS_INTARRAYREF_SLOW(sizes), weight, bias);
  if (width == 0) return {};
  const auto [y, moments] =
      normalize_rows(x.contiguous(), width, weight, bias, /*centers=*/true, epsilon);
  at::DimVector one_a_row(x.sizes());
  std::fill(one_a_row.end() - std::ssize(sizes), one_a_row.end(), 1);
  const auto statistic = [&](int64_t number) {
    const at::Tensor copy = empty_floats(one_a_row);
    std::copy_n(floats_in(moments) + number * copy.numel(), copy.numel(), room_in(copy));
    return copy;
  };
  return {{y, statistic(0), statistic(1)}};
}

std::optional<ThreeTensors> fast_layer_norm_gradient(
    const at::Tensor& dy, const at::Tensor& x, c10::SymIntArrayRef sizes, const at::Tensor& means,
    const at::Tensor& scales, const OptionalTensor& given_weight, const OptionalTensor& bias,
    std::array<bool, 3> wanted) {
  const at::Tensor weight = given_weight.value_or(at::Tensor());
  const int64_t width =
      normed_width(x, C10_AS_INTARRAYREF_SLOW(sizes), weight, bias.value_or(at::Tensor()));
  const auto fits = [&](const at::Tensor& tensor) {
    return is_contiguous_float(tensor) && tensor.numel() * width == x.numel();
  };
  if (width == 0 || !is_plain_float(dy) || dy.sizes() != x.sizes() || !fits(means) || !fits(scales))
    return {};
  const at::Tensor rows = x.contiguous();
  return norm_gradients({floats_in(rows), means.numel(), width, 1, floats_in(weight),
                         floats_in(means), floats_in(scales)},
                        dy, C10_AS_INTARRAYREF_SLOW(sizes), wanted, kernels::layer_norm_gradient);
}

OptionalTensor fast_rms_norm(const at::Tensor& x, c10::SymIntArrayRef given_sizes,
                             const OptionalTensor& given_weight,
                             std::optional<double> given_epsilon) {
  using Tensors = FusedBackward::Tensors;
  const at::Tensor weight = given_weight.value_or(at::Tensor());
  const at::DimVector sizes(C10_AS_INTARRAYREF_SLOW(given_sizes));
  const int64_t width = normed_width(x, sizes, weight, {});
  if (width == 0 || !x.is_contiguous() || !FusedBackward::can_take(x) ||
      (weight.defined() && !FusedBackward::can_take(weight)))
    return {};
  const double epsilon = given_epsilon.value_or(std::numeric_limits<float>::epsilon());
  const auto [y, moments] = normalize_rows(x, width, weight, {}, /*centers=*/false, epsilon);
  const auto backward = [sizes, width](const Tensors& saved, const Tensors& gradients) -> Tensors {
    // A sharded weight has data only while an op reads it.
    const at::Tensor own = saved[1].defined() ? saved[1].clone() : at::Tensor();
    const at::Tensor input = saved[0].key_set().has(kUpperKey) ? saved[0].clone() : saved[0];
    const int64_t rows = saved[2].size(1);
    const auto [dx, dweight, dbias] = norm_gradients(
        {floats_in(input), rows, width, 1, floats_in(own), nullptr, floats_in(saved[2]) + rows},
        gradients[0], sizes, {true, own.defined(), false}, kernels::layer_norm_gradient);
    return {dx, dweight};
  };
  const auto reference = [sizes, epsilon](const Tensors& saved) -> Tensors {
    const FastKernels off(false);
    return {at::rms_norm(saved[0], sizes,
                         saved[1].defined() ? OptionalTensor(saved[1]) : std::nullopt, epsilon)};
  };
  FusedBackward{"FastRmsNormBackward", backward, reference}.attach({x, weight}, {moments}, {y});
  return y;
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, BackendSelect, library) {
  override_kernel<at::_ops::native_batch_norm, fast_batch_norm>(library);
  override_kernel<at::_ops::native_batch_norm_backward, fast_batch_norm_gradient>(library);
  override_kernel<at::_ops::native_layer_norm, fast_layer_norm>(library);
  override_kernel<at::_ops::native_layer_norm_backward, fast_layer_norm_gradient>(library);
}

TORCH_LIBRARY_IMPL(aten, AutogradCPU, library) {
  override_composite<at::_ops::rms_norm, fast_rms_norm,
                     at::compositeimplicitautograd::rms_norm_symint>(library);
}

}  // namespace blockgraph::detail
