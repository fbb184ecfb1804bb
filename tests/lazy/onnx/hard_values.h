#pragma once

#include "lazy/onnx/rule_cases.h"
#include "support/onnx_files.h"

namespace rule_cases {

/// One call of a case, with eager's results.
struct Trial {
  /// Says which values the inputs have, such as "tiny".
  std::string values;
  Tensors inputs, expected;
  /// How far each element may be off, in double. It is infinite where libtorch leaves a result
  /// open.
  Tensors allowed;
};

/// Returns calls in `dtype` on hard values, but for those that eager refuses. `subject` must have
/// that dtype. With `in_float`, doubles get the values and the tolerance of floats.
std::vector<Trial> hard_trials(const RuleCase& test, Subject& subject, at::ScalarType dtype,
                               bool in_float);

/// Returns the call on these inputs, or nothing if eager refuses it.
std::optional<Trial> make_trial(const RuleCase& test, Subject& subject, std::string values,
                                Tensors inputs, at::ScalarType precision);

/// Compares element by element, and says where the first difference is.
testing::AssertionResult meets(const Trial& trial, const Tensors& actual);

/// If BLOCKGRAPH_ONNX_CASES names a folder, this copies the file and its trials there, for
/// tests/reference/rules.py to run in other engines.
void keep_for_other_engines(const std::string& title, const support::OnnxFile& file,
                            const std::vector<Trial>& trials);

}  // namespace rule_cases
