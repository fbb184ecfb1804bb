#include "blockgraph/scope/platform/files.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <system_error>
#include <utility>

#include "blockgraph/scope/error.h"

namespace blockgraph::detail {
namespace {

/// Some systems refuse a single transfer of 2 GiB.
constexpr int64_t kMaxTransfer = int64_t{1} << 30;

constexpr const char* kLockFile = ".blockgraph.lock";

template <class Call>
auto uninterrupted(Call call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

}  // namespace

void File::refuse(std::string_view cause) const {
  throw Error(fmt::format("{}: {}: {}", operation_, path_.string(), cause));
}

void File::refuse_errno(std::string_view action) const {
  const int code = errno;
  refuse(fmt::format("cannot {}: {}.", action, std::generic_category().message(code)));
}

File::File(std::string_view operation, std::filesystem::path path, Mode mode)
    : operation_(operation), path_(std::move(path)) {
  // Without O_NONBLOCK, opening a named pipe would wait for ever.
  const int flags = mode == Mode::kRead ? O_RDONLY | O_NONBLOCK : O_WRONLY | O_CREAT | O_EXCL;
  descriptor_ = uninterrupted([&] { return ::open(path_.c_str(), flags | O_CLOEXEC, 0666); });
  if (descriptor_ < 0) refuse_errno(mode == Mode::kRead ? "open" : "create");
  struct stat status = {};
  if (::fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
    ::close(descriptor_);
    refuse("this is not a regular file.");
  }
  size_ = status.st_size;
  identity_ = {static_cast<int64_t>(status.st_ino), status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
}

File::~File() { close_between_reads(); }

void File::close_between_reads() {
  if (descriptor_ >= 0) ::close(std::exchange(descriptor_, -1));
}

void File::read(int64_t offset, void* data, int64_t bytes) const {
  if (descriptor_ < 0) {
    const File again(operation_, path_, Mode::kRead);
    if (again.identity_ != identity_) refuse("the file was replaced while it was being read.");
    return again.read(offset, data, bytes);
  }
  for (int64_t done = 0; done < bytes;) {
    const auto wanted = static_cast<size_t>(std::min(bytes - done, kMaxTransfer));
    const auto got = uninterrupted([&] {
      return ::pread(descriptor_, static_cast<char*>(data) + done, wanted, offset + done);
    });
    if (got < 0) refuse_errno("read");
    if (got == 0) refuse("the file was truncated after it was opened.");
    done += got;
  }
}

std::string File::read(int64_t offset, int64_t bytes) const {
  std::string text(static_cast<size_t>(bytes), '\0');
  read(offset, text.data(), bytes);
  return text;
}

void File::append(const void* data, int64_t bytes) {
  for (int64_t done = 0; done < bytes;) {
    const auto wanted = static_cast<size_t>(std::min(bytes - done, kMaxTransfer));
    const auto put = uninterrupted(
        [&] { return ::write(descriptor_, static_cast<const char*>(data) + done, wanted); });
    if (put < 0) refuse_errno("write");
    done += put;
  }
}

void File::append(std::string_view text) { append(text.data(), std::ssize(text)); }

void File::sync() {
  if (uninterrupted([&] { return ::fsync(descriptor_); }) != 0) refuse_errno("write");
}

FolderLock::FolderLock(const std::filesystem::path& folder, Mode mode)
    : descriptor_(::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)) {
  const int operation =
      (mode == Mode::kShared ? LOCK_SH : LOCK_EX) | (mode == Mode::kExclusiveIfFree ? LOCK_NB : 0);
  held_ = descriptor_ >= 0 && uninterrupted([&] { return ::flock(descriptor_, operation); }) == 0;
  if (mode == Mode::kShared || descriptor_ < 0 || (!held_ && errno == EWOULDBLOCK)) return;
  if (lock_file(operation) || !held_) return;
  ::flock(descriptor_, LOCK_UN);
  held_ = false;
}

bool FolderLock::lock_file(int operation) {
  for (;;) {
    const int file =
        ::openat(descriptor_, kLockFile, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
    if (file < 0) return true;
    if (uninterrupted([&] { return ::flock(file, operation); }) != 0) {
      const bool is_taken = errno == EWOULDBLOCK;
      ::close(file);
      if (!is_taken) ::unlinkat(descriptor_, kLockFile, 0);
      return !is_taken;
    }
    // Its last holder removes it, so the one that we have waited for may no longer be the folder's.
    struct stat own = {};
    struct stat named = {};
    if (::fstat(file, &own) == 0 && ::fstatat(descriptor_, kLockFile, &named, 0) == 0 &&
        own.st_ino == named.st_ino) {
      file_ = file;
      return true;
    }
    ::close(file);
  }
}

FolderLock::~FolderLock() {
  if (file_ >= 0) {
    ::unlinkat(descriptor_, kLockFile, 0);
    ::flock(file_, LOCK_UN);
    ::close(file_);
  }
  // Closing alone would leave the lock with any child forked in the meantime.
  if (held_) ::flock(descriptor_, LOCK_UN);
  if (descriptor_ >= 0) ::close(descriptor_);
}

void FolderLock::sync() const {
  if (descriptor_ >= 0) ::fsync(descriptor_);
}

ScratchFolder::ScratchFolder(const std::filesystem::path& prefix) {
  std::string pattern = prefix.string() + "XXXXXX";
  if (::mkdtemp(pattern.data()) == nullptr)
    throw std::filesystem::filesystem_error("mkdtemp", prefix, {errno, std::generic_category()});
  path_ = pattern;
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace blockgraph::detail
