#pragma once

#include <optional>

#include "blockgraph/blocks/weights/safetensors.h"

namespace blockgraph::detail {

/// What the choice of a state dict needs to know of a model.
struct ModelKeys {
  /// Returns a number for the weight that a key names. Tied weights have the same.
  using WeightOf = std::function<std::optional<int>(const std::string& key)>;

  /// Takes a key for a path in the model.
  WeightOf by_path;
  /// Passes a key through the user's `map_key` first. It is null if there is no `map_key`.
  WeightOf by_map_key;
  std::function<bool(std::string_view name)> has_child;
  /// The number of the model's parameters and buffers, in which tied ones count once.
  size_t weights = 0;
};

/// Returns the key prefix of the state dict that fits the model. It includes a wrapper's name, such
/// as "module.", if all keys of that dict begin with it. Throws, naming `source`, if several state
/// dicts could be meant.
std::string choose_state_dict(const Checkpoint& checkpoint, const ModelKeys& model,
                              const std::filesystem::path& source);

}  // namespace blockgraph::detail
