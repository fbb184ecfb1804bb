#pragma once

#include "blockgraph/blocks/weights/safetensors.h"
#include "blockgraph/scope/platform/files.h"

// The folder of a training checkpoint. Each save has a number, and each rank writes two safetensors
// files that are named by it. The rename of model.safetensors.index.json then switches readers from
// one save to the next.
namespace blockgraph::detail {

/// What the index says beside the map of the weights.
struct Manifest {
  int64_t save = 0;
  int ranks = 1, replicas = 1;
  /// The kinds of the optimizers and the schedulers, and the names of the copies.
  std::vector<std::string> optimizers, schedulers, copies;
};

std::filesystem::path weights_file(const std::filesystem::path& folder, int64_t save, int rank);
std::filesystem::path state_file(const std::filesystem::path& folder, int64_t save, int rank);

/// Returns nullopt if the folder has no index. Throws if that is not of a training checkpoint.
std::optional<Manifest> read_manifest(const std::filesystem::path& folder);

/// Rank 0's side of a save that is under way. It holds the folder's lock for as long as it lives.
class PendingSave {
 public:
  /// Creates the folder, and removes what unfinished saves left. Throws if it holds other weights.
  explicit PendingSave(std::filesystem::path folder);

  int64_t number() const { return number_; }
  /// Makes the files of all ranks the folder's checkpoint, and removes the earlier one.
  void commit(const Manifest& manifest) const;

 private:
  void remove_all_but(int64_t save) const;

  std::filesystem::path folder_;
  std::optional<FolderLock> lock_;
  int64_t number_ = 1;
};

}  // namespace blockgraph::detail
