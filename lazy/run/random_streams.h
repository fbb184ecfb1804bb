#pragma once

#include <ATen/core/Generator.h>

#include "blockgraph/lazy/run/plan.h"

// dropout takes no generator, and all threads share the default one. These let an op draw from
// another all the same.
namespace blockgraph::detail {

using Call = c10::function_ref<void()>;

/// While one lives, the ops that this thread replays or watches draw from it and not from the
/// default generators.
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
  /// The generators in `start` begin where their copies there are.
  explicit PrivateDraws(const GeneratorCopies& start = {});

  at::Generator instead_of(const at::Generator& usual);
  /// For a plan of `graph`, inside `outer`. This must outlive the result.
  Around around(const GraphData& graph, Around outer = {});
  /// Moves the generators on to where their copies are.
  void commit() const;

 private:
  GeneratorCopies copies_;
};

/// Makes the `call` of a random node, on the generator that is in force in place of its `usual`
/// one.
void draw(const at::Generator& usual, const NodeData& node, Call call);
/// Makes the `call` of a random node on `other`, which it advances.
void draw_from(const at::Generator& other, const NodeData& node, Call call);

/// Calls `run`, which calls `draw` once. Returns a generator from which the node gets the same
/// numbers again, whatever other threads draw meanwhile.
at::Generator record_draws(const at::Generator& usual, const NodeData& node, Call run);

/// For the upper dispatch key's fallback: if this thread's op is to draw from another generator,
/// puts that among the arguments on `stack` and returns true.
bool substitute_generator(const c10::OperatorHandle& op, torch::jit::Stack& stack);

}  // namespace blockgraph::detail
