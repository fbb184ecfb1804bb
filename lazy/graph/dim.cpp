#include "blockgraph/lazy/graph/dim.h"

#include <c10/util/safe_numerics.h>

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

Dim Dim::where(const DimBound& bound) const {
  Dim bounded = *this;
  if (std::ranges::count(bounds_, bound) == 0) bounded.bounds_.push_back(bound);
  return bounded;
}

DimSum::DimSum(const Dim& dim) : products_{{1, {dim.name()}}} {}

DimSum::DimSum(int64_t number) : products_{{number, {}}} {
  if (number < 0) {
    detail::fail("Dim: a bound has the negative number {}. Change its limit in place of that.",
                 number);
  }
}

DimSum operator+(const DimSum& a, const DimSum& b) {
  std::vector<DimSum::Product> products = a.products();
  products.insert(products.end(), b.products().begin(), b.products().end());
  return DimSum(std::move(products));
}

DimSum operator*(const DimSum& a, const DimSum& b) {
  std::vector<DimSum::Product> products;
  for (const DimSum::Product& left : a.products()) {
    for (const DimSum::Product& right : b.products()) {
      DimSum::Product& both = products.emplace_back(left);
      if (c10::mul_overflows(left.factor, right.factor, &both.factor))
        detail::fail("Dim: a bound has a factor that 64 bits cannot hold.");
      both.names.insert(both.names.end(), right.names.begin(), right.names.end());
    }
  }
  return DimSum(std::move(products));
}

}  // namespace blockgraph
