#include "blockgraph/blocks/weights/safetensors_files.h"

#include <fmt/format.h>

#include <algorithm>
#include <system_error>
#include <utility>

#include "blockgraph/scope/error.h"

namespace blockgraph::detail::safetensors {

void refuse(const fs::path& path, std::string_view cause) {
  throw Error(fmt::format("{}: {}: {}", kFormatName, path.string(), cause));
}

std::string quote(std::string_view text) { return fmt::format("'{:.200}'", text); }

bool is_absent(const fs::path& path) {
  std::error_code ignored;
  return fs::status(path, ignored).type() == fs::file_type::not_found;
}

bool is_index(const fs::path& path) {
  const std::string name = path.filename();
  return name.ends_with(".json") && name.find(".index.") != std::string::npos;
}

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
  try {
    folder_.emplace(folder / prefix);
  } catch (const fs::filesystem_error& failure) {
    refuse(target, fmt::format("cannot create: {}.", failure.code().message()));
  }
  in_use_.emplace(path(), FolderLock::Mode::kExclusive);
}

}  // namespace blockgraph::detail::safetensors
