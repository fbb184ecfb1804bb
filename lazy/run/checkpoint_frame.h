#pragma once

#include <mutex>
#include <unordered_map>

#include "blockgraph/lazy/run/checkpoint.h"
#include "blockgraph/lazy/run/sandbox.h"
#include "blockgraph/lazy/run/saved_tensors.h"
#include "blockgraph/lazy/trace/outside_state.h"

namespace blockgraph::detail {

struct Checkpointing::Layout {
  std::shared_ptr<const GraphData> graph;
  std::vector<NodeId> nodes;
  std::vector<BlockCall> regions;
};

/// Where each random node of one run began.
using DrawStarts = std::unordered_map<NodeId, at::Generator>;

/// One run of one region: its inputs, and what backward will want of it.
class CheckpointFrame : public std::enable_shared_from_this<CheckpointFrame> {
 public:
  /// A tensor that the frame recomputes when it is taken. Once the last claim on a frame is gone,
  /// so are its inputs.
  class Claim {
   public:
    at::Tensor take();

   private:
    friend class CheckpointFrame;
    std::shared_ptr<CheckpointFrame> frame_;
    /// Either a value and the layout of the tensor over its memory,
    ValueId value_ = kNoValue;
    at::Tensor layout_;
    /// or one of the tensors that only a node's insides know.
    NodeId node_{};
    size_t ordinal_ = 0;
    at::Tensor recomputed_;
  };
  using ClaimPtr = std::shared_ptr<Claim>;

  CheckpointFrame(std::shared_ptr<const Checkpointing::Layout> layout, const BlockCall& region,
                  std::shared_ptr<const DrawStarts> draws, Checkpointing::Recompute runner);

  const BlockCall& region() const { return region_; }
  bool has(NodeId node) const;

  // These are for forward, in which `close` comes last.
  ClaimPtr claim_value(ValueId value, const at::Tensor& over_its_memory);
  ClaimPtr claim_inner(NodeId node, size_t ordinal, const at::Tensor& tensor);
  /// Keeps a tensor that `reader` is about to read, or else the `claim` of an outer frame on it.
  void keep_input(NodeId reader, ValueId value, const at::Tensor& tensor, ClaimPtr claim);
  bool needs_input(ValueId value) const;
  void close();

 private:
  struct Input {
    at::Tensor tensor;
    ClaimPtr claim;
    GradFlags flags;
    VersionCheck version;
  };

  ClaimPtr add_claim(const at::Tensor& like);
  at::Tensor fetch_input(ValueId value) const;
  void recompute();

  std::shared_ptr<const Checkpointing::Layout> layout_;
  const GraphData& graph_;
  BlockCall region_;
  std::shared_ptr<const DrawStarts> draws_;
  Checkpointing::Recompute runner_;
  std::unordered_map<ValueId, Input> inputs_;
  /// Of the inputs that are written to, by their storage's number.
  std::unordered_map<uint32_t, at::Storage> copies_;
  std::vector<std::weak_ptr<Claim>> claims_;
  std::vector<ValueId> claimed_values_;
  KernelSettings settings_;
  std::optional<Plan> plan_;
  std::mutex mutex_;
};

}  // namespace blockgraph::detail
