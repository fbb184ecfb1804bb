#pragma once

#include "blockgraph/blocks/flatten.h"
#include "blockgraph/scope/api.h"

namespace blockgraph {

/// What a pipeline's function returns where samples differ in how much they count, as with padding.
/// The step's loss is then the sum over the whole batch, divided by the whole batch's count.
struct Loss {
  /// The sum of the losses of the micro-batch's targets, as a scalar.
  at::Tensor sum;
  /// The number of those targets, or the sum of their weights, as a scalar.
  at::Tensor count;
  /// Any other tensors to sum over the batch, such as the number of right answers.
  // NOLINTNEXTLINE(readability-redundant-member-init): -Wextra wants a default.
  std::map<std::string, at::Tensor> metrics = {};
};

template <>
struct Flatten<Loss> {
  static void visit(Loss& loss, auto&& field) {
    field("sum", loss.sum);
    field("count", loss.count);
    field("metrics", loss.metrics);
  }
};

namespace detail {
/// Throws unless the sum and the count are scalars, and all metrics are defined.
BLOCKGRAPH_API void require_well_formed(const Loss& loss);
}  // namespace detail

}  // namespace blockgraph
