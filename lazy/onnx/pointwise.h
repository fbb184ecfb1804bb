#pragma once

#include "blockgraph/lazy/onnx/rules.h"

// What the rules of elementwise ops share.
namespace blockgraph::detail::lowering {

/// Returns the dtype to which an op converts its operands: that to which libtorch promotes them,
/// unless the result's is wider.
inline at::ScalarType common_dtype(const Call& c) {
  return at::promote_types(c.promoted({"self", "other", "exponent", "end", "tensor1", "tensor2"}),
                           c.stored_dtype());
}

/// Returns an operand as the op converts it, in the dtype in which it computes.
inline Term get(Call& c, std::string_view name = "self") {
  return wide(c.term(name, common_dtype(c)));
}

/// Returns an operand that libtorch does not round to 16 bits if it is a single number.
inline Term get_factor(Call& c, std::string_view name) {
  const bool is_number = !c.is_tensor(name) || c.tensor(name).rank() == 0;
  return is_number ? c.term(name, widened(common_dtype(c))) : get(c, name);
}

/// Multiplies `x` by the argument `factor`, if there is one.
inline Term scaled(Call& c, const Term& x, std::string_view factor) {
  return !c.has(factor) || c.is(factor, 1) ? x : x * c.term(factor, x.dtype);
}

/// Returns "Tanh" for "tanh".
inline std::string capitalized(std::string name) {
  name[0] = static_cast<char>(name[0] - 'a' + 'A');
  return name;
}

}  // namespace blockgraph::detail::lowering
