#include "blockgraph/blocks/exported/arithmetic.h"

#include <c10/util/generic_math.h>
#include <c10/util/safe_numerics.h>

#include <algorithm>
#include <cmath>

#include "blockgraph/scope/text.h"

namespace blockgraph::detail::inline exported {
namespace {

using c10::Scalar;

bool are_whole(const Scalar* x) { return !x[0].isFloatingPoint() && !x[1].isFloatingPoint(); }
bool is_true(const Scalar& x) { return x.toDouble() != 0; }

[[noreturn]] void overflow() { fail("a size overflows."); }

int64_t whole_sum(int64_t a, int64_t b) {
  int64_t result = 0;
  if (c10::add_overflows(a, b, &result)) overflow();
  return result;
}

int64_t whole_product(int64_t a, int64_t b) {
  int64_t result = 0;
  if (c10::mul_overflows(a, b, &result)) overflow();
  return result;
}

int64_t whole_power(int64_t base, int64_t exponent) {
  if (exponent < 0) fail("a size is shifted by a negative number.");
  int64_t result = 1;
  for (; exponent > 0; exponent /= 2) {
    if (exponent % 2 != 0) result = whole_product(result, base);
    if (exponent > 1) base = whole_product(base, base);
  }
  return result;
}

Scalar as_whole(double x) {
  if (!(std::abs(x) < 0x1p63)) overflow();
  return static_cast<int64_t>(x);
}

Scalar rounded(const Scalar& x, double (*round)(double)) {
  return x.isFloatingPoint() ? as_whole(round(x.toDouble())) : Scalar(x.toLong());
}

Scalar sum_of(const Scalar* x) {
  if (are_whole(x)) return whole_sum(x[0].toLong(), x[1].toLong());
  return x[0].toDouble() + x[1].toDouble();
}

Scalar product_of(const Scalar* x) {
  if (are_whole(x)) return whole_product(x[0].toLong(), x[1].toLong());
  return x[0].toDouble() * x[1].toDouble();
}

Scalar negative_of(const Scalar* x) { return product_of(std::array{x[0], Scalar(-1)}.data()); }

Scalar difference_of(const Scalar* x) {
  return sum_of(std::array{x[0], negative_of(x + 1)}.data());
}

Scalar quotient_of(const Scalar* x) {
  if (!is_true(x[1])) fail("a size is divided by zero.");
  return x[0].toDouble() / x[1].toDouble();
}

Scalar floor_quotient_of(const Scalar* x) {
  const double quotient = quotient_of(x).toDouble();
  if (!are_whole(x)) return std::floor(quotient);
  return x[1].toLong() == -1 ? negative_of(x)
                             : Scalar(c10::div_floor_integer(x[0].toLong(), x[1].toLong()));
}

Scalar remainder_of(const Scalar* x) {
  const Scalar whole_part = product_of(std::array{floor_quotient_of(x), x[1]}.data());
  return difference_of(std::array{x[0], whole_part}.data());
}

Scalar power_of(const Scalar* x) {
  if (are_whole(x) && x[1].toLong() >= 0) return whole_power(x[0].toLong(), x[1].toLong());
  return std::pow(x[0].toDouble(), x[1].toDouble());
}

std::partial_ordering order_of(const Scalar* x) {
  if (are_whole(x)) return x[0].toLong() <=> x[1].toLong();
  return x[0].toDouble() <=> x[1].toDouble();
}

template <class Operation>
Scalar bits_of(const Scalar* x) {
  const int64_t bits = Operation()(x[0].toLong(), x[1].toLong());
  return x[0].isBoolean() && x[1].isBoolean() ? Scalar(bits != 0) : Scalar(bits);
}

using Numbers = const Scalar*;

const auto kArithmetic = std::to_array<Arithmetic>({
    {" add Add ", 0, sum_of},
    {" sub ", 2, difference_of},
    {" mul Mul ", 0, product_of},
    {" neg ", 1, negative_of},
    {" pos Integer Identity ", 1, [](Numbers x) { return x[0]; }},
    {" truediv IntTrueDiv FloatTrueDiv Rational ", 2, quotient_of},
    {" floordiv FloorDiv CleanDiv ", 2, floor_quotient_of},
    {" mod Mod PythonMod ", 2, remainder_of},
    {" pow Pow PowByNatural FloatPow ", 2, power_of},
    {" sym_max max Max ", 0, [](Numbers x) { return std::is_lt(order_of(x)) ? x[1] : x[0]; }},
    {" sym_min min Min ", 0, [](Numbers x) { return std::is_gt(order_of(x)) ? x[1] : x[0]; }},
    {" abs Abs ", 1, [](Numbers x) { return x[0].toDouble() < 0 ? negative_of(x) : x[0]; }},
    {" eq Eq ", 2, [](Numbers x) { return Scalar(std::is_eq(order_of(x))); }},
    {" ne Ne ", 2, [](Numbers x) { return Scalar(std::is_neq(order_of(x))); }},
    {" lt Lt ", 2, [](Numbers x) { return Scalar(std::is_lt(order_of(x))); }},
    {" le Le ", 2, [](Numbers x) { return Scalar(std::is_lteq(order_of(x))); }},
    {" gt Gt ", 2, [](Numbers x) { return Scalar(std::is_gt(order_of(x))); }},
    {" ge Ge ", 2, [](Numbers x) { return Scalar(std::is_gteq(order_of(x))); }},
    {" and And ", 0, [](Numbers x) { return is_true(x[0]) ? x[1] : x[0]; }},
    {" or Or ", 0, [](Numbers x) { return is_true(x[0]) ? x[0] : x[1]; }},
    {" not sym_not Not ", 1, [](Numbers x) { return Scalar(!is_true(x[0])); }},
    {" sym_ite ", 3, [](Numbers x) { return is_true(x[0]) ? x[1] : x[2]; }},
    {" and_ ", 2, bits_of<std::bit_and<>>},
    {" or_ ", 2, bits_of<std::bit_or<>>},
    {" lshift ", 2,
     [](Numbers x) { return Scalar(whole_product(x[0].toLong(), whole_power(2, x[1].toLong()))); }},
    {" rshift ", 2,
     [](Numbers x) {
       return Scalar(c10::div_floor_integer(x[0].toLong(), whole_power(2, x[1].toLong())));
     }},
    {" sym_float float ToFloat ", 1, [](Numbers x) { return Scalar(x[0].toDouble()); }},
    {" sym_int int trunc TruncToInt ", 1, [](Numbers x) { return rounded(x[0], std::trunc); }},
    {" floor FloorToInt ", 1, [](Numbers x) { return rounded(x[0], std::floor); }},
    {" ceil ceiling CeilToInt ", 1, [](Numbers x) { return rounded(x[0], std::ceil); }},
    {" round RoundToInt ", 1, [](Numbers x) { return rounded(x[0], std::nearbyint); }},
    {" sqrt sym_sqrt _sym_sqrt OpaqueUnaryFn_sqrt ", 1,
     [](Numbers x) { return Scalar(std::sqrt(x[0].toDouble())); }},
});

}  // namespace

const Arithmetic* Arithmetic::named(std::string_view name) {
  for (const std::string_view module :
       {"_operator.", "operator.", "math.", "torch.", "builtins."}) {
    if (name.starts_with(module)) name.remove_prefix(module.size());
  }
  if (name.find(' ') != name.npos) return nullptr;
  const std::string word = fmt::format(" {} ", name);
  const auto* found = std::ranges::find_if(
      kArithmetic, [&](const Arithmetic& each) { return each.names.find(word) != word.npos; });
  return found == kArithmetic.end() ? nullptr : found;
}

Scalar Arithmetic::operator()(std::span<const Scalar> operands) const {
  if (arity == 0 ? operands.empty() : operands.size() != arity)
    fail("{} cannot take {} operands.", names.substr(1, names.find(' ', 1) - 1), operands.size());
  if (arity != 0) return compute(operands.data());
  Scalar result = operands.front();
  for (const Scalar& next : operands.subspan(1)) result = compute(std::array{result, next}.data());
  return result;
}

}  // namespace blockgraph::detail::inline exported
