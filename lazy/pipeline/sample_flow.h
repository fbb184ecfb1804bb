#pragma once

#include "blockgraph/lazy/graph/batch_axes.h"

// Finds the ops for which a part of a batch does not give a part of the batch's result.
namespace blockgraph::detail {

/// How one of a graph's inputs holds the samples.
struct InputSamples {
  enum class Kind : uint8_t {
    /// It is the same for every part of the batch.
    kNone,
    /// It has one entry for each sample, along the dimension `index`.
    kAlong,
    /// It belongs to the sample `index`, as the boxes of one image do.
    kItem,
    /// It has any number of rows that belong to the samples.
    kRows
  };
  Kind kind = Kind::kNone;
  int64_t index = 0;
};

struct SampleFlow {
  /// A sum over the samples that goes into a result. A mean is a sum that has been divided.
  struct Sum {
    NodeId node;
    /// The product of the numbers that it is multiplied by on the way.
    double scale = 1;
    /// The number of elements that were summed, or 0 if that does not follow the samples.
    int64_t elements = 0;
    /// Whether it is divided by that number, or by the number of samples.
    bool is_divided = false;
    /// Whether it is a mean beyond doubt, and none of its factors equals that number by chance.
    bool is_mean = false;
    /// Whether forward had read a value before one of those factors, which may follow from it.
    bool follows_read = false;
  };
  /// A mean whose number of terms need not follow the number of samples.
  struct Mean {
    NodeId node;
    /// The number of terms, of which a loss with `ignore_index` may leave some out.
    int64_t terms = 0;
    /// What that number has to be proportional to, in every part of the batch.
    int64_t measure = 0;
  };

  /// The first recurrent or attention op that takes the samples for the steps of a sequence.
  std::optional<NodeId> sequence;
  /// The first op that makes one sample's values depend on another's. Norms do not count.
  std::optional<NodeId> mixing;
  /// The first mean that weighs the samples, as by dividing by a sum over them.
  std::optional<NodeId> weighted_mean;
  std::vector<Sum> sums;
  std::vector<Mean> means;
};

/// Follows `samples` from the inputs to `results`. The sums, and the means of either kind, are
/// those behind the results in `averaged`, which are taken to be means over the samples.
SampleFlow follow_samples(const GraphData& graph, std::span<const InputSamples> inputs,
                          int64_t samples, std::span<const ValueId> results,
                          std::span<const ValueId> averaged);

/// For a mean loss with `ignore_index`: returns how many targets count, as a tensor on their
/// device. For any other op it returns an undefined tensor. `inputs` are those of the node.
at::Tensor count_targets(const NodeData& node, std::span<const at::Tensor> inputs);

}  // namespace blockgraph::detail
