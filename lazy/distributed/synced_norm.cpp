#include "blockgraph/lazy/distributed/synced_norm.h"

#include <ATen/OpMathType.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "blockgraph/lazy/distributed/replica_exchange.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using OptionalTensor = std::optional<at::Tensor>;

/// Each order of derivative of a norm has an id of its own, in this many low bits.
constexpr int kOrderBits = 3;

/// Every replica's loss follows from the sum, so its gradient is the sum of theirs.
struct SumOverReplicas : torch::autograd::Function<SumOverReplicas> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& vector, int64_t id) {
    ReplicaExchange* exchange = ReplicaExchange::current();
    if (exchange == nullptr)
      fail("a batch norm that shares its statistics can be differentiated only within its step.");
    context->saved_data["id"] = id;
    return exchange->sum(static_cast<uint32_t>(id), vector);
  }
  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    return {apply(gradients[0], context->saved_data["id"].toInt() + 1), {}};
  }
};

bool is_given(const OptionalTensor& tensor) { return tensor && tensor->defined(); }

at::Tensor normalise_together(const at::Tensor& input, const OptionalTensor& weight,
                              const OptionalTensor& bias, const OptionalTensor& running_mean,
                              const OptionalTensor& running_var, bool /*training*/, double momentum,
                              double eps, bool /*cudnn_enabled*/, int64_t id) {
  const c10::impl::ExcludeDispatchKeyGuard uncast(c10::autocast_dispatch_keyset);
  const at::Tensor x = input.to(at::toOpMathType(input.scalar_type()));
  const int64_t channels = x.size(1);
  std::vector<int64_t> others{0};
  for (int64_t dim = 2; dim < x.dim(); ++dim) others.push_back(dim);
  const int64_t own_count = x.numel() / std::max<int64_t>(channels, 1);

  // Each replica takes its variance around its own mean, and float64 combines those without loss.
  const at::Tensor nothing = own_count == 0 ? x.sum(others) : at::Tensor();
  auto [own_var, own_mean] =
      own_count == 0 ? std::tuple(nothing, nothing) : at::var_mean(x, others, /*unbiased=*/false);
  own_mean = own_mean.to(at::kDouble);
  const at::Tensor moments = at::cat(
      {at::ones({1}, own_mean.options()), own_mean, own_var.to(at::kDouble) + own_mean.square()});
  const at::Tensor sums = SumOverReplicas::apply(moments * own_count, id << kOrderBits);
  const at::Tensor count = sums[0].detach();
  const at::Tensor mean = sums.narrow(0, 1, channels) / count;
  const at::Tensor var = (sums.narrow(0, 1 + channels, channels) / count - mean.square()).relu();
  TORCH_CHECK(own_count > 1 || count.item<double>() > 1,
              "Expected more than 1 value per channel when training, over all replicas.");
  {
    const at::NoGradGuard no_grad;
    // libtorch's own kernels leave the versions alone, which an earlier call's backward relies on.
    const auto update = [&](const OptionalTensor& running, const at::Tensor& value) {
      if (is_given(running)) running->data().lerp_(value.to(running->scalar_type()), momentum);
    };
    update(running_mean, mean);
    update(running_var, var * count / (count - 1));
  }
  std::vector<int64_t> shape(x.dim(), 1);
  shape[1] = channels;
  at::Tensor scale = (var + eps).rsqrt().to(x.scalar_type());
  if (is_given(weight)) scale = scale * *weight;
  const at::Tensor centred = x - mean.to(x.scalar_type()).view(shape);
  const at::Tensor result = is_given(bias) ? bias->view(shape).addcmul(centred, scale.view(shape))
                                           : centred * scale.view(shape);
  return result.to(input.scalar_type());
}

TORCH_LIBRARY_FRAGMENT(blockgraph, library) {
  library.def(
      "sync_batch_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor? running_mean, Tensor? "
      "running_var, bool training, float momentum, float eps, bool cudnn_enabled, int id) -> "
      "Tensor",
      &normalise_together);
}

}  // namespace

const c10::OperatorHandle& synced_batch_norm() {
  static const c10::OperatorHandle op =
      c10::Dispatcher::singleton().findSchemaOrThrow("blockgraph::sync_batch_norm", "");
  return op;
}

}  // namespace blockgraph::detail
