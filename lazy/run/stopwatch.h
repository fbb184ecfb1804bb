#pragma once

#include <c10/core/impl/VirtualGuardImpl.h>

#include <chrono>

namespace blockgraph::detail {

class Stopwatch {
 public:
  /// Since it was made, once `device` has done what this thread has asked of it.
  double seconds(c10::Device device = c10::kCPU) const {
    if (!device.is_cpu()) {
      const c10::impl::VirtualGuardImpl driver(device.type());
      driver.synchronizeStream(driver.getStream(device));
    }
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace blockgraph::detail
