#pragma once

#include <filesystem>

#include "blockgraph/lazy/distributed/ranks.h"

namespace blockgraph::detail {

/// A tensor to save, or this replica's rows of one.
struct SavedEntry {
  std::string key;
  at::Tensor tensor;
  /// If it is a shard, the number of rows in the whole tensor.
  std::optional<int64_t> rows = std::nullopt;
};

/// Writes a safetensors file with the whole tensors among `entries`, and with this replica's
/// portion of the sharded ones, each of which is gathered for one replica to write. All replicas
/// have to call this with the same sharded entries. The others need this replica's rows to the end,
/// so a failure to write is returned and not thrown.
std::exception_ptr write_gathered(const std::filesystem::path& path,
                                  std::vector<SavedEntry> entries, Ranks* ranks);

}  // namespace blockgraph::detail
