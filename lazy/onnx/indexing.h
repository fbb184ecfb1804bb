#pragma once

#include "blockgraph/lazy/onnx/rules.h"

// What the rules that read at indices share with those that write there.
namespace blockgraph::detail::lowering {

inline Operand as_indices(Call& c, std::string_view name = "index") {
  return c.tensor(name).to(at::kLong);
}

/// These ops take a tensor without dimensions for a vector of one element.
inline Operand with_an_axis(const Operand& x) {
  return x.rank() > 0 ? x : Operand{unsqueeze(x, {0}), {1}};
}
inline Term shaped_as_result(Call& c, const Term& term) {
  return c.result_sizes().empty() ? reshape(term, {}) : term;
}

/// Advanced indexing with integers and masks. GatherND and ScatterND index the first axes, and put
/// the axes of the indices first. libtorch puts them where the indexed axes were, if those adjoin.
struct Indexing {
  explicit Indexing(Call& c);

  /// Returns the order of axes that turns GatherND's result into libtorch's.
  Axes result_order() const;
  Term read() const;

  Operand x;
  /// The indexed axes, and then the others.
  Axes order;
  int64_t count = 0, index_rank = 0;
  /// How many axes of libtorch's result come before those of the indices.
  int64_t before = 0;
  Term first, tuples;
};

}  // namespace blockgraph::detail::lowering
