#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "blockgraph/blocks/part.h"

namespace blockgraph {

/// How far loading or saving has come.
struct Progress {
  /// The path of the tensor that has just been read or written.
  std::string_view path;
  int64_t bytes_done = 0;
  int64_t bytes_total = 0;
};

/// Says which tensor of the model a stored tensor is loaded into, or under which key one is saved.
struct KeyMapping {
  /// For loading, this is the tensor's path from the root of the model, also when only a part is
  /// loaded. For saving, it is the key in the file.
  std::string path;
  /// Whether the tensor is a matrix that is stored transposed.
  bool transpose = false;
};

/// Translates between a file's keys and a model's paths, and returns nullopt for a name to skip.
using KeyMap = std::function<std::optional<KeyMapping>(const std::string& name)>;

struct LoadOptions {
  /// A function that maps each stored key to a tensor of the model, or returns nullopt to skip the
  /// key. By default a key is a path. It may also be tried on the keys of what lies beside a state
  /// dict, and an exception for one of those only means that the key does not fit.
  KeyMap map_key = nullptr;
  /// Whether the file may lack some tensors of the model. Those stay as they are, and deferred ones
  /// stay deferred.
  bool allow_missing = false;
  /// Whether the file may have keys that belong to no tensor of the model.
  bool allow_unexpected = false;
  /// The device on which deferred tensors are loaded. By default they go where the constructor put
  /// them.
  std::optional<at::Device> device = std::nullopt;
  std::function<void(const Progress&)> progress = nullptr;
  /// Only keys that begin with this count, and it is taken off them, as with "ema.". By default it
  /// leads to the state dict that a file has nested in it, and past the "module." of
  /// DistributedDataParallel and the "_orig_mod." of torch.compile unless `map_key` handles those.
  std::optional<std::string> prefix = std::nullopt;
};

/// The keys that did not match, which `allow_missing` and `allow_unexpected` let pass.
struct LoadReport {
  std::vector<std::string> missing;
  std::vector<std::string> unexpected;
};

/// Loads `part` from a file, the index of some shards, or a folder that has either. The format is
/// safetensors, or that of torch.save in Python or torch::save in C++. Nothing in a file is
/// executed. This reads no other tensor, and skips the init of deferred ones. For any missing,
/// unexpected or mis-shaped keys it throws, with the model unchanged, and names them together.
BLOCKGRAPH_API LoadReport load_weights(const Part& part, const std::filesystem::path& source,
                                       const LoadOptions& options = {});

/// What `save_weights` writes for a tensor that has a builder.
enum class SaveBuilt : uint8_t {
  kRefuse,  ///< Nothing is written, and the error names the other two choices.
  kResult,  ///< The builder's result, for a model without builders. Their parameters are left out.
  kOriginal,  ///< The tensor itself, for a model that will get the same builders.
};

struct SaveOptions {
  /// If the tensors are larger than this, they go into shards beside `file`, with `file`.index.json
  /// as their index. With 0 they always go into one file.
  int64_t max_shard_bytes = 0;
  std::function<void(const Progress&)> progress = nullptr;
  /// If this is set, only the parameters and buffers that it accepts are saved.
  std::function<bool(const Block& tensor)> filter = nullptr;
  /// Text that goes into the header of each file.
  // NOLINTNEXTLINE(readability-redundant-member-init): -Wextra wants a default.
  std::map<std::string, std::string> metadata = {};
  /// A function that maps each tensor's path to its key and layout in the file, or returns nullopt
  /// to leave the tensor out. `inverse_map_key` makes one from the options for loading.
  KeyMap map_key = nullptr;
  SaveBuilt built = SaveBuilt::kRefuse;
};

/// Returns the `map_key` with which `save_weights` undoes `load_weights(part, source, options)`:
/// each tensor gets the key and the layout that it has in `source`, and one that `source` lacks
/// keeps its path. This reads no tensor's data, and throws where the keys would not load.
BLOCKGRAPH_API KeyMap inverse_map_key(const Part& part, const std::filesystem::path& source,
                                      const LoadOptions& options = {});

/// Saves `part` as safetensors by path, a tied tensor once. Whatever fails, the earlier checkpoint
/// or the new one is there, whole.
BLOCKGRAPH_API void save_weights(const Part& part, const std::filesystem::path& file,
                                 const SaveOptions& options = {});

}  // namespace blockgraph
