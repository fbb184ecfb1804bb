#pragma once

#include <ATen/core/MT19937RNGEngine.h>

#include <cstdint>

namespace blockgraph::detail {

/// About the number of draws from which a jump is quicker than stepping.
inline constexpr uint64_t kJumpThreshold = uint64_t{1} << 20;

/// Leaves `engine` as `count` calls would, down to the bytes of its saved state, in time
/// logarithmic in `count`.
void discard(at::mt19937& engine, uint64_t count);

}  // namespace blockgraph::detail
