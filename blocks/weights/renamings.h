#pragma once

#include <map>
#include <string>
#include <vector>

namespace blockgraph::detail {

/// The sizes of some tensors, by their keys.
using ShapesByKey = std::map<std::string, std::vector<int64_t>>;

/// Replaces `from` with `to` in a key. Both consist of whole parts of a key, each with its dot,
/// such as "encoder.layers.".
struct Renaming {
  std::string from, to;
  /// Whether `from` is at the start of the key. It may then be empty.
  bool at_start = false;
  /// The number of keys that it makes fit.
  size_t keys = 0;

  bool operator==(const Renaming&) const = default;
};

/// Returns a few renamings that turn `unexpected` keys into `missing` ones of the same shape, the
/// most useful first. None changes an index or a tensor's kind, such as "weight", and none is
/// returned if another fits equally well.
std::vector<Renaming> find_renamings(ShapesByKey unexpected, ShapesByKey missing);

}  // namespace blockgraph::detail
