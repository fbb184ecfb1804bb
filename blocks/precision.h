#pragma once

#include <iosfwd>
#include <string>
#include <vector>

#include "blockgraph/blocks/block.h"
#include "blockgraph/blocks/leaves.h"
#include "blockgraph/lazy/graph/graph.h"

namespace blockgraph {

/// What `precision_to_fit` chose.
struct PrecisionReport {
  at::ScalarType dtype = at::kFloat;
  /// The paths of the blocks whose products stay in float32.
  std::vector<std::string> blocks;
  /// The norm of the difference from the float32 result over that result's norm, for the worst
  /// result.
  double error = 0;
  /// The share of the multiply-adds that lie in blocks with the smaller dtype.
  double lowered = 0;
};

BLOCKGRAPH_API std::ostream& operator<<(std::ostream& stream, const PrecisionReport& report);

namespace detail {

/// Implements `precision_to_fit`. `trace` records the sample call, and `run` makes it.
BLOCKGRAPH_API PrecisionReport fit_precision(const Block& root, at::ScalarType dtype,
                                             double max_error, c10::function_ref<Graph()> trace,
                                             c10::function_ref<std::vector<at::Tensor>()> run);

/// Does the same for a `model` that calls the forward of `net`.
template <class Net, class Model, class... Args>
PrecisionReport fit_precision_of(const Net& net, const Model& model, at::ScalarType dtype,
                                 double max_error, const Args&... args) {
  const auto run = [&] {
    auto result = model(args...);
    std::vector<at::Tensor> tensors;
    visit_result(result, [&](at::Tensor& tensor) { tensors.push_back(tensor); });
    return tensors;
  };
  return fit_precision(
      static_cast<const Block&>(net), dtype, max_error,
      [&]() -> Graph { return net.trace(args...).graph(); }, run);
}

}  // namespace detail
}  // namespace blockgraph
