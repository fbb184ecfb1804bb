#include "blockgraph/blocks/weights/safetensors_files.h"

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

namespace blockgraph::detail::safetensors {
namespace {

/// Some systems refuse a single transfer of 2 GiB.
constexpr int64_t kMaxTransfer = int64_t{1} << 30;

[[noreturn]] void refuse_errno(const fs::path& path, std::string_view action) {
  const int code = errno;
  refuse(path, fmt::format("cannot {}: {}.", action, std::generic_category().message(code)));
}

template <class Call>
auto uninterrupted(Call call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

}  // namespace

void refuse(const fs::path& path, std::string_view cause) {
  throw Error(fmt::format("safetensors: {}: {}", path.string(), cause));
}

std::string quote(std::string_view text) { return fmt::format("'{:.200}'", text); }

bool is_absent(const fs::path& path) {
  std::error_code ignored;
  return fs::status(path, ignored).type() == fs::file_type::not_found;
}

bool is_index(const fs::path& path) { return path.native().ends_with(kIndexSuffix); }

fs::path index_of(const fs::path& file) { return fs::path(file) += kIndexSuffix; }

std::string shard_name(const fs::path& file, size_t number, size_t count, int variant) {
  return fmt::format("{}-{:05}-of-{:05}{}{}", file.stem().string(), number, count,
                     variant == 0 ? "" : fmt::format("_{}", variant), file.extension().string());
}

std::optional<std::string> unsharded_name(const std::string& name) {
  const std::string stem = fs::path(name).stem();
  std::string_view rest = stem;
  // Takes `marker` and the digits after it off the end of `rest`.
  const auto strip = [&](std::string_view marker, size_t min_digits) {
    const std::string_view head = rest.substr(0, rest.find_last_not_of("0123456789") + 1);
    if (rest.size() - head.size() < min_digits || !head.ends_with(marker)) return false;
    rest = head.substr(0, head.size() - marker.size());
    return true;
  };
  strip("_", 1);
  if (!strip("-of-", 5) || !strip("-", 5)) return std::nullopt;
  return std::string(rest) + name.substr(stem.size());
}

fs::path folder_of(const fs::path& file) {
  return file.has_parent_path() ? file.parent_path() : ".";
}

std::vector<std::string> names_in(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator it(folder, error), end; !error && it != end; it.increment(error)) {
    names.push_back(it->path().filename());
  }
  if (error) refuse(folder, fmt::format("cannot list the folder: {}.", error.message()));
  std::ranges::sort(names);
  return names;
}

File::File(fs::path path, Mode mode) : path_(std::move(path)) {
  // Without O_NONBLOCK, opening a named pipe would wait for ever.
  const int flags = mode == Mode::kRead ? O_RDONLY | O_NONBLOCK : O_WRONLY | O_CREAT | O_EXCL;
  descriptor_ = uninterrupted([&] { return ::open(path_.c_str(), flags | O_CLOEXEC, 0666); });
  if (descriptor_ < 0) refuse_errno(path_, mode == Mode::kRead ? "open" : "create");
  struct stat status = {};
  if (::fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
    ::close(descriptor_);
    refuse(path_, "this is not a regular file.");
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
    if (got < 0) refuse_errno(path_, "read");
    if (got == 0) refuse(path_, "the file was truncated after it was opened.");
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
    if (put < 0) refuse_errno(path_, "write");
    done += put;
  }
}

void File::append(std::string_view text) { append(text.data(), std::ssize(text)); }

void File::sync() {
  if (uninterrupted([&] { return ::fsync(descriptor_); }) != 0) refuse_errno(path_, "write");
}

FolderLock::FolderLock(const fs::path& folder, Mode mode)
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

StagingFolder::StagingFolder(const fs::path& target) {
  const fs::path folder = folder_of(target);
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) refuse(folder, fmt::format("cannot create the folder: {}.", error.message()));

  // Keeps another writer from taking the new folder for abandoned before it is locked.
  const FolderLock lock(folder, FolderLock::Mode::kExclusive);
  const std::string prefix = fmt::format(".{}.partial-", target.filename().string());
  for (const std::string& name : names_in(folder)) {
    if (name.starts_with(prefix) &&
        FolderLock(folder / name, FolderLock::Mode::kExclusiveIfFree).held()) {
      fs::remove_all(folder / name, error);
    }
  }
  std::string pattern = folder / (prefix + "XXXXXX");
  if (::mkdtemp(pattern.data()) == nullptr) refuse_errno(target, "create");
  path_ = pattern;
  in_use_.emplace(path_, FolderLock::Mode::kExclusive);
}

StagingFolder::~StagingFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

}  // namespace blockgraph::detail::safetensors
