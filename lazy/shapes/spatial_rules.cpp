#include <ATen/ATen.h>
#include <ATen/native/GridSamplerUtils.h>
#include <ATen/native/MaxPooling.h>
#include <ATen/native/Pool.h>
#include <ATen/native/im2col_shape_check.h>
#include <ATen/ops/pixel_unshuffle_native.h>

#include "blockgraph/lazy/shapes/rules.h"

namespace blockgraph::detail {
namespace {

void check_spatial_rank(const at::Tensor& input, int64_t dimensions) {
  TORCH_CHECK(input.dim() == dimensions + 1 || input.dim() == dimensions + 2, "Expected ",
              dimensions + 1, "D or ", dimensions + 2, "D (batch mode) tensor for input, but got ",
              input.sizes());
}

/// `input` with other last dimensions, in its memory format if it is a batch.
at::Tensor with_extent(const at::Tensor& input, at::IntArrayRef extent) {
  check_spatial_rank(input, std::ssize(extent));
  at::DimVector sizes(input.sizes().slice(0, input.dim() - extent.size()));
  const bool batched = sizes.size() == 2;
  sizes.append(extent.begin(), extent.end());
  return at::empty(sizes, input.options(),
                   batched ? input.suggest_memory_format() : at::MemoryFormat::Contiguous);
}

template <int64_t kDimensions>
Tensors adaptive_avg_pool(Arguments a) {
  const at::Tensor output =
      with_extent(a[0].toTensor(), one_per_dimension(a[1], kDimensions, "output_size"));
  return {kDimensions == 2 ? output : output.contiguous()};
}

/// Without grad, the CPU takes a kernel that is no op of its own.
bool pools_without_indices(Arguments a) {
  return on_cpu(a) && !(a[0].toTensor().requires_grad() && at::GradMode::is_enabled());
}

Tensors max_pool1d(Arguments a) {
  const at::Tensor& input = a[0].toTensor();
  const auto kernel = a[1].toDimVector(), stride = a[2].toDimVector();
  const auto padding = a[3].toDimVector(), dilation = a[4].toDimVector();
  at::native::check_max_pool1d(input, kernel, stride, padding, dilation, a[5].toBool());
  return {with_extent(input, at::native::pooling_output_shape(input.size(-1), kernel[0], padding[0],
                                                              (stride.empty() ? kernel : stride)[0],
                                                              dilation[0], a[5].toBool()))};
}

Tensors max_pool3d(Arguments a) {
  const at::Tensor& input = a[0].toTensor();
  check_spatial_rank(input, 3);
  const auto kernel = one_per_dimension(a[1], 3, "kernel_size");
  const auto stride = a[2].toDimVector().empty() ? kernel : one_per_dimension(a[2], 3, "stride");
  const auto padding = one_per_dimension(a[3], 3, "padding");
  const auto dilation = one_per_dimension(a[4], 3, "dilation");
  at::DimVector extent;
  for (int64_t d = 0; d < 3; ++d) {
    TORCH_CHECK(kernel[d] > 0 && stride[d] > 0 && dilation[d] > 0,
                "kernel size, stride and dilation should be greater than zero");
    extent.push_back(at::native::pooling_output_shape(input.size(d - 3), kernel[d], padding[d],
                                                      stride[d], dilation[d], a[5].toBool()));
    TORCH_CHECK(extent[d] > 0, "Given input size: ", input.sizes(), ". Output size is too small");
  }
  at::Tensor output = with_extent(input, extent);
  // A single volume may be channels-last as well.
  if (input.dim() == 4 && !input.is_contiguous() &&
      input.unsqueeze(0).is_contiguous(at::MemoryFormat::ChannelsLast3d)) {
    output = output.unsqueeze(0).contiguous(at::MemoryFormat::ChannelsLast3d).squeeze(0);
  }
  return {output, at::empty_like(output, output.options().dtype(at::kLong))};
}

template <int64_t kDimensions>
Tensors max_unpool(Arguments a) {
  const at::Tensor& input = a[0].toTensor();
  const at::Tensor& indices = a[1].toTensor();
  TORCH_CHECK(indices.scalar_type() == at::kLong,
              "elements in indices should be type int64 but got: ", indices.scalar_type());
  TORCH_CHECK(input.sizes() == indices.sizes(),
              "Expected shape of indices to be same as that of the input tensor (", input.sizes(),
              ") but got indices tensor with shape: ", indices.sizes());
  const at::Tensor output = with_extent(input, one_per_dimension(a[2], kDimensions, "output_size"));
  return {kDimensions == 2 && input.is_cpu() ? output : output.contiguous()};
}

/// The CPU's kernels keep the memory format, which the Meta kernels do not know.
template <int kDimensions, bool kReflects>
Tensors pad_from_edge(Arguments a) {
  const at::Tensor& input = a[0].toTensor();
  const at::DimVector padding = a[1].toDimVector();
  check_spatial_rank(input, kDimensions);
  TORCH_CHECK(padding.size() == size_t{2} * kDimensions, "padding size is expected to be ",
              2 * kDimensions, ", but got: ", padding.size());
  TORCH_CHECK(c10::multiply_integers(input.sizes().slice(input.dim() - kDimensions - 1)) != 0,
              "only the batch may be empty, but got an input of sizes ", input.sizes());
  at::DimVector extent(kDimensions);
  for (int d = 0; d < kDimensions; ++d) {
    const int64_t size = input.size(-1 - d), before = padding[2 * d], after = padding[2 * d + 1];
    TORCH_CHECK(!kReflects || (before < size && after < size),
                "Padding size should be less than the corresponding input dimension, but got: "
                "padding (",
                before, ", ", after, ") at dimension ", input.dim() - 1 - d, " of input ",
                input.sizes());
    extent[kDimensions - 1 - d] = size + before + after;
  }
  const at::Tensor output = with_extent(input, extent);
  return {input.is_cpu() ? output : output.contiguous()};
}

template <int64_t kDimensions>
Tensors grid_sampler(Arguments a) {
  const at::Tensor& input = a[0].toTensor();
  const at::Tensor& grid = a[1].toTensor();
  at::native::check_grid_sampler_common(input, grid);
  TORCH_CHECK(input.dim() == kDimensions + 2 && grid.dim() == input.dim(),
              "grid_sampler(): expected ", kDimensions + 2, "D input and grid, but got sizes ",
              input.sizes(), " and ", grid.sizes());
  check_same_dtype(input, grid);
  at::DimVector sizes{input.size(0), input.size(1)};
  sizes.append(grid.sizes().begin() + 1, grid.sizes().end() - 1);
  return {input.new_empty(sizes)};
}

/// The sliding window of unfold and fold, from four arguments in a row.
struct Window {
  explicit Window(Arguments a)
      : kernel(one_per_dimension(a[0], 2, "kernel_size")),
        dilation(one_per_dimension(a[1], 2, "dilation")),
        padding(one_per_dimension(a[2], 2, "padding")),
        stride(one_per_dimension(a[3], 2, "stride")) {}

