#pragma once

#include "blockgraph/lazy/run/plan.h"

namespace blockgraph::detail {

/// The tensor for one run of a parameter, a buffer or a constant. Throws if it is gone or has no
/// data.
at::Tensor fetch_source(const ValueData& value);

/// Runs a whole graph on its inputs and on the live tensors that it names.
class Replay {
 public:
  explicit Replay(const GraphData& graph);

  /// Checks each guard in its turn. If one misses, undoes what has run and throws GuardMiss.
  std::vector<at::Tensor> operator()(std::span<const at::Tensor> inputs,
                                     const Around& around = {}) const;
  /// Runs the graph and leaves the model, the inputs and the generators as they were. It draws
  /// the numbers that its guards were traced with, or else those that a replay would draw now.
  std::vector<at::Tensor> rehearse(std::span<const at::Tensor> inputs, const Around& around) const;

 private:
  std::vector<at::Tensor> gather(std::span<const at::Tensor> inputs) const;

  const GraphData& graph_;
  Plan plan_;
  /// For each value, its position among the inputs.
  std::vector<int> input_positions_;
  /// What a miss has to undo: the sources that are written, and the draws, up to the last guard.
  std::vector<size_t> undo_sources_;
  std::vector<at::Generator> undo_generators_;
};

}  // namespace blockgraph::detail
