#pragma once

#include "blockgraph/lazy/graph/graph_data.h"

// A lazy run of forward counts as a real call once its graph has run, and each tensor that forward
// has kept somewhere has been filled in place.
namespace blockgraph::detail {

/// A lazy tensor that outlives the forward which made it.
struct Survivor {
  WeakTensor tensor;
  /// The survivor's position among the graph's outputs.
  size_t output = 0;
};

/// Gives the survivor the data of `real`, and its history. Does nothing if it has
/// died or has its data already.
void fill(const Survivor& survivor, const at::Tensor& real);

/// Returns the survivors that follow from literals alone, as a cached mask does.
std::vector<Survivor> made_of_literals(const GraphData& graph, std::span<const Survivor> survivors);

/// Whether `value` is one of the running statistics of a norm.
bool is_statistic(const ValueData& value);

struct CarryOutOptions {
  /// Whether the graph's writes to this tensor of the model are to last. Empty for none.
  std::function<bool(const ValueData&)> writes;
  /// Whether the generators move on.
  bool draws = false;
  /// Whether the survivors get no history.
  bool detached = false;
};

/// Runs as much of the graph as its `inputs`, which stay as they are, and its sources allow, and
/// fills the survivors. A survivor or a written tensor that cannot be computed throws when used.
/// The exception is a norm's statistics, which then all stay as they are.
void carry_out(const GraphData& graph, std::span<const at::Tensor> inputs,
               std::span<const Survivor> survivors, const CarryOutOptions& options);

}  // namespace blockgraph::detail
