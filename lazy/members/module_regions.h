#pragma once

#include <torch/nn/module.h>

#include <string>
#include <unordered_set>
#include <vector>

#include "blockgraph/lazy/members/members.h"

// Finds the memory in which the members of modules lie.
namespace blockgraph::detail {

/// Appends the memory that holds the module's members and what it has registered. Returns false if
/// the extent of the module, and so its own members, cannot be found.
bool add_regions(const std::shared_ptr<torch::nn::Module>& module, int owner,
                 std::vector<Region>& regions);

/// Appends the same for the modules that the members in `regions` hold without registering them.
void add_unregistered(std::unordered_set<const void*> known, std::vector<Region>& regions);

/// Appends the grad() of each of `tensors` that is trainable or still has one.
void add_gradients(std::span<const at::Tensor> tensors, std::vector<Region>& regions);

}  // namespace blockgraph::detail
