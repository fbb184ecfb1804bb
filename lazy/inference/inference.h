#pragma once

#include <map>
#include <mutex>

#include "blockgraph/lazy/inference/engine.h"
#include "blockgraph/lazy/run/replay.h"

namespace blockgraph::detail {

/// Says whether a member of the model holds a tensor.
using IsHeld = c10::function_ref<bool(const at::Tensor&)>;

/// A graph that is optimized for inference, with the buffers that its ops write to. Safe to call
/// from several threads, each of which gets buffers of its own.
class Inference {
 public:
  Inference(const Graph& traced, IsHeld is_held);

  /// Returns the optimized graph as it is before its buffers are planned.
  const Graph& graph() const { return graph_; }
  std::vector<at::Tensor> operator()(std::span<const at::Tensor> inputs) const;

 private:
  struct Placement {
    size_t buffer = 0;
    TensorType type;
  };

  void plan_buffers();
  /// The ids of the thread's current streams on the buffers' devices.
  using Streams = std::vector<c10::StreamId>;
  Streams streams() const;
  std::vector<at::Tensor> take_buffers(const Streams& streams) const;

  Graph graph_;
  /// The graph with its ops turned into out= variants, whose buffers are further inputs.
  GraphData planned_;
  std::vector<std::pair<int64_t, at::Device>> buffers_;
  std::vector<Placement> placements_;
  std::optional<Replay> replay_;
  mutable Engine engine_;
  mutable std::mutex mutex_;
  /// A device may still be using the buffers of a call that has returned, so they stay with its
  /// streams.
  mutable std::multimap<Streams, std::vector<at::Tensor>> idle_;
};

[[noreturn]] void refuse_training(const GraphData& graph, NodeId node);

}  // namespace blockgraph::detail
