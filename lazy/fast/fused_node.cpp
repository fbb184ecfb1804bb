#include "blockgraph/lazy/fast/fused_node.h"

#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include "blockgraph/lazy/fast/operands.h"

namespace blockgraph::detail {
namespace {

class FusedNode : public torch::autograd::Node {
 public:
  using Tensors = FusedBackward::Tensors;

  FusedNode(FusedBackward fused, const Tensors& inputs, const Tensors& others)
      : fused_(std::move(fused)) {
    set_next_edges(torch::autograd::collect_next_edges(inputs));
    // Without their histories and their bases, they keep nothing alive but their memory.
    for (const Tensors* list : {&inputs, &others}) {
      for (const at::Tensor& tensor : *list)
        saved_.emplace_back(tensor.defined() ? tensor.tensor_data() : tensor, /*is_output=*/false);
    }
  }

  std::string name() const override { return fused_.name; }
  void will_release_variables() override { is_last_ = true; }
  void release_variables() override {
    const std::scoped_lock lock(mutex_);
    for (torch::autograd::SavedVariable& variable : saved_) variable.reset_data();
  }
  /// Checkpointing finds the saved tensors through this.
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& args) const override {
    for (const torch::autograd::SavedVariable& variable : saved_)
      args.collect(variable, /*is_output=*/false);
  }

 protected:
  Tensors apply(Tensors&& given) override {
    const Tensors gradients = std::move(given);
    if (std::ranges::none_of(gradients, &at::Tensor::defined)) return Tensors(num_outputs());
    const c10::impl::ExcludeDispatchKeyGuard uncast(c10::autocast_dispatch_keyset);
    Tensors saved;
    {
      const std::scoped_lock lock(mutex_);
      for (const torch::autograd::SavedVariable& variable : saved_)
        saved.push_back(variable.unpack());
    }
    if (c10::GradMode::is_enabled()) return differentiate_reference(std::move(saved), gradients);
    if (is_last_) release_variables();
    return fused_.backward(saved, gradients);
  }

 private:
  Tensors differentiate_reference(Tensors saved, const Tensors& gradients) const {
    Tensors sources;
    for (size_t i = 0; i < num_outputs(); ++i) {
      if (!next_edge(i).is_valid()) continue;
      saved[i] = saved[i].tensor_data();
      torch::autograd::impl::set_gradient_edge(saved[i], next_edge(i));
      // A node of its own makes the gradient a partial one, even if an input depends on another.
      sources.push_back(saved[i] = saved[i].clone());
    }
    Tensors roots;
    Tensors seeds;
    for (auto gradient = gradients.begin(); const at::Tensor& output : fused_.reference(saved)) {
      if (gradient++->defined()) {
        roots.push_back(output);
        seeds.push_back(gradient[-1]);
      }
    }
    const Tensors found = torch::autograd::grad(roots, sources, seeds, /*retain_graph=*/true,
                                                /*create_graph=*/true, /*allow_unused=*/true);
    Tensors all(num_outputs());
    for (size_t i = 0, next = 0; i < all.size(); ++i) {
      if (next_edge(i).is_valid()) all[i] = found[next++];
    }
    return all;
  }

  FusedBackward fused_;
  std::vector<torch::autograd::SavedVariable> saved_;
  bool is_last_ = false;
};

}  // namespace

bool FusedBackward::can_take(const at::Tensor& tensor) {
  return is_plain_float(tensor) && !tensor.is_inference() &&
         !torch::autograd::isFwGradDefined(tensor);
}

void FusedBackward::attach(const Tensors& inputs, const Tensors& others,
                           const Tensors& outputs) && {
  if (!torch::autograd::compute_requires_grad(inputs)) return;
  torch::autograd::set_history(outputs,
                               make_autograd_node<FusedNode>(std::move(*this), inputs, others));
}

}  // namespace blockgraph::detail
