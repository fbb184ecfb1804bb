#pragma once

#include <ATen/core/Generator.h>

#include "blockgraph/lazy/run/plan.h"

// Ops such as dropout take no generator, and all threads share the default one. This header lets
// such an op draw from another generator all the same.
namespace blockgraph::detail {

using Call = c10::function_ref<void()>;

/// A seeded set of generators, one for each device. While it lives, the random ops that this thread
/// runs through `draw` use it in place of the default generators.
class RandomStream {
 public:
  explicit RandomStream(uint64_t seed);
  RandomStream(const RandomStream&) = delete;
  RandomStream& operator=(const RandomStream&) = delete;
  ~RandomStream();

  static bool is_in_force();

  /// Whether any op has taken a number from it.
  bool has_drawn() const;

  /// Returns this stream's generator for the device of `usual`.
  at::Generator instead_of(const at::Generator& usual);

 private:
  uint64_t seed_;
  std::vector<at::Generator> generators_;
  RandomStream* outer_;
};

/// Copies of the generators, each taken at its first use. Nodes that draw from them get the numbers
/// that eager would, and leave the generators as they were.
class PrivateDraws {
 public:
  /// A generator that is listed in `start` begins in the state that it has there.
  explicit PrivateDraws(const GeneratorCopies& start = {});

  at::Generator instead_of(const at::Generator& usual);
  /// Returns an `Around` for a plan of `graph`, which makes random nodes draw from the copies and
  /// passes every node on to `outer`. This object must outlive the result.
  Around around(const GraphData& graph, Around outer = {});
  /// Sets each real generator to the state that its copy has reached.
  void commit() const;

 private:
  GeneratorCopies copies_;
};

/// Calls `call`, which runs a random node. The node draws from the stream or the private copy that
/// is in force, and otherwise from its `usual` generator.
void draw(const at::Generator& usual, const NodeData& node, Call call);
/// Calls `call`, which runs a random node, such that the node draws from `other` and advances it.
void draw_from(const at::Generator& other, const NodeData& node, Call call);

/// Calls `run`, which calls `draw` once. Returns a generator from which the node gets the same
/// numbers again, whatever other threads draw meanwhile.
at::Generator record_draws(const at::Generator& usual, const NodeData& node, Call run);

/// Is called by the upper dispatch key's fallback. Inside `draw_from`, it sets the op's generator
/// argument on `stack`, if the op has one, and returns true.
bool substitute_generator(const c10::OperatorHandle& op, torch::jit::Stack& stack);

}  // namespace blockgraph::detail
