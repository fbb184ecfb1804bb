#pragma once

#include <c10/core/DefaultDtype.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/ScalarType.h>

#include <array>
#include <optional>

namespace blockgraph::detail {

/// The thread's settings that change what an op does.
struct Modes {
  bool grad = true;
  bool inference = false;
  /// The dtype that autocast lowers to on the CPU and on the accelerator; Undefined where it is
  /// off.
  std::array<at::ScalarType, 2> autocast{at::ScalarType::Undefined, at::ScalarType::Undefined};
  /// Unlike the others, the whole process's. A guard touches it only if it differs.
  at::ScalarType default_dtype = c10::get_default_dtype_as_scalartype();

  static Modes current();
  at::ScalarType& autocast_on(at::Device device) { return autocast[device.is_cpu() ? 0 : 1]; }
  bool any_autocast() const { return autocast != Modes{}.autocast; }
  bool operator==(const Modes&) const = default;
};

class ModesGuard {
 public:
  explicit ModesGuard(const Modes& modes);
  ModesGuard(const ModesGuard&) = delete;
  ModesGuard& operator=(const ModesGuard&) = delete;
  ~ModesGuard();

 private:
  bool outer_grad_;
  std::array<std::pair<bool, at::ScalarType>, 2> outer_autocast_{};
  std::optional<c10::InferenceMode> inference_;
  std::optional<caffe2::TypeMeta> outer_default_dtype_;
};

}  // namespace blockgraph::detail