  int64_t positions(size_t d, int64_t size) const {
    return (size + 2 * padding[d] - dilation[d] * (kernel[d] - 1) - 1) / stride[d] + 1;
  }

  at::DimVector kernel, dilation, padding, stride;
};

Tensors im2col(Arguments a) {
  const at::Tensor& input = a[0].toTensor();
  const Window w(a.slice(1));
  at::native::im2col_shape_check(input, {}, w.kernel[0], w.kernel[1], w.dilation[0], w.dilation[1],
                                 w.padding[0], w.padding[1], w.stride[0], w.stride[1]);
  at::DimVector sizes(input.sizes().slice(0, input.dim() - 3));
  sizes.append({input.size(-3) * w.kernel[0] * w.kernel[1],
                w.positions(0, input.size(-2)) * w.positions(1, input.size(-1))});
  return {input.new_empty(sizes)};
}

Tensors col2im(Arguments a) {
  const at::Tensor& input = a[0].toTensor();
  const auto extent = one_per_dimension(a[1], 2, "output_size");
  const Window w(a.slice(2));
  at::native::col2im_shape_check(input, {}, extent[0], extent[1], w.kernel[0], w.kernel[1],
                                 w.dilation[0], w.dilation[1], w.padding[0], w.padding[1],
                                 w.stride[0], w.stride[1]);
  at::DimVector sizes(input.sizes().slice(0, input.dim() - 2));
  sizes.append({input.size(-2) / (w.kernel[0] * w.kernel[1]), extent[0], extent[1]});
  return {input.new_empty(sizes)};
}

Tensors channel_shuffle(Arguments a) {
  const at::Tensor& input = a[0].toTensor();
  const int64_t groups = a[1].toInt();
  TORCH_CHECK(input.dim() > 2,
              "channel_shuffle expects input with > 2 dims, but got input with sizes ",
              input.sizes());
  TORCH_CHECK(groups > 0 && input.size(1) % groups == 0,
              "Number of channels must be divisible by groups. Got ", input.size(1),
              " channels and ", groups, " groups.");
  return {at::empty_like(input, input.suggest_memory_format())};
}

/// The composite kernel checks the arguments, but drops the memory format that the CPU's keeps.
Tensors pixel_unshuffle(Arguments a) {
  const at::Tensor& input = a[0].toTensor();
  const at::Tensor output = at::native::math_pixel_unshuffle(input, a[1].toInt());
  return {at::empty(output.sizes(), input.options(), input.suggest_memory_format())};
}

}  // namespace

void add_spatial_rules(RuleTable& rules) {
  rules.add({"_adaptive_avg_pool2d"}, adaptive_avg_pool<2>);
  rules.add({"_adaptive_avg_pool3d"}, adaptive_avg_pool<3>);
  rules.add({"max_pool1d"}, max_pool1d, pools_without_indices);
  rules.add({"max_pool3d_with_indices"}, max_pool3d);
  rules.add({"max_unpool2d"}, max_unpool<2>);
  rules.add({"max_unpool3d"}, max_unpool<3>);
  rules.add({"reflection_pad2d"}, pad_from_edge<2, true>);
  rules.add({"reflection_pad3d"}, pad_from_edge<3, true>, on_cpu);
  rules.add({"replication_pad2d"}, pad_from_edge<2, false>, on_cpu);
  rules.add({"replication_pad3d"}, pad_from_edge<3, false>, on_cpu);
  rules.add({"grid_sampler_2d"}, grid_sampler<2>);
  rules.add({"grid_sampler_3d"}, grid_sampler<3>);
  rules.add({"pixel_unshuffle"}, pixel_unshuffle, on_cpu);
  rules.add({"im2col"}, im2col);
  rules.add({"col2im"}, col2im);
  rules.add({"channel_shuffle", "native_channel_shuffle"}, channel_shuffle, on_cpu);
}

}  // namespace blockgraph::detail
