#include "blockgraph/lazy/pipeline/loss_scale.h"

#include "blockgraph/lazy/distributed/agreement.h"
#include "blockgraph/scope/logger.h"

namespace blockgraph::detail {
namespace {

/// Waits once for each device.
bool are_finite(const Gradients& gradients) {
  std::unordered_map<at::Device, std::vector<at::Tensor>> largest;
  for (const auto& [tensor, gradient] : gradients) {
    if (!gradient.defined()) continue;
    const at::Tensor values = gradient.is_sparse() ? gradient._values() : gradient;
    if (values.numel() > 0)
      largest[values.device()].push_back(at::linalg_vector_norm(values, INFINITY).to(at::kFloat));
  }
  return std::ranges::all_of(largest, [](const auto& entry) {
    return at::stack(entry.second).cpu().isfinite().all().template item<bool>();
  });
}

}  // namespace

void LossScale::commit(Gradients gradients, double factor, Ranks* ranks) {
  has_overflowed = false;
  if (!is_on) return add_gradients(std::move(gradients), factor);
  const auto all = agree(ranks, "step", [&] {
    const at::NoGradGuard no_grad;
    return Statements{{are_finite(gradients) ? 0U : 1U}};
  });
  has_overflowed =
      std::ranges::any_of(all, [](const auto& statements) { return statements[0] != 0; });
  if (has_overflowed) {
    log(scale > 1 ? LogLevel::kPhases : LogLevel::kWarnings,
        "pipeline: a step's gradients are not finite at a loss scale of {}, and are dropped.",
        scale);
    scale = std::max(scale / 2, 1.0);
    good_steps = 0;
    return;
  }
  add_gradients(std::move(gradients), factor / scale);
  if (++good_steps < kPatience) return;
  scale = std::min(2 * scale, kLargest);
  good_steps = 0;
}

}  // namespace blockgraph::detail
