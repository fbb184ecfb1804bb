#pragma once

#include <iosfwd>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "blockgraph/lazy/graph/tensor_type.h"

namespace blockgraph {

/// The figures of a block together with all blocks below it. A shared parameter counts once, and
/// parameters are counted in elements.
struct Totals {
  int64_t parameters = 0;
  int64_t trainable = 0;
  int64_t frozen = 0;
  /// The number of parameters that no op reads, trainable or frozen.
  int64_t unused = 0;
  /// The multiply-adds of convolutions, matrix products, attention and recurrent layers.
  int64_t multiply_adds = 0;
  /// The size of all results of ops that are not views, as if none were freed.
  int64_t activation_bytes = 0;
  int64_t ops = 0;
  int64_t guessed_ops = 0;
  /// The number of ops that come from code without debug info.
  int64_t ops_without_line = 0;
};

struct SummaryRow : Totals {
  std::string path;
  std::string class_name;
  int depth = 0;
  int calls = 0;
  /// The activations that cross the block's border in its first call.
  std::vector<TensorType> inputs, outputs;
  /// The stages of the block's ops, in ascending order. It is empty if no stage is set.
  std::vector<int> stages;
  int64_t checkpointed_ops = 0;
  /// The precision that the block sets or inherits.
  std::optional<at::ScalarType> precision;
};

struct Summary : Totals {
  /// The rows in the order of the tree, the root first. A region follows the block that it is in.
  std::vector<SummaryRow> rows;
  /// The paths of the parameters that no op reads.
  std::vector<std::string> unused_parameters;
  /// The most memory that tensors take during a forward and backward with the present
  /// checkpointing: the model, the inputs, activations and gradients, but no optimizer's state. It
  /// is 0 if no result needs a gradient.
  int64_t peak_training_bytes = 0;
  /// The ops that may take much time and whose multiply-adds are not known, each with its count.
  std::map<std::string, int64_t> uncounted_ops;
  /// The most memory that the model, the inputs and activations take during a forward. It is 0 if a
  /// result needs a gradient.
  int64_t peak_inference_bytes = 0;
  /// For a trace with named dimensions: sentences that give their ranges, the point that the
  /// figures are for, and how far the expressions are confirmed.
  // NOLINTNEXTLINE(readability-redundant-member-init): -Wextra wants a default.
  std::vector<std::string> notes = {};
};

BLOCKGRAPH_API std::ostream& operator<<(std::ostream& stream, const Summary& summary);

}  // namespace blockgraph
