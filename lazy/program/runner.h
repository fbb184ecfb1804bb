#pragma once

#include <mutex>

#include "blockgraph/lazy/checkpoint/checkpoint.h"
#include "blockgraph/lazy/graph/config_use.h"
#include "blockgraph/lazy/run/replay.h"

namespace blockgraph::detail {

/// Replays a graph under the blocks' config as it is at each call.
class Runner {
 public:
  explicit Runner(Graph graph);

  const Graph& graph() const { return graph_; }
  const Replay& replay() const { return replay_; }
  /// The values that no op made and that are no inputs.
  const std::vector<ValueId>& sources() const { return sources_; }

  /// Throws if a tensor that the graph writes to overlaps one that it takes for another.
  void require_apart(std::span<const at::Tensor> inputs) const;
  /// Throws if the graph is refused, if an input has no data, or if an edit needs them apart.
  void check_call(std::span<const at::Tensor> inputs) const;
  /// Does what `check_call` does, and throws if a parameter, a buffer or a constant has no data.
  void require_data(std::span<const at::Tensor> inputs) const;
  /// Does what `require_data` does, and returns `inputs` with the traced strides.
  std::vector<at::Tensor> for_rehearsal(std::span<const at::Tensor> inputs) const;
  /// Runs the graph on inputs that have the traced types.
  std::vector<at::Tensor> operator()(std::span<const at::Tensor> inputs) const;

 private:
  Around start_checkpointing() const;

  Graph graph_;
  const GraphData& data_;
  Replay replay_;
  std::vector<ValueId> sources_, written_sources_;
  /// Whether the trace computed a value that forward read.
  bool has_answers_ = false;
  mutable std::mutex mutex_;
  mutable std::optional<std::pair<ConfigWatch, Checkpointing>> checkpointing_;
};

/// Checks `inputs` against the graph's, and copies those with other strides.
std::vector<at::Tensor> conform_inputs(const GraphData& graph, std::span<const at::Tensor> inputs);

}  // namespace blockgraph::detail
