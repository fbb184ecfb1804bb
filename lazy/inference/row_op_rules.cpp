#include <ranges>

#include "blockgraph/lazy/inference/op_rules.h"

namespace blockgraph::detail {
namespace {

/// With shorter rows, most lanes of a vector would be idle.
constexpr int64_t kLeastWidth = 16;
constexpr std::string_view kShortRows = "its rows are short";

/// Returns the norm of each `width` elements of the op's first argument, scaled and shifted by a
/// `weight` and a `bias` that start at dimension `dim`.
at::Tensor emit_norm(OpContext& c, int64_t width, bool centers, double epsilon, int64_t dim,
                     const at::Tensor& weight, const at::Tensor& bias,
                     at::IntArrayRef strides = {}) {
  if (width < kLeastWidth) return c.decline(kShortRows);
  PendingValue::Ptr value =
      c.make("norm", c.tensor(0).sizes(), {c.pending.read(c.tensor(0))},
             [=](const PendingValue& own, kernels::Steps steps, float* y) {
               kernels::normalize({own.input(0), own.numel / width, width}, centers,
                                  static_cast<float>(epsilon), steps, y);
             });
  value = c.after_per_channel(std::move(value), dim, kernels::Step::Kind::kMultiply, weight);
  value = c.after_per_channel(std::move(value), dim, kernels::Step::Kind::kAdd, bias);
  return c.emit(value, strides);
}

template <bool kCenters>
at::Tensor layer_norm_rule(OpContext& c) {
  const at::Tensor& x = c.tensor(0);
  const at::DimVector shape = c.arguments[1].toDimVector();
  const at::Tensor bias = kCenters ? c.tensor(3) : at::Tensor();
  if (!c.can_read(x) || shape.empty() || std::ssize(shape) > x.dim()) return {};
  const int64_t dim = x.dim() - std::ssize(shape);
  if (x.sizes().slice(dim) != at::IntArrayRef(shape) || !c.can_read_optional(c.tensor(2), shape) ||
      !c.can_read_optional(bias, shape) || (!kCenters && !x.is_contiguous()))
    return {};
  const double epsilon = c.arguments[kCenters ? 4 : 3].template toOptional<double>().value_or(
      std::numeric_limits<float>::epsilon());
  return emit_norm(c, c10::multiply_integers(shape), kCenters, epsilon, dim, c.tensor(2), bias);
}

at::Tensor group_norm_rule(OpContext& c) {
  const at::Tensor& x = c.tensor(0);
  const int64_t groups = c.arguments[1].toInt();
  if (!c.can_read(x) || x.dim() < 2 || groups < 1 || x.size(1) % groups != 0 ||
      !c.can_read_optional(c.tensor(2), x.size(1)) || !c.can_read_optional(c.tensor(3), x.size(1)))
    return {};
  if (!c.pending.value_of(x) && !x.is_contiguous()) return c.decline(kNothingToJoin);
  return emit_norm(c, x.numel() / (x.size(0) * groups), true, c.arguments[4].toDouble(), 1,
                   c.tensor(2), c.tensor(3), strides_in(x.suggest_memory_format(), x.sizes()));
}

at::Tensor softmax_rule(OpContext& c) {
  const at::Tensor& x = c.tensor(0);
  const int64_t dim = c.arguments[1].toInt();
  if (!c.can_read(x) || x.dim() == 0 || !c.arguments[2].isNone()) return {};
  if (dim != -1 && dim != x.dim() - 1) return c.decline("it is not over the last dimension");
  const int64_t width = x.size(-1);
  if (width < kLeastWidth) return c.decline(kShortRows);
  const PendingValue::Ptr value = c.make(
      "softmax", x.sizes(), {c.pending.read(x)},
      [=](const PendingValue& own, kernels::Steps steps, float* y) {
        kernels::softmax({own.input(0), own.numel / width, width}, steps, y);
      },
      PendingValue::Kind::kSoftmax);
  return c.emit(value);
}

/// Returns the mean of the first argument's dimensions from `dim` on.
at::Tensor emit_mean(OpContext& c, int64_t dim, bool keeps_dims, bool keeps_format) {
  const at::Tensor& x = c.tensor(0);
  if (!c.pending.value_of(x)) return c.decline(kNothingToJoin);
  at::DimVector sizes(x.sizes().slice(0, dim));
  if (keeps_dims) sizes.resize(x.dim(), 1);
  const int64_t width = c10::multiply_integers(x.sizes().slice(dim));
  if (width < kLeastWidth) return c.decline(kShortRows);
  const PendingValue::Ptr value =
      c.make("mean", sizes, {c.pending.read(x)},
             [=](const PendingValue& own, kernels::Steps steps, float* y) {
               kernels::average({own.input(0), own.numel, width}, steps, y);
             });
  return c.emit(value,
                keeps_format ? strides_in(x.suggest_memory_format(), sizes) : at::DimVector());
}

at::Tensor mean_rule(OpContext& c) {
  const at::Tensor& x = c.tensor(0);
  if (!c.can_read(x) || c.arguments[1].isNone() || !c.arguments[3].isNone()) return {};
  at::DimVector dims = c.arguments[1].toDimVector();
  for (int64_t& dim : dims) dim += dim < 0 ? x.dim() : 0;
  std::ranges::sort(dims);
  const int64_t first = x.dim() - std::ssize(dims);
  if (dims.empty() || first < 1 || !std::ranges::equal(dims, std::views::iota(first, x.dim())))
    return c.decline("it is not over the last dimensions");
  return emit_mean(c, first, c.arguments[2].toBool(), /*keeps_format=*/false);
}

template <int64_t kDims>
at::Tensor adaptive_pooling_rule(OpContext& c) {
  if (!c.can_read(c.tensor(0)) || c.tensor(0).dim() != kDims + 2) return {};
  if (c.arguments[1].toDimVector() != at::DimVector(kDims, 1))
    return c.decline("it has more than one window");
  return emit_mean(c, 2, /*keeps_dims=*/true, /*keeps_format=*/true);
}

at::Tensor cat_rule(OpContext& c) {
  const std::vector<at::Tensor> parts = c.arguments[0].toTensorVector();
  const auto is_pending = [&](const at::Tensor& part) {
    return c.pending.value_of(part) != nullptr;
  };
  if (std::ranges::none_of(parts, is_pending)) return c.decline(kNothingToJoin);
  if (!c.can_read(parts[0])) return {};
  const int64_t given = c.arguments[1].toInt();
  const int64_t dim = given < 0 ? given + parts[0].dim() : given;
  if (dim < 0 || dim >= parts[0].dim()) return {};
  at::DimVector sizes(parts[0].sizes());
  at::MemoryFormat format = parts[0].suggest_memory_format();
  int64_t length = 0;
  for (const at::Tensor& part : parts) {
    if (!c.can_read(part) || part.dim() != parts[0].dim()) return {};
    length += sizes[dim] = part.size(dim);
    if (part.sizes() != at::IntArrayRef(sizes)) return {};
    if (c10::multiply_integers(part.sizes().slice(dim)) < kLeastWidth) return c.decline(kShortRows);
    if (part.suggest_memory_format() != format) format = at::MemoryFormat::Contiguous;
  }
  sizes[dim] = length;
  PendingValue::Inputs inputs;
  for (const at::Tensor& part : parts) inputs.push_back(c.pending.read(part));
  const PendingValue::Ptr value =
      c.make("cat", sizes, std::move(inputs), nullptr, PendingValue::Kind::kJoin);
  value->rows = c10::multiply_integers(at::IntArrayRef(sizes).slice(0, dim));
  return c.emit(value, strides_in(format, sizes));
}

}  // namespace

std::span<const NamedRule> row_rules() {
  static constexpr auto kRules = std::to_array<NamedRule>({
      {"layer_norm", "", layer_norm_rule<true>},
      {"rms_norm", "", layer_norm_rule<false>},
      {"group_norm", "", group_norm_rule},
      {"softmax", "int", softmax_rule},
      {"mean", "dim", mean_rule},
      {"adaptive_avg_pool1d", "", adaptive_pooling_rule<1>},
      {"adaptive_avg_pool2d", "", adaptive_pooling_rule<2>},
      {"cat", "", cat_rule},
  });
  return kRules;
}

}  // namespace blockgraph::detail
