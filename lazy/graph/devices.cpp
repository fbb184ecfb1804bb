#include "blockgraph/lazy/graph/devices.h"

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <mutex>

namespace blockgraph::detail {
namespace {

/// Stands in for CUDA's driver. It counts no devices, so autograd starts no threads for them.
struct AbsentCuda final : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  c10::Device getDevice() const override { return {c10::kCUDA, 0}; }
  c10::DeviceIndex deviceCount() const noexcept override { return 0; }
};

}  // namespace

c10::DeviceType accelerator() {
  if (c10::is_privateuse1_backend_registered()) return c10::kPrivateUse1;
  static const c10::DeviceType built = at::accelerator::getAccelerator().value_or(c10::kCUDA);
  return built;
}

bool is_absent(c10::Device device) { return device.is_cuda() && !at::hasCUDA(); }

c10::Device resolved(c10::Device device) {
  if (is_absent(device)) {
    static std::once_flag once;
    std::call_once(once, [] { c10::impl::registerDeviceGuard(c10::kCUDA, new AbsentCuda); });
  }
  if (device.is_cpu() || device.is_meta() || device.has_index()) return device;
  return c10::impl::VirtualGuardImpl(device.type()).getDevice();
}

std::vector<c10::Stream> current_streams(c10::Device device) {
  std::vector<c10::Stream> streams;
  if (device.is_cpu() || device.is_meta()) return streams;
  const c10::impl::VirtualGuardImpl driver(device.type());
  for (c10::DeviceIndex i = 0; i < driver.deviceCount(); ++i)
    streams.push_back(driver.getStream({device.type(), i}));
  return streams;
}

void synchronize(c10::Device device) {
  if (device.is_cpu() || device.is_meta()) return;
  const c10::impl::VirtualGuardImpl driver(device.type());
  driver.synchronizeStream(driver.getStream(device));
}

}  // namespace blockgraph::detail
