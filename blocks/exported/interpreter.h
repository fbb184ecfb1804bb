#pragma once

#include <torch/nn/module.h>

#include "blockgraph/blocks/exported/module_calls.h"
#include "blockgraph/blocks/exported/routine.h"

namespace blockgraph::detail::inline exported {

/// Runs `routine` on `inputs`, and returns its outputs. Each op runs inside the scopes of its
/// calls. `modules` has the module for each of those in `calls`, and `device` is that of the
/// inputs. An error names the op, its block and its line.
std::vector<c10::IValue> interpret(const Routine& routine, std::vector<c10::IValue> inputs,
                                   const ModuleCalls& calls,
                                   std::span<torch::nn::Module* const> modules, at::Device device);

}  // namespace blockgraph::detail::inline exported
