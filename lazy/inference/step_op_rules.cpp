#include <ATen/EmptyTensor.h>
#include <ATen/TensorIterator.h>
#include <ATen/ops/from_blob.h>
#include <c10/util/strides.h>

#include <cmath>

#include "blockgraph/lazy/inference/op_rules.h"

namespace blockgraph::detail {
namespace {

using kernels::Step;
using StepKind = Step::Kind;

/// Returns the value of the argument at `position`, if that is pending.
PendingValue::Ptr pending_argument(OpContext& c, size_t position = 0) {
  const at::Tensor& tensor = c.tensor(position);
  c.obstacle = kNothingToJoin;
  return OpContext::is_float(tensor) ? c.pending.value_of(tensor) : nullptr;
}

/// Returns the strides that eager gives the result of an elementwise op, or none for contiguous
/// ones. They decide the layout of later results, even in dimensions of size 1. An undefined
/// operand stands for a number.
at::DimVector strides_after(std::initializer_list<at::Tensor> operands) {
  const auto is_plain = [](const at::Tensor& each) {
    return !each.defined() ||
           each.strides() == at::IntArrayRef(c10::contiguous_strides(each.sizes()));
  };
  if (std::ranges::all_of(operands, is_plain)) return {};
  at::TensorIteratorConfig config;
  config.add_owned_output(at::Tensor());
  for (const at::Tensor& each : operands) {
    config.add_owned_input(
        each.defined() ? at::detail::empty_strided_meta(each.sizes(), each.strides(), at::kFloat)
                       : at::detail::empty_meta({}, at::kFloat));
  }
  return at::DimVector(config.build().output().strides());
}

at::Tensor emit_step(OpContext& c, const Step& step, at::IntArrayRef strides) {
  PendingValue::Ptr value = c.after(c.pending.read(c.tensor(0)), step);
  return c.emit(value, strides);
}

at::Tensor unary(OpContext& c, const Step& step) {
  return pending_argument(c) ? emit_step(c, step, strides_after({c.tensor(0)})) : at::Tensor();
}

/// Eager's `hardtanh` gives its result the very strides of its input.
at::Tensor limited(OpContext& c, float low, float high) {
  if (!pending_argument(c)) return {};
  return emit_step(c, {.kind = StepKind::kClamp, .a = low, .b = high}, c.tensor(0).strides());
}

/// Returns the argument if it is a real number that float32 can hold.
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

at::Tensor relu6_rule(OpContext& c) { return limited(c, 0, 6); }

at::Tensor hardtanh_rule(OpContext& c) {
  const auto low = number_of(c.arguments[1]);
  const auto high = number_of(c.arguments[2]);
  if (!low || !high || *low > *high) return {};
  return limited(c, *low, *high);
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

template <StepKind kKind>
at::Tensor scalar_rule(OpContext& c) {
  const auto number = number_of(c.arguments[1]);
  if (!number || !pending_argument(c) ||
      (c.arguments.size() > 2 && number_of(c.arguments[2]) != 1.0F))
    return {};
  const at::DimVector strides = strides_after({c.tensor(0), at::Tensor()});
  if (kKind == StepKind::kAdd || kKind == StepKind::kSubtract)
    return emit_step(c, {.a = 1, .b = kKind == StepKind::kAdd ? *number : -*number}, strides);
  const float factor = kKind == StepKind::kMultiply ? *number : 1 / *number;
  if (kKind == StepKind::kDivide && !std::isnormal(factor)) return {};
  return emit_step(c, {.a = factor, .b = -0.0F}, strides);
}

/// Arithmetic on two tensors, of which one is pending and one has the sizes of the result.
template <StepKind kKind>
at::Tensor binary_rule(OpContext& c) {
  constexpr bool kCommutes = kKind == StepKind::kAdd || kKind == StepKind::kMultiply;
  const bool in_place = c.op.schema().is_mutable();
  if (!pending_argument(c) && (in_place || !pending_argument(c, 1))) return {};
  if (!c.can_read(c.tensor(0)) || !c.can_read(c.tensor(1)) ||
      (c.arguments.size() > 2 && number_of(c.arguments[2]) != 1.0F))
    return {};
  const bool swaps =
      kCommutes && !in_place && !at::is_expandable_to(c.tensor(1).sizes(), c.tensor(0).sizes());
  const at::Tensor& large = c.tensor(swaps ? 1 : 0);
  const at::Tensor& small = c.tensor(swaps ? 0 : 1);
  const auto operand = broadcast(small.sizes(), large.sizes());
  if (!operand || (operand->run < 8 && operand->run < large.numel()))
    return c.decline("no kernel takes this broadcast");
  PendingValue::Ptr value = c.pending.read(large);
  PendingValue::Ptr other = c.pending.read(small);
  const auto is_sigmoid_of = [](const PendingValue::Ptr& a, const PendingValue::Ptr& b) {
    return a->kind == PendingValue::Kind::kStep && a->step.kind == StepKind::kSigmoid &&
           a->inputs[0] == b;
  };
  if (kKind == StepKind::kMultiply && is_sigmoid_of(value, other)) std::swap(value, other);
  if (kKind == StepKind::kMultiply && is_sigmoid_of(other, value)) {
    value = c.after(std::move(value), {StepKind::kSilu});
  } else {
    value = c.after(std::move(value), {kKind, *operand}, std::move(other));
  }
  return c.emit(value, strides_after({c.tensor(0), c.tensor(1)}));
}

at::Tensor masked_fill_rule(OpContext& c) {
  const at::Tensor& mask = c.tensor(1);
  const c10::IValue& fill = c.arguments[2];
  const auto number = fill.isDouble() && std::isinf(fill.toDouble())
                          ? std::optional(static_cast<float>(fill.toDouble()))
                          : number_of(fill);
  PendingValue::Ptr value = pending_argument(c);
  if (!value || !number || !mask.defined() || !mask.is_cpu() || mask.is_nested() ||
      mask.layout() != at::kStrided || mask.scalar_type() != at::kBool)
    return {};
  const auto operand = broadcast(mask.sizes(), value->sizes);
  if (!operand) return c.decline("no kernel takes this broadcast");
  PendingValue::Ptr flags = c.pending.computer.empty(mask.sizes());
  at::from_blob(flags->mutable_data(), mask.sizes()).copy_(mask);
  value = c.after(std::move(value), {StepKind::kFill, *operand, *number}, std::move(flags));
  return c.emit(value);
}

at::Tensor batch_norm_rule(OpContext& c) {
  const at::Tensor& x = c.tensor(0);
  if (c.arguments[5].toBool()) return c.decline("it is in train mode");
  if (!c.can_read(x) || (!x.is_contiguous() && !pending_argument(c)) || x.dim() < 2 ||
      (!x.is_contiguous() && !x.is_contiguous(at::MemoryFormat::ChannelsLast)))
    return {};
  const int64_t channels = x.size(1);
  const int64_t plane = x.numel() / (x.size(0) * channels);
  if ((plane > 1 ? plane : channels) < 16 && !pending_argument(c)) return {};
  // The weight, the bias, the mean and the variance.
  std::array<const float*, 4> given{};
  for (size_t i = 0; i < given.size(); ++i) {
    const at::Tensor& tensor = c.tensor(i + 1);
    if (!tensor.defined() && i < 2) continue;
    if (!c.can_read(tensor) || tensor.sizes() != at::IntArrayRef(channels) ||
        !tensor.is_contiguous())
      return {};
    given[i] = tensor.const_data_ptr<float>();
  }
  PendingValue::Ptr constants = c.pending.computer.empty(2 * channels);
  kernels::fold_norm(given, channels, static_cast<float>(c.arguments[7].toDouble()),
                     constants->mutable_data());
  const auto operand = kernels::Operand::per_channel(nullptr, channels, plane);
  const PendingValue::Ptr value = c.after(
      c.pending.read(x), {.kind = StepKind::kNormalize, .operand = operand, .shifts = channels},
      std::move(constants));
  return c.emit(value, x.is_contiguous() ? at::DimVector()
                                         : strides_in(at::MemoryFormat::ChannelsLast, x.sizes()));
}

}  // namespace

std::span<const NamedRule> step_rules() {
  static constexpr auto kRules = std::to_array<NamedRule>({
      {"add", "Tensor", binary_rule<StepKind::kAdd>},
      {"add_", "Tensor", binary_rule<StepKind::kAdd>},
      {"add", "Scalar", scalar_rule<StepKind::kAdd>},
      {"add_", "Scalar", scalar_rule<StepKind::kAdd>},
      {"sub", "Tensor", binary_rule<StepKind::kSubtract>},
      {"sub_", "Tensor", binary_rule<StepKind::kSubtract>},
      {"sub", "Scalar", scalar_rule<StepKind::kSubtract>},
      {"sub_", "Scalar", scalar_rule<StepKind::kSubtract>},
      {"mul", "Tensor", binary_rule<StepKind::kMultiply>},
      {"mul_", "Tensor", binary_rule<StepKind::kMultiply>},
      {"mul", "Scalar", scalar_rule<StepKind::kMultiply>},
      {"mul_", "Scalar", scalar_rule<StepKind::kMultiply>},
      {"div", "Tensor", binary_rule<StepKind::kDivide>},
      {"div_", "Tensor", binary_rule<StepKind::kDivide>},
      {"div", "Scalar", scalar_rule<StepKind::kDivide>},
      {"div_", "Scalar", scalar_rule<StepKind::kDivide>},
      {"masked_fill", "Scalar", masked_fill_rule},
      {"masked_fill_", "Scalar", masked_fill_rule},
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
      {"hardsigmoid", "", activation_rule<StepKind::kHardsigmoid>},
      {"hardsigmoid_", "", activation_rule<StepKind::kHardsigmoid>},
      {"hardswish", "", activation_rule<StepKind::kHardswish>},
      {"hardswish_", "", activation_rule<StepKind::kHardswish>},
  });
  return kRules;
}

}  // namespace blockgraph::detail
