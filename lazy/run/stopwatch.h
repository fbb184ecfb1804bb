#pragma once

#include <chrono>

#include "blockgraph/lazy/graph/devices.h"

namespace blockgraph::detail {

class Stopwatch {
 public:
  /// Since it was made, once `device` has done what this thread has asked of it.
  double seconds(c10::Device device = c10::kCPU) const {
    synchronize(device);
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace blockgraph::detail
