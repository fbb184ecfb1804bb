#include "blockgraph/blocks/fused_step.h"

#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>

#include "blockgraph/lazy/graph/op_facts.h"
#include "blockgraph/lazy/tensor/lazy_tensor.h"
#include "blockgraph/scope/scope.h"

namespace blockgraph {
namespace {

namespace optim = torch::optim;
using Tensors = std::vector<at::Tensor>;

/// The parameters that one call of a fused op updates.
struct FusedBatch {
  Tensors parameters, gradients, steps;
  /// For each kind of state, a tensor for each parameter.
  std::array<Tensors, 3> states;
};

/// What the fused ops need to know of one class of optimizer.
template <class Optimizer>
struct Fused;

template <class AdamOptions, class AdamState, bool kIsDecoupled>
struct FusedAdam {
  using Options = AdamOptions;
  using State = AdamState;
  static constexpr detail::KnownOp kOp =
      kIsDecoupled ? detail::KnownOp("_fused_adamw_") : detail::KnownOp("_fused_adam_");

  static Tensors tensors_of(const State& state, const Options& options) {
    return options.amsgrad() ? Tensors{state.exp_avg(), state.exp_avg_sq(), state.max_exp_avg_sq()}
                             : Tensors{state.exp_avg(), state.exp_avg_sq()};
  }
  static std::unique_ptr<State> first_state(const at::Tensor& parameter, const Options& options) {
    auto state = std::make_unique<State>();
    state->step(0).exp_avg(at::zeros_like(parameter)).exp_avg_sq(at::zeros_like(parameter));
    if (options.amsgrad()) state->max_exp_avg_sq(at::zeros_like(parameter));
    return state;
  }
  static int64_t count_step(State& state, bool /*is_new*/) { return ++state.step(); }
  static void update(const FusedBatch& b, const Options& o, int64_t /*step*/) {
    const auto [first, second] = o.betas();
    (kIsDecoupled ? at::_ops::_fused_adamw_::call : at::_ops::_fused_adam_::call)(
        b.parameters, b.gradients, b.states[0], b.states[1], b.states[2], b.steps, o.lr(), first,
        second, o.weight_decay(), o.eps(), o.amsgrad(), /*maximize=*/false, {}, {});
  }
};
template <>
struct Fused<optim::Adam> : FusedAdam<optim::AdamOptions, optim::AdamParamState, false> {};
template <>
struct Fused<optim::AdamW> : FusedAdam<optim::AdamWOptions, optim::AdamWParamState, true> {};

template <>
struct Fused<optim::Adagrad> {
  using Options = optim::AdagradOptions;
  using State = optim::AdagradParamState;
  static constexpr detail::KnownOp kOp{"_fused_adagrad_"};

  static Tensors tensors_of(const State& state, const Options& /*options*/) {
    return {state.sum()};
  }
  static std::unique_ptr<State> first_state(const at::Tensor& parameter, const Options& options) {
    auto state = std::make_unique<State>();
    state->step(0).sum(at::full_like(parameter, options.initial_accumulator_value()));
    return state;
  }
  static int64_t count_step(State& state, bool /*is_new*/) { return ++state.step(); }
  static void update(const FusedBatch& b, const Options& o, int64_t /*step*/) {
    at::_fused_adagrad_(b.parameters, b.gradients, b.states[0], b.steps, o.lr(), o.lr_decay(),
                        o.weight_decay(), o.eps(), /*maximize=*/false);
  }
};

template <>
struct Fused<optim::SGD> {
  using Options = optim::SGDOptions;
  using State = optim::SGDParamState;
  static constexpr detail::KnownOp kOp{"_fused_sgd_"};

