#pragma once

#include <ATen/core/Generator.h>

#include "blockgraph/lazy/graph/graph_data.h"

// dropout takes no generator, and all threads share the default one. These let an op draw from
// another all the same.
namespace blockgraph::detail {

using Call = c10::function_ref<void()>;

/// While one lives, the ops that this thread replays draw from it and not from the default
/// generators.
class RandomStream {
 public:
  explicit RandomStream(uint64_t seed);
  RandomStream(const RandomStream&) = delete;
  RandomStream& operator=(const RandomStream&) = delete;
  ~RandomStream();

  /// Its generator of the kind of `usual`.
  at::Generator instead_of(const at::Generator& usual);

 private:
  uint64_t seed_;
  std::vector<at::Generator> generators_;
  RandomStream* outer_;
};

/// Makes the `call` of a random node, on the generator that is in force for it.
void draw(const GraphData& graph, const NodeData& node, Call call);

/// Runs a random node, and returns a generator from which `repeat_draws` gets the same numbers,
/// whatever other threads draw meanwhile.
at::Generator record_draws(const GraphData& graph, const NodeData& node, Call run);
void repeat_draws(const at::Generator& start, Call run);

/// For the upper dispatch key's fallback: if this thread's op is to draw from another generator,
/// puts that among the arguments on `stack` and returns true.
bool substitute_generator(const c10::OperatorHandle& op, torch::jit::Stack& stack);

}  // namespace blockgraph::detail
