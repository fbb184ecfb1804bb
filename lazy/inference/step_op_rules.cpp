#include <cmath>

#include "blockgraph/lazy/inference/op_rules.h"

namespace blockgraph::detail {
namespace {

using kernels::Step;
using StepKind = Step::Kind;

/// The value of the argument at `position`, if that is pending.
PendingValue::Ptr pending_argument(const OpContext& c, size_t position = 0) {
  const at::Tensor& tensor = c.tensor(position);
  return is_plain(tensor) ? c.pending.value_of(tensor) : nullptr;
}

/// Makes `value` the result of the op, which may work in place.
at::Tensor emit_step(OpContext& c, const PendingValue::Ptr& value, bool at_once = false) {
  at::Tensor result;
  if (c.op.schema().is_mutable()) {
    result = c.tensor(0);
    c.pending.replace(result, value);
  } else {
    result = c.pending.add(value);
  }
  if (at_once) c.pending.compute(*value);
  return result;
}

at::Tensor unary(OpContext& c, Step step) {
  PendingValue::Ptr input = pending_argument(c);
  return input ? emit_step(c, after_step(std::move(input), step)) : at::Tensor();
}

/// A real number that float32 can hold.
std::optional<float> number_of(const c10::IValue& argument) {
  if (!argument.isDouble() && !argument.isInt()) return std::nullopt;
  const double number = argument.toScalar().toDouble();
  if (std::abs(number) > std::numeric_limits<float>::max() || std::isnan(number))
    return std::nullopt;
  return static_cast<float>(number);
}

template <StepKind kKind>
at::Tensor activation_rule(OpContext& c) {
  return unary(c, {kKind});
}

at::Tensor relu_rule(OpContext& c) { return unary(c, {.kind = StepKind::kClamp, .b = INFINITY}); }

at::Tensor relu6_rule(OpContext& c) { return unary(c, {.kind = StepKind::kClamp, .b = 6}); }

at::Tensor hardtanh_rule(OpContext& c) {
  const auto low = number_of(c.arguments[1]);
  const auto high = number_of(c.arguments[2]);
  if (!low || !high || *low > *high) return {};
  return unary(c, {.kind = StepKind::kClamp, .a = *low, .b = *high});
}

at::Tensor leaky_relu_rule(OpContext& c) {
  const auto slope = number_of(c.arguments[1]);
  return slope ? unary(c, {.kind = StepKind::kLeakyRelu, .a = *slope}) : at::Tensor();
}

at::Tensor gelu_rule(OpContext& c) {
  const std::string_view form = c.arguments[1].toStringView();
  if (form != "none" && form != "tanh") return {};
  return unary(c, {form == "none" ? StepKind::kGelu : StepKind::kGeluTanh});
}

/// In eval mode, dropout returns its very argument.
at::Tensor dropout_rule(OpContext& c) {
  const double rate = c.arguments[1].toDouble();
  const bool passes = !c.arguments[2].toBool() && rate >= 0 && rate <= 1 && pending_argument(c);
  return passes ? c.tensor(0) : at::Tensor();
}

/// Whether `operand` has one number for each channel of `value`, and broadcasts along all else.
bool is_per_channel(const at::Tensor& operand, const PendingValue& value) {
  const int64_t dim = value.channel_dim - (std::ssize(value.sizes) - operand.dim());
  return operand.dim() <= std::ssize(value.sizes) && dim >= 0 &&
         operand.size(dim) == operand.numel() && operand.numel() == value.sizes[value.channel_dim];
}

/// `add` and `mul`, with a number, a tensor of the same shape, or one for each channel.
template <bool kAdds>
at::Tensor binary_rule(OpContext& c) {
  if (kAdds && number_of(c.arguments[2]) != 1.0F) return {};
  if (!c.arguments[1].isTensor()) {
    const auto number = number_of(c.arguments[1]);
    if (!number) return {};
    return unary(
        c, {.kind = StepKind::kAffine, .a = kAdds ? 1 : *number, .b = kAdds ? *number : -0.0F});
  }
  const size_t own = c.op.schema().is_mutable() || pending_argument(c) ? 0 : 1;
  PendingValue::Ptr input = pending_argument(c, own);
  const at::Tensor& other = c.tensor(1 - own);
  if (!input || !is_plain(other) || !other.is_contiguous() || c.is_held(other)) return {};
  if (other.sizes() == at::IntArrayRef(input->sizes)) {
    PendingValue::Ptr value =
        after_step(std::move(input), {kAdds ? StepKind::kAdd : StepKind::kMultiply});
    value->operand = c.pending.read(other, /*at_once=*/true);
    const bool at_once = value->operand->borrowed.defined();
    return emit_step(c, value, at_once);
  }
  if (!is_per_channel(other, *input)) return {};
  return emit_step(
      c, after_step(std::move(input), {kAdds ? StepKind::kShiftChannels : StepKind::kScaleChannels},
                    floats_of(other)));
}

at::Tensor batch_norm_rule(OpContext& c) {
  PendingValue::Ptr input = pending_argument(c);
  if (!input || input->channel_dim != 1 || c.arguments[5].toBool()) return {};
  const int64_t channels = input->sizes[1];
  // The weight, the bias, the mean and the variance.
  std::array<const float*, 4> given{};
  for (size_t i = 0; i < given.size(); ++i) {
    const at::Tensor& tensor = c.tensor(i + 1);
    if (!tensor.defined() && i < 2) continue;
    if (!is_plain(tensor) || tensor.sizes() != at::IntArrayRef(channels) || !tensor.is_contiguous())
      return {};
    given[i] = tensor.const_data_ptr<float>();
  }
  const auto [weight, bias, mean, variance] = given;
  const auto epsilon = static_cast<float>(c.arguments[7].toDouble());
  std::vector<float> constants(2 * channels);
  for (int64_t i = 0; i < channels; ++i) {
    constants[i] = (weight != nullptr ? weight[i] : 1) / std::sqrt(variance[i] + epsilon);
    constants[channels + i] = (bias != nullptr ? bias[i] : 0) - mean[i] * constants[i];
  }
  return emit_step(c, after_step(std::move(input), {StepKind::kNormalize}, std::move(constants)));
}

}  // namespace

std::span<const NamedRule> step_rules() {
  static constexpr auto kRules = std::to_array<NamedRule>({
      {"add", "Tensor", binary_rule<true>},
      {"add_", "Tensor", binary_rule<true>},
      {"add", "Scalar", binary_rule<true>},
      {"add_", "Scalar", binary_rule<true>},
      {"mul", "Tensor", binary_rule<false>},
      {"mul_", "Tensor", binary_rule<false>},
      {"mul", "Scalar", binary_rule<false>},
      {"mul_", "Scalar", binary_rule<false>},
      {"batch_norm", "", batch_norm_rule},
      {"dropout", "", dropout_rule},
      {"dropout_", "", dropout_rule},
      {"feature_dropout", "", dropout_rule},
      {"relu", "", relu_rule},
      {"relu_", "", relu_rule},
      {"relu6", "", relu6_rule},
      {"relu6_", "", relu6_rule},
      {"hardtanh", "", hardtanh_rule},
      {"hardtanh_", "", hardtanh_rule},
      {"leaky_relu", "", leaky_relu_rule},
      {"leaky_relu_", "", leaky_relu_rule},
      {"gelu", "", gelu_rule},
      {"gelu_", "", gelu_rule},
      {"silu", "", activation_rule<StepKind::kSilu>},
      {"silu_", "", activation_rule<StepKind::kSilu>},
      {"sigmoid", "", activation_rule<StepKind::kSigmoid>},
      {"sigmoid_", "", activation_rule<StepKind::kSigmoid>},
      {"tanh", "", activation_rule<StepKind::kTanh>},
      {"tanh_", "", activation_rule<StepKind::kTanh>},
      {"hardswish", "", activation_rule<StepKind::kHardswish>},
      {"hardswish_", "", activation_rule<StepKind::kHardswish>},
  });
  return kRules;
}

}  // namespace blockgraph::detail
