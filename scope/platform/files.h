#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

// What the standard library lacks for files. It needs POSIX alone.
namespace blockgraph::detail {

/// An open regular file. Transfers are whole or throw.
class File {
 public:
  enum class Mode : uint8_t { kRead, kCreate };

  /// Errors begin with `operation`, which has to be a literal, and then the path.
  File(std::string_view operation, std::filesystem::path path, Mode mode);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  const std::filesystem::path& path() const { return path_; }
  /// Returns the size that the file had when it was opened.
  int64_t size() const { return size_; }

  /// Closes the file, so that it takes none of the process's descriptors. Each read then opens it
  /// again, and throws if it has been replaced.
  void close_between_reads();

  void read(int64_t offset, void* data, int64_t bytes) const;
  std::string read(int64_t offset, int64_t bytes) const;
  void append(const void* data, int64_t bytes);
  void append(std::string_view text);
  /// Returns once the data would survive a power cut.
  void sync();

 private:
  [[noreturn]] void refuse(std::string_view cause) const;
  [[noreturn]] void refuse_errno(std::string_view action) const;

  std::string_view operation_;
  std::filesystem::path path_;
  int descriptor_ = -1;
  int64_t size_ = 0;
  /// The inode and the time of its last change, which tell it from a later file of the same name.
  std::array<int64_t, 3> identity_{};
};

/// An advisory lock on a folder, which the kernel drops when its process dies. Where the file
/// system has no locks it is simply not held.
///
/// On a shared file system such as NFS, the lock of a folder holds within one host, and that of a
/// regular file among all. So an exclusive lock also holds a hidden file in the folder.
class FolderLock {
 public:
  enum class Mode : uint8_t { kShared, kExclusive, kExclusiveIfFree };

  FolderLock(const std::filesystem::path& folder, Mode mode);
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  ~FolderLock();

  bool held() const { return held_; }
  /// Makes the renames so far durable before any later ones, where the file system can.
  void sync() const;

 private:
  /// Returns false if another process holds the hidden file.
  bool lock_file(int operation);

  int descriptor_ = -1, file_ = -1;
  bool held_ = false;
};

/// A new folder that is removed, with all that is in it, when this object is destroyed.
class ScratchFolder {
 public:
  /// Its path is `prefix` and some random characters. Throws a filesystem_error on failure.
  explicit ScratchFolder(const std::filesystem::path& prefix);
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder();

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

}  // namespace blockgraph::detail
