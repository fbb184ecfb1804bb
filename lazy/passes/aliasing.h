#pragma once

#include "blockgraph/lazy/passes/draft.h"

namespace blockgraph::detail {

/// Throws if letting the readers of `old` read `replacement` would change who sees a write in
/// place. The nodes of `except_batch` keep reading `old`.
void check_replacement(const Draft& draft, ValueId old, ValueId replacement, uint32_t except_batch);

/// Whether a node after its producer writes to the memory of `value`.
bool is_overwritten(const Draft& draft, ValueId value);

}  // namespace blockgraph::detail
