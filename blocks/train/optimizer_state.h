#pragma once

#include <functional>

#include "blockgraph/blocks/training_state.h"

// Reads and writes what libtorch's optimizers keep for one parameter.
namespace blockgraph::detail {

/// An optimizer's tensors for one parameter, by their names in PyTorch. "step" and "lr" are scalars
/// on the CPU.
using ParameterState = std::map<std::string, at::Tensor>;

/// Returns a name such as "AdamW", or "other" for one whose state is not known.
std::string_view kind_of(const torch::optim::Optimizer& optimizer);

/// The state of each of an optimizer's tensors.
using ParameterStates = std::map<const at::TensorImpl*, ParameterState>;

/// Returns the tensors that the optimizer trains, in its order.
std::vector<at::Tensor> tensors_of(const torch::optim::Optimizer& optimizer);

/// Returns the optimizer's state for each of its tensors. Throws if it keeps anything else, in
/// members or in a state of an unknown type, since a checkpoint would lose that.
ParameterStates states_of(const OptimizerRef& given);

/// Checks that the optimizer can take these states of its tensors, and returns a function that
/// gives them to it and cannot fail. `name_of` gives a tensor's name for messages.
std::function<void()> prepare_to_restore(torch::optim::Optimizer& optimizer,
                                         const ParameterStates& states,
                                         c10::function_ref<std::string(const at::Tensor&)> name_of);

}  // namespace blockgraph::detail
