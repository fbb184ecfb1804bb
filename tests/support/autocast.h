#pragma once

#include <ATen/autocast_mode.h>

namespace support {

/// Turns autocast on for a device, or off for torch::kFloat, as a user's own code would.
class Autocast {
 public:
  explicit Autocast(at::ScalarType dtype, at::DeviceType device = at::kCPU)
      : device_(device),
        was_on_(at::autocast::is_autocast_enabled(device)),
        outer_(at::autocast::get_autocast_dtype(device)) {
    at::autocast::set_autocast_enabled(device, dtype != at::kFloat);
    if (dtype != at::kFloat) at::autocast::set_autocast_dtype(device, dtype);
  }
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
  ~Autocast() {
    at::autocast::set_autocast_enabled(device_, was_on_);
    at::autocast::set_autocast_dtype(device_, outer_);
    at::autocast::clear_cache();
  }

 private:
  at::DeviceType device_;
  bool was_on_;
  at::ScalarType outer_;
};

/// Returns what `call` does under autocast.
template <class Call>
auto in_precision(at::ScalarType dtype, const Call& call, at::DeviceType device = at::kCPU) {
  const Autocast autocast(dtype, device);
  return call();
}

}  // namespace support
