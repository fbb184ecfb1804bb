#pragma once

#include <iosfwd>
#include <map>

#include "blockgraph/lazy/passes/editor.h"

// Each pass keeps results, writes and random draws bit for bit, and gradients up to the order of a
// sum. What an observer vetoes, or what fails validation, is left as it was.
namespace blockgraph {

/// What one run of a pass changed.
struct PassReport {
  std::string pass;
  /// The number of nodes that the pass removed or rewrote, by op.
  std::map<std::string, int64_t> changes;
  /// The number of rewrites that the pass took back, because an observer or validation refused
  /// them.
  int64_t reverted = 0;

  int64_t total() const {
    int64_t sum = 0;
    for (const auto& [op, count] : changes) sum += count;
    return sum;
  }
};
BLOCKGRAPH_API std::ostream& operator<<(std::ostream& stream, const PassReport& report);

/// Removes the nodes whose results nothing needs. Writes, random draws and guards stay.
BLOCKGRAPH_API PassReport eliminate_dead_code(GraphEditor& editor);
/// Merges nodes that compute the same op from the same arguments.
BLOCKGRAPH_API PassReport eliminate_common_subexpressions(GraphEditor& editor);
/// Computes what follows from shapes and literals alone, up to 64 MiB a tensor. Tensors that the
/// model holds are not constants.
BLOCKGRAPH_API PassReport fold_constants(GraphEditor& editor);
/// Lets an elementwise op write to an operand of its own type that nothing needs afterwards: never
/// an input, a constant, an output, a view of something live, or what backward reads. An update
/// such as `state.copy_(state * 0.9 + x)` is done in `state` itself.
BLOCKGRAPH_API PassReport rewrite_in_place(GraphEditor& editor);

}  // namespace blockgraph
