#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <utility>
#include <vector>

// What a node of autograd's graph holds. Reading it unpacks nothing, so no hook runs.
namespace blockgraph::detail {

struct SavedFact {
  enum class State : uint8_t {
    kHeld,
    /// Changed in place since it was saved, so that backward will throw.
    kChanged,
    kFreed,
    /// A hook has it, as under checkpointing.
    kPacked,
  };

  std::string name;
  State state = State::kHeld;
  /// Undefined if it is freed or packed.
  at::Tensor tensor;
};

struct BackwardFacts {
  /// "AddmmBackward0", or the class of a custom Function.
  std::string name;
  /// For CopySlices, the node of the op that wrote to the view. The lists below are of that.
  std::string inner;
  bool custom = false;
  /// False for a class whose fields are unknown.
  bool covered = true;
  std::vector<SavedFact> saved;
  std::vector<std::pair<std::string, std::string>> attributes;
};

BackwardFacts facts_of(const torch::autograd::Node& node);

/// Describes a tensor's type as `type_text` does, but also for a sparse or a nested tensor.
std::string tensor_text(const at::Tensor& tensor);

}  // namespace blockgraph::detail
