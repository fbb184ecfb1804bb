#pragma once

#include <filesystem>
#include <iosfwd>
#include <vector>

#include "blockgraph/lazy/graph/graph.h"

namespace blockgraph {

/// The seconds that the parts of a training step take.
struct StepTimes {
  double forward = 0, backward = 0, recomputation = 0;

  double total() const { return forward + backward + recomputation; }
  StepTimes& operator+=(const StepTimes& more) {
    forward += more.forward;
    backward += more.backward;
    recomputation += more.recomputation;
    return *this;
  }
};

/// The time of each node of one graph: that of forward as `Traced::profile` measures it, or that of
/// a whole step from `profile_step`. It holds for any
/// trace with the same ops, attributes, shapes and dtypes.
class BLOCKGRAPH_API Profile {
 public:
  /// Makes a profile from timings of your own, one for each node in program order.
  /// `kernels` is empty, or says for each node what ran.
  Profile(Graph graph, std::vector<double> seconds, std::vector<std::string> kernels = {});
  /// Makes the profile of a training step, in which a node's time is the total of its parts.
  static Profile of_step(Graph graph, std::vector<StepTimes> times);
  /// Reads a file that `save` wrote. Throws if it holds the profile of another graph.
  static Profile load(const Graph& graph, const std::filesystem::path& file);

  const Graph& graph() const { return graph_; }
  /// Returns the time of one node. Throws for an id that is out of range.
  double seconds(NodeId node) const;
  /// Returns the time of all calls of the block at this path, including the blocks that it calls,
  /// or by default that of the whole graph. Throws if no op ran in that block.
  double seconds(std::string_view block = {}) const;

  /// Whether the times include backward.
  bool is_of_step() const { return !parts_.empty(); }
  /// Returns how a node's time divides. Unless this is the profile of a step, all of it is forward.
  StepTimes times(NodeId node) const;
  /// Returns how the time of a block divides, or by default that of the whole graph.
  StepTimes times(std::string_view block = {}) const;

  /// For the profile of an optimized model, returns the kernel that ran for a node, as in "linear"
  /// or "fused into convolution", or "libtorch, since" and the reason. For any other it is empty.
  std::string_view kernel(NodeId node) const;

  /// Writes a Chrome trace, which Perfetto opens: the ops in sequence, below their blocks, and then
  /// their backward in reverse.
  void save(const std::filesystem::path& file) const;

 private:
  Graph graph_;
  std::vector<double> seconds_;
  std::vector<std::string> kernels_;
  std::vector<StepTimes> parts_;
};

/// Writes the blocks and the kinds of op that take longest, and the kernels if it knows them.
BLOCKGRAPH_API std::ostream& operator<<(std::ostream& stream, const Profile& profile);

}  // namespace blockgraph
