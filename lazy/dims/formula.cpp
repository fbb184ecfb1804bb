#include "blockgraph/lazy/dims/formula.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

using Kind = Formula::Kind;

int64_t apply_operation(Kind kind, int64_t a, int64_t b) {
  const auto x = static_cast<uint64_t>(a);
  const auto y = static_cast<uint64_t>(b);
  switch (kind) {
    case Kind::kAdd:
      return static_cast<int64_t>(x + y);
    case Kind::kSubtract:
      return static_cast<int64_t>(x - y);
    case Kind::kMultiply:
      return static_cast<int64_t>(x * y);
    case Kind::kDivide:
      return b == 0 ? 0 : a / b;
    case Kind::kRemainder:
      return b == 0 ? 0 : a % b;
    case Kind::kMin:
      return std::min(a, b);
    default:
      return std::max(a, b);
  }
}

bool is_sum(const Formula& formula) {
  return formula.kind() == Kind::kAdd || formula.kind() == Kind::kSubtract;
}

bool is_quotient(const Formula& formula) {
  return formula.kind() == Kind::kDivide || formula.kind() == Kind::kRemainder;
}

std::string enclosed(const Formula& formula, std::span<const Dim> dims, bool in_parentheses) {
  return in_parentheses ? fmt::format("({})", formula.text(dims)) : formula.text(dims);
}

}  // namespace

Formula Formula::dim(size_t position) {
  Formula formula(static_cast<int64_t>(position));
  formula.kind_ = Kind::kDim;
  return formula;
}

Formula Formula::make(Kind kind, const Formula& left, const Formula& right) {
  const auto a = left.constant();
  const auto b = right.constant();
  if (a && b) return apply_operation(kind, *a, *b);
  if (kind == Kind::kAdd && a) return right + left;
  if (kind == Kind::kMultiply && b) return right * left;
  if ((kind == Kind::kAdd || kind == Kind::kSubtract) && b) {
    // A sum keeps one constant, at its end and with a sign that reads well.
    const int64_t offset = kind == Kind::kAdd ? *b : -*b;
    if (offset == 0) return left;
    if (is_sum(left) && left.right().constant())
      return left.left() + make(left.kind(), offset, left.right());
    if (*b < 0) return make(offset < 0 ? Kind::kSubtract : Kind::kAdd, left, -*b);
  }
  if (kind == Kind::kMultiply && a == 0) return 0;
  if (kind == Kind::kMultiply && a == 1) return right;
  if (kind == Kind::kDivide && b == 1) return left;
  if (kind == Kind::kSubtract && left == right) return 0;
  if ((kind == Kind::kMin || kind == Kind::kMax) && left == right) return left;
  Formula formula;
  formula.kind_ = kind;
  formula.operands_ = std::make_shared<const std::pair<Formula, Formula>>(left, right);
  return formula;
}

bool Formula::is_polynomial() const {
  return !operands_ || ((is_sum(*this) || kind_ == Kind::kMultiply) && left().is_polynomial() &&
                        right().is_polynomial());
}

int64_t Formula::at(const Point& point) const {
  if (operands_) return apply_operation(kind_, left().at(point), right().at(point));
  return kind_ == Kind::kDim ? point[position()] : number_;
}

std::string Formula::text(std::span<const Dim> dims) const {
  const auto infix = [&](std::string_view sign, bool around_left, bool around_right) {
    return fmt::format("{} {} {}", enclosed(left(), dims, around_left), sign,
                       enclosed(right(), dims, around_right));
  };
  const auto is_compound = [](const Formula& part) { return is_sum(part) || is_quotient(part); };
  switch (kind_) {
    case Kind::kConstant:
      return std::to_string(number_);
    case Kind::kDim:
      return dims[position()].name();
    case Kind::kAdd:
      return infix("+", false, false);
    case Kind::kSubtract:
      if (left() == 0) return "-" + enclosed(right(), dims, is_compound(right()));
      return infix("-", false, is_sum(right()));
    case Kind::kMultiply:
      return infix("*", is_compound(left()), is_compound(right()));
    case Kind::kDivide:
    case Kind::kRemainder:
      return infix(kind_ == Kind::kDivide ? "/" : "%", is_compound(left()),
                   right().operands_ != nullptr);
    default:
      return fmt::format("{}({}, {})", kind_ == Kind::kMin ? "min" : "max", left().text(dims),
                         right().text(dims));
  }
}

bool Formula::operator==(const Formula& other) const {
  return kind_ == other.kind_ && number_ == other.number_ &&
         (operands_ == other.operands_ || *operands_ == *other.operands_);
}

double RealFormula::at(const Point& point) const {
  return is_constant() ? factor : factor * std::pow(static_cast<double>(base.at(point)), power);
}

bool RealFormula::gives(const Point& point, double value) const {
  if (is_constant()) return std::bit_cast<uint64_t>(factor) == std::bit_cast<uint64_t>(value);
  constexpr double kRounding = 4e-7;
  const double predicted = at(point);
  return predicted == value ||
         (std::isfinite(value) && std::abs(predicted - value) <= kRounding * std::abs(value));
}

std::string RealFormula::text(std::span<const Dim> dims) const {
  std::string operand = std::abs(power) == 1 ? enclosed(base, dims, base.kind() != Kind::kDim)
                                             : fmt::format("sqrt({})", base.text(dims));
  std::string number = fmt::format("{:.7g}", factor);
  if (power > 0 && number == "1") return operand;
  if (number.find_first_not_of("-0123456789") == number.npos) number += ".0";
  return fmt::format("{} {} {}", number, power > 0 ? '*' : '/', operand);
}

}  // namespace blockgraph::detail
