#pragma once

#include "blockgraph/lazy/distributed/ranks.h"
#include "blockgraph/lazy/pipeline/step_gradients.h"

namespace blockgraph::detail {

/// The factor by which a step multiplies its loss, so that small gradients do not vanish in
/// float16. It is a power of two, and the same on every rank.
struct LossScale {
  static constexpr double kFirst = 65536, kLargest = 0x1p40;
  /// The scale doubles after so many steps without an overflow.
  static constexpr int64_t kPatience = 2000;

  /// Adds a step's gradients as `add_gradients` does, and takes the scale off them. If one on any
  /// rank is not finite, it drops them all and halves the scale. Every rank has to call this.
  void commit(Gradients gradients, double factor, Ranks* ranks);

  /// Whether the present step scales its loss.
  bool is_on = false;
  double scale = kFirst;
  int64_t good_steps = 0;
  /// Whether the last step's gradients were dropped.
  bool has_overflowed = false;

  double applied() const { return is_on ? scale : 1; }
};

}  // namespace blockgraph::detail
