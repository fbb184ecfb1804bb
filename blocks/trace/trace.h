#pragma once

#include "blockgraph/blocks/trace/named_dims.h"
#include "blockgraph/blocks/trace/recording.h"
#include "blockgraph/blocks/tree.h"
#include "blockgraph/lazy/program/runner.h"

namespace blockgraph::detail {

/// Why a trace does not stand for a call.
struct Mismatch {
  /// Whether the call is the traced one in all that the user states, so that it is to be served all
  /// the same.
  bool tolerable = false;
  /// For one that is not: "argument 0 is ..., but was ... when traced".
  std::string cause;
  /// Set if an tolerable one is that forward would now find other members in this module.
  std::optional<std::string> changed_module = std::nullopt;
};

/// Throws `mismatch` unless it is tolerable, and then returns its `changed_module`.
std::optional<std::string> allow_tolerable(const std::optional<Mismatch>& mismatch);

struct TraceOptions : CaptureOptions {
  /// Whether the parameters' grad() count among the members.
  bool watch_gradients = false;
  /// The named dimensions of the call, which is at their largest values. It may be null.
  std::shared_ptr<const NamedDims> named = nullptr;
};

/// One traced call, with all that must hold for its graph to stand for another.
class Trace {
 public:
  /// The caller must have the model to itself.
  Trace(const Block& root, const Invocation& call, const TraceOptions& options);
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;

  const Graph& graph() const { return recording_.capture.graph; }
  const Recording& recording() const { return recording_; }
  const Runner& runner() const { return runner_; }
  /// What is known to keep the graph from standing for any other call, if anything is.
  std::optional<std::string> why_single_use() const;
  /// Whether the trace has its own copy of every argument that is no tensor.
  bool has_comparable_arguments() const {
    return std::ranges::all_of(constants_, [](const Constant& c) { return c.value.has_value(); });
  }
  /// Whether nothing is known to keep it from that, the members could all be seen, and no size was
  /// assumed.
  bool is_replayable() const { return !blind_ && capture_.counts.empty() && !why_single_use(); }

  std::optional<Mismatch> check(const Invocation& call) const;
  /// The part of `check` that concerns the call's shapes and constants.
  std::optional<Mismatch> check_arguments(const Leaves& arguments) const;
  /// The part of `check` that concerns the model.
  std::optional<Mismatch> check_model() const;
  /// For a snapshot of the model, which holds unless forward writes to the model's own tensors.
  void require_written_state() const;
  /// A random draw of a module that was in train mode.
  std::optional<NodeId> draw_in_training() const;
  /// Returns the path of the first module that was in train mode and ran an op.
  std::optional<std::string> module_in_training() const;
  const std::vector<std::string>& input_names() const { return names_; }

  /// For a call that passed `check`, or for the traced one if that counts as a call. `runner` may
  /// be of an edited graph.
  Outcome replay(const Invocation& call, const Runner& runner) const;
  /// Gives members and survivors their tensors among the outputs of the graph, which may have more
  /// that an edit added.
  Outcome settle(std::vector<at::Tensor> outputs) const;

 private:
  Recording record_call(const Invocation& call, TraceOptions options);
  std::string path_of(int module) const;
  TensorType expected_type(const at::Tensor& tensor, ValueId value) const;
  std::optional<Mismatch> check_input(const Leaves& arguments, size_t position) const;
  std::optional<Mismatch> check_details(const Invocation& call) const;

  const Tree& tree_;
  uint64_t revision_;
  bool any_device_;
  std::shared_ptr<const NamedDims> named_;
  bool blind_ = false;
  std::type_index types_;
  std::vector<std::string> names_;
  std::vector<Constant> constants_;
  std::vector<std::pair<const BlockData*, bool>> training_;
  Recording recording_;
  const Capture& capture_;
  const GraphData& data_;
  Runner runner_;
  /// Whether an op addresses storage directly, so that offsets matter.
  bool uses_offsets_;
};

}  // namespace blockgraph::detail
