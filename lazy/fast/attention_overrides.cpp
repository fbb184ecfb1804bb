#include "blockgraph/lazy/fast/overrides.h"

namespace blockgraph::detail {
namespace {

/// Returns an empty tensor of [samples, heads, positions, ...] whose heads lie side by side.
at::Tensor with_heads_together(at::DimVector sizes) {
  std::swap(sizes[1], sizes[2]);
  return empty_floats(sizes).transpose(1, 2);
}

kernels::Matrices heads_of(const at::Tensor& tensor, int64_t group = 1) {
  kernels::Matrices matrices = matrices_of(floats_in(tensor), tensor.sizes(), tensor.strides());
  matrices.group = group;
  return matrices;
}

/// The arguments that libtorch's flash attention and its backward share. Tensors in bfloat16 are
/// widened, since their products are small beside the rest of the work.
class AttentionCall {
 public:
  /// Returns false if libtorch has to do it.
  bool describe(std::array<at::Tensor, 3> given, double dropout, bool is_causal,
                const OptionalTensor& mask, std::optional<double> scale) {
    constexpr int64_t kLeastQueries = 4;
    dtype = given[0].scalar_type();
    for (at::Tensor& each : given) {
      if (each.scalar_type() != dtype || each.dim() != 4 || each.size(0) != given[0].size(0) ||
          each.size(3) != given[0].size(3))
        return false;
      each = widened(each);
      if (!is_plain_float(each) || each.stride(3) != 1) return false;
    }
    const auto& [query, key, value] = operands_ = std::move(given);
    const int64_t group = query.size(1) / key.size(1);
    if (dropout != 0 || query.size(2) < kLeastQueries || key.sizes() != value.sizes() ||
        group * key.size(1) != query.size(1))
      return false;
    steps_ = {{.a = static_cast<float>(scale.value_or(1 / std::sqrt(query.size(3))))}};
    if (mask && mask->defined()) {
      shifts_ = widened(*mask);
      const auto operand =
          broadcast(shifts_.sizes(), {query.size(0), query.size(1), query.size(2), key.size(2)});
      if (is_causal || !is_plain_float(shifts_) || !operand) return false;
      shifts_ = shifts_.contiguous();
      steps_.push_back({kernels::Step::Kind::kAdd, *operand});
      steps_.back().operand.data = floats_in(shifts_);
    }
    attention = {.scores = {query.size(0), query.size(1), query.size(2), query.size(3), key.size(2),
                            heads_of(query), heads_of(key, group)},
                 .steps = steps_,
                 .causal = is_causal,
                 .values = heads_of(value, group),
                 .width = query.size(3)};
    std::swap(attention.scores.right.strides[2], attention.scores.right.strides[3]);
    return true;
  }

  kernels::Attention attention;
  at::ScalarType dtype = at::kFloat;

 private:
  std::array<at::Tensor, 3> operands_;
  at::Tensor shifts_;
  c10::SmallVector<kernels::Step, 2> steps_;
};

std::optional<TwoTensors> fast_attention(const at::Tensor& query, const at::Tensor& key,
                                         const at::Tensor& value, double dropout, bool is_causal,
                                         const OptionalTensor& mask, std::optional<double> scale) {
  AttentionCall call;
  if (!call.describe({query, key, value}, dropout, is_causal, mask, scale)) return {};
  const at::Tensor y = at::empty_like(query, at::kFloat);
  if (y.stride(3) != 1) return {};
  const at::Tensor log_sums = with_heads_together({query.size(0), query.size(1), query.size(2)});
  call.attention.strides = {y.stride(0), y.stride(1), y.stride(2)};
  call.attention.log_sums = room_in(log_sums);
  if (!kernels::attend(call.attention, room_in(y))) return {};
  return {{y.to(call.dtype), log_sums}};
}

std::optional<ThreeTensors> fast_attention_gradient(
    const at::Tensor& given_dy, const at::Tensor& query, const at::Tensor& key,
    const at::Tensor& value, const at::Tensor& given_y, const at::Tensor& log_sums, double dropout,
    bool is_causal, const OptionalTensor& mask, std::optional<double> scale) {
  AttentionCall call;
  if (!call.describe({query, key, value}, dropout, is_causal, mask, scale)) return {};
  const auto by_rows = [](const at::Tensor& tensor) {
    return widened(tensor.stride(-1) == 1 ? tensor : tensor.contiguous());
  };
  const at::Tensor dy = by_rows(given_dy);
  const at::Tensor y = by_rows(given_y);
  if (!is_plain_float(dy) || !is_plain_float(y) || !is_plain_float(log_sums) ||
      dy.sizes() != query.sizes() || y.sizes() != query.sizes() ||
      log_sums.sizes() != query.sizes().slice(0, 3))
    return {};
  const at::Tensor sums = log_sums.transpose(1, 2).contiguous();
  const at::Tensor of_query = with_heads_together(at::DimVector(query.sizes()));
  const at::Tensor of_key = with_heads_together(at::DimVector(key.sizes()));
  const at::Tensor of_value = with_heads_together(at::DimVector(key.sizes()));
  kernels::attention_gradient(call.attention,
                              {heads_of(y), heads_of(dy), floats_in(sums), room_in(of_query),
                               room_in(of_key), room_in(of_value)});
  return {{of_query.to(call.dtype), of_key.to(call.dtype), of_value.to(call.dtype)}};
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, BackendSelect, library) {
  override_kernel<at::_ops::_scaled_dot_product_flash_attention_for_cpu, fast_attention>(library);
  override_kernel<at::_ops::_scaled_dot_product_flash_attention_for_cpu_backward,
                  fast_attention_gradient>(library);
}

}  // namespace blockgraph::detail
