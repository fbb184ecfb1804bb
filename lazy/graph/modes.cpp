#include "blockgraph/lazy/graph/modes.h"

#include <ATen/autocast_mode.h>

#include "blockgraph/lazy/graph/devices.h"

namespace blockgraph::detail {
namespace {

std::array<at::DeviceType, 2> autocast_devices() { return {at::kCPU, accelerator()}; }

}  // namespace

Modes Modes::current() {
  // Ops under AutoDispatchBelowAutograd get no gradient whatever the grad mode says.
  const bool autograd =
      !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutogradFunctionality);
  Modes modes{c10::GradMode::is_enabled() && autograd, c10::InferenceMode::is_enabled()};
  const auto devices = autocast_devices();
  for (size_t i = 0; i < devices.size(); ++i) {
    if (at::autocast::is_autocast_enabled(devices[i])) {
      modes.autocast[i] = at::autocast::get_autocast_dtype(devices[i]);
    }
  }
  return modes;
}

ModesGuard::ModesGuard(const Modes& modes) : outer_grad_(c10::GradMode::is_enabled()) {
  const Modes outer = Modes::current();
  // InferenceMode(false) also lifts AutoDispatchBelowAutograd.
  if (modes.inference != outer.inference || (modes.grad && outer.grad != outer_grad_)) {
    inference_.emplace(modes.inference);
  }
  c10::GradMode::set_enabled(modes.grad);
  if (modes.default_dtype != outer.default_dtype) {
    outer_default_dtype_ = c10::scalarTypeToTypeMeta(outer.default_dtype);
    c10::set_default_dtype(c10::scalarTypeToTypeMeta(modes.default_dtype));
  }
  const auto devices = autocast_devices();
  for (size_t i = 0; i < devices.size(); ++i) {
    outer_autocast_[i] = {at::autocast::is_autocast_enabled(devices[i]),
                          at::autocast::get_autocast_dtype(devices[i])};
    const bool on = modes.autocast[i] != at::ScalarType::Undefined;
    at::autocast::set_autocast_enabled(devices[i], on);
    if (on) at::autocast::set_autocast_dtype(devices[i], modes.autocast[i]);
  }
}

ModesGuard::~ModesGuard() {
  const auto devices = autocast_devices();
  for (size_t i = 0; i < devices.size(); ++i) {
    at::autocast::set_autocast_enabled(devices[i], outer_autocast_[i].first);
    at::autocast::set_autocast_dtype(devices[i], outer_autocast_[i].second);
  }
  if (outer_default_dtype_) c10::set_default_dtype(*outer_default_dtype_);
  inference_.reset();
  c10::GradMode::set_enabled(outer_grad_);
}

}  // namespace blockgraph::detail
