#pragma once

#include <functional>

#include "blockgraph/blocks/weights/pickled_tensor.h"
#include "blockgraph/blocks/weights/safetensors.h"

namespace blockgraph::detail {

/// Says whether a TorchScript class has an attribute among its parameters and buffers.
using IsModuleState = std::function<bool(std::string_view script_class, std::string_view name)>;

struct FoundTensors {
  /// The tensors, the least deeply nested first.
  std::vector<StoredTensor> tensors;
  /// For each key, where the tensor lies in its storage.
  std::map<std::string, PickledTensor> views;
  PickleOutline outline;
};

/// Finds the tensors in the dicts, lists and TorchScript modules of a file, but not those of an
/// optimizer. Only if there are none does it look into other objects, such as a dataclass.
///
/// What cannot be named or read is passed over or gets an obstacle, so that it stops no other
/// tensor from loading. This throws, naming `path`, only past the limits on tensors and keys.
FoundTensors search_tensors(const PickledFile& file, const IsModuleState& is_state,
                            const std::filesystem::path& path);

}  // namespace blockgraph::detail
