#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <span>
#include <vector>

// Which parameters travel in one collective, and for how long a sharded unit stays whole. A step
// carries these rules out, and the prediction of memory plays them through.
namespace blockgraph::detail {

/// Units are gathered this many bytes ahead of their use, and at least one unit ahead. As many
/// bytes of sharded gradients may be on their way.
inline constexpr int64_t kShardWindowBytes = 6 << 20;

/// What decides the unit of a parameter.
struct UnitMember {
  int64_t bytes = 0;
  c10::ScalarType dtype = c10::ScalarType::Float;
  c10::Device device = c10::kCPU;
};

struct Units {
  /// For each unit, the positions of its parameters.
  std::vector<std::vector<size_t>> members;
  /// For each parameter, its unit.
  std::vector<size_t> unit_of;
  std::vector<int64_t> bytes;
  /// The size at which a unit is closed.
  int64_t full_bytes = 0;
};

/// Packs parameters of one dtype and device into units, in their order. A unit is closed once it
/// has 512 KiB for each replica, or an eighth of all. A parameter of that size is a unit by itself,
/// and so need not be copied. The number of units thus follows the bytes, and not the parameters.
Units pack_into_units(std::span<const UnitMember> parameters, int replicas);

/// Decides which sharded units are whole during one forward or backward, from the ops so far.
class Residency {
 public:
  explicit Residency(const Units& units) : units_(units), states_(units.bytes.size()) {}

  /// Is called before an op reads `unit`, and returns whether that has to be gathered. If so,
  /// `drop` first gets each unit that makes room. An op of a checkpointed region is `recomputed`.
  bool acquire(size_t unit, bool recomputed, c10::function_ref<void(size_t)> drop);
  /// Is called once that op has run.
  void release(size_t unit) { --states_[unit].readers; }
  /// Ends the pass, and gives `drop` each unit that is whole.
  void clear(c10::function_ref<void(size_t)> drop);

 private:
  struct State {
    int readers = 0, gathers = 0;
    /// Whether it is read in a loop, and so stays until the pass comes to a new unit.
    bool is_looped = false;
    /// Whether it was read by a recomputation, and so stays for that region's backward.
    bool awaits_backward = false;
  };

  const Units& units_;
  std::vector<State> states_;
  /// The units that are whole, the most recently read first.
  std::vector<size_t> whole_;
  bool was_recomputing_ = false;
};

}  // namespace blockgraph::detail
