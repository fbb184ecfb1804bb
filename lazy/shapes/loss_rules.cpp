#include <ATen/ATen.h>
#include <ATen/ExpandUtils.h>
#include <ATen/native/LossMulti.h>

#include "blockgraph/lazy/shapes/rules.h"

namespace blockgraph::detail {
namespace {

at::Tensor reduced_loss(const at::Tensor& losses, const c10::IValue& reduction) {
  return reduction.toInt() == at::Reduction::None ? losses : losses.new_empty({});
}

void check_class_indices(const at::Tensor& target) {
  TORCH_CHECK(target.scalar_type() == at::kLong || target.scalar_type() == at::kByte,
              "expected scalar type Long but found ", target.scalar_type());
}

Tensors binary_cross_entropy(Arguments a) {
  const at::Tensor& input = a[0].toTensor();
  const at::Tensor& target = a[1].toTensor();
  TORCH_CHECK(input.dtype() == target.dtype(), "Found dtype ", target.scalar_type(),
              " but expected ", input.scalar_type());
  return {reduced_loss(at::empty_like(input), a[3])};
}

Tensors huber_loss(Arguments a) {
  TORCH_CHECK(a[3].toDouble() > 0, "huber_loss does not support non-positive values for delta.");
  const at::Tensor& input = a[0].toTensor();
  at::Tensor losses = elementwise(a.slice(0, 2), input.scalar_type());
  if (losses.sizes() == input.sizes()) losses = at::empty_like(input);
  return {reduced_loss(losses, a[2])};
}

Tensors nll_loss2d(Arguments a) {
  const at::Tensor& input = a[0].toTensor();
  const at::Tensor& target = a[1].toTensor();
  const at::Tensor weight = tensor_or_none(a[2]);
  TORCH_CHECK(input.dim() == 4 && target.dim() == 3 && input.size(0) == target.size(0) &&
                  input.sizes().slice(2) == target.sizes().slice(1),
              "size mismatch (got input: ", input.sizes(), " , target: ", target.sizes(), ")");
  TORCH_CHECK(!weight.defined() || weight.numel() == input.size(1),
              "weight tensor should be defined either for all or no classes");
  check_class_indices(target);
  check_same_dtype(input, weight);
  return {reduced_loss(input.new_empty(target.sizes()), a[3]), input.new_empty({})};
}

Tensors multi_margin_loss(Arguments a) {
  const at::Tensor& input = a[0].toTensor();
  const at::Tensor& target = a[1].toTensor();
  int64_t samples = 0, classes = 0;
  at::native::multi_margin_loss_shape_check(samples, classes, input.dim(), input, target,
                                            tensor_or_none(a[4]));
  check_class_indices(target);
  return {target.dim() == 0 ? input.new_empty({}) : reduced_loss(input.new_empty({samples}), a[5])};
}

Tensors multilabel_margin_loss(Arguments a) {
  const at::Tensor& input = a[0].toTensor();
  const at::Tensor& target = a[1].toTensor();
  int64_t samples = 0, classes = 0;
  at::native::multilabel_margin_loss_shape_check(samples, classes, input.dim(), input, target);
  check_class_indices(target);
  return {input.dim() < 2 ? input.new_empty({}) : reduced_loss(input.new_empty({samples}), a[2]),
          input.new_empty(target.sizes())};
}

/// The mean divides by the weights of the targets that count, which it picks with masked_select.
bool smooths_weighted_mean(Arguments a) {
  return tensor_or_none(a[2]).defined() && a[3].toInt() == at::Reduction::Mean &&
         a[5].toDouble() > 0;
}

Tensors smoothed_cross_entropy(Arguments a) {
  return {at::cross_entropy_loss(a[0].toTensor(), a[1].toTensor(), a[2].toTensor(),
                                 at::Reduction::Sum, a[4].toInt(), a[5].toDouble())};
}

/// The mean writes the lengths into a tensor through its pointer.
bool averages_ctc(Arguments a) { return a[5].toInt() == at::Reduction::Mean; }

Tensors mean_ctc_loss(Arguments a) {
  return {at::ctc_loss(a[0].toTensor(), a[1].toTensor(), a[2].toDimVector(), a[3].toDimVector(),
                       a[4].toInt(), at::Reduction::Sum, a[6].toBool())};
}

/// Any lengths that fit give the same type.
Tensors ctc_loss_of_tensor_lengths(Arguments a) {
  const at::Tensor& log_probs = a[0].toTensor();
  const at::Tensor& targets = a[1].toTensor();
  TORCH_CHECK(at::isIntegralType(a[2].toTensor().scalar_type(), /*includeBool=*/false) &&
                  at::isIntegralType(a[3].toTensor().scalar_type(), /*includeBool=*/false),
              "input_lengths and target_lengths must be integral");
  const std::vector<int64_t> input_lengths(a[2].toTensor().numel(), log_probs.size(0));
  std::vector<int64_t> target_lengths(a[3].toTensor().numel());
  if (!target_lengths.empty()) target_lengths[0] = targets.size(-1);
  return {at::ctc_loss(log_probs, targets, input_lengths, target_lengths, a[4].toInt(),
                       a[5].toInt(), a[6].toBool())};
}

Tensors cdist(Arguments a) {
  const at::Tensor& x = a[0].toTensor();
  const at::Tensor& y = a[1].toTensor();
  TORCH_CHECK(x.dim() >= 2 && y.dim() >= 2, "cdist only supports at least 2D tensors");
  TORCH_CHECK(x.size(-1) == y.size(-1),
              "X1 and X2 must have the same number of columns. X1: ", x.size(-1),
              " X2: ", y.size(-1));
  auto sizes =
      at::infer_size_dimvector(x.sizes().slice(0, x.dim() - 2), y.sizes().slice(0, y.dim() - 2));
  sizes.append({x.size(-2), y.size(-2)});
  return {x.new_empty(sizes)};
}

Tensors pdist(Arguments a) {
  const int64_t rows = a[0].toTensor().size(0);
  return {a[0].toTensor().new_empty({rows * (rows - 1) / 2})};
}

}  // namespace

void add_loss_rules(RuleTable& rules) {
  rules.add({"binary_cross_entropy"}, binary_cross_entropy);
  rules.add({"huber_loss"}, huber_loss);
  rules.add({"nll_loss2d_forward"}, nll_loss2d);
  rules.add({"multi_margin_loss"}, multi_margin_loss);
  rules.add({"multilabel_margin_loss_forward"}, multilabel_margin_loss);
  rules.add({"cross_entropy_loss"}, smoothed_cross_entropy, smooths_weighted_mean);
  rules.add({"ctc_loss.IntList"}, mean_ctc_loss, averages_ctc);
  rules.add({"ctc_loss.Tensor"}, ctc_loss_of_tensor_lengths);
  rules.add({"_cdist_forward"}, cdist);
  rules.add({"_pdist_forward"}, pdist);
}

}  // namespace blockgraph::detail
