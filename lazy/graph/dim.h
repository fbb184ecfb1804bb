#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <variant>

#include "blockgraph/scope/api.h"

namespace blockgraph {

/// A named size that may be any of `min`, `min + step` and so on up to `max`. Give it to
/// `lazy_tensor` for a size, or to `trace` for an integer argument. All uses of one name in a trace
/// have the same value.
class BLOCKGRAPH_API Dim {
 public:
  /// Throws unless `name` is made of letters, digits and underscores, 0 <= min <= max < 2^31, and
  /// whole steps lead from `min` to `max`.
  Dim(std::string name, int64_t min, int64_t max, int64_t step = 1);

  const std::string& name() const { return name_; }
  int64_t min() const { return min_; }
  int64_t max() const { return max_; }
  int64_t step() const { return step_; }
  bool contains(int64_t value) const {
    return min_ <= value && value <= max_ && (value - min_) % step_ == 0;
  }

  bool operator==(const Dim&) const = default;

 private:
  std::string name_;
  int64_t min_, max_, step_;
};

/// One size of a `lazy_tensor`: a number or a named dimension.
struct Size {
  // NOLINTBEGIN(google-explicit-constructor): a braced list mixes the two.
  Size(int64_t number) : value(number) {}
  Size(Dim dim) : value(std::move(dim)) {}
  // NOLINTEND(google-explicit-constructor)
  std::variant<int64_t, Dim> value;
};

/// Values of named dimensions, as in {{"batch", 4}, {"length", 128}}.
using DimValues = std::map<std::string, int64_t>;

}  // namespace blockgraph
