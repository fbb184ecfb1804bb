#pragma once

#include <torch/nn/module.h>

#include <string>
#include <vector>

// What torch::nn::Module does not tell about itself.
namespace blockgraph::detail {

using TensorDict = torch::OrderedDict<std::string, at::Tensor>;
using ModuleDict = torch::OrderedDict<std::string, std::shared_ptr<torch::nn::Module>>;

/// The registries themselves; the public accessors return copies.
TensorDict& parameters_of(torch::nn::Module& module);
TensorDict& buffers_of(torch::nn::Module& module);
ModuleDict& children_of(torch::nn::Module& module);

/// The plain names of the module's class and then of its bases, but for Module and Cloneable.
std::vector<std::string> classes_of(const torch::nn::Module& module);

}  // namespace blockgraph::detail
