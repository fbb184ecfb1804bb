#pragma once

#include <ATen/core/function_schema.h>
#include <c10/util/FunctionRef.h>

#include <atomic>

#include "blockgraph/blocks/imported_access.h"

namespace blockgraph::detail::inline exported {

/// The train mode of a model whose ops were recorded in one mode. No file says which that was, but
/// dropout and the norms have it among their arguments.
class FixedMode : public TrainMode {
 public:
  /// `verb` says what fixed the mode, as "exported" does. `assumed` holds until an op shows a mode.
  FixedMode(std::string_view verb, bool assumed) : verb_(verb), training_(assumed) {}

  /// Notes an op. `constant_at` gives its argument at a position, or nothing if that is computed.
  void see(const c10::FunctionSchema& op,
           c10::function_ref<std::optional<c10::IValue>(size_t)> constant_at);

  /// Whether any op has a mode among its arguments, or draws random numbers without one.
  bool matters() const { return draws_ || !training_op_.empty() || !evaluating_op_.empty(); }
  /// Whether a norm updates its statistics, whatever the mode.
  bool updates_statistics() const { return updates_statistics_; }

  void set(bool training) override;
  bool get() const override { return training_; }

 private:
  std::string_view verb_;
  std::atomic<bool> training_;
  /// An op that trains and one that does not, each empty if there is none.
  std::string training_op_, evaluating_op_;
  bool draws_ = false, updates_statistics_ = false;
  std::atomic_flag has_warned_;
};

}  // namespace blockgraph::detail::inline exported
