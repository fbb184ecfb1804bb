#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace blockgraph::detail {

class File;
class TorchArchive;

using Metadata = std::map<std::string, std::string>;

/// Describes one tensor in a file of weights, without its data.
struct StoredTensor {
  std::string key;
  /// Undefined for a tensor that has an `obstacle`.
  at::ScalarType dtype = at::ScalarType::Undefined;
  std::vector<int64_t> sizes;
  std::filesystem::path file;
  /// The position of the tensor's data, in bytes from the start of `file`.
  int64_t offset = 0;
  int64_t bytes = 0;
  /// Says why the tensor cannot be read, as in "it is sparse", and is empty if it can.
  std::string_view obstacle;
  /// The length of the prefix of `key` that names the dict or list which holds the tensor.
  size_t holder_length = 0;
  /// Whether Python would not count the tensor among a module's state, as with a plain attribute
  /// of a scripted module. Such a tensor can be loaded, but is never unexpected.
  bool is_aside = false;
};

/// What a file of torch.save says apart from its tensors.
struct PickleOutline {
  /// The prefixes of the dicts below the outermost one that hold named tensors, shallowest first.
  std::vector<std::string> state_dicts;
  /// Says why the file may hold weights that were not found, and is empty if it cannot.
  std::string hidden_weights;
  /// Whether the file has one of the formats from before PyTorch 1.6.
  bool is_legacy = false;
};

/// A file or a set of shards, in safetensors or as torch.save writes them, with every header
/// validated and no data read yet. A later save to the same path does not change what this reads:
/// the first 64 files stay open, and a read of any other throws once it has been replaced.
class Checkpoint {
 public:
  /// `path` is a file, the `.index.json` of some shards, or a folder that holds one checkpoint or
  /// one called model.safetensors. An absent file stands for the index that bears its name.
  explicit Checkpoint(const std::filesystem::path& path);

  /// Returns the tensors in the order of their bytes, so that reading them in turn is sequential.
  /// Their keys are unique.
  const std::vector<StoredTensor>& tensors() const { return tensors_; }

  /// Returns what the pickle says apart from its tensors, which for safetensors is nothing.
  const PickleOutline& outline() const { return outline_; }
  /// Whether two keys show the same elements of one storage, in the same order.
  bool are_one_tensor(const StoredTensor& a, const StoredTensor& b) const;
  /// Returns the data in a new contiguous CPU tensor. Several threads may call this at once.
  at::Tensor read(const StoredTensor& stored) const;
  /// Returns the rows from `begin` up to `end`. From a safetensors file it reads only those rows.
  at::Tensor read_rows(const StoredTensor& stored, int64_t begin, int64_t end) const;

 private:
  std::vector<StoredTensor> open(const std::filesystem::path& file);
  void open_shards(const std::filesystem::path& index);

  std::vector<StoredTensor> tensors_;
  std::map<std::filesystem::path, std::shared_ptr<const File>> files_;
  std::map<std::filesystem::path, std::shared_ptr<const TorchArchive>> archives_;
  PickleOutline outline_;
};

/// Writes `file`, or shards and `file`.index.json where the data exceeds a nonzero
/// `max_shard_bytes`. A tensor larger than that gets a shard to itself. `written`, if set, is
/// called after each tensor.
///
/// Whatever fails, the path holds the earlier checkpoint or the new one, whole. So no shard is ever
/// overwritten: where the usual names are taken, the new ones end in "_1.safetensors".
void write_checkpoint(const std::filesystem::path& file,
                      std::span<const std::pair<std::string, at::Tensor>> tensors,
                      int64_t max_shard_bytes,
                      const std::function<void(const std::string& key, int64_t bytes)>& written,
                      const Metadata& metadata = {});

}  // namespace blockgraph::detail
