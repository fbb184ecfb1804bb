#pragma once

#include <torch/csrc/autograd/function_hook.h>

#include <deque>

#include "blockgraph/lazy/tensor/history.h"

// How a step keeps its gradients apart from the model's until it has succeeded on every rank.
namespace blockgraph::detail {

/// Pairs of a tensor and a gradient for it.
using Gradients = std::vector<std::pair<at::Tensor, at::Tensor>>;

/// A second grad() for each of some leaves, into which a step's backward accumulates.
class GradientSlots {
 public:
  /// While one lives, the leaves have the step's gradients in place of their own.
  class InPlace {
   public:
    explicit InPlace(GradientSlots& slots) : slots_(slots) { slots.swap(); }
    InPlace(const InPlace&) = delete;
    InPlace& operator=(const InPlace&) = delete;
    ~InPlace() { slots_.swap(); }

   private:
    GradientSlots& slots_;
  };

  /// If it `holds_hooks_back`, the leaves' hooks are out of place whenever their gradients are.
  explicit GradientSlots(bool holds_hooks_back) : holds_hooks_back_(holds_hooks_back) {}

  /// Adds a leaf, whose slot begins with `gradient`.
  void add(const at::Tensor& leaf, at::Tensor gradient = {}) {
    slots_.push_back({leaf, std::move(gradient)});
  }
  /// Returns the leaves with the step's gradients, and forgets them all.
  Gradients take();

 private:
  struct Slot {
    at::Tensor leaf, gradient;
    std::vector<std::unique_ptr<torch::autograd::FunctionPreHook>> hooks;
    std::unique_ptr<torch::autograd::PostAccumulateGradHook> later_hook = nullptr;
  };
  void swap();

  bool holds_hooks_back_;
  std::deque<Slot> slots_;
};

/// Adds each gradient times `factor` to its tensor, through that tensor's hooks and history.
/// Undefined ones are left out. The gradients are used up.
void add_gradients(Gradients gradients, double factor);

/// Returns `tensor` without its history. If it `requires_grad`, the result has a node that ends
/// backward and keeps the gradient. A leaf would round otherwise than eager's activation does:
/// autocast caches its casts, and its gradient is given other strides.
at::Tensor with_inlet(const at::Tensor& tensor, bool requires_grad);
/// Returns the gradient that backward has left at such a node, which may be null.
at::Tensor gradient_at(const AutogradNode& inlet);

/// Returns the gradient with which the backward of `loss` begins, for a step whose loss is `loss`
/// times `weight`, or else over `count`. It is multiplied by `scale`.
at::Tensor seed_of(const at::Tensor& loss, double weight, std::optional<double> count,
                   double scale);

/// Runs autograd's engine on this thread, and adds to the leaves' gradients.
void run_backward(const torch::autograd::edge_list& roots, const std::vector<at::Tensor>& seeds);

/// While one lives, a backward that this thread starts stays on it. On one of autograd's threads
/// for a device, an op would not find this thread's random stream or its replicas.
class BackwardOnThisThread {
 public:
  BackwardOnThisThread();
  BackwardOnThisThread(const BackwardOnThisThread&) = delete;
  BackwardOnThisThread& operator=(const BackwardOnThisThread&) = delete;
  ~BackwardOnThisThread();

 private:
  bool was_multithreaded_;
};

}  // namespace blockgraph::detail
