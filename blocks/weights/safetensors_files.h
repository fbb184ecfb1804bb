#pragma once

// What reading and writing checkpoints need from the file system.

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace blockgraph::detail::safetensors {

namespace fs = std::filesystem;

/// Throws the Error that every failure here has the form of: the file, then the cause.
[[noreturn]] void refuse(const fs::path& path, std::string_view cause);
/// Text from a file as a message shows it: in quotes, and cut short where it is huge.
std::string quote(std::string_view text);

inline constexpr std::string_view kIndexSuffix = ".index.json";

/// False where the path cannot be examined, so that using it reports why.
bool is_absent(const fs::path& path);
bool is_index(const fs::path& path);
fs::path index_of(const fs::path& file);
/// "model-00002-of-00003.safetensors" for "model.safetensors". A nonzero `variant` goes before the
/// extension.
std::string shard_name(const fs::path& file, size_t number, size_t count, int variant);
/// The inverse of shard_name, or nothing for a name that is no shard's.
std::optional<std::string> unsharded_name(const std::string& name);
/// Never empty: "." for a bare name.
fs::path folder_of(const fs::path& file);

/// An open regular file. Transfers are whole or throw.
class File {
 public:
  enum class Mode : uint8_t { kRead, kCreate };

  File(fs::path path, Mode mode);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  const fs::path& path() const { return path_; }
  /// As it was on opening.
  int64_t size() const { return size_; }

  void read(int64_t offset, void* data, int64_t bytes) const;
  std::string read(int64_t offset, int64_t bytes) const;
  void append(const void* data, int64_t bytes);
  void append(std::string_view text);
  /// Returns once the data would survive a power cut.
  void sync();

 private:
  fs::path path_;
  int descriptor_ = -1;
  int64_t size_ = 0;
};

/// An advisory lock on a folder, which the kernel drops when its process dies. Where the file
/// system has no locks it is simply not held.
class FolderLock {
 public:
  enum class Mode : uint8_t { kShared, kExclusive, kExclusiveIfFree };

  FolderLock(const fs::path& folder, Mode mode);
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  ~FolderLock();

  bool held() const { return held_; }
  /// Makes the renames so far durable before any later ones, where the file system can.
  void sync() const;

 private:
  int descriptor_ = -1;
  bool held_ = false;
};

/// A hidden folder beside `target`, from which finished files are renamed into place. It is locked
/// while in use, so one that a killed process left behind can be told apart, and the next
/// StagingFolder for that target removes it.
class StagingFolder {
 public:
  explicit StagingFolder(const fs::path& target);
  StagingFolder(const StagingFolder&) = delete;
  StagingFolder& operator=(const StagingFolder&) = delete;
  ~StagingFolder();

  const fs::path& path() const { return path_; }

 private:
  fs::path path_;
  std::optional<FolderLock> in_use_;
};

/// The names in `folder`, sorted.
std::vector<std::string> names_in(const fs::path& folder);

}  // namespace blockgraph::detail::safetensors