  static Tensors tensors_of(const State& state, const Options& options) {
    return options.momentum() != 0 ? Tensors{state.momentum_buffer()} : Tensors();
  }
  static std::unique_ptr<State> first_state(const at::Tensor& parameter, const Options& options) {
    if (options.momentum() == 0) return nullptr;
    auto state = std::make_unique<State>();
    state->momentum_buffer(at::zeros_like(parameter));
    return state;
  }
  /// SGD tells only its first step from all later ones.
  static int64_t count_step(State& /*state*/, bool is_new) { return is_new ? 1 : 2; }
  static void update(const FusedBatch& b, const Options& o, int64_t step) {
    at::_fused_sgd_(b.parameters, b.gradients, b.states[0], o.weight_decay(), o.momentum(), o.lr(),
                    o.dampening(), o.nesterov(), /*maximize=*/false, /*is_first_step=*/step == 1);
  }
};

/// A fused op walks through the memory of a parameter, its gradient and its state side by side.
bool lies_like(const at::Tensor& tensor, const at::Tensor& parameter) {
  if (!tensor.defined() || tensor.layout() != at::kStrided || is_lazy(tensor) ||
      tensor.dtype() != parameter.dtype() || tensor.device() != parameter.device() ||
      tensor.sizes() != parameter.sizes())
    return false;
  return tensor.strides() == parameter.strides() ||
         (tensor.is_cpu() && tensor.is_contiguous() && parameter.is_contiguous());
}

template <class Kind>
bool can_fuse(optim::Optimizer& optimizer) {
  const c10::OperatorHandle op = Kind::kOp.handle();
  // Tied parameters are updated one after the other, which a fused op does not promise.
  std::unordered_set<const void*> seen;
  for (optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    const auto& options = static_cast<const Kind::Options&>(group.options());
    for (const at::Tensor& parameter : group.params()) {
      if (!parameter.grad().defined() || parameter.numel() == 0) continue;
      // On the CPU, some of these ops leave 16-bit parameters as they were.
      if (!parameter.is_floating_point() ||
          parameter.element_size() < (parameter.is_cpu() ? 4 : 2) ||
          !lies_like(parameter, parameter) || !parameter.is_non_overlapping_and_dense() ||
          !lies_like(parameter.grad(), parameter) ||
          !op.hasComputedKernelForDispatchKey(parameter.options().computeDispatchKey()) ||
          !seen.insert(parameter.const_data_ptr()).second)
        return false;
      const auto state = optimizer.state().find(parameter.unsafeGetTensorImpl());
      if (state == optimizer.state().end()) continue;
      for (const at::Tensor& tensor :
           Kind::tensors_of(static_cast<const Kind::State&>(*state->second), options)) {
        if (!lies_like(tensor, parameter)) return false;
      }
    }
  }
  return true;
}

template <class Kind>
void step_group(optim::Optimizer& optimizer, optim::OptimizerParamGroup& group) {
  const auto& options = static_cast<const Kind::Options&>(group.options());
  std::map<std::tuple<int64_t, at::DeviceType, at::DeviceIndex, at::ScalarType>, FusedBatch>
      batches;
  for (const at::Tensor& parameter : group.params()) {
    if (!parameter.grad().defined()) continue;
    auto entry = optimizer.state().find(parameter.unsafeGetTensorImpl());
    const bool is_new = entry == optimizer.state().end();
    if (auto first = is_new ? Kind::first_state(parameter, options) : nullptr)
      entry = optimizer.state().emplace(parameter.unsafeGetTensorImpl(), std::move(first)).first;
    auto* state =
        entry != optimizer.state().end() ? static_cast<Kind::State*>(entry->second.get()) : nullptr;
    const int64_t step = state != nullptr ? Kind::count_step(*state, is_new) : 0;
    if (parameter.numel() == 0) continue;
    FusedBatch& batch = batches[{step, parameter.device().type(), parameter.device().index(),
                                 parameter.scalar_type()}];
    batch.parameters.push_back(parameter);
    batch.gradients.push_back(parameter.grad());
    if (state == nullptr) continue;
    for (auto kind = batch.states.begin(); at::Tensor& tensor : Kind::tensors_of(*state, options))
      kind++->push_back(std::move(tensor));
  }
  for (auto& [key, batch] : batches) {
    const int64_t step = std::get<0>(key);
    batch.steps.assign(
        batch.parameters.size(),
        at::full({}, step, at::device(batch.parameters[0].device()).dtype(at::kFloat)));
    Kind::update(batch, options, step);
    // The fused ops leave the versions alone, by which autograd notices a stale saved tensor.
    for (const at::Tensor& parameter : batch.parameters)
      parameter.unsafeGetTensorImpl()->bump_version();
  }
}

template <class Optimizer>
bool try_fused(optim::Optimizer& optimizer) {
  if (typeid(optimizer) != typeid(Optimizer) || !can_fuse<Fused<Optimizer>>(optimizer))
    return false;
  const at::NoGradGuard no_grad;
  for (optim::OptimizerParamGroup& group : optimizer.param_groups())
    step_group<Fused<Optimizer>>(optimizer, group);
  return true;
}

}  // namespace

void fused_step(optim::Optimizer& optimizer) {
  // A trace refuses an optimizer's own step, and says why.
  if (is_lazy_mode() || !(try_fused<optim::AdamW>(optimizer) || try_fused<optim::Adam>(optimizer) ||
                          try_fused<optim::SGD>(optimizer) || try_fused<optim::Adagrad>(optimizer)))
    optimizer.step();
}

}  // namespace blockgraph
