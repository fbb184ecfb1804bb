#include "blockgraph/blocks/train/gradient_norm.h"

#include <ATen/OpMathType.h>

#include <bit>

#include "blockgraph/lazy/distributed/agreement.h"
#include "blockgraph/lazy/tensor/shards.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

struct HeldGradient {
  at::Tensor tensor;
  /// False for a copy of what another rank counts.
  bool counts = false;
};

std::vector<HeldGradient> held_gradients(const Holdings& holdings, const Ranks* ranks,
                                         const std::vector<at::Tensor>* subset) {
  const bool is_first_replica = ranks == nullptr || ranks->replica() == 0;
  // Each tensor that this process trains, and whether it counts here.
  std::vector<std::pair<at::Tensor, bool>> trained;
  for (const Block& block : holdings.part().tensors()) {
    if (block.type() != BlockType::kParameter) continue;
    const at::Tensor parameter = block.origin().tensor;
    trained.emplace_back(
        held_part_of(parameter),
        (is_first_replica || shards_of(parameter) != nullptr) && holdings.is_first_holder(block));
  }
  for (const Holdings::Unregistered& other : holdings.unregistered()) {
    if (other.tensor.requires_grad())
      trained.emplace_back(other.tensor, is_first_replica && other.is_first_holder);
  }
  std::unordered_set<const at::TensorImpl*> wanted;
  for (size_t i = 0; subset != nullptr && i < subset->size(); ++i)
    wanted.insert((*subset)[i].unsafeGetTensorImpl());
  std::vector<HeldGradient> gradients;
  for (const auto& [tensor, counts] : trained) {
    if (subset != nullptr && wanted.erase(tensor.unsafeGetTensorImpl()) == 0) continue;
    if (tensor.grad().defined() && tensor.grad().numel() > 0)
      gradients.push_back({tensor.grad(), counts});
  }
  if (wanted.empty()) return gradients;
  fail(
      "clip_grad_norm: {} of the subset's tensors are not among pipeline.parameters(). Choose them "
      "from pipeline.named_parameters().",
      wanted.size());
}

/// Returns the sum of the squares of each gradient's norm of this order. It waits once for each
/// device.
double sum_of_squared_norms(std::span<const HeldGradient> gradients, double order) {
  std::unordered_map<at::Device, std::vector<at::Tensor>> norms;
  for (const HeldGradient& gradient : gradients) {
    const at::Tensor values =
        gradient.tensor.is_sparse() ? gradient.tensor.coalesce().values() : gradient.tensor;
    if (values.numel() == 0) continue;
    norms[values.device()].push_back(at::linalg_vector_norm(
        values, order, std::nullopt, /*keepdim=*/false, at::toOpMathType(values.scalar_type())));
  }
  double sum = 0;
  for (const auto& [device, of_device] : norms)
    sum += at::stack(of_device).cpu().to(at::kDouble).square().sum().item<double>();
  return sum;
}

}  // namespace

double clip_gradients(const Holdings& holdings, Ranks* ranks, double max_norm,
                      const std::vector<at::Tensor>* subset) {
  const at::NoGradGuard no_grad;
  std::vector<HeldGradient> gradients;
  const auto all = agree(ranks, "clip_grad_norm", [&] {
    if (std::isnan(max_norm) || max_norm < 0)
      fail("clip_grad_norm: the largest norm is {}, and must be at least 0.", max_norm);
    std::vector<HeldGradient> counted = gradients = held_gradients(holdings, ranks, subset);
    std::erase_if(counted, std::not_fn(&HeldGradient::counts));
    return Statements{
        {std::bit_cast<uint64_t>(sum_of_squared_norms(counted, 2))},
        {std::bit_cast<uint64_t>(max_norm), Statement::Among::kAll, "the norm to clip to"}};
  });
  double squares = 0;
  for (const auto& statements : all) squares += std::bit_cast<double>(statements[0]);
  const double norm = std::sqrt(squares);
  // The small term is that of torch::nn::utils::clip_grad_norm_.
  const double factor = max_norm / (norm + 1e-6);
  if (std::isfinite(norm) && factor < 1) {
    for (const HeldGradient& gradient : gradients) gradient.tensor.mul_(factor);
  }
  return norm;
}

bool are_gradients_finite(const Holdings& holdings, Ranks* ranks) {
  const at::NoGradGuard no_grad;
  const auto all = agree(ranks, "has_finite_gradients", [&] {
    // Unlike a sum of squares, the largest element cannot overflow.
    const double largest = sum_of_squared_norms(held_gradients(holdings, ranks, nullptr),
                                                std::numeric_limits<double>::infinity());
    return Statements{{std::isfinite(largest) ? 1U : 0U}};
  });
  return std::ranges::all_of(all, [](const auto& statements) { return statements[0] == 1; });
}

}  // namespace blockgraph::detail
