#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <string_view>
#include <system_error>

#include "blockgraph/blocks/weights/safetensors.h"
#include "blockgraph/blocks/weights/safetensors_files.h"
#include "blockgraph/blocks/weights/safetensors_format.h"
#include "blockgraph/blocks/weights/safetensors_json.h"
#include "blockgraph/scope/error.h"

// Every file is finished in a staging folder first. Then one step switches readers from the old
// checkpoint to the new: the rename of the file or of the index, or, where shards replace a single
// file, the removal of that file, since a file outranks its index.

namespace blockgraph::detail {
namespace {

using namespace safetensors;

using NamedTensor = std::pair<std::string, at::Tensor>;
using Shard = std::vector<const NamedTensor*>;
using Progress = std::function<void(const std::string&, int64_t)>;

StoredTensor describe(const NamedTensor& named) {
  const auto& [key, tensor] = named;
  return {key,
          tensor.scalar_type(),
          tensor.sizes().vec(),
          {},
          0,
          static_cast<int64_t>(tensor.nbytes())};
}

void check_arguments(const fs::path& file, std::span<const NamedTensor> tensors,
                     int64_t max_shard_bytes) {
  std::error_code ignored;
  if (!file.has_filename() || is_index(file) || fs::is_directory(file, ignored)) {
    refuse(file, "cannot save to a folder or an index. Name a file, such as model.safetensors.");
  }
  if (max_shard_bytes < 0) {
    refuse(file, fmt::format("the shard size of {} bytes is negative.", max_shard_bytes));
  }
  std::set<std::string_view> keys;
  for (const NamedTensor& named : tensors) {
    const auto& [key, tensor] = named;
    if (!keys.insert(key).second) refuse(file, fmt::format("the key {} occurs twice.", quote(key)));
    if (!tensor.defined() || tensor.is_meta()) {
      refuse(file, fmt::format("tensor {} has no data.", quote(key)));
    }
    if (tensor.layout() != at::kStrided || tensor.is_nested()) {
      refuse(file, fmt::format("tensor {} is not dense, as the format requires.", quote(key)));
    }
    check_storable(describe(named), file);
  }
}

/// Fills shards in the given order, so that a block's tensors mostly share one. Never empty.
std::vector<Shard> split(std::span<const NamedTensor> tensors, int64_t max_shard_bytes) {
  std::vector<Shard> shards(1);
  int64_t filled = 0;
  for (const NamedTensor& named : tensors) {
    const auto bytes = static_cast<int64_t>(named.second.nbytes());
    if (max_shard_bytes > 0 && filled > 0 && bytes > 0 && bytes > max_shard_bytes - filled) {
      shards.emplace_back();
      filled = 0;
    }
    shards.back().push_back(&named);
    filled += bytes;
  }
  return shards;
}

void write_shard(const fs::path& path, Shard shard, const Progress& written,
                 const Metadata& metadata) {
  // The format allows no padding, so only this order aligns every tensor for readers that map it.
  std::ranges::stable_sort(shard, std::greater{},
                           [](const NamedTensor* named) { return named->second.element_size(); });
  std::vector<StoredTensor> entries;
  for (const NamedTensor* named : shard) entries.push_back(describe(*named));

  File file(kFormatName, path, File::Mode::kCreate);
  file.append(encode_header(entries, metadata));
  for (size_t i = 0; i < shard.size(); ++i) {
    const at::Tensor plain =
        shard[i]->second.detach().to(at::kCPU).contiguous().resolve_conj().resolve_neg();
    file.append(plain.const_data_ptr(), static_cast<int64_t>(plain.nbytes()));
    if (written) written(entries[i].key, entries[i].bytes);
  }
  file.sync();
  // A checkpoint that the reader would refuse must not replace one that it accepts.
  read_header(File(kFormatName, path, File::Mode::kRead));
}

void rename_into_place(const fs::path& from, const fs::path& to) {
  std::error_code error;
  fs::rename(from, to, error);
  if (error) refuse(to, fmt::format("cannot replace: {}.", error.message()));
}

/// The first set of shard names of which none is taken.
std::vector<std::string> free_shard_names(const fs::path& file, size_t count) {
  const std::vector<std::string> taken = names_in(folder_of(file));
  for (int variant = 0;; ++variant) {
    std::vector<std::string> names;
    for (size_t i = 1; i <= count; ++i) names.push_back(shard_name(file, i, count, variant));
    const auto is_taken = [&](const auto& name) { return std::ranges::binary_search(taken, name); };
    if (std::ranges::none_of(names, is_taken)) return names;
  }
}

/// The shards that earlier saves left beside `file`: those named after it, which a crash can leave
/// without an index, and those that its index lists.
std::set<std::string> earlier_shards(const fs::path& file) {
  std::set<std::string> listed, shards;
  try {
    for (const auto& [key, shard] : read_index(index_of(file))) listed.insert(shard);
  } catch (const Error&) {
    listed.clear();  // An absent or damaged index is no reason not to save.
  }
  for (const std::string& name : names_in(folder_of(file))) {
    // An index is untrusted, so its word alone deletes nothing but safetensors files.
    const bool is_listed = listed.contains(name) && name.ends_with(".safetensors");
    if (is_listed || unsharded_name(name) == file.filename().string()) shards.insert(name);
  }
  shards.erase(file.filename());
  return shards;
}

void publish_shards(const fs::path& file, std::span<const Shard> shards,
                    std::span<const fs::path> staged, const FolderLock& lock) {
  const std::vector<std::string> names = free_shard_names(file, shards.size());
  WeightMap weight_map;
  int64_t total_bytes = 0;
  for (size_t i = 0; i < shards.size(); ++i) {
    for (const NamedTensor* named : shards[i]) {
      weight_map.emplace(named->first, names[i]);
      total_bytes += static_cast<int64_t>(named->second.nbytes());
    }
  }
  File index(kFormatName, index_of(staged.front()), File::Mode::kCreate);
  index.append(encode_index(weight_map, total_bytes));
  index.sync();

  // With no file to outrank it, the new index is live once placed and must not be taken back.
  const bool replaces_file = !is_absent(file);
  std::vector<fs::path> placed;
  const auto place = [&](const fs::path& from, const fs::path& to) {
    rename_into_place(from, to);
    placed.push_back(to);
  };
  std::error_code error;
  try {
    for (size_t i = 0; i < shards.size(); ++i) place(staged[i], folder_of(file) / names[i]);
    lock.sync();
    place(index.path(), index_of(file));
    lock.sync();
    if (replaces_file) fs::remove(file, error);
    if (error) refuse(file, fmt::format("cannot replace: {}.", error.message()));
  } catch (...) {
    for (const fs::path& path : placed) fs::remove(path, error);
    throw;
  }
}

}  // namespace

void write_checkpoint(const fs::path& file, std::span<const NamedTensor> tensors,
                      int64_t max_shard_bytes, const Progress& written, const Metadata& metadata) {
  for (const auto& [name, value] : metadata) {
    if (!is_utf8(name) || !is_utf8(value))
      refuse(file, fmt::format("the metadata {:?} is not valid UTF-8.", name));
  }
  check_arguments(file, tensors, max_shard_bytes);
  const std::vector<Shard> shards = split(tensors, max_shard_bytes);
  if (shards.size() > 1 && !is_utf8(file.filename())) {
    refuse(file, "the name is not valid UTF-8, so an index cannot list its shards.");
  }

  const StagingFolder staging(file);
  std::vector<fs::path> staged;
  for (const Shard& shard : shards) {
    staged.push_back(staging.path() / std::to_string(staged.size()));
    write_shard(staged.back(), shard, written, metadata);
  }

  const FolderLock lock(folder_of(file), FolderLock::Mode::kExclusive);
  const std::set<std::string> superseded = earlier_shards(file);
  // The save has succeeded by the time anything old is removed, so a failure there is only litter.
  std::error_code ignored;
  if (shards.size() == 1) {
    rename_into_place(staged.front(), file);
    lock.sync();
    fs::remove(index_of(file), ignored);
  } else {
    publish_shards(file, shards, staged, lock);
  }
  lock.sync();
  for (const std::string& name : superseded) fs::remove(folder_of(file) / name, ignored);
}

}  // namespace blockgraph::detail
