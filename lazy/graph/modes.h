#pragma once

#include <c10/core/InferenceMode.h>
#include <c10/core/ScalarType.h>

#include <array>
#include <optional>

namespace blockgraph::detail {

/// The thread's settings that change what an op does.
struct Modes {
  bool grad = true;
  bool inference = false;
  /// The dtype that autocast lowers to on the CPU and on CUDA; Undefined where it is off.
  std::array<at::ScalarType, 2> autocast{at::ScalarType::Undefined, at::ScalarType::Undefined};

  static Modes current();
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
};

}  // namespace blockgraph::detail
