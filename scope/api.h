#pragma once

#include "blockgraph/version.h"

/// Marks what the shared library exports; everything else is hidden.
#define BLOCKGRAPH_API __attribute__((visibility("default")))

/// Marks a result that stays valid after the temporary that it was asked of.
#if __has_cpp_attribute(gnu::no_dangling)
#define BLOCKGRAPH_OUTLIVES_THIS [[gnu::no_dangling]]
#else
#define BLOCKGRAPH_OUTLIVES_THIS
#endif
