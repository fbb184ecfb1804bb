#pragma once

#include <memory>
#include <optional>

#include "blockgraph/lazy/dims/points.h"

namespace blockgraph::detail {

/// An integer as an expression of named dimensions, which it knows by their positions in a list.
/// Division truncates, as it does in C++ and in ONNX. Copies share their operands.
class Formula {
 public:
  enum class Kind : uint8_t {
    kConstant,
    kDim,
    kAdd,
    kSubtract,
    kMultiply,
    kDivide,
    kRemainder,
    kMin,
    kMax
  };

  // NOLINTNEXTLINE(google-explicit-constructor): numbers and formulas mix in arithmetic.
  Formula(int64_t constant = 0) : number_(constant) {}
  static Formula dim(size_t position);
  /// Combines two formulas. Constants are folded, and an operation that changes nothing is left
  /// out.
  static Formula make(Kind kind, const Formula& left, const Formula& right);

  Kind kind() const { return kind_; }
  std::optional<int64_t> constant() const {
    return kind_ == Kind::kConstant ? std::optional(number_) : std::nullopt;
  }
  /// For kDim, returns the position of the dimension.
  size_t position() const { return number_; }
  const Formula& left() const { return operands_->first; }
  const Formula& right() const { return operands_->second; }
  /// Whether it is made of sums and products alone, and so has no steps and no bends.
  bool is_polynomial() const;

  /// Returns the value at a point. An overflow wraps around, and a division by 0 gives 0.
  int64_t at(const Point& point) const;
  /// Returns text such as "(height + 1) / 2".
  std::string text(std::span<const Dim> dims) const;

  /// Whether the two are written alike. Formulas that are not may still have the same values.
  bool operator==(const Formula& other) const;

  friend Formula operator+(const Formula& a, const Formula& b) { return make(Kind::kAdd, a, b); }
  friend Formula operator-(const Formula& a, const Formula& b) {
    return make(Kind::kSubtract, a, b);
  }
  friend Formula operator*(const Formula& a, const Formula& b) {
    return make(Kind::kMultiply, a, b);
  }
  friend Formula operator/(const Formula& a, const Formula& b) { return make(Kind::kDivide, a, b); }
  friend Formula operator%(const Formula& a, const Formula& b) {
    return make(Kind::kRemainder, a, b);
  }
  friend Formula min(const Formula& a, const Formula& b) { return make(Kind::kMin, a, b); }
  friend Formula max(const Formula& a, const Formula& b) { return make(Kind::kMax, a, b); }

 private:
  Kind kind_ = Kind::kConstant;
  int64_t number_;
  std::shared_ptr<const std::pair<Formula, Formula>> operands_;
};

/// A real number as factor * base ^ power, where the power is 1, -1, 0.5 or -0.5.
struct RealFormula {
  double factor = 1;
  Formula base = 1;
  double power = 1;

  bool is_constant() const { return base == 1; }
  double at(const Point& point) const;
  /// Whether `value` is the one at `point`: exactly for a constant, and otherwise up to the
  /// rounding of a float, in which forward may have computed it.
  bool gives(const Point& point, double value) const;
  std::string text(std::span<const Dim> dims) const;
};

}  // namespace blockgraph::detail
