#include "blockgraph/lazy/graph/dim.h"

#include <algorithm>
#include <limits>

#include "blockgraph/scope/text.h"

namespace blockgraph {

Dim::Dim(std::string name, int64_t min, int64_t max, int64_t step)
    : name_(std::move(name)), min_(min), max_(max), step_(step) {
  const auto is_digit = [](char c) { return c >= '0' && c <= '9'; };
  const auto is_allowed = [&](char c) {
    return is_digit(c) || c == '_' || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
  };
  if (name_.empty() || is_digit(name_[0]) || !std::ranges::all_of(name_, is_allowed)) {
    detail::fail(
        "Dim: {:?} cannot stand in an expression. Use ASCII letters, digits and underscores, and "
        "do not begin with a digit.",
        name_);
  }
  constexpr int64_t kLimit = std::numeric_limits<int32_t>::max();
  if (min < 0 || max < min || max > kLimit) {
    detail::fail("Dim: {} is to go from {} to {}, but a range needs 0 <= min <= max <= {}.", name_,
                 min, max, detail::with_commas(kLimit));
  }
  if (step < 1) detail::fail("Dim: the step of {} is {}, but must be at least 1.", name_, step);
  if ((max - min) % step != 0) {
    detail::fail("Dim: steps of {} from {} do not reach {}. Let {} end at {}, or change its min.",
                 step, min, max, name_, max - (max - min) % step);
  }
}

}  // namespace blockgraph
