#pragma once

#include "blockgraph/lazy/trace/capture.h"

namespace blockgraph::detail {

struct Leftovers {
  Assignments assignments;
  MemberGuard members;
  /// The module whose C++ state forward changed for good, as an index into the outline.
  std::optional<int> changed_state;
};

/// Once forward has ended and its arguments and results are gone: takes the lazy tensors that it
/// stored back out of the model, and tells each value that no op made where a replay finds it.
Leftovers clear_leftovers(Recorder& recorder, Members members);

}  // namespace blockgraph::detail
