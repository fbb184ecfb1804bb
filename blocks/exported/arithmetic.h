#pragma once

#include <c10/core/Scalar.h>

#include <span>
#include <string_view>

namespace blockgraph::detail::inline exported {

/// A function on sizes and other numbers, with the meaning that it has in Python.
class Arithmetic {
 public:
  /// Returns the function that Python, torch or sympy has under this name, as in "floordiv",
  /// "torch.sym_max" or "Mod". Returns null for any other name.
  static const Arithmetic* named(std::string_view name);

  /// Throws for the wrong number of operands, an overflow and a division by zero.
  c10::Scalar operator()(std::span<const c10::Scalar> operands) const;

  /// Its names, each between spaces.
  std::string_view names;
  /// How many operands it takes, or 0 for a function of two that is folded over any number.
  size_t arity = 0;
  c10::Scalar (*compute)(const c10::Scalar* operands) = nullptr;
};

}  // namespace blockgraph::detail::inline exported
