#include <ATen/ATen.h>
#include <ATen/OpMathType.h>
#include <ATen/native/ConvUtils.h>
#include <ATen/native/cpu/mixed_data_type.h>
#include <ATen/native/layer_norm.h>

#include "blockgraph/lazy/shapes/rules.h"

namespace blockgraph::detail {
namespace {

void check_convolution_operand(const at::Tensor& input, const at::Tensor& other, const char* name) {
  TORCH_CHECK(!other.defined() || input.options().type_equal(other.options()), "Input type (",
              input.toString(), ") and ", name, " type (", other.toString(),
              ") should be the same");
}

Tensors convolution(Arguments a) {
  const at::Tensor& input = a[0].toTensor();
  const at::Tensor& weight = a[1].toTensor();
  const at::Tensor bias = tensor_or_none(a[2]);
  const bool transposed = a[6].toBool();
  const int64_t groups = a[8].toInt();
  const int64_t dimensions = weight.dim() - 2;
  TORCH_CHECK(dimensions > 0, "weight should have at least three dimensions");
  TORCH_CHECK(groups > 0, "non-positive groups is not supported");
  const auto stride = one_per_dimension(a[3], dimensions, "stride");
  const auto padding = one_per_dimension(a[4], dimensions, "padding");
  const auto dilation = one_per_dimension(a[5], dimensions, "dilation");
  const auto output_padding = one_per_dimension(a[7], dimensions, "output_padding");
  // This also checks the shapes.
  const auto backend = at::native::select_conv_backend(
      input, weight, bias, c10::fromIntArrayRefSlow(stride), c10::fromIntArrayRefSlow(padding),
      c10::fromIntArrayRefSlow(dilation), transposed, c10::fromIntArrayRefSlow(output_padding),
      groups, std::nullopt);
  check_convolution_operand(input, weight, "weight");
  check_convolution_operand(input, bias, "bias");

  auto sizes = transposed ? at::native::conv_input_size(input.sizes(), weight.sizes(), padding,
                                                        output_padding, stride, dilation, groups)
                          : at::native::conv_output_size(input.sizes(), weight.sizes(), padding,
                                                         stride, dilation);
  if (dimensions > 1) {
    const auto format = at::native::_determine_backend_memory_format(input, weight, backend);
    return {at::empty(sizes, input.options(), format)};
  }
  // One dimension runs as two, on a contiguous input.
  sizes.insert(sizes.begin() + 2, 1);
  const auto format = at::native::_determine_backend_memory_format(input.contiguous().unsqueeze(2),
                                                                   weight.unsqueeze(2), backend);
  return {at::empty(sizes, input.options(), format).squeeze(2)};
}

/// The CPU keeps a norm's statistics as precise as its parameters, and other devices in at least
/// single precision.
template <class... Parameters>
at::TensorOptions statistics_options(const at::Tensor& input, const Parameters&... parameters) {
  TORCH_CHECK(input.is_floating_point(), "normalization is not implemented for '",
              input.scalar_type(), "'");
  if (!input.is_cpu()) return input.options().dtype(at::toOpMathType(input.scalar_type()));
  if (!at::native::is_mixed_type(input, parameters...)) return input.options();
  at::native::check_mixed_data_type(input, parameters...);
  return input.options().dtype(at::kFloat);
}

at::MemoryFormat batch_norm_format(const at::Tensor& input) {
  if (input.is_contiguous()) return at::MemoryFormat::Contiguous;
  for (const auto format : {at::MemoryFormat::ChannelsLast3d, at::MemoryFormat::ChannelsLast}) {
    if (input.is_contiguous(format)) return format;
  }
  return input.suggest_memory_format();
}

Tensors batch_norm(Arguments a) {
  const at::Tensor& input = a[0].toTensor();
  const int64_t channels = input.size(1);
  const auto options = statistics_options(input, tensor_or_none(a[1]), tensor_or_none(a[2]),
                                          tensor_or_none(a[3]), tensor_or_none(a[4]));
  const int64_t saved = a[5].toBool() || !input.is_cpu() ? channels : 0;
  return {input.is_cpu() ? at::empty_like(input, batch_norm_format(input)) : at::empty_like(input),
          at::empty({saved}, options), at::empty({saved}, options)};
}

Tensors layer_norm(Arguments a) {
  const at::Tensor& input = a[0].toTensor();
  const at::DimVector normalized = a[1].toDimVector();
  const at::Tensor weight = tensor_or_none(a[2]);
  const at::Tensor bias = tensor_or_none(a[3]);
  const auto options = statistics_options(input, weight, bias);
  at::native::_check_layer_norm_inputs(input, normalized, weight, bias);
  at::DimVector sizes(input.sizes());
  std::fill(sizes.end() - std::ssize(normalized), sizes.end(), 1);
  return {at::empty(input.sizes(), input.options()), at::empty(sizes, options),
          at::empty(sizes, options)};
}

Tensors group_norm(Arguments a) {
  const at::Tensor& input = a[0].toTensor();
  const auto options = input.is_cpu()
                           ? statistics_options(input, tensor_or_none(a[1]), tensor_or_none(a[2]))
                           : input.options();
  const auto format = input.is_cpu() ? input.suggest_memory_format() : at::MemoryFormat::Contiguous;
  const at::Tensor mean = at::empty({a[3].toInt(), a[6].toInt()}, options);
  return {at::empty_like(input, format), mean, at::empty_like(mean)};
}

Tensors weight_norm(Arguments a) {
  const at::Tensor& direction = a[0].toTensor();
  const at::Tensor& length = a[1].toTensor();
  const auto options = length.options().dtype(at::toOpMathType(length.scalar_type()));
  return {direction.new_empty(direction.sizes()),
          at::empty_strided(length.sizes(), length.strides(), options)};
}

Tensors flash_attention(Arguments a) {
  const at::Tensor& query = a[0].toTensor();
  TORCH_CHECK(query.dim() == 4, "flash attention takes a query of 4 dimensions, but got ",
              query.sizes());
  const auto options = query.options().dtype(at::toOpMathType(query.scalar_type()));
  return {at::empty_like(query),
          at::empty({query.size(0), query.size(2), query.size(1)}, options).transpose(1, 2)};
}

/// lstm does not return the workspace, so its size only serves to predict memory. It holds four
/// gates for each step, and three states and their gradients on either side of the layer.
Tensors mkldnn_rnn_layer(Arguments a) {
  const at::Tensor& input = a[0].toTensor();
  const at::Tensor& hidden = a[5].toTensor();
  const at::Tensor& cell = a[6].toTensor();
  const int64_t width = a[10].toInt();
  const int64_t per_sample =
      4 * input.size(0) * width + 12 * (input.size(0) + 1) * std::max(width, input.size(2));
  return {input.new_empty({input.size(0), input.size(1), width}), hidden.new_empty(hidden.sizes()),
          cell.new_empty(cell.sizes()),
          input.new_empty({per_sample * input.size(1) * int64_t{sizeof(float)}}, at::kByte)};
}

Tensors embedding_bag(Arguments a, bool for_backward) {
  constexpr int64_t kSum = 0, kMax = 2;
  const at::Tensor& weight = a[0].toTensor();
  const at::Tensor& indices = a[1].toTensor();
  const at::Tensor& offsets = a[2].toTensor();
  const int64_t mode = a[4].toInt();
  const at::Tensor scales = tensor_or_none(a[6]);
  TORCH_CHECK(weight.dim() == 2, "weight has to be a 2D Tensor, but got Tensor of dimension ",
              weight.dim());
  const auto index_type = at::promote_types(indices.scalar_type(), offsets.scalar_type());
  TORCH_CHECK(index_type == at::kLong || index_type == at::kInt,
              "Expected indices and offsets to have one of the scalar types Long and Int, but got ",
              index_type);
  check_same_dtype(weight, scales);
  const int64_t bags = offsets.size(0) - (a[7].toBool() ? 1 : 0);
  const auto index_tensor = [&](at::IntArrayRef sizes) {
    return offsets.new_empty(sizes, index_type);
  };

  // A plain sum goes to a kernel that needs no map from indices to bags.
  const bool plain_sum = mode == kSum && weight.scalar_type() != at::kDouble &&
                         weight.stride(1) == 1 && a[8].toInt() < 0 &&
                         (!scales.defined() || scales.stride(0) == 1);
  const int64_t counted = for_backward || mode != kSum ? bags : offsets.size(0);
  return {weight.new_empty({bags, weight.size(1)}), index_tensor({plain_sum ? 0 : indices.size(0)}),
          index_tensor({counted}),
          mode == kMax ? index_tensor({bags, weight.size(1)}) : index_tensor({counted})};
}

/// The Meta kernels of mm and bmm check the shapes and let any dtypes pass.
bool has_mixed_dtypes(Arguments a) { return a[0].toTensor().dtype() != a[1].toTensor().dtype(); }

Tensors mixed_matrix_product(Arguments a) {
  TORCH_CHECK(false,
              "expected m1 and m2 to have the same dtype, but got: ", a[0].toTensor().dtype(),
              " != ", a[1].toTensor().dtype());
}

Tensors mixed_batched_product(Arguments a) {
  check_same_dtype(a[0].toTensor(), a[1].toTensor());
  return {};
}

}  // namespace

void add_layer_rules(RuleTable& rules) {
  rules.add({"convolution", "_convolution"}, convolution);
  rules.add({"native_batch_norm", "_native_batch_norm_legit"}, batch_norm);
  rules.add({"native_layer_norm"}, layer_norm);
  rules.add({"native_group_norm"}, group_norm);
  rules.add({"_weight_norm_interface"}, weight_norm);
  rules.add({"_scaled_dot_product_flash_attention_for_cpu"}, flash_attention);
  rules.add({"mkldnn_rnn_layer"}, mkldnn_rnn_layer);
  rules.add({"_embedding_bag"}, [](Arguments a) { return embedding_bag(a, true); }, on_cpu);
  rules.add(
      {"_embedding_bag_forward_only"}, [](Arguments a) { return embedding_bag(a, false); }, on_cpu);
  rules.add({"mm"}, mixed_matrix_product, has_mixed_dtypes);
  rules.add({"bmm"}, mixed_batched_product, has_mixed_dtypes);
}

}  // namespace blockgraph::detail
