#pragma once

#include <atomic>

#include "blockgraph/blocks/trace_cache.h"
#include "blockgraph/blocks/tree.h"
#include "blockgraph/lazy/run/runner.h"

namespace blockgraph::detail {

/// Why a trace does not stand for a call.
struct Mismatch {
  /// Whether the call is the traced one in all that the user states, so that tracing it afresh is
  /// no surprise.
  bool incidental = false;
  /// For one that is not: "argument 0 is ..., but was ... when traced".
  std::string cause;
  /// Set if an incidental one is that forward would now find other members in this module.
  std::optional<std::string> changed_module = std::nullopt;
};

/// Throws `mismatch` unless it is incidental, and then returns its `changed_module`.
std::optional<std::string> allow_incidental(const std::optional<Mismatch>& mismatch);

struct TraceOptions : CaptureOptions {
  /// Whether the parameters' grad() count among the members.
  bool watch_gradients = false;
};

/// One traced call, with all that must hold for its graph to stand for another.
class Trace {
 public:
  Trace(const Block& root, const Invocation& call, const TraceOptions& options);
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;

  const Graph& graph() const { return capture_.graph; }
  /// Whether it can stand for another call than the traced one.
  bool is_reusable() const;
  /// What makes the next call likely to need a trace of its own, if anything does.
  std::optional<std::string> why_short_lived() const;
  /// A module of which forward changes more than Tensor members.
  std::optional<std::string> changed_module() const;
  void warn_of_lasting_change() const;

  std::optional<Mismatch> check(const Invocation& call) const;
  /// The parts of that which concern the call's shapes and constants, and the model.
  std::optional<Mismatch> check_arguments(const Leaves& arguments) const;
  std::optional<Mismatch> check_model() const;
  /// For a snapshot of the model, which holds unless forward writes to the model's own tensors.
  void require_written_state() const;
  /// A random draw of a module that was in train mode.
  std::optional<NodeId> draw_in_training() const;
  const Runner& runner() const { return runner_; }
  /// For a call that passed `check`, or that has just been traced. `runner` may be of a rewritten
  /// graph.
  Outcome replay(const Invocation& call, const Runner& runner) const;
  /// From the outputs of the graph, and any more that a rewrite added.
  Outcome outcome_of(std::vector<at::Tensor> outputs) const;

  // For a pipeline, which runs the graph in its own way.
  const Capture& captured() const { return capture_; }
  /// The call's C++ values, with no tensors.
  const Outcome& shape() const { return shape_; }
  size_t result_count() const { return results_; }
  /// Whether the values that forward read are the same for `call`, as far as can be told ahead.
  bool passes_guards(const Invocation& call) const;

 private:
  Capture record(const Invocation& call, const TraceOptions& options);
  std::string path_of(int module) const;
  TensorType expected_type(const at::Tensor& tensor, ValueId value) const;
  std::optional<Mismatch> check_details(const Invocation& call) const;

  const Tree& tree_;
  uint64_t revision_;
  bool any_device_;
  std::type_index types_;
  std::vector<std::string> names_;
  std::vector<Constant> constants_;
  std::vector<std::pair<const BlockData*, bool>> training_;
  size_t results_ = 0;
  Outcome shape_;
  Capture capture_;
  const GraphData& data_;
  Runner runner_;
  /// Whether an op addresses storage directly, so that offsets matter.
  bool uses_offsets_;
  mutable std::atomic<bool> replayed_ = false;
};

}  // namespace blockgraph::detail
