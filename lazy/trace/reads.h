#pragma once

#include "blockgraph/lazy/graph/arguments.h"
#include "blockgraph/lazy/graph/effects.h"

// Forward asks for values: through item(), equal() or printing, or through an op such as nonzero.
// Each is computed if it can be, and guarded.
namespace blockgraph::detail {

class Recorder;

/// Whether `op` returns one value that is no tensor, and changes nothing.
bool is_read(const c10::OperatorHandle& op);

/// Replaces the arguments of such an op with its answer, and records a guard. Throws NeedsData,
/// with a text that continues "BLOCK (LINE) ", if there is no answer.
void answer_read(Recorder& recorder, const c10::OperatorHandle& op, Stack& stack);

struct RunOnValues {
  Effects effects;
  /// For an op that packs or pads sequences: its last result, which follows from the lengths alone.
  at::Tensor lengths;
};
/// Replaces the arguments of any other op with lazy results, by running it on their values. Throws
/// likewise.
RunOnValues run_on_values(Recorder& recorder, const c10::OperatorHandle& op, Stack& stack);

/// Returns the text of the refusal for an op whose kernel or result shape needs values.
std::string needs_values(const c10::OperatorHandle& op);

/// Whether this op is the conversion with which operator<< starts on a tensor.
bool is_printing(Recorder& recorder, const c10::OperatorHandle& op);
/// Computes the real result of an op that is called in order to print a tensor.
at::Tensor read_for_printing(Recorder& recorder, const c10::OperatorHandle& op,
                             const Stack& arguments);
/// Runs the op for real if it works on `printed`, that result.
bool continues_printing(const at::Tensor& printed, const c10::OperatorHandle& op, Stack& stack);

}  // namespace blockgraph::detail
