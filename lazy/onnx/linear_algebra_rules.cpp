// Rules for the inverses and determinants of small matrices.

#include "blockgraph/lazy/onnx/rules.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail::lowering {
namespace {

/// Each row takes some twenty nodes.
constexpr int64_t kMostRows = 32;

/// Gauss-Jordan elimination with partial pivoting, written out column by column.
struct Elimination {
  /// `right` is empty, or has the batch of `matrices` and their number of rows.
  Elimination(const Operand& matrices, const Operand& right) {
    Builder& builder = *matrices.builder;
    const int64_t rows = matrices.size(-1).constant().value_or(kMostRows + 1);
    if (rows > kMostRows)
      throw Unsupported(
          fmt::format("has a rule only for a fixed size of up to {} rows", kMostRows));
    const int64_t down = matrices.rank() - 2;
    const int64_t across = down + 1;
    Sizes sizes = matrices.sizes;
    Term all = cast(matrices, at::kDouble);
    if (right) {
      all = concat({all, cast(right, at::kDouble)}, across);
      sizes.back() = sizes.back() + right.size(-1);
    }
    const Term number = unsqueeze(arange(builder, rows), {1});
    Sizes single = matrices.sizes_between(0, down);
    single.insert(single.end(), {1, 1});
    Term factors = filled(builder, 1, at::kDouble, single);
    for (int64_t k = 0; k < rows; ++k) {
      const Term candidates = absolute(slice(slice(all, across, k, k + 1), down, k, rows));
      const Term best = op_as(at::kLong, "ArgMax", {candidates}, {{"axis", down}}) + k;
      const Term order = where(equal(number, k), best, where(equal(number, best), k, number));
      all = op("GatherElements", {all, expand(order, sizes)}, {{"axis", down}});
      const Term column = slice(all, across, k, k + 1);
      const Term pivot = slice(column, down, k, k + 1);
      factors = concat({factors, where(equal(best, k), pivot, -pivot)}, across);
      // A singular matrix has the determinant 0, and no finite solution.
      const Term row =
          slice(all, down, k, k + 1) / (right ? pivot : where(equal(pivot, 0), 1, pivot));
      all = where(equal(number, k), row, all - column * row);
    }
    pivots = squeeze(factors, {down});
    last = down;
    if (right) solution = slice(all, across, rows, sizes.back());
  }

  Term determinant() const { return reduce("ReduceProd", pivots, {last}, false); }
  Term sign() const {
    const Term signs = cast(less(0, pivots), at::kDouble) - cast(less(pivots, 0), at::kDouble);
    return reduce("ReduceProd", signs, {last}, false);
  }
  Term logarithm() const {
    return reduce("ReduceSum", op("Log", {absolute(pivots)}), {last}, false);
  }

  /// The product of `pivots` along its axis `last` is the determinant.
  Term pivots, solution;
  int64_t last = 0;
};

Results invert(Call& c) {
  c.ignore({"check_errors"});
  const Operand matrices = c.self();
  const Term number = arange(c.builder(), matrices.size(-1));
  const Term identity = expand(equal(unsqueeze(number, {1}), number), matrices.sizes);
  return Elimination(matrices, {identity, matrices.sizes}).solution;
}

Results solve(Call& c) {
  Operand right = c.tensor("B");
  Sizes sizes = c.result_sizes();
  const Operand given = c.self();
  // libtorch takes B for vectors if it has one axis, or the sizes of A without the last.
  const at::DimVector& a = c.graph().data[c.node().inputs[0]].type.sizes;
  const at::DimVector& b = c.graph().data[c.node().inputs[1]].type.sizes;
  const bool has_vectors = b.size() == 1 || at::IntArrayRef(a).slice(0, a.size() - 1).equals(b);
  if (has_vectors && b.size() == 2 && right.sizes != given.sizes_between(0, 2))
    throw Unsupported("takes B for vectors at some sizes only (give it a last axis)");
  const Axes column = has_vectors ? Axes{-1} : Axes{};
  if (has_vectors) sizes.emplace_back(1);
  right = {expand(unsqueeze(right, column), sizes), sizes};
  sizes.back() = given.size(-1);
  return squeeze(Elimination({expand(given, sizes), sizes}, right).solution, column);
}

}  // namespace

Rules linear_algebra_rules() {
  return {
      {"inverse linalg_inv linalg_inv_ex", invert},
      {"linalg_solve", solve},
      {"det linalg_det", [](Call& c) { return Elimination(c.self(), {}).determinant(); }},
      {"slogdet linalg_slogdet",
       [](Call& c) {
         const Elimination steps(c.self(), {});
         return Results{steps.sign(), steps.logarithm()};
       }},
      {"logdet",
       [](Call& c) {
         const Elimination steps(c.self(), {});
         return where(less(steps.sign(), 0), std::nan(""), steps.logarithm());
       }},
  };
}

}  // namespace blockgraph::detail::lowering
