#include <ATen/ATen.h>
#include <ATen/native/ConvUtils.h>

#include "blockgraph/lazy/trace/rules.h"

namespace blockgraph::detail {
namespace {

Tensors convolution(Arguments a) {
  const at::Tensor& input = a[0].toTensor();
  const at::Tensor& weight = a[1].toTensor();
  const auto bias = a[2].toOptional<at::Tensor>();
  const auto expand = [&](size_t i) {
    std::vector<int64_t> values = a[i].toIntVector();
    if (values.size() == 1) values.resize(std::max<int64_t>(weight.dim() - 2, 1), values[0]);
    return values;
  };
  const auto stride = expand(3);
  const auto padding = expand(4);
  const auto dilation = expand(5);
  const auto output_padding = expand(7);
  const bool transposed = a[6].toBool();
  const int64_t groups = a[8].toInt();
  const auto backend = at::native::select_conv_backend(
      input, weight, bias, c10::fromIntArrayRefSlow(stride), c10::fromIntArrayRefSlow(padding),
      c10::fromIntArrayRefSlow(dilation), transposed, c10::fromIntArrayRefSlow(output_padding),
      groups, std::nullopt);
  const auto sizes =
      transposed
          ? at::native::conv_input_size(input.sizes(), weight.sizes(), padding, output_padding,
                                        stride, dilation, groups)
          : at::native::conv_output_size(input.sizes(), weight.sizes(), padding, stride, dilation);
  const auto format = input.dim() == 3
                          ? at::MemoryFormat::Contiguous
                          : at::native::_determine_backend_memory_format(input, weight, backend);
  return {at::empty(sizes, input.options().memory_format(format))};
}

Tensors batch_norm(Arguments a) {
  const at::Tensor& input = a[0].toTensor();
  const at::Tensor statistics = input.new_empty({a[5].toBool() ? input.size(1) : 0});
  return {at::empty_like(input, input.suggest_memory_format()), statistics,
          at::empty_like(statistics)};
}

Tensors layer_norm(Arguments a) {
  const at::Tensor& input = a[0].toTensor();
  std::vector<int64_t> sizes = input.sizes().vec();
  std::fill(sizes.end() - std::ssize(a[1].toIntVector()), sizes.end(), 1);
  return {input.new_empty(input.sizes()), input.new_empty(sizes), input.new_empty(sizes)};
}

Tensors index_select(Arguments a) {
  std::vector<int64_t> sizes = a[0].toTensor().sizes().vec();
  if (!sizes.empty())
    sizes[at::maybe_wrap_dim(a[1].toInt(), std::ssize(sizes))] = a[2].toTensor().numel();
  return {a[0].toTensor().new_empty(sizes)};
}

Tensors flash_attention(Arguments a) {
  const at::Tensor& query = a[0].toTensor();
  return {at::empty_like(query),
          query.new_empty({query.size(0), query.size(2), query.size(1)}).transpose(1, 2)};
}

}  // namespace

void add_layer_rules(RuleTable& rules) {
  rules["aten::convolution"] = convolution;
  rules["aten::native_batch_norm"] = batch_norm;
  rules["aten::native_layer_norm"] = layer_norm;
  rules["aten::index_select"] = index_select;
  rules["aten::_scaled_dot_product_flash_attention_for_cpu"] = flash_attention;
}

}  // namespace blockgraph::detail
