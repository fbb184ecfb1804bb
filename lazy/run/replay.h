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

  /// Throws GuardMiss with nothing changed if a value that forward read is different now.
  std::vector<at::Tensor> operator()(std::span<const at::Tensor> inputs,
                                     const Around& around = {}) const;
  /// That check alone, of the guards that can be checked ahead.
  void check_guards(std::span<const at::Tensor> inputs) const;
  bool checks_ahead() const { return checks_.has_value(); }
  /// Runs the graph and leaves the model, the inputs and the generators as they were.
  void rehearse(std::span<const at::Tensor> inputs, const Around& around) const;

 private:
  std::vector<at::Tensor> gather(const Plan& plan, std::span<const at::Tensor> inputs) const;

  const GraphData& graph_;
  Plan plan_;
  /// For each value, its position among the inputs.
  std::vector<int> input_positions_;
  /// Computes the guards that can be checked ahead.
  std::optional<Plan> checks_;
  /// What a miss of an assumed guard has to undo: the sources written, and any draws, before it.
  std::vector<size_t> undo_sources_;
  std::vector<at::Generator> undo_generators_;
};

}  // namespace blockgraph::detail
