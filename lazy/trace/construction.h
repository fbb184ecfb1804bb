#pragma once

#include <c10/util/FunctionRef.h>

namespace blockgraph::detail {

/// Records `construct`, which returns the root module, and gives each tensor that it leaves a
/// recipe.
void record_construction(c10::function_ref<const void*()> construct);

}  // namespace blockgraph::detail
