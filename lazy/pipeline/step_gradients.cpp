#include "blockgraph/lazy/pipeline/step_gradients.h"

#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/engine.h>

namespace blockgraph::detail {
namespace {

struct Inlet : torch::autograd::Node {
  torch::autograd::variable_list apply(torch::autograd::variable_list&& gradients) override {
    gradient = std::move(gradients)[0];
    return {};
  }
  at::Tensor gradient;
};

/// Whether autograd would do nothing but copy `gradient` to the tensor's grad().
bool can_become_gradient(const at::Tensor& tensor, const at::Tensor& gradient) {
  return tensor.is_leaf() && !tensor.grad().defined() && !gradient.is_sparse() &&
         gradient.strides() == tensor.strides() && !has_gradient_hooks(tensor);
}

}  // namespace

void GradientSlots::swap() {
  for (Slot& slot : slots_) {
    torch::autograd::AutogradMeta& meta = *torch::autograd::impl::get_autograd_meta(slot.leaf);
    std::swap(meta.grad_, slot.gradient);
    if (!holds_hooks_back_) continue;
    std::swap(meta.hooks_, slot.hooks);
    std::swap(meta.post_acc_grad_hooks_, slot.later_hook);
  }
}

Gradients GradientSlots::take() {
  Gradients gradients;
  for (Slot& slot : slots_) gradients.emplace_back(std::move(slot.leaf), std::move(slot.gradient));
  slots_.clear();
  return gradients;
}

void add_gradients(Gradients gradients, double factor) {
  std::vector<at::Tensor> roots;
  std::vector<at::Tensor> seeds;
  for (auto& [tensor, gradient] : gradients) {
    if (!gradient.defined() || !tensor.requires_grad()) continue;
    if (factor != 1) gradient.mul_(factor);
    if (can_become_gradient(tensor, gradient)) {
      tensor.mutable_grad() = gradient.variable_data();
    } else {
      roots.push_back(tensor);
      seeds.push_back(std::move(gradient));
    }
  }
  if (!roots.empty()) torch::autograd::backward(roots, seeds);
}

at::Tensor with_inlet(const at::Tensor& tensor, bool requires_grad) {
  at::Tensor cut = tensor.variable_data();
  if (requires_grad) torch::autograd::create_gradient_edge(cut, make_autograd_node<Inlet>());
  return cut;
}

at::Tensor gradient_at(const AutogradNode& inlet) {
  return inlet ? dynamic_cast<const Inlet&>(*inlet).gradient : at::Tensor();
}

at::Tensor seed_of(const at::Tensor& loss, double weight, std::optional<double> count,
                   double scale) {
  // With nothing to count, eager's gradients are zero. float16 cannot hold a large count itself.
  const double seed = !count ? weight : *count != 0 ? 1 / *count : 0;
  const bool overflows =
      loss.scalar_type() == at::kHalf && seed * scale > std::numeric_limits<at::Half>::max();
  return at::full_like(loss, overflows ? INFINITY : seed * scale);
}

BackwardOnThisThread::BackwardOnThisThread()
    : was_multithreaded_(c10::AutogradState::get_tls_state().get_multithreading_enabled()) {
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
}

BackwardOnThisThread::~BackwardOnThisThread() {
  c10::AutogradState::get_tls_state().set_multithreading_enabled(was_multithreaded_);
}

void run_backward(const torch::autograd::edge_list& roots, const std::vector<at::Tensor>& seeds) {
  if (roots.empty()) return;
  const BackwardOnThisThread here;
  torch::autograd::Engine::get_default_engine().execute(
      roots, seeds, /*keep_graph=*/false, /*create_graph=*/false, /*accumulate_grad=*/true);
}

}  // namespace blockgraph::detail
