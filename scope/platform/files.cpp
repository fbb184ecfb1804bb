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

#include "blockgraph/scope/error.h"

namespace blockgraph::detail {
namespace {

/// Some systems refuse a single transfer of 2 GiB.
constexpr int64_t kMaxTransfer = int64_t{1} << 30;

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
}

File::~File() { ::close(descriptor_); }

void File::read(int64_t offset, void* data, int64_t bytes) const {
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
}

FolderLock::~FolderLock() {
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
