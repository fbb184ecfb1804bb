#pragma once

// What reading and writing checkpoints need from the file system.

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "blockgraph/scope/platform/files.h"

namespace blockgraph::detail::safetensors {

namespace fs = std::filesystem;

/// What every error message here begins with.
inline constexpr std::string_view kFormatName = "weights";

/// Throws an Error of the form "weights: PATH: CAUSE".
[[noreturn]] void refuse(const fs::path& path, std::string_view cause);
/// Returns text from a file as a message shows it: in quotes, and cut short if it is long.
std::string quote(std::string_view text);

inline constexpr std::string_view kIndexSuffix = ".index.json";

/// Whether nothing is at `path`. It is false if the path cannot be examined, so that the attempt to
/// use it reports the cause.
bool is_absent(const fs::path& path);
/// Whether the name is an index's, such as "model.safetensors.index.json" or
/// "model.safetensors.index.fp16.json".
bool is_index(const fs::path& path);
fs::path index_of(const fs::path& file);
/// Returns a name such as "model-00002-of-00003.safetensors" for "model.safetensors". A nonzero
/// `variant` goes before the extension.
std::string shard_name(const fs::path& file, size_t number, size_t count, int variant);
/// Returns the name of the file that `shard_name` made `name` from, or nullopt if it is no shard's.
std::optional<std::string> unsharded_name(const std::string& name);
/// Returns the folder that holds `file`, which is "." for a bare name.
fs::path folder_of(const fs::path& file);

/// A hidden folder beside `target`, from which finished files are renamed into place. It is locked
/// while in use, so one that a killed process left behind can be told apart, and the next
/// StagingFolder for that target removes it.
class StagingFolder {
 public:
  explicit StagingFolder(const fs::path& target);

  const fs::path& path() const { return folder_->path(); }

 private:
  // The order of these members has the folder removed while it is still locked.
  std::optional<FolderLock> in_use_;
  std::optional<ScratchFolder> folder_;
};

/// Returns the names in `folder`, sorted.
std::vector<std::string> names_in(const fs::path& folder);

}  // namespace blockgraph::detail::safetensors
