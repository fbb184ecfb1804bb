#pragma once

#include <ATen/core/Tensor.h>

#include <random>
#include <vector>

namespace support {

/// Runs `ops` ops, each on two random earlier values. If `chained`, one of the two is the last
/// result, which gives a deep graph with long arrows in place of a wide one.
inline at::Tensor tangle(const at::Tensor& x, int ops, bool chained) {
  std::mt19937 random(ops);
  std::vector<at::Tensor> made{x};
  for (int op = 0; op < ops; ++op) {
    const at::Tensor a = chained ? made.back() : made[random() % made.size()];
    const at::Tensor b = made[random() % made.size()];
    made.push_back(random() % 2 == 0 ? a.add(b) : a.mul(b));
  }
  return made.back();
}

}  // namespace support
