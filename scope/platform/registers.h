#pragma once

#include <array>

namespace blockgraph::detail {

/// DWARF's numbers for the registers that a call preserves. On an unknown processor there are none.
#if defined(__x86_64__)
inline constexpr std::array kPreservedRegisters{3, 6, 12, 13, 14, 15};
#elif defined(__aarch64__)
inline constexpr std::array kPreservedRegisters{19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29};
#else
inline constexpr std::array<int, 0> kPreservedRegisters{};
#endif

}  // namespace blockgraph::detail
