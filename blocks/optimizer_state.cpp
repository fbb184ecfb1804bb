#include "blockgraph/blocks/optimizer_state.h"

#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

namespace optim = torch::optim;

struct StateFields {
  int64_t* step = nullptr;
  std::map<std::string, at::Tensor*> tensors;
};

template <class State>
  requires requires(State state) { state.exp_avg(); }
StateFields fields_of(State& state) {
  return {&state.step(),
          {{"exp_avg", &state.exp_avg()},
           {"exp_avg_sq", &state.exp_avg_sq()},
           {"max_exp_avg_sq", &state.max_exp_avg_sq()}}};
}
StateFields fields_of(optim::SGDParamState& state) {
  return {nullptr, {{"momentum_buffer", &state.momentum_buffer()}}};
}
StateFields fields_of(optim::AdagradParamState& state) {
  return {&state.step(), {{"sum", &state.sum()}}};
}
StateFields fields_of(optim::RMSpropParamState& state) {
  return {&state.step(),
          {{"square_avg", &state.square_avg()},
           {"momentum_buffer", &state.momentum_buffer()},
           {"grad_avg", &state.grad_avg()}}};
}

struct OptimizerKind {
  std::string_view name;
  const std::type_info *options, *state;
  std::unique_ptr<optim::OptimizerParamState> (*make)();
  StateFields (*fields)(optim::OptimizerParamState&);

  template <class Options, class State>
  static OptimizerKind of(std::string_view name) {
    return {
        name, &typeid(Options), &typeid(State),
        []() -> std::unique_ptr<optim::OptimizerParamState> { return std::make_unique<State>(); },
        [](optim::OptimizerParamState& state) { return fields_of(dynamic_cast<State&>(state)); }};
  }
};

const OptimizerKind* find_kind(const optim::Optimizer& optimizer) {
  static const std::array kKinds{
      OptimizerKind::of<optim::AdamOptions, optim::AdamParamState>("Adam"),
      OptimizerKind::of<optim::AdamWOptions, optim::AdamWParamState>("AdamW"),
      OptimizerKind::of<optim::SGDOptions, optim::SGDParamState>("SGD"),
      OptimizerKind::of<optim::RMSpropOptions, optim::RMSpropParamState>("RMSprop"),
      OptimizerKind::of<optim::AdagradOptions, optim::AdagradParamState>("Adagrad")};
  const optim::OptimizerOptions& options = optimizer.defaults();
  const auto* found = std::ranges::find_if(
      kKinds, [&](const OptimizerKind& kind) { return *kind.options == typeid(options); });
  return found != kKinds.end() ? found : nullptr;
}

}  // namespace

std::string_view kind_of(const optim::Optimizer& optimizer) {
  const OptimizerKind* kind = find_kind(optimizer);
  return kind != nullptr ? kind->name : "other";
}

std::map<const at::TensorImpl*, ParameterState> states_of(const optim::Optimizer& optimizer) {
  const OptimizerKind* kind = find_kind(optimizer);
  std::map<const at::TensorImpl*, ParameterState> states;
  for (const optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      ParameterState& state = states[parameter.unsafeGetTensorImpl()];
      state["lr"] = at::scalar_tensor(group.options().get_lr(), at::kDouble);
      const auto found = optimizer.state().find(parameter.unsafeGetTensorImpl());
      if (found == optimizer.state().end()) continue;
      optim::OptimizerParamState& own = *found->second;
      if (kind == nullptr || *kind->state != typeid(own)) {
        fail(
            "pipeline: the optimizer's state is a {}, but only those of Adam, AdamW, SGD, RMSprop "
            "and Adagrad can be saved by path. "
            "Use save_weights and torch::save on each rank.",
            c10::demangle(typeid(own).name()));
      }
      const StateFields fields = kind->fields(own);
      if (fields.step != nullptr) state["step"] = at::scalar_tensor(*fields.step, at::kLong);
      for (const auto& [name, tensor] : fields.tensors) {
        if (tensor->defined()) state[name] = *tensor;
      }
    }
  }
  return states;
}

std::function<void()> prepare_to_restore(
    optim::Optimizer& optimizer, const std::map<const at::TensorImpl*, ParameterState>& states) {
  const OptimizerKind* kind = find_kind(optimizer);
  const auto restored = std::make_shared<std::remove_reference_t<decltype(optimizer.state())>>();
  std::vector<std::pair<optim::OptimizerOptions*, double>> rates;
  for (optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    std::optional<double> rate;
    for (const at::Tensor& parameter : group.params()) {
      const auto found = states.find(parameter.unsafeGetTensorImpl());
      if (found == states.end()) continue;
      const auto own_rate = found->second.at("lr").item<double>();
      if (rate && rate != own_rate) {
        fail(
            "pipeline: parameters that were saved with the learning rates {} and {} are in one "
            "group of the optimizer. Group them as they were.",
            *rate, own_rate);
      }
      rate = own_rate;
      if (found->second.size() == 1 || kind == nullptr) continue;
      const StateFields fields =
          kind->fields(*((*restored)[parameter.unsafeGetTensorImpl()] = kind->make()));
      for (const auto& [name, tensor] : found->second) {
        if (name == "step" && fields.step != nullptr) *fields.step = tensor.item<int64_t>();
        if (fields.tensors.contains(name)) *fields.tensors.at(name) = tensor;
      }
    }
    if (rate) rates.emplace_back(&group.options(), *rate);
  }
  return [&optimizer, restored, rates] {
    optimizer.state() = std::move(*restored);
    for (const auto& [options, rate] : rates) options->set_lr(rate);
  };
}

}  // namespace blockgraph::detail
