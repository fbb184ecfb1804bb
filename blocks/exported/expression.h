#pragma once

#include <c10/util/FunctionRef.h>

#include <optional>
#include <string>
#include <vector>

#include "blockgraph/blocks/exported/arithmetic.h"

namespace blockgraph::detail::inline exported {

/// A formula over sizes, which a file gives as text: in sympy's form, as in
/// "Add(Symbol('s2'), Integer(1))", or in Python's, as in "L['x'].size()[0] % 4 == 0". It can hold
/// numbers, variables and `Arithmetic`, and nothing else.
class Expression {
 public:
  /// Returns the number of a variable such as "s2" or "L['x'].size()[0]", or nothing if there is no
  /// such variable.
  using Lookup = c10::function_ref<std::optional<size_t>(std::string_view)>;

  /// Throws if `text` is anything but such a formula.
  Expression(std::string_view text, Lookup lookup);

  /// Computes it from the values of the variables, which their numbers index.
  c10::Scalar operator()(std::span<const c10::Scalar> values) const;
  /// Returns the numbers of its variables, each once.
  const std::vector<size_t>& variables() const { return variables_; }

 private:
  class Parser;
  /// A function of the last `count` results, a variable, or else a number.
  struct Term {
    const Arithmetic* function = nullptr;
    size_t count = 0;
    std::optional<size_t> variable;
    c10::Scalar number;
  };

  /// The terms in postfix order.
  std::vector<Term> terms_;
  std::vector<size_t> variables_;
};

}  // namespace blockgraph::detail::inline exported
