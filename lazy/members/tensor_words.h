#pragma once

#include "blockgraph/scope/platform/words.h"

namespace blockgraph::detail {

/// Whether a live TensorImpl is at `address`, whose first words are `head`. Slack and empty
/// optionals hold stale words, so a vtable alone does not tell. A yes never rests on a PageCache.
bool is_tensor_impl(Word address, const Head& head);

}  // namespace blockgraph::detail
