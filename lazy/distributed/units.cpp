#include "blockgraph/lazy/distributed/units.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

namespace blockgraph::detail {

Units pack_into_units(std::span<const UnitMember> parameters, int replicas) {
  constexpr int64_t kBytesForEachReplica = 512 << 10;
  int64_t total = 0;
  for (const UnitMember& parameter : parameters) total += parameter.bytes;
  Units units{.full_bytes = std::min(kBytesForEachReplica * replicas, total / 8)};
  std::map<std::tuple<c10::ScalarType, c10::DeviceType, c10::DeviceIndex>, size_t> open;
  for (const auto& [bytes, dtype, device] : parameters) {
    size_t unit = units.members.size();
    if (bytes < units.full_bytes) {
      size_t& last = open.try_emplace({dtype, device.type(), device.index()}, unit).first->second;
      if (last < unit && units.bytes[last] >= units.full_bytes) last = unit;
      unit = last;
    }
    if (unit == units.members.size()) {
      units.members.emplace_back();
      units.bytes.push_back(0);
    }
    units.members[unit].push_back(units.unit_of.size());
    units.unit_of.push_back(unit);
    units.bytes[unit] += bytes;
  }
  return units;
}

bool Residency::acquire(size_t unit, bool recomputed, c10::function_ref<void(size_t)> drop) {
  if (!std::exchange(was_recomputing_, recomputed) && recomputed) {
    for (const size_t other : whole_) states_[other].awaits_backward = false;
  }
  State& state = states_[unit];
  ++state.readers;
  state.awaits_backward = recomputed;
  if (const auto found = std::ranges::find(whole_, unit); found != whole_.end()) {
    std::rotate(whole_.begin(), found, found + 1);
    return false;
  }
  // A tied weight, or a model that is called on two views, is simply gathered twice.
  state.is_looped = ++state.gathers > 2;
  // The units of small parameters are read again and again between those of large ones.
  int64_t room = 2 * units_.full_bytes;
  std::erase_if(whole_, [&](size_t other) {
    State& kept = states_[other];
    if (state.gathers == 1) kept.is_looped = false;
    if (kept.readers > 0 || kept.is_looped || kept.awaits_backward) return false;
    if (units_.members[other].size() > 1 && units_.bytes[other] <= room) {
      room -= units_.bytes[other];
      return false;
    }
    drop(other);
    return true;
  });
  whole_.insert(whole_.begin(), unit);
  return true;
}

void Residency::clear(c10::function_ref<void(size_t)> drop) {
  for (const size_t unit : std::exchange(whole_, {})) drop(unit);
  std::ranges::fill(states_, State());
  was_recomputing_ = false;
}

}  // namespace blockgraph::detail
