// The kernels that libtorch's layers choose on CUDA alone. Of their results, only the first reaches
// a graph; the rest are what backward keeps, and so serve to predict memory.

#include <ATen/ATen.h>
#include <ATen/ExpandUtils.h>
#include <ATen/autocast_mode.h>

#include <algorithm>

#include "blockgraph/lazy/graph/arguments.h"
#include "blockgraph/lazy/graph/devices.h"
#include "blockgraph/lazy/shapes/rules.h"
#include "blockgraph/lazy/tensor/history.h"

namespace blockgraph::detail {
namespace {

Tensors batch_norm_of_cudnn(Arguments a) {
  const at::Tensor& input = a[0].toTensor();
  const at::Tensor mean = a[1].toTensor().new_empty({a[5].toBool() ? input.size(1) : 0});
  return {at::empty_like(input, input.suggest_memory_format()), mean, at::empty_like(mean),
          input.new_empty({0}, at::kByte)};
}

at::DimVector attention_sizes(Arguments a) {
  at::DimVector sizes(a[0].toTensor().sizes());
  sizes.back() = a[2].toTensor().size(-1);
  return sizes;
}

at::Tensor log_sum_exp(const at::Tensor& query, int64_t length) {
  return query.new_empty({query.size(0), query.size(1), length}, at::kFloat);
}

Tensors efficient_attention(Arguments a) {
  constexpr int64_t kBlock = 32;
  const at::Tensor& query = a[0].toTensor();
  const at::DimVector sizes = attention_sizes(a);
  const int64_t padded = (sizes[2] + kBlock - 1) / kBlock * kBlock;
  return {query.new_empty({sizes[0], sizes[2], sizes[1], sizes[3]}).transpose(1, 2),
          log_sum_exp(query, a[4].toBool() ? padded : 0), query.new_empty({}, at::kLong),
          query.new_empty({}, at::kLong)};
}

/// Flash attention and cuDNN's, whose result is laid out like the query.
Tensors fused_attention(Arguments a) {
  const at::Tensor& query = a[0].toTensor();
  const at::DimVector sizes = attention_sizes(a);
  Tensors results{query.new_empty_strided(sizes, at::infer_dense_strides(sizes, query.strides())),
                  log_sum_exp(query, sizes[2])};
  for (int i = 0; i < 5; ++i) results.push_back(query.new_empty({0}, at::kLong));
  return results;
}

/// A cell's new states, each like the old one, and then its gates.
template <int kStates, int kGates>
Tensors fused_cell(Arguments a) {
  const at::Tensor& state = a[2].toTensor();
  Tensors results;
  for (int i = 0; i < kStates; ++i) results.push_back(state.new_empty(state.sizes()));
  results.push_back(state.new_empty({state.size(0), kGates * state.size(1)}));
  return results;
}

bool on_cuda(Arguments a) { return a[0].toTensor().is_cuda(); }
bool on_absent_device(Arguments a) { return is_absent(a[0].toTensor().device()); }

/// Stands for the composite, which asks the GPU for its abilities. This chooses as a recent one
/// does.
Tensors attention_without_a_gpu(Arguments a) {
  const auto lowered = [](const at::Tensor& tensor) {
    if (!at::autocast::is_autocast_enabled(at::kCUDA)) return tensor;
    return at::autocast::cached_cast(at::autocast::get_autocast_dtype(at::kCUDA), tensor,
                                     at::kCUDA);
  };
  const at::Tensor query = lowered(a[0].toTensor());
  const at::Tensor key = lowered(a[1].toTensor());
  const at::Tensor value = lowered(a[2].toTensor());
  auto mask = a[3].toOptional<at::Tensor>();
  if (mask) mask = mask->to(query.dtype());
  const double dropout = a[4].toDouble();
  const bool causal = a[5].toBool();
  const auto scale = a[6].toOptional<double>();
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);

  const bool fused = query.dim() == 4 && key.dim() == 4 && query.dtype() != at::kDouble &&
                     query.size(0) == key.size(0) && query.size(3) == key.size(3);
  if (fused && !mask && query.dtype() != at::kFloat) {
    return {std::get<0>(
        at::_scaled_dot_product_flash_attention(query, key, value, dropout, causal, false, scale))};
  }
  if (fused && query.size(1) == key.size(1)) {
    return {std::get<0>(at::_scaled_dot_product_efficient_attention(
        query, key, value, mask, at::GradMode::is_enabled(), dropout, causal, scale))};
  }
  return {std::get<0>(at::_scaled_dot_product_attention_math(
      query, key, value, mask, dropout, causal, std::nullopt, scale, a[7].toBool()))};
}

/// Stands for the whole composite, which asks for the weights' addresses before it calls cuDNN.
Tensors recurrent_layers(Arguments a) {
  const Tensors states = a[1].isTensor() ? Tensors{a[1].toTensor()} : a[1].toTensorVector();
  const bool batch_first = a[8].toBool();
  const at::Tensor input = batch_first ? a[0].toTensor().transpose(0, 1) : a[0].toTensor();
  const bool lowered = at::autocast::is_autocast_enabled(at::kCUDA) && input.dtype() != at::kDouble;
  const at::ScalarType dtype = lowered ? at::kHalf : input.scalar_type();
  const int64_t width = states[0].size(2) * (a[7].toBool() ? 2 : 1);
  const int64_t length = input.size(0), batch = input.size(1);
  Tensors results{batch_first ? input.new_empty_strided({batch, length, width},
                                                        {width, batch * width, 1}, dtype)
                              : input.new_empty({length, batch, width}, dtype)};
  for (const at::Tensor& state : states) results.push_back(state.new_empty(state.sizes(), dtype));

  bool requires_grad = false;
  for_each_tensor(a, [&](const at::Tensor& tensor) { requires_grad |= tensor.requires_grad(); });
  if (requires_grad && at::GradMode::is_enabled())
    std::ranges::for_each(results, require_grad_as_non_leaf);
  return results;
}

}  // namespace

void add_cuda_rules(RuleTable& rules) {
  rules.add({"cudnn_batch_norm"}, batch_norm_of_cudnn);
  rules.add({"_scaled_dot_product_efficient_attention"}, efficient_attention);
  rules.add({"_scaled_dot_product_flash_attention", "_scaled_dot_product_cudnn_attention"},
            fused_attention);
  rules.add({"_thnn_fused_lstm_cell"}, fused_cell<2, 4>);
  rules.add({"_thnn_fused_gru_cell"}, fused_cell<1, 5>);
  rules.add({"lstm.input", "gru.input", "rnn_tanh.input", "rnn_relu.input"}, recurrent_layers,
            on_cuda);
  rules.add({"scaled_dot_product_attention"}, attention_without_a_gpu, on_absent_device);
}

}  // namespace blockgraph::detail
