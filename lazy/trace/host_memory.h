#pragma once

#include <unordered_map>

#include "blockgraph/lazy/graph/arguments.h"
#include "blockgraph/lazy/graph/effects.h"
#include "blockgraph/lazy/graph/graph_data.h"

namespace blockgraph::detail {

class Recorder;

/// Follows the memory that C++ code can change without an op: what from_blob borrowed, and new
/// `empty` and `zeros` tensors, which torch::tensor and accessors fill through a pointer. Each
/// change becomes a copy from a constant, just before the next op that reads the memory.
class HostMemory {
 public:
  /// The largest tensor of two or more dimensions that can be filled through a pointer.
  static constexpr size_t kMaxBytes = size_t{16} << 20;

  /// `result`, or if `op` is such a factory a lazy tensor like it over pages that cost nothing
  /// until they are touched. It will be `value`.
  at::Tensor back(const c10::OperatorHandle& op, const at::Tensor& result, ValueId value);
  /// If `original` does not own its memory, follows it and returns a copy.
  at::Tensor borrow(const at::Tensor& original, ValueId value);
  /// Whether pointers into the memory of `value` lead to its present contents.
  bool is_open(const GraphData& graph, ValueId value);
  /// Has pointers into `storage`, which is that of `value`, lead to these `contents` from now on.
  void open(const GraphData& graph, ValueId value, const at::Storage& storage,
            const at::Storage& contents);
  bool was_written_by_an_op(ValueId value) const;

  /// Records what was written to the memory of `value` since it was last read. `lazy`, if given,
  /// stands for `value`, and afterwards for what it has become.
  void catch_up(Recorder& recorder, ValueId value, const at::Tensor& lazy = {});
  /// Catches up on what an op read, and closes to pointers what it wrote.
  void before_node(Recorder& recorder, const c10::OperatorHandle& op, const Stack& arguments,
                   const Stack& results, const Effects& effects);

 private:
  /// The largest tensor whose pointers are still watched after an op has overwritten all of it.
  static constexpr size_t kMaxFollowedBytes = size_t{256} << 10;

  struct Watched {
    /// The value that covers the memory.
    ValueId value = kNoValue;
    const std::byte* data = nullptr;
    size_t bytes = 0;
    /// The contents as they were last seen. It is undefined if they were all zeros.
    at::Tensor seen;
    /// From `empty`, so zeros here may have been written and are not there in a replay.
    bool uninitialised = false;
    bool borrowed = false;
    /// An op has written to it, so the memory no longer has the tensor's values.
    bool closed = false;
  };

  /// Whether the memory now has what the op wrote.
  bool follow_overwrite(Recorder& recorder, const c10::OperatorHandle& op, const Stack& arguments);
  Watched* find(const GraphData& graph, ValueId value);

  /// The watched buffers, by the first value in each.
  std::unordered_map<ValueId, Watched> watched_;
};

}  // namespace blockgraph::detail
