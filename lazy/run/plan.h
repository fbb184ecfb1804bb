#pragma once

#include <functional>

#include "blockgraph/lazy/graph/graph_data.h"
#include "blockgraph/scope/error.h"

namespace blockgraph::detail {

/// A guard got another answer than at trace time.
class GuardMiss : public Error {
 public:
  using Error::Error;
};

/// Runs a node, and returns a tensor for each of its outputs.
using RunNode = c10::function_ref<std::span<const at::Tensor>()>;
/// Gets each node with a tensor for each of its inputs, and has to run it once.
using Around = std::function<void(NodeId, std::span<const at::Tensor>, RunNode)>;

/// Some nodes of a graph, ready to run from any number of threads. The graph must outlive it.
class Plan {
 public:
  Plan(const GraphData& graph, std::span<const NodeId> nodes, std::span<const ValueId> outputs);
  /// The whole graph.
  explicit Plan(const GraphData& graph);

  /// The values that the nodes read, or that are outputs, and that none of the nodes makes.
  const std::vector<ValueId>& sources() const { return sources_; }
  /// Whether a node writes to the memory of the source at this position.
  bool writes(size_t source) const { return written_[source]; }

  /// Takes a tensor for each source, and drops every tensor after its last use. A node that ran in
  /// the modes around its trace runs in the thread's.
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
  /// The tensor arguments of all the nodes, in order; likewise their results.
  std::vector<Read> reads_;
  /// kNoSlot for a result that nothing reads.
  std::vector<uint32_t> results_;
  std::vector<uint32_t> source_slots_, output_slots_;
  uint32_t slot_count_ = 0;
};

}  // namespace blockgraph::detail
