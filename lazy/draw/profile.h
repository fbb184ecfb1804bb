#pragma once

#include <filesystem>
#include <iosfwd>
#include <vector>

#include "blockgraph/lazy/graph/graph.h"

namespace blockgraph {

/// The forward time of each node of one graph, as `Traced::profile` measures it. It holds for any
/// trace with the same ops, attributes, shapes and dtypes.
class BLOCKGRAPH_API Profile {
 public:
  /// Makes a profile from timings of your own, one for each node in program order.
  /// `kernels` is empty, or says for each node what ran.
  Profile(Graph graph, std::vector<double> seconds, std::vector<std::string> kernels = {});
  /// Reads a file that `save` wrote. Throws if it holds the profile of another graph.
  static Profile load(const Graph& graph, const std::filesystem::path& file);

  const Graph& graph() const { return graph_; }
  /// Returns the time of one node. Throws for an id that is out of range.
  double seconds(NodeId node) const;
  /// Returns the time of all calls of the block at this path, including the blocks that it calls,
  /// or by default that of the whole graph. Throws if no op ran in that block.
  double seconds(std::string_view block = {}) const;

  /// For the profile of an optimized model, returns the kernel that ran for a node, as in "linear"
  /// or "fused into convolution", or "libtorch, since" and the reason. For any other it is empty.
  std::string_view kernel(NodeId node) const;

  /// Writes a Chrome trace, which Perfetto opens: the ops in sequence, below their blocks.
  void save(const std::filesystem::path& file) const;

 private:
  Graph graph_;
  std::vector<double> seconds_;
  std::vector<std::string> kernels_;
};

/// Writes the blocks and the kinds of op that take longest, and the kernels if it knows them.
BLOCKGRAPH_API std::ostream& operator<<(std::ostream& stream, const Profile& profile);

}  // namespace blockgraph
