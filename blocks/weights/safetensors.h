#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace blockgraph::detail {

class File;
class TorchArchive;

using Metadata = std::map<std::string, std::string>;

struct StoredTensor {
  std::string key;
  /// Undefined for a kind of tensor that cannot be read, such as a sparse or a quantized one.
  at::ScalarType dtype = at::ScalarType::Undefined;
  std::vector<int64_t> sizes;
  std::filesystem::path file;
  /// The position of the tensor's data, in bytes from the start of `file`.
  int64_t offset = 0;
  int64_t bytes = 0;
};

/// A file or a set of shards, in safetensors or as torch.save writes them, with every header
/// validated and no data read yet. A later save to the same path does not change what this reads:
/// the first 64 files stay open, and a read of any other throws once it has been replaced.
class Checkpoint {
 public:
  /// `path` is a file, the `.index.json` of some shards, or a folder that holds one checkpoint or
  /// one called model.safetensors. An absent file stands for the index that bears its name.
  explicit Checkpoint(const std::filesystem::path& path);

  /// In the order of their bytes, so reading them in turn is sequential. Keys are unique.
  const std::vector<StoredTensor>& tensors() const { return tensors_; }

  /// The prefixes of the state dicts that the file has nested in others.
  const std::vector<std::string>& state_dicts() const { return state_dicts_; }
  /// A new contiguous CPU tensor. Safe from several threads.
  at::Tensor read(const StoredTensor& stored) const;
  /// Returns the rows from `begin` up to `end`. Of safetensors, it reads no others.
  at::Tensor read_rows(const StoredTensor& stored, int64_t begin, int64_t end) const;

 private:
  std::vector<StoredTensor> open(const std::filesystem::path& file);
  void open_shards(const std::filesystem::path& index);

  std::vector<StoredTensor> tensors_;
  std::map<std::filesystem::path, std::shared_ptr<const File>> files_;
  std::map<std::filesystem::path, std::shared_ptr<const TorchArchive>> archives_;
  std::vector<std::string> state_dicts_;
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
