#include <ATen/ops/empty.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <iterator>
#include <set>
#include <system_error>

#include "blockgraph/blocks/weights/safetensors.h"
#include "blockgraph/blocks/weights/safetensors_files.h"
#include "blockgraph/blocks/weights/safetensors_format.h"

namespace blockgraph::detail {
namespace {

using namespace safetensors;

/// A file outranks its index. The writer relies on that to switch between them in one step.
fs::path file_or_index(const fs::path& file) {
  return is_absent(file) && !is_absent(index_of(file)) ? index_of(file) : file;
}

/// The file or index of the one checkpoint that `folder` stands for.
fs::path find_checkpoint(const fs::path& folder) {
  if (fs::path usual = file_or_index(folder / "model.safetensors"); !is_absent(usual)) return usual;

  std::set<std::string> found, shards;
  for (const std::string& name : names_in(folder)) {
    if (name.starts_with('.')) continue;
    if (is_index(name)) {
      // Indexes of other formats, such as pytorch_model.bin.index.json, often lie alongside.
      const fs::path file = name.substr(0, name.size() - kIndexSuffix.size());
      if (file.has_extension() && file.extension() != ".safetensors") continue;
      if (!is_absent(folder / file) && file.has_extension()) continue;
      found.insert(name);
      for (const auto& [key, shard] : read_index(folder / name)) shards.insert(shard);
    } else if (name.ends_with(".safetensors")) {
      (unsharded_name(name) ? shards : found).insert(name);
    }
  }
  std::erase_if(found, [&](const std::string& name) { return shards.contains(name); });

  if (found.size() > 1) {
    refuse(folder, fmt::format("the folder holds several checkpoints ({}). Name one of them.",
                               fmt::join(found, ", ")));
  }
  if (found.empty()) {
    refuse(folder, shards.empty() ? "the folder holds no .safetensors file."
                                  : "the folder holds shards, but not their .index.json.");
  }
  return folder / *found.begin();
}

}  // namespace

Checkpoint::Checkpoint(const fs::path& path) {
  std::error_code ignored;
  const bool is_folder = fs::is_directory(path, ignored);
  // Keeps a writer from removing shards between the index being read and their being opened.
  const FolderLock lock(is_folder ? path : folder_of(path), FolderLock::Mode::kShared);
  const fs::path file = is_folder ? find_checkpoint(path) : file_or_index(path);
  if (is_index(file)) {
    open_shards(file);
  } else {
    tensors_ = open(file);
  }
}

std::vector<StoredTensor> Checkpoint::open(const fs::path& file) {
  const auto& opened = files_[file] =
      std::make_shared<const File>(kFormatName, file, File::Mode::kRead);
  return read_header(*opened);
}

void Checkpoint::open_shards(const fs::path& index) {
  std::map<std::string, std::set<std::string>> keys_by_shard;
  for (const auto& [key, shard] : read_index(index)) keys_by_shard[shard].insert(key);

  for (auto& [shard, keys] : keys_by_shard) {
    const fs::path file = index.parent_path() / shard;
    if (is_absent(file)) refuse(index, fmt::format("the shard {} is missing.", quote(shard)));
    // What a shard holds beyond the index's list is no part of the checkpoint.
    for (StoredTensor& tensor : open(file)) {
      if (keys.erase(tensor.key) != 0) tensors_.push_back(std::move(tensor));
    }
    if (!keys.empty()) {
      refuse(index, fmt::format("the index puts {} in the shard {}, which lacks it.",
                                quote(*keys.begin()), quote(shard)));
    }
  }
}

at::Tensor Checkpoint::read(const StoredTensor& stored) const {
  at::Tensor tensor = at::empty(stored.sizes, at::TensorOptions(at::kCPU).dtype(stored.dtype));
  const std::span bytes(static_cast<uint8_t*>(tensor.mutable_data_ptr()), tensor.nbytes());
  files_.at(stored.file)->read(stored.offset, bytes.data(), std::ssize(bytes));
  // Loading a bool from any byte but 0 or 1 is undefined behaviour.
  if (stored.dtype == at::kBool) {
    for (uint8_t& byte : bytes) byte = std::min<uint8_t>(byte, 1);
  }
  return tensor;
}

}  // namespace blockgraph::detail
