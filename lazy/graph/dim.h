#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include "blockgraph/scope/api.h"

namespace blockgraph {

class Dim;

/// A sum of products of named dimensions and integers, such as `past + length` or `height * width`.
class BLOCKGRAPH_API DimSum {
 public:
  struct Product {
    int64_t factor = 1;
    std::vector<std::string> names;
    bool operator==(const Product&) const = default;
  };

  // NOLINTBEGIN(google-explicit-constructor): dimensions and integers mix in arithmetic.
  DimSum(const Dim& dim);
  /// Throws for a negative number, since a sum must never shrink when a dimension grows.
  DimSum(int64_t number);
  // NOLINTEND(google-explicit-constructor)
  explicit DimSum(std::vector<Product> products) : products_(std::move(products)) {}

  const std::vector<Product>& products() const { return products_; }
  bool operator==(const DimSum&) const = default;

 private:
  std::vector<Product> products_;
};

/// A limit that several named dimensions have together, as in `past + length <= 448`.
struct DimBound {
  DimSum sum;
  int64_t limit = 0;
  bool operator==(const DimBound&) const = default;
};

BLOCKGRAPH_API DimSum operator+(const DimSum& a, const DimSum& b);
BLOCKGRAPH_API DimSum operator*(const DimSum& a, const DimSum& b);
inline DimBound operator<=(const DimSum& sum, int64_t limit) { return {sum, limit}; }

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

  /// Returns this dimension with one more bound, as in `past.where(past + length <= 448)`. The
  /// bound holds for the whole of a trace in which the result is used.
  [[nodiscard]] Dim where(const DimBound& bound) const;
  const std::vector<DimBound>& bounds() const { return bounds_; }

  bool operator==(const Dim&) const = default;

 private:
  std::string name_;
  int64_t min_, max_, step_;
  std::vector<DimBound> bounds_;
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
