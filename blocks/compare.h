#pragma once

#include <filesystem>
#include <iosfwd>
#include <map>

#include "blockgraph/blocks/net.h"

namespace blockgraph {

struct CompareOptions {
  /// The largest difference that counts as rounding. A difference is the largest of |a - b| over a
  /// tensor, divided by the largest |b|.
  double tolerance = 1e-5;
  /// For a block of the first net, the path of its counterpart in the second, where the two differ.
  /// The blocks below it follow, so {"h", "model.layers"} also pairs "h.0" with "model.layers.0".
  // NOLINTNEXTLINE(readability-redundant-member-init): -Wextra wants a default.
  std::map<std::string, std::string> paths = {};
};

/// One call of a block of the first net, beside the same call of its counterpart.
struct BlockComparison {
  std::string path, class_name;
  /// The number of earlier calls of this block.
  int call_number = 0;
  /// The position among the rows of the call around this one. The root has none.
  std::optional<size_t> caller;
  /// The difference of the activations that enter the call, and of those that leave it. Each is
  /// infinite if no shapes agree, and empty if there is no counterpart or no such tensor.
  std::optional<double> input, output;
  /// What else differs, as in "eps is 0.001 against 1e-05" or "weight is transposed".
  std::vector<std::string> notes;
};

struct Comparison {
  double tolerance = 0;
  /// The calls in the order in which they begin, the root's first.
  std::vector<BlockComparison> rows;
  /// The position of the first call to end whose output is past the tolerance, if there is one.
  std::optional<size_t> first;
  /// The position of the call in whose own code that difference arises. That is `first`, unless its
  /// input differs already. Then it is the nearest call around it whose input agrees.
  std::optional<size_t> origin;
  /// The blocks of the second net that ran, and that no call of the first is paired with.
  std::vector<std::string> unpaired;

  /// Whether the output of every paired call is within the tolerance.
  bool agrees() const { return !first; }
};

namespace detail {

/// A net, its trace, and the tensors among the arguments.
struct ComparedNet {
  Block root;
  Graph graph;
  std::vector<at::Tensor> inputs;
};

BLOCKGRAPH_API Comparison compare_nets(const ComparedNet& a, const ComparedNet& b,
                                       const CompareOptions& options);

}  // namespace detail

/// Runs two nets on the same arguments and with the same random numbers, and compares what goes
/// into and comes out of each block. It traces both, and leaves them as a trace does.
template <class A, class B, class... Args>
Comparison compare(const Net<A>& a, const Net<B>& b, const CompareOptions& options,
                   const Args&... args) {
  const at::NoGradGuard no_grad;
  std::tuple<detail::Held<const Args&>...> held(detail::hold<const Args&>(args)...);
  const std::vector<at::Tensor> inputs = detail::leaves_of(held).tensors;
  const auto traced_a = a.trace(args...);
  const auto traced_b = b.trace(args...);
  return detail::compare_nets({a, traced_a.graph(), inputs}, {b, traced_b.graph(), inputs},
                              options);
}

/// Compares two nets with the default options.
template <class A, class B, class... Args>
Comparison compare(const Net<A>& a, const Net<B>& b, const Args&... args) {
  return compare(a, b, CompareOptions(), args...);
}

/// Writes a table with a row for each call, and a sentence on where the first difference arises.
BLOCKGRAPH_API std::ostream& operator<<(std::ostream& stream, const Comparison& comparison);

/// Draws the calls as a tree, coloured by whether they agree, as .svg, .png, .pdf or .dot. In a
/// large model, only the calls around the first difference are opened.
BLOCKGRAPH_API void draw(const Comparison& comparison, const std::filesystem::path& file);

}  // namespace blockgraph
