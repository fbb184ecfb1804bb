#include "blockgraph/blocks/weights/renamings.h"

#include <algorithm>
#include <optional>
#include <set>
#include <tuple>

namespace blockgraph::detail {
namespace {

/// The parts of a key, each with a dot after it.
std::vector<std::string> parts_of(const std::string& key) {
  std::vector<std::string> parts(1);
  for (const char letter : key + '.') {
    parts.back() += letter;
    if (letter == '.') parts.emplace_back();
  }
  parts.pop_back();
  return parts;
}

bool is_index(const std::string& part) {
  return part.find_first_not_of("0123456789.") == part.npos;
}

/// The last part of a key says what a tensor is. Another name, such as "weight_v", "kernel" or
/// "running_var" for "weight", may have the same shape and other values. Only the names that
/// TensorFlow gives to a norm's parameters are known to mean the same.
bool mean_the_same(const std::string& stored, const std::string& own) {
  return stored == own || (stored == "gamma." && own == "weight.") ||
         (stored == "beta." && own == "bias.");
}

/// The smallest renaming that leads from `key` to `path`, unless that changes an index, all of it
/// or what the tensor is.
std::optional<Renaming> between(const std::string& key, const std::string& path) {
  std::vector<std::string> from = parts_of(key);
  std::vector<std::string> to = parts_of(path);
  if (!mean_the_same(from.back(), to.back())) return std::nullopt;
  const size_t all = std::min(from.size(), to.size());
  size_t same = 0;
  for (; !from.empty() && !to.empty() && from.back() == to.back(); ++same) {
    from.pop_back();
    to.pop_back();
  }
  size_t start = std::ranges::mismatch(from, to).in1 - from.begin();
  same += start;
  // What is put in needs a part before it to say where.
  if (start == from.size() && start > 0) --start;
  Renaming renaming{.at_start = start == 0};
  for (size_t i = start; i < from.size(); ++i) renaming.from += from[i];
  for (size_t i = start; i < to.size(); ++i) renaming.to += to[i];
  const auto has_index = [&](const std::vector<std::string>& parts) {
    return std::any_of(parts.begin() + static_cast<ptrdiff_t>(start), parts.end(), is_index);
  };
  if ((same == 0 && all > 0) || (has_index(from) && has_index(to))) return std::nullopt;
  return renaming;
}

std::optional<std::string> renamed(const Renaming& renaming, const std::string& key) {
  std::string dotted = '.' + key + '.';
  const size_t at = dotted.find('.' + renaming.from);
  if (at == std::string::npos || (renaming.at_start && at != 0)) return std::nullopt;
  dotted.replace(at + 1, renaming.from.size(), renaming.to);
  return dotted.substr(1, dotted.size() - 2);
}

/// The keys that `renaming` makes fit, each with the path that it gets.
std::vector<std::pair<std::string, std::string>> fitted(const Renaming& renaming,
                                                        const ShapesByKey& unexpected,
                                                        const ShapesByKey& missing) {
  std::vector<std::pair<std::string, std::string>> pairs;
  for (const auto& [key, sizes] : unexpected) {
    const auto path = renamed(renaming, key);
    const auto found = path ? missing.find(*path) : missing.end();
    if (found != missing.end() && found->second == sizes &&
        mean_the_same(parts_of(key).back(), parts_of(*path).back()))
      pairs.emplace_back(key, *path);
  }
  return pairs;
}

/// The best of `tried`, if it has no equal.
std::optional<Renaming> best_of(std::vector<Renaming> tried, const ShapesByKey& unexpected,
                                const ShapesByKey& missing) {
  constexpr size_t kMostTried = 16;
  const auto length = [](const Renaming& r) { return std::ranges::count(r.from + r.to, '.'); };
  std::ranges::stable_sort(tried, {}, length);
  tried.resize(std::min(tried.size(), kMostTried));
  for (Renaming& renaming : tried) renaming.keys = fitted(renaming, unexpected, missing).size();
  const auto merit = [&](const Renaming& r) { return std::pair(r.keys, -length(r)); };
  std::ranges::stable_sort(tried, std::greater(), merit);
  if (tried.empty() || tried[0].keys == 0 ||
      (tried.size() > 1 && merit(tried[0]) == merit(tried[1])))
    return std::nullopt;
  return tried[0];
}

/// The best renaming for one key, if no other key has as good a claim to the path that it gets.
std::optional<Renaming> best_for(const ShapesByKey::value_type& entry,
                                 const ShapesByKey& unexpected, const ShapesByKey& missing) {
  std::vector<Renaming> from_key, to_path;
  for (const auto& [path, sizes] : missing) {
    if (sizes != entry.second) continue;
    if (auto renaming = between(entry.first, path)) from_key.push_back(std::move(*renaming));
  }
  auto best = best_of(std::move(from_key), unexpected, missing);
  const auto path = best ? renamed(*best, entry.first) : std::nullopt;
  if (!path) return std::nullopt;
  for (const auto& [key, sizes] : unexpected) {
    if (sizes != entry.second) continue;
    if (auto renaming = between(key, *path)) to_path.push_back(std::move(*renaming));
  }
  return best_of(std::move(to_path), unexpected, missing) == best ? best : std::nullopt;
}

}  // namespace

std::vector<Renaming> find_renamings(ShapesByKey unexpected, ShapesByKey missing) {
  constexpr size_t kMostRenamings = 4;
  constexpr size_t kMostSamples = 16;
  std::vector<Renaming> found;
  while (found.size() < kMostRenamings) {
    std::optional<Renaming> best;
    const size_t stride = unexpected.size() / kMostSamples + 1;
    for (size_t number = 0; const auto& entry : unexpected) {
      if (number++ % stride != 0) continue;
      const auto renaming = best_for(entry, unexpected, missing);
      if (renaming && (!best || renaming->keys > best->keys)) best = renaming;
    }
    if (!best) break;
    for (const auto& [key, path] : fitted(*best, unexpected, missing)) {
      unexpected.erase(key);
      missing.erase(path);
    }
    found.push_back(*best);
  }
  return found;
}

}  // namespace blockgraph::detail
