#pragma once

#include <optional>

#include "blockgraph/blocks/weights/safetensors.h"

namespace blockgraph::detail {

/// What the choice of a state dict needs to know of a model.
struct ModelKeys {
  /// Returns a number for the weight that a key names. Tied weights have the same.
  using WeightOf = std::function<std::optional<int>(const std::string& key)>;

  WeightOf by_path;
  /// This goes through the user's `map_key`, and is null without one.
  WeightOf by_map_key;
  std::function<bool(std::string_view name)> has_child;
  size_t weights = 0;
};

/// Returns the prefix of the state dict that is for the model, with the names of Python's wrappers
/// that all of its keys begin with. Throws, naming `source`, if several could be meant.
std::string choose_state_dict(const Checkpoint& checkpoint, const ModelKeys& model,
                              const std::filesystem::path& source);

}  // namespace blockgraph::detail
