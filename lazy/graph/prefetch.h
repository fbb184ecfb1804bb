#pragma once

#include <span>

namespace blockgraph::detail {

/// Starts to load `items` into the cache. A large graph does not fit there, and kernels push a
/// small one out, so a walk over the nodes would mostly wait for memory.
template <class Item>
void prefetch(std::span<Item> items) {
  constexpr size_t kLine = 64;
  const std::span<const std::byte> bytes = std::as_bytes(items);
  for (size_t at = 0; at < bytes.size(); at += kLine) __builtin_prefetch(bytes.data() + at);
  if (!bytes.empty()) __builtin_prefetch(&bytes.back());
}

}  // namespace blockgraph::detail
