#pragma once

#include "blockgraph/blocks/trace/named_dims.h"
#include "blockgraph/blocks/trace/recording.h"

namespace blockgraph::detail {

/// One explicit trace: a lazy call whose changes to the model are undone, with the arguments and
/// the train modes that it had. It does not keep the model alive.
class Trace {
 public:
  /// The caller must have the model to itself.
  Trace(const Block& root, const Invocation& call, const CaptureOptions& options);

  const Graph& graph() const { return recording_.capture.graph; }
  const Recording& recording() const { return recording_; }
  const std::vector<std::string>& input_names() const { return names_; }

  /// Throws, naming the `operation`, unless the arguments have the traced shapes, dtypes, devices
  /// and constants, and the `named` dimensions are within their ranges.
  void check_arguments(const Leaves& arguments, const NamedDims& named,
                       std::string_view operation) const;
  /// Whether the trace has its own copy of every argument that is no tensor.
  bool has_comparable_arguments() const {
    return std::ranges::all_of(constants_, &Constant::is_comparable);
  }
  /// Returns what is known to keep the graph from standing for any other call, if anything is.
  std::optional<std::string> why_single_use() const;
  /// Whether all members could be seen, and forward changed none but by assigning a Tensor.
  bool can_take_back_a_call() const { return !blind_ && !why_single_use(); }

  /// Returns the first random draw of a module that was in train mode.
  std::optional<NodeId> draw_in_training() const;
  /// Returns the path of the first module that was in train mode and ran an op.
  std::optional<std::string> module_in_training() const;

 private:
  Recording record_call(const Tree& tree, const Invocation& call, CaptureOptions options);
  std::optional<std::string> find_mismatch(const Leaves& arguments, const NamedDims& named) const;

  std::vector<std::string> names_;
  std::vector<Constant> constants_;
  /// This has each module's scope, and whether it was in train mode throughout.
  std::vector<std::pair<ScopePtr, bool>> training_;
  bool blind_ = false;
  Recording recording_;
};

}  // namespace blockgraph::detail
