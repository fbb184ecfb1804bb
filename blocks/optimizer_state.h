#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <string>

namespace torch::optim {
class Optimizer;
}

// Reads and writes what libtorch's optimizers keep for one parameter.
namespace blockgraph::detail {

/// The tensors by their names in PyTorch, with "step" and "lr" as scalars on the CPU.
using ParameterState = std::map<std::string, at::Tensor>;

/// Returns a name such as "AdamW", or "other" for one whose state is not known.
std::string_view kind_of(const torch::optim::Optimizer& optimizer);

/// Returns the state of each of the optimizer's parameters. Throws for a state of an unknown type.
std::map<const at::TensorImpl*, ParameterState> states_of(const torch::optim::Optimizer& optimizer);

/// Checks that the optimizer can take these states of its parameters, and returns a function that
/// gives them to it and cannot fail.
std::function<void()> prepare_to_restore(
    torch::optim::Optimizer& optimizer,
    const std::map<const at::TensorImpl*, ParameterState>& states);

}  // namespace blockgraph::detail
