#include <ATen/ops/empty.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <iterator>
#include <set>
#include <system_error>

#include "blockgraph/blocks/weights/file_kinds.h"
#include "blockgraph/blocks/weights/safetensors.h"
#include "blockgraph/blocks/weights/safetensors_files.h"
#include "blockgraph/blocks/weights/safetensors_format.h"
#include "blockgraph/blocks/weights/torch_archive.h"

namespace blockgraph::detail {
namespace {

using namespace safetensors;

/// A process may have as few as 256 files open, and a checkpoint more shards than that.
constexpr size_t kMaxOpenFiles = 64;

/// A file outranks its index. The writer relies on that to switch between them in one step.
fs::path file_or_index(const fs::path& file) {
  return is_absent(file) && !is_absent(index_of(file)) ? index_of(file) : file;
}

/// The file or index of the one checkpoint in `folder` whose name `is_wanted`, if there is one.
std::optional<fs::path> find_among(const fs::path& folder, bool (*is_wanted)(const fs::path&)) {
  std::set<std::string> found, shards;
  for (const std::string& name : names_in(folder)) {
    if (name.starts_with('.')) continue;
    if (is_index(name)) {
      const fs::path file = name.substr(0, name.rfind(".index."));
      if (file.has_extension() && (!is_wanted(file) || !is_absent(folder / file))) continue;
      found.insert(name);
      for (const auto& [key, shard] : read_index(folder / name)) shards.insert(shard);
    } else if (is_wanted(name)) {
      (unsharded_name(name) ? shards : found).insert(name);
    }
  }
  std::erase_if(found, [&](const std::string& name) { return shards.contains(name); });
  if (found.size() > 1) {
    refuse(folder, fmt::format("the folder holds several checkpoints ({}). Name one of them.",
                               fmt::join(found, ", ")));
  }
  if (found.empty() && !shards.empty())
    refuse(folder, "the folder holds shards, but not their .index.json.");
  return found.empty() ? std::nullopt : std::optional(folder / *found.begin());
}

/// The file or index that `folder` stands for. Safetensors come first, and then the usual name.
fs::path find_checkpoint(const fs::path& folder) {
  const auto is_safetensors = [](const fs::path& name) {
    return name.extension() == ".safetensors";
  };
  if (fs::path usual = file_or_index(folder / "model.safetensors"); !is_absent(usual)) return usual;
  if (auto found = find_among(folder, is_safetensors)) return *found;
  if (fs::path usual = file_or_index(folder / "pytorch_model.bin"); !is_absent(usual)) return usual;
  if (auto found = find_among(folder, has_torch_extension)) return *found;
  std::vector<std::string> others = names_in(folder);
  std::erase_if(others, std::not_fn(has_foreign_extension));
  if (others.empty()) refuse(folder, "the folder holds no .safetensors, .pt, .pth or .bin file.");
  refuse(folder, fmt::format("the folder holds {:.300}, but only safetensors and the files of "
                             "torch.save can be loaded.",
                             fmt::to_string(fmt::join(others, ", "))));
}

void refuse_dangling_link(const fs::path& file) {
  std::error_code error;
  if (!is_absent(file) || !fs::is_symlink(file, error)) return;
  refuse(file, fmt::format("this is a link to {}, which does not exist. Copy a folder of Hugging "
                           "Face's cache with `cp -L`.",
                           fs::read_symlink(file, error).string()));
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
  refuse_dangling_link(file);
  const auto opened = std::make_shared<File>(kFormatName, file, File::Mode::kRead);
  files_[file] = opened;
  if (files_.size() > kMaxOpenFiles) opened->close_between_reads();
  const std::optional<TorchFormat> format = torch_format_of(*opened);
  if (!format) return read_header(*opened);
  const auto& archive = archives_[file] = std::make_shared<const TorchArchive>(opened, *format);
  outline_ = archive->outline();
  return archive->tensors();
}

void Checkpoint::open_shards(const fs::path& index) {
  refuse_dangling_link(index);
  std::map<std::string, std::set<std::string>> keys_by_shard;
  for (const auto& [key, shard] : read_index(index)) keys_by_shard[shard].insert(key);

  for (auto& [shard, keys] : keys_by_shard) {
    const fs::path file = index.parent_path() / shard;
    refuse_dangling_link(file);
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

bool Checkpoint::are_one_tensor(const StoredTensor& a, const StoredTensor& b) const {
  const auto archive = archives_.find(a.file);
  return archive != archives_.end() && a.file == b.file &&
         archive->second->view_of(a) == archive->second->view_of(b);
}

at::Tensor Checkpoint::read(const StoredTensor& stored) const {
  const auto archive = archives_.find(stored.file);
  at::Tensor tensor = archive != archives_.end() ? archive->second->read(stored)
                                                 : at::empty(stored.sizes, stored.dtype);
  const std::span bytes(static_cast<uint8_t*>(tensor.mutable_data_ptr()), tensor.nbytes());
  if (archive == archives_.end())
    files_.at(stored.file)->read(stored.offset, bytes.data(), std::ssize(bytes));
  // Loading a bool from any byte but 0 or 1 is undefined behaviour.
  if (stored.dtype == at::kBool) {
    for (uint8_t& byte : bytes) byte = std::min<uint8_t>(byte, 1);
  }
  return tensor;
}

at::Tensor Checkpoint::read_rows(const StoredTensor& stored, int64_t begin, int64_t end) const {
  if (archives_.contains(stored.file)) return read(stored).slice(0, begin, end);
  StoredTensor rows = stored;
  rows.offset += stored.bytes / stored.sizes[0] * begin;
  rows.sizes[0] = end - begin;
  return read(rows);
}

}  // namespace blockgraph::detail
