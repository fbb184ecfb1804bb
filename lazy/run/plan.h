#pragma once

#include <functional>

#include "blockgraph/lazy/graph/graph_data.h"
#include "blockgraph/scope/error.h"

namespace blockgraph::detail {

/// Is thrown when a value that forward read, or a size that depends on values, is not what it was
/// when traced.
class GuardMiss : public Error {
 public:
  GuardMiss(std::string message, std::string where)
      : Error(std::move(message)), place(std::move(where)) {}

  /// The block and the line of the read.
  std::string place;
};

inline constexpr std::string_view kTraceAgain =
    "Trace again, or call net(...), which runs forward on every call.";

/// Runs a node, and returns a tensor for each of its outputs.
using RunNode = c10::function_ref<std::span<const at::Tensor>()>;
/// Wraps each node of a run. It gets the node, a tensor for each of its inputs, and a function that
/// runs the node, which it must call exactly once.
using Around = std::function<void(NodeId, std::span<const at::Tensor>, RunNode)>;

/// Returns what an op is passed for `argument`. `next_tensor` is called once for each of the
/// argument's values, and must give an undefined tensor for kNoValue.
template <class NextTensor>
c10::IValue argument_value(const Argument& argument, NextTensor next_tensor) {
  if (argument.kind == Argument::Kind::kConstant) return argument.constant;
  if (argument.kind == Argument::Kind::kTensor) return next_tensor();
  if (argument.kind == Argument::Kind::kTensorList) {
    c10::List<at::Tensor> list;
    for (size_t i = 0; i < argument.values.size(); ++i) list.push_back(next_tensor());
    return list;
  }
  c10::List<std::optional<at::Tensor>> list;
  for (const ValueId value : argument.values) {
    at::Tensor tensor = next_tensor();
    list.push_back(value == kNoValue ? std::nullopt : std::optional(std::move(tensor)));
  }
  return list;
}

/// Returns a copy of `tensor` with these strides, through which gradients flow back to `tensor`.
at::Tensor with_strides(const at::Tensor& tensor, at::IntArrayRef strides);

/// Some nodes of a graph, ready to run from any number of threads. The graph must outlive it.
class Plan {
 public:
  Plan(const GraphData& graph, std::span<const NodeId> nodes, std::span<const ValueId> outputs);
  /// Plans all nodes and outputs of `graph`.
  explicit Plan(const GraphData& graph);

  /// The values that the nodes read, or that are outputs, and that none of the nodes makes.
  const std::vector<ValueId>& sources() const { return sources_; }
  /// Whether a node writes to the memory of the source at this position.
  bool writes(size_t source) const { return written_[source]; }

  /// Runs the nodes on a tensor for each of `sources()`, and returns the outputs. Each tensor is
  /// dropped after its last use. A node runs in the caller's grad and autocast modes, unless
  /// forward had switched them for it.
  std::vector<at::Tensor> run(std::vector<at::Tensor> sources, const Around& around = {}) const;

 private:
  static constexpr uint32_t kNoSlot = std::numeric_limits<uint32_t>::max();

  struct Read {
    uint32_t slot;
    bool last = false;
  };
  class Run;

  const GraphData* graph_;
  std::vector<NodeId> nodes_;
  std::vector<ValueId> sources_;
  std::vector<bool> written_;
  /// The slot of each tensor argument of each node, in order, and whether that is its last use.
  std::vector<Read> reads_;
  /// The slot of each result of each node, in order, or kNoSlot for one that nothing reads.
  std::vector<uint32_t> results_;
  std::vector<uint32_t> source_slots_, output_slots_;
  uint32_t slot_count_ = 0;
};

}  // namespace blockgraph::detail
