#pragma once

#include "blockgraph/blocks/micro_batches.h"

namespace blockgraph::detail {

/// Looks for the ops that make a pipeline's result differ from that of the whole batch.
class SplitChecks {
 public:
  /// Throws if a split that nobody chose cuts a sequence. Warns, once for each kind, of an op that
  /// mixes samples, and of a mean that micro-batches would weigh wrongly.
  void run(const BatchSplit& split, const PipelineStep& step);

 private:
  std::weak_ptr<const StagedGraph> checked_;
  bool warned_of_mixing_ = false, warned_of_mean_ = false;
};

}  // namespace blockgraph::detail
