#include "blockgraph/lazy/inference/op_rules.h"

namespace blockgraph::detail {
namespace {

using ValueKind = PendingValue::Kind;

at::Tensor decline(OpContext& context, std::string_view obstacle) {
  context.obstacle = obstacle;
  return {};
}

/// Completes `product`, whose kind and shape are set. `weight` is contiguous once its output
/// channels come first.
at::Tensor emit_product(OpContext& context, PendingValue::Ptr product, const at::Tensor& input,
                        const at::Tensor& weight, const at::Tensor& bias) {
  const int64_t outputs = product->sizes[product->channel_dim];
  if (!is_plain(input) || !is_plain(weight) || (bias.defined() && !is_plain(bias)))
    return decline(context, "its tensors are not float32 on the CPU");
  if (!context.weights.dtype_of(weight))
    return decline(context, "its weight is no parameter or buffer of the model");
  if (bias.defined() && (bias.dim() != 1 || bias.size(0) != outputs))
    return decline(context, "its bias is not a vector of its outputs");
  if (context.is_held(input)) return {};
  if (const SmallMatrix* held = context.weights.held(weight)) {
    const int64_t columns = held->values.size(1);
    if (weight.numel() != outputs * columns || weight.storage_offset() % columns != 0) return {};
  }
  // A weight that could change unseen is read now, and later ops then get a pass of their own.
  const bool at_once = !context.weights.give(*product, weight, outputs);
  std::vector<float> shifts = bias.defined() ? floats_of(bias) : std::vector<float>();
  product->input = context.pending.read(input, at_once);
  if (bias.defined())
    product =
        after_step(std::move(product), {kernels::Step::Kind::kShiftChannels}, std::move(shifts));
  if (at_once) context.pending.compute(*product);
  return context.pending.add(std::move(product));
}

/// `weight` has its outputs in dimension `out`.
at::Tensor emit_linear(OpContext& context, const at::Tensor& input, const at::Tensor& weight,
                       int64_t out, const at::Tensor& bias) {
  if (!input.defined() || !weight.defined() || input.is_nested() ||
      weight.layout() != at::kStrided || input.dim() == 0 || weight.dim() != 2 ||
      input.size(-1) != weight.size(1 - out))
    return {};
  if (weight.stride(1 - out) != 1 || weight.stride(out) != weight.size(1 - out))
    return decline(context, "its weight is not stored as [outputs, inputs]");
  auto product = std::make_shared<PendingValue>(ValueKind::kLinear, at::DimVector(input.sizes()),
                                                input.dim() - 1);
  product->sizes.back() = weight.size(out);
  return emit_product(context, std::move(product), input, weight, bias);
}

at::Tensor linear_rule(OpContext& c) {
  return emit_linear(c, c.tensor(0), c.tensor(1), 0, c.tensor(2));
}

at::Tensor matmul_rule(OpContext& c) { return emit_linear(c, c.tensor(0), c.tensor(1), 1, {}); }

at::Tensor mm_rule(OpContext& c) { return c.tensor(0).dim() == 2 ? matmul_rule(c) : at::Tensor(); }

at::Tensor addmm_rule(OpContext& c) {
  if (c.tensor(1).dim() != 2 || !c.tensor(0).defined() || !c.arguments[3].toScalar().equal(1) ||
      !c.arguments[4].toScalar().equal(1))
    return {};
  return emit_linear(c, c.tensor(1), c.tensor(2), 1, c.tensor(0));
}

/// The element for dimension `dim` of a list that has one for each, or one for both; else -1.
int64_t for_dimension(const c10::IValue& list, size_t dim) {
  const at::ArrayRef<c10::IValue> items = list.toListRef();
  return items.size() == 1 || items.size() == 2 ? items[dim % items.size()].toInt() : -1;
}

/// The windows over `input`, if they are valid and eager's result would be contiguous.
std::optional<kernels::Windows> windows_of(const at::Tensor& input, at::IntArrayRef kernel,
                                           const c10::IValue& stride, const c10::IValue& padding,
                                           const c10::IValue& dilation) {
  constexpr int64_t kMost = std::numeric_limits<int32_t>::max();
  if (!is_plain(input) || input.dim() != 4 ||
      input.suggest_memory_format() != at::MemoryFormat::Contiguous)
    return std::nullopt;
  std::array<kernels::Slide, 2> slides;
  for (size_t dim = 0; dim < 2; ++dim) {
    const kernels::Slide slide{input.sizes()[dim + 2], kernel[dim], for_dimension(stride, dim),
                               for_dimension(padding, dim), for_dimension(dilation, dim)};
    if (std::min({slide.kernel, slide.stride, slide.padding + 1, slide.dilation}) < 1 ||
        std::max({slide.kernel, slide.input, slide.padding, slide.dilation}) > kMost / 4 ||
        slide.input + 2 * slide.padding <= slide.dilation * (slide.kernel - 1))
      return std::nullopt;
    slides[dim] = slide;
  }
  const kernels::Windows windows{input.size(0), input.size(1), slides[0], slides[1]};
  return windows.input_plane() < kMost ? std::optional(windows) : std::nullopt;
}

PendingValue::Ptr over_windows(ValueKind kind, const kernels::Windows& windows, int64_t channels) {
  auto value = std::make_shared<PendingValue>(
      kind, at::DimVector{windows.batch, channels, windows.down.output(), windows.across.output()},
      1);
  value->windows = windows;
  return value;
}

at::Tensor conv2d_rule(OpContext& c) {
  const at::Tensor& weight = c.tensor(1);
  if (!is_plain(c.tensor(0)) || !is_plain(weight))
    return decline(c, "its tensors are not float32 on the CPU");
  if (c.arguments[6].toInt() != 1) return decline(c, "it has groups");
  if (weight.dim() != 4) return {};
  const auto windows = windows_of(c.tensor(0), weight.sizes().slice(2), c.arguments[3],
                                  c.arguments[4], c.arguments[5]);
  if (!windows || windows->channels != weight.size(1) || !weight.is_contiguous() ||
      weight.suggest_memory_format() != at::MemoryFormat::Contiguous)
    return decline(c, "its tensors are not laid out as [batch, channels, height, width]");
  return emit_product(c, over_windows(ValueKind::kConvolution, *windows, weight.size(0)),
                      c.tensor(0), weight, c.tensor(2));
}

at::Tensor max_pool2d_rule(OpContext& c) {
  const c10::IValue& kernel = c.arguments[1];
  const auto windows = windows_of(c.tensor(0), {for_dimension(kernel, 0), for_dimension(kernel, 1)},
                                  c.arguments[2].toListRef().empty() ? kernel : c.arguments[2],
                                  c.arguments[3], c.arguments[4]);
  const auto is_valid = [](const kernels::Slide& slide) {
    return slide.padding <= slide.kernel / 2;
  };
  if (!windows || c.arguments[5].toBool() || !is_valid(windows->down) || !is_valid(windows->across))
    return {};
  PendingValue::Ptr value = over_windows(ValueKind::kMaxPool, *windows, windows->channels);
  value->input = c.pending.read(c.tensor(0), /*at_once=*/true);
  if (value->input->borrowed.defined()) c.pending.compute(*value);
  return c.pending.add(std::move(value));
}

}  // namespace

std::span<const NamedRule> layer_rules() {
  static constexpr auto kRules = std::to_array<NamedRule>({{"linear", "", linear_rule},
                                                           {"matmul", "", matmul_rule},
                                                           {"mm", "", mm_rule},
                                                           {"addmm", "", addmm_rule},
                                                           {"conv2d", "", conv2d_rule},
                                                           {"max_pool2d", "", max_pool2d_rule}});
  return kRules;
}

}  // namespace blockgraph::detail
