#pragma once

#include "blockgraph/lazy/checkpoint/checkpoint.h"
#include "blockgraph/lazy/pipeline/cut.h"

namespace blockgraph::detail {

/// A cut graph with a plan for each stage.
class StagedGraph {
 public:
  struct Stage {
    /// Its outputs are the values of `outgoing`, and then those of `results`.
    Plan plan;
    Checkpointing checkpointing;
    /// Positions among the cut's transfers.
    std::vector<size_t> incoming, outgoing;
    /// Positions among the graph's outputs.
    std::vector<size_t> results;
    /// What a timing waits for: the first that its ops use other than the CPU, else that.
    at::Device device;
  };

  /// `devices` is empty, or has one for each stage. Each of the `deliveries` becomes one more
  /// output.
  StagedGraph(const Graph& graph, std::span<const at::Device> devices,
              std::span<const Delivery> deliveries = {});

  /// The graph as it was given, without devices and deliveries.
  const Graph& traced() const { return traced_; }
  const GraphData& graph() const { return *graph_; }
  const Cut& cut() const { return cut_; }
  const std::vector<Stage>& stages() const { return stages_; }
  /// Equal in two processes if they run the same ops in the same stages, whatever their devices.
  uint64_t digest() const { return digest_; }
  bool is_random() const { return random_; }

  /// What a transfer's backward carries: a type for each of its values that may have a gradient.
  std::vector<std::optional<TensorType>> types_of(const Transfer& transfer, bool backward) const;

 private:
  Graph traced_;
  Cut cut_;
  std::shared_ptr<const GraphData> graph_;
  std::vector<Stage> stages_;
  uint64_t digest_ = 0;
  bool random_ = false;
};

}  // namespace blockgraph::detail
