#pragma once

#include "blockgraph/lazy/onnx/call.h"

namespace blockgraph::detail::lowering {

/// Knows which parts of a graph are the same in every run of its file, and computes them with
/// libtorch.
class Constants {
 public:
  /// `inputs` are the values that no op makes and that each run is given anew.
  Constants(const SymbolicGraph& graph, std::span<const ValueId> inputs);

  /// Whether what the node reads follows from the contents of those inputs, or from random numbers.
  bool follows_data(NodeId node) const { return causes_[index(node)] == Cause::kData; }
  /// Whether that holds for the contents that `value` has when `reader` runs.
  bool follows_data(ValueId value, NodeId reader) const;
  /// Whether the node follows neither from those nor from a named dimension.
  bool is_constant(NodeId node) const { return causes_[index(node)] == Cause::kNothing; }

  /// Returns the contents that `values` have once the constant node `last` has run. `given` has
  /// tensors to use in place of some of the model's.
  std::vector<at::Tensor> compute(std::span<const ValueId> values, NodeId last,
                                  const std::map<ValueId, at::Tensor>& given = {}) const;

 private:
  /// What a node or a memory depends on. A later one includes the earlier ones.
  enum class Cause : uint8_t { kNothing, kSizes, kData };

  const GraphData& data_;
  std::vector<ValueId> inputs_;
  std::vector<Cause> causes_;
};

/// Returns the tensor of a value that no op makes. Throws if it is gone or has no data.
at::Tensor stored_tensor(const ValueData& value);

/// Returns the model's tensors to which forward writes, but which every call leaves as the first
/// one did, such as a weight that it masks. They are no state, and are stored with these contents.
std::map<ValueId, at::Tensor> find_settled(const SymbolicGraph& graph);

/// Returns the place of the first op at which two graphs of the same sizes bring other constants,
/// or other ops, to bear on their inputs and their state. Rounding does not count.
std::optional<Site> find_other_constants(const GraphData& a, const GraphData& b);

}  // namespace blockgraph::detail::lowering
