#pragma once

#include "blockgraph/lazy/graph/arguments.h"
#include "blockgraph/lazy/graph/graph_data.h"

namespace blockgraph::detail {

class Recorder;

/// Lets a trace without values go on past an op whose sizes depend on them, such as nonzero or
/// indexing with a mask, by assuming how many elements it finds. Tracing at many such counts shows
/// whether forward only passes them on.
class AssumedCounts {
 public:
  /// Asks for as many elements as there can be.
  static constexpr int64_t kMost = std::numeric_limits<int64_t>::max();

  /// `wanted` has a value for each count in turn. One that is missing is `kMost`, and one that
  /// cannot be is replaced by one that can.
  explicit AssumedCounts(std::vector<int64_t> wanted) : wanted_(std::move(wanted)) {}

  /// If `op` is one of those, and the values that decide its sizes are lacking, this replaces its
  /// arguments on `stack` by lazy results and returns true. `lengths` then gets the contents of the
  /// last result, if those follow from the assumption.
  bool run(Recorder& recorder, const c10::OperatorHandle& op, Stack& stack, at::Tensor& lengths);

  /// Returns the counts that were assumed. Each is a size of the op that first needed it.
  const std::vector<int64_t>& taken() const { return taken_; }

 private:
  /// A mask whose count has been assumed. All masks that are made from it follow that count.
  struct Mask {
    ValueId value;
    /// How many writes its memory had had.
    size_t writes;
    int64_t count;
  };

  int64_t choose(int64_t least, int64_t most) const;
  /// Returns the number of true elements in `mask`, if each element counts `repeats` times.
  int64_t count_true(const GraphData& graph, ValueId mask, int64_t repeats = 1);
  void index(Recorder& recorder, const c10::OperatorHandle& op, Stack& stack);
  at::Tensor pack(Stack& stack);

  std::vector<int64_t> wanted_, taken_;
  std::vector<Mask> masks_;
};

}  // namespace blockgraph::detail
