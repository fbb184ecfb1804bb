#pragma once

#include "blockgraph/lazy/graph/arguments.h"
#include "blockgraph/scope/error.h"

namespace blockgraph::detail {

/// The most that a probe allocates for its arguments.
inline constexpr size_t kMaxProbeBytes = size_t{256} << 20;

/// The probe has failed, or would take too much memory. Real values may do where zeros did not.
class ProbeFailure : public Error {
 public:
  using Error::Error;
};

/// The last resort for result types: runs the real kernel on zeros, once for each op and set of
/// argument types, and logs it. The generator is left as it was.
void probe(const c10::OperatorHandle& op, Stack& stack);

}  // namespace blockgraph::detail
