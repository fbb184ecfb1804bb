#pragma once

#include "blockgraph/blocks/train/holdings.h"
#include "blockgraph/blocks/train/optimizer_state.h"

namespace blockgraph::detail {

/// Gives each tensor of a `TrainingState` the key under which a state file has it. A parameter's
/// copies and its state in any optimizer go by its path, and so load under any layout.
class StateTensors {
 public:
  /// A tensor that an optimizer trains, or a copy of a parameter.
  struct Entry {
    /// A copy's whole key, or for a trained tensor the prefix of the keys of its optimizer state.
    std::string key;
    at::Tensor tensor;
    /// The parameter that it is, or is a shard or a copy of. It is unset for an unregistered
    /// tensor.
    std::optional<Block> parameter;

    /// Returns the whole parameter if that is sharded, and otherwise an undefined tensor.
    at::Tensor sharded() const;
    std::string name() const { return parameter ? parameter->path() : "an unregistered tensor"; }
  };
  struct OfOptimizer {
    std::vector<Entry> entries;
    ParameterStates states;
  };

  /// Throws if `state` does not fit the parameters that this `worker` holds.
  StateTensors(const Holdings& holdings, const TrainingState& state, int worker);

  std::vector<OfOptimizer> optimizers;
  std::vector<Entry> copies;
};

/// The last part of the key under which an unregistered tensor itself is saved, beside its state.
inline constexpr std::string_view kOwnValue = "value";

}  // namespace blockgraph::detail
