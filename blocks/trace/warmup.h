#pragma once

#include "blockgraph/blocks/trace/trace.h"

namespace blockgraph::detail {

/// What one lazy call left in the model, such as a table that forward makes when it first needs it.
/// The model has it only while a `Warm` lives.
class Warmup {
 public:
  /// `trace` must have kept its changes.
  explicit Warmup(std::shared_ptr<const Trace> trace);

  MemberChanges& changes() const { return *changes_; }

  /// Returns `graph`, which was traced after this call, with the contents that this call wrote into
  /// tensors which `graph` only reads. Throws if `graph` reads something of this call's that
  /// follows from its arguments or from random numbers.
  Graph with_contents(const Graph& graph) const;

 private:
  std::shared_ptr<const Trace> trace_;
  std::shared_ptr<MemberChanges> changes_;
  /// The call's graph, in which no op reads a tensor only for its type.
  std::shared_ptr<const GraphData> first_;
  /// The contents that the call gave some of those values. Each is computed when first needed.
  std::shared_ptr<std::map<ValueId, at::Tensor>> contents_ =
      std::make_shared<std::map<ValueId, at::Tensor>>();
};

/// Gives the model's members what some calls left in them, for as long as it lives. The caller must
/// have the model to itself.
class Warm {
 public:
  explicit Warm(std::span<const Warmup> warmups);
  Warm(const Warm&) = delete;
  Warm& operator=(const Warm&) = delete;
  ~Warm() { undo(); }

 private:
  void undo();

  std::vector<const Warmup*> made_;
};

/// Whether forward kept tensors, and all of them follow neither from its arguments' values nor from
/// random numbers.
bool keeps_only_tables(const Recording& recording);

}  // namespace blockgraph::detail
