#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "blockgraph/blocks/part.h"

namespace blockgraph {

struct Progress {
  /// The tensor that has just been read or written.
  std::string_view path;
  int64_t bytes_done = 0;
  int64_t bytes_total = 0;
};

/// Where a stored tensor goes.
struct KeyMapping {
  /// From the root of the model, also when only a part is loaded.
  std::string path;
  /// Whether it is a matrix that is stored transposed.
  bool transpose = false;
};

struct LoadOptions {
  /// Returns nullopt for a key to skip. By default a key is a path.
  std::function<std::optional<KeyMapping>(const std::string& key)> map_key = nullptr;
  /// Tensors that the checkpoint lacks then stay as they are, deferred ones deferred.
  bool allow_missing = false;
  bool allow_unexpected = false;
  /// For deferred tensors; by default, where the constructor put them.
  std::optional<at::Device> device = std::nullopt;
  std::function<void(const Progress&)> progress = nullptr;
};

/// What the options allowed.
struct LoadReport {
  std::vector<std::string> missing;
  std::vector<std::string> unexpected;
};

/// Loads `part` from a .safetensors file, the index of some shards, or a folder that has either.
/// Reads no other tensor, and skips the init of deferred ones. Throws, with the model unchanged,
/// for any missing, unexpected or mis-shaped keys, and names them together.
BLOCKGRAPH_API LoadReport load_weights(const Part& part, const std::filesystem::path& source,
                                       const LoadOptions& options = {});

struct SaveOptions {
  /// Past this, the tensors go into shards beside `file`, with `file`.index.json. 0 for one file.
  int64_t max_shard_bytes = 0;
  std::function<void(const Progress&)> progress = nullptr;
};

/// Saves `part` as safetensors by path, a tied tensor once. Whatever fails, the earlier checkpoint
/// or the new one is there, whole.
BLOCKGRAPH_API void save_weights(const Part& part, const std::filesystem::path& file,
                                 const SaveOptions& options = {});

}  // namespace blockgraph
