#include "blockgraph/blocks/train/optimizer_state.h"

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

/// Returns the tensors of its state that an optimizer keeps only under some of its options, and
/// whether it does under these.
template <class Options>
std::map<std::string, bool> optional_fields(const Options& options) {
  std::map<std::string, bool> kept;
  if constexpr (requires { options.amsgrad(); }) kept["max_exp_avg_sq"] = options.amsgrad();
  if constexpr (requires { options.momentum(); }) kept["momentum_buffer"] = options.momentum() != 0;
  if constexpr (requires { options.centered(); }) kept["grad_avg"] = options.centered();
  return kept;
}

struct OptimizerKind {
  std::string_view name;
  const std::type_info *options, *state;
  std::unique_ptr<optim::OptimizerParamState> (*make)();
  StateFields (*fields)(optim::OptimizerParamState&);
  std::map<std::string, bool> (*optional)(const optim::OptimizerOptions&);
  /// Returns the size of libtorch's class if the optimizer is of that or derives from it, or else
  /// 0.
  size_t (*class_bytes)(const optim::Optimizer&);
  const std::type_info* type;

  template <class Optimizer, class Options, class State>
  static OptimizerKind of(std::string_view name) {
    return {
        name,
        &typeid(Options),
        &typeid(State),
        []() -> std::unique_ptr<optim::OptimizerParamState> { return std::make_unique<State>(); },
        [](optim::OptimizerParamState& state) { return fields_of(dynamic_cast<State&>(state)); },
        [](const optim::OptimizerOptions& given) {
          return optional_fields(dynamic_cast<const Options&>(given));
        },
        [](const optim::Optimizer& given) {
          return dynamic_cast<const Optimizer*>(&given) != nullptr ? sizeof(Optimizer) : 0;
        },
        &typeid(Optimizer)};
  }
};

const OptimizerKind* find_kind(const optim::Optimizer& optimizer) {
  static const std::array kKinds{
      OptimizerKind::of<optim::Adam, optim::AdamOptions, optim::AdamParamState>("Adam"),
      OptimizerKind::of<optim::AdamW, optim::AdamWOptions, optim::AdamWParamState>("AdamW"),
      OptimizerKind::of<optim::SGD, optim::SGDOptions, optim::SGDParamState>("SGD"),
      OptimizerKind::of<optim::RMSprop, optim::RMSpropOptions, optim::RMSpropParamState>("RMSprop"),
      OptimizerKind::of<optim::Adagrad, optim::AdagradOptions, optim::AdagradParamState>(
          "Adagrad")};
  const optim::OptimizerOptions& options = optimizer.defaults();
  const auto* found = std::ranges::find_if(
      kKinds, [&](const OptimizerKind& kind) { return *kind.options == typeid(options); });
  return found != kKinds.end() ? found : nullptr;
}

void require_no_members(const OptimizerRef& given, const OptimizerKind* kind) {
  const optim::Optimizer& optimizer = *given.optimizer;
  if (kind != nullptr && *kind->type == typeid(optimizer)) return;
  const size_t base =
      std::max(kind != nullptr ? kind->class_bytes(optimizer) : 0, sizeof(optim::Optimizer));
  if (given.class_bytes == base) return;
  fail(
      "pipeline: the optimizer {} {}, which a checkpoint would lose. Leave it out of the "
      "bg::TrainingState, and keep its tensors among the copies and its numbers among the values.",
      c10::demangle(typeid(optimizer).name()),
      given.class_bytes == 0 ? "was passed as its base class, and may have members of its own"
                             : "has members of its own");
}

}  // namespace

std::vector<at::Tensor> tensors_of(const optim::Optimizer& optimizer) {
  std::vector<at::Tensor> tensors;
  for (const optim::OptimizerParamGroup& group : optimizer.param_groups())
    tensors.insert(tensors.end(), group.params().begin(), group.params().end());
  return tensors;
}

std::string_view kind_of(const optim::Optimizer& optimizer) {
  const OptimizerKind* kind = find_kind(optimizer);
  return kind != nullptr ? kind->name : "other";
}

ParameterStates states_of(const OptimizerRef& given) {
  const optim::Optimizer& optimizer = *given.optimizer;
  const OptimizerKind* kind = find_kind(optimizer);
  require_no_members(given, kind);
  ParameterStates states;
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
            "and Adagrad can be saved by path. Use save_weights and torch::save on each rank.",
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
    optim::Optimizer& optimizer, const ParameterStates& states,
    c10::function_ref<std::string(const at::Tensor&)> name_of) {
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
      const ParameterState& saved = found->second;
      const std::map<std::string, bool> optional = kind->optional(group.options());
      const auto require = [&](const std::string& name) {
        const auto option = optional.find(name);
        const bool is_kept = option == optional.end() || option->second;
        if (saved.contains(name) == is_kept) return is_kept;
        fail(
            "pipeline: the optimizer {} a {} for {}, and the checkpoint {}. {} Nothing has "
            "changed.",
            is_kept ? "needs" : "has no use for", name, name_of(parameter),
            is_kept ? "lacks it" : "has one",
            option == optional.end() ? "Its state file is damaged."
                                     : "Give the optimizer the options that it was saved with, "
                                       "such as amsgrad and momentum.");
      };
      if (fields.step != nullptr && require("step"))
        *fields.step = saved.at("step").item<int64_t>();
      for (const auto& [name, tensor] : fields.tensors) {
        if (require(name)) *tensor = saved.at(name);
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
