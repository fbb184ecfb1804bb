#include <c10/util/strides.h>

#include "blockgraph/lazy/inference/op_rules.h"

namespace blockgraph::detail {
namespace {

/// Most kernels need this many outputs in a row to be faster than libtorch's.
constexpr int64_t kLeastOutputs = 7;
constexpr std::string_view kFewInARow = "it has few windows in a row";

/// Returns the item for one of `dims` dimensions from a list that has one for each, or one for all.
/// For any other list it returns -1.
int64_t for_dimension(const c10::IValue& list, size_t dim, size_t dims) {
  const at::ArrayRef<c10::IValue> items = list.toListRef();
  return items.size() == 1 || items.size() == dims ? items[dim % items.size()].toInt() : -1;
}

/// Returns the format of a convolution's result in eager, if that is certain.
std::optional<at::MemoryFormat> format_of(const at::Tensor& x, const at::Tensor& weight) {
  const bool is_plain = x.suggest_memory_format() == at::MemoryFormat::Contiguous &&
                        weight.suggest_memory_format() == at::MemoryFormat::Contiguous;
  if (x.dim() == 4) return is_plain ? at::MemoryFormat::Contiguous : at::MemoryFormat::ChannelsLast;
  return is_plain && weight.strides() == at::IntArrayRef(c10::contiguous_strides(weight.sizes()))
             ? std::optional(at::MemoryFormat::Contiguous)
             : std::nullopt;
}

/// Whether the first three arguments are those of a convolution in so many dimensions.
bool is_convolution(OpContext& c, int64_t dims, int64_t out) {
  const at::Tensor& weight = c.tensor(1);
  return c.can_read(c.tensor(0)) && c.can_read(weight) && c.tensor(0).dim() == dims + 2 &&
         weight.dim() == dims + 2 && c.can_read_optional(c.tensor(2), weight.size(out));
}

using Convolve = void (*)(const kernels::Matrix&, const kernels::Windows&, const float*,
                          kernels::Steps, float*);

at::Tensor emit_convolution(OpContext& c, const char* name, Convolve convolve,
                            const kernels::Windows& windows, at::IntArrayRef sizes,
                            const std::optional<SmallRows>& small = {}) {
  const auto format = format_of(c.tensor(0), c.tensor(1));
  if (!format) return c.decline("its tensors have their channels last");
  const int64_t rows = c.tensor(1).size(0);
  const int64_t columns = c.tensor(1).numel() / rows;
  const auto kernel = [=](const PendingValue& value, kernels::Steps steps, float* y) {
    convolve(small ? small->matrix : kernels::Matrix{value.input(1), rows, columns}, windows,
             value.input(0), steps, y);
  };
  PendingValue::Inputs inputs{c.pending.read(c.tensor(0))};
  if (!small) inputs.push_back(c.pending.read(c.tensor(1)));
  PendingValue::Ptr value = c.make(name, sizes, std::move(inputs), kernel);
  value = c.after_per_channel(std::move(value), 1, kernels::Step::Kind::kAdd, c.tensor(2));
  return c.emit(value, strides_in(*format, sizes));
}

/// Returns why libtorch is faster for this convolution, if it is. Its kernels have a lane for each
/// channel, where ours have one for each position.
std::optional<std::string_view> why_slower(OpContext& c, const kernels::Windows& windows,
                                           int64_t groups) {
  const at::Tensor& x = c.tensor(0);
  const at::Tensor& weight = c.tensor(1);
  if (groups == 1 && !c.pending.value_of(x)) {
    // Winograd's method repays the transpositions, and so does a first layer for those after it.
    const bool repays = windows.channels <= 4
                            ? windows.taps() > 1
                            : windows.taps() == 9 && windows.across.stride == 1 &&
                                  std::min(weight.size(0), windows.channels) >= 32;
    if (x.dim() == 4 && !x.is_contiguous() && !repays) return "its input has its channels last";
    if (windows.is_pointwise() && weight.size(0) <= 64 && windows.output_plane() > 64 &&
        windows.output_plane() % 16 != 0)
      return "it is pointwise, with few outputs";
  }
  const bool is_narrow = groups > 1 && weight.size(0) / groups <= 16;
  const int64_t least = weight.size(1) == 1 ? kLeastOutputs : kLeastOutputs + 2;
  if ((is_narrow && windows.across.stride > 1 && windows.across.output() < least) ||
      (is_narrow && windows.output_plane() < windows.taps()) ||
      (windows.deep.kernel > 1 && windows.across.output() < kLeastOutputs))
    return kFewInARow;
  return std::nullopt;
}

template <int64_t kDims>
at::Tensor convolution_rule(OpContext& c) {
  if (!is_convolution(c, kDims, 0)) return {};
  const at::Tensor& weight = c.tensor(1);
  const c10::IValue& padding = c.arguments[4];
  const auto windows = windows_of(c.tensor(0).sizes(), [&](size_t dim) {
    kernels::Slide slide{.kernel = weight.sizes()[dim + 2],
                         .stride = for_dimension(c.arguments[3], dim, kDims),
                         .padding = -1,
                         .dilation = for_dimension(c.arguments[5], dim, kDims)};
    const int64_t reach = slide.dilation * (slide.kernel - 1);
    if (!padding.isString()) {
      slide.padding = for_dimension(padding, dim, kDims);
    } else if (padding.toStringView() == "valid") {
      slide.padding = 0;
    } else if (padding.toStringView() == "same" && slide.stride == 1 && reach % 2 == 0) {
      slide.padding = reach / 2;
    }
    return slide;
  });
  const int64_t groups = c.arguments[6].toInt();
  if (!windows || groups * weight.size(1) != windows->channels || weight.size(0) % groups != 0)
    return {};
  const bool is_depthwise = groups > 1 && weight.size(1) == 1;
  if (c.precision != at::kFloat && groups == 1 && weight.is_contiguous() &&
      !c.pending.value_of(weight) && weight.numel() / weight.size(0) <= kMostTerms) {
    if (std::optional<SmallRows> small = c.weights.small(weight, weight.size(0), c.precision)) {
      small->to_words();
      return emit_convolution(
          c, c.precision == at::kChar ? "convolution in int8" : "convolution in bfloat16",
          kernels::convolve, *windows, sizes_after(*windows, weight.size(0), kDims),
          std::move(small));
    }
  }
  if (const auto why = why_slower(c, *windows, groups)) return c.decline(*why);
  return emit_convolution(c, is_depthwise ? "depthwise convolution" : "convolution",
                          kernels::convolve, *windows,
                          sizes_after(*windows, weight.size(0), kDims));
}

template <int64_t kDims>
at::Tensor transposed_rule(OpContext& c) {
  constexpr int64_t kLeastChannels = 8;
  constexpr int64_t kMostPhases = 16;
  if (c.arguments[6].toInt() != 1) return c.decline("it has groups");
  if (!is_convolution(c, kDims, 1) || c.tensor(0).size(1) != c.tensor(1).size(0)) return {};
  const at::Tensor& x = c.tensor(0);
  const at::Tensor& weight = c.tensor(1);
  const auto slide_of = [&](size_t dim) {
    return kernels::Slide{.kernel = weight.sizes()[dim + 2],
                          .stride = for_dimension(c.arguments[3], dim, kDims),
                          .padding = for_dimension(c.arguments[4], dim, kDims),
                          .dilation = for_dimension(c.arguments[7], dim, kDims)};
  };
  at::DimVector sizes{x.size(0), weight.size(1)};
  for (size_t dim = 0; dim < kDims; ++dim) {
    const kernels::Slide slide = slide_of(dim);
    const int64_t extra = for_dimension(c.arguments[5], dim, kDims);
    if (extra < 0 || extra >= slide.stride) return {};
    sizes.push_back((x.sizes()[dim + 2] - 1) * slide.stride - 2 * slide.padding +
                    slide.dilation * (slide.kernel - 1) + extra + 1);
  }
  const auto windows = windows_of(sizes, slide_of);
  if (!windows) return {};
  if (weight.size(1) < kLeastChannels && windows->output_plane() < 256)
    return c.decline("it has few output channels, and a small image");
  if (windows->across.output() <= kLeastOutputs) return c.decline(kFewInARow);
  const int64_t phases = windows->across.stride * windows->down.stride;
  if (phases > kMostPhases && windows->taps() > phases)
    return c.decline("its windows overlap, and its stride is large");
  return emit_convolution(c, "transposed convolution", kernels::convolve_transposed, *windows,
                          sizes);
}

template <kernels::Pooling kPooling, int64_t kDims>
at::Tensor pooling_rule(OpContext& c) {
  constexpr bool kIsMax = kPooling == kernels::Pooling::kMax;
  constexpr int64_t kMostTaps = 256;
  const at::Tensor& x = c.tensor(0);
  if (!c.can_read(x) || x.dim() != kDims + 2) return {};
  const c10::IValue& kernel = c.arguments[1];
  const c10::IValue& stride = c.arguments[2].toListRef().empty() ? kernel : c.arguments[2];
  bool is_padded = false;
  const auto windows = windows_of(x.sizes(), [&](size_t dim) {
    kernels::Slide slide{.kernel = for_dimension(kernel, dim, kDims),
                         .stride = for_dimension(stride, dim, kDims),
                         .padding = for_dimension(c.arguments[3], dim, kDims),
                         .dilation = kIsMax ? for_dimension(c.arguments[4], dim, kDims) : 1};
    is_padded |= slide.padding > 0;
    if (slide.padding > slide.kernel / 2) slide.padding = -1;
    return slide;
  });
  if (!windows) return {};
  if (c.arguments[kIsMax ? 5 : 4].toBool()) return c.decline("it has ceil_mode");
  if (!kIsMax &&
      ((is_padded && !c.arguments[5].toBool()) || (kDims == 2 && !c.arguments[6].isNone())))
    return c.decline("it does not divide by the window's size");
  if (windows->across.output() < kLeastOutputs) return c.decline(kFewInARow);
  if (windows->taps() > kMostTaps) return c.decline("its windows are large");
  const at::MemoryFormat format = x.suggest_memory_format();
  if (!c.pending.value_of(x) && !x.is_contiguous()) return c.decline("its input is not contiguous");
  const at::DimVector sizes = sizes_after(*windows, windows->channels, kDims);
  const PendingValue::Ptr value =
      c.make("pooling", sizes, {c.pending.read(x)},
             [all = *windows](const PendingValue& own, kernels::Steps steps, float* y) {
               kernels::pool(kPooling, all, own.input(0), steps, y);
             });
  return c.emit(value, strides_in(format, sizes));
}

}  // namespace

std::span<const NamedRule> window_rules() {
  using enum kernels::Pooling;
  static constexpr auto kRules = std::to_array<NamedRule>({
      {"conv1d", "", convolution_rule<1>},
      {"conv2d", "", convolution_rule<2>},
      {"conv3d", "", convolution_rule<3>},
      {"conv1d", "padding", convolution_rule<1>},
      {"conv2d", "padding", convolution_rule<2>},
      {"conv3d", "padding", convolution_rule<3>},
      {"conv_transpose1d", "", transposed_rule<1>},
      {"conv_transpose2d", "input", transposed_rule<2>},
      {"max_pool1d", "", pooling_rule<kMax, 1>},
      {"max_pool2d", "", pooling_rule<kMax, 2>},
      {"avg_pool1d", "", pooling_rule<kAverage, 1>},
      {"avg_pool2d", "", pooling_rule<kAverage, 2>},
  });
  return kRules;
}

}  // namespace blockgraph::detail
