#include "blockgraph/lazy/defer/draws.h"

#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>
#include <atomic>

#include "blockgraph/lazy/defer/twister.h"
#include "blockgraph/lazy/run/generators.h"

namespace blockgraph::detail {
namespace {

/// Starts a parked engine's words, and is followed by the log's number and a place in that log.
constexpr std::array<uint32_t, 3> kParked{0x626C'6F63, 0x6B67'7261, 0x7068'2121};
/// Where a parked engine stands: past those words, and long before it would make new ones.
constexpr int kParkedAt = 8;

uint32_t next_log_number() {
  static std::atomic<uint32_t> count;
  return count++;
}

}  // namespace

void skip_draws(const at::Generator& generator, uint64_t count) {
  if (count != 0) change_engine(generator, [&](at::mt19937& engine) { discard(engine, count); });
}

void StreamPosition::seek() const {
  set_state(generator, state);
  skip_draws(generator, skip);
}

DrawLog::DrawLog()
    : number_(next_log_number()), generators_{at::detail::getDefaultCPUGenerator()} {}

std::optional<StreamPosition> DrawLog::parked_position(const at::Generator& generator) {
  if (!generator.device().is_cpu()) return std::nullopt;
  std::optional<StreamPosition> position;
  change_engine(generator, [&](const at::mt19937& engine) {
    const at::mt19937_data_pod data = engine.data();
    const auto& words = data.state_;
    if (!std::equal(kParked.begin(), kParked.end(), words.begin()) || words[3] != number_) return;
    position = parked_.at(words[4]);
    bypassed_ |= data.next_ != kParkedAt;
  });
  if (position) position->generator = generator;
  return position;
}

void DrawLog::add(NodeId node, const at::Generator& generator, std::optional<uint64_t> draws) {
  if (std::ranges::count(generators_, generator) == 0) generators_.push_back(generator);
  std::optional<StreamPosition> position = parked_position(generator);
  if (!position) position = {generator, state_of(generator)};
  position->draws = draws;
  positions_.emplace(node, *position);
  if (!draws || !generator.device().is_cpu()) return;
  position->skip += *draws;
  change_engine(generator, [&](at::mt19937& engine) {
    at::mt19937_data_pod data = engine.data();
    std::ranges::copy(kParked, data.state_.begin());
    data.state_[3] = number_;
    data.state_[4] = parked_.size();
    data.next_ = kParkedAt;
    data.left_ = at::MERSENNE_STATE_N - kParkedAt;
    engine.set_data(data);
  });
  parked_.push_back(std::move(*position));
}

void DrawLog::settle(const at::Generator& generator) {
  if (const auto position = parked_position(generator)) position->seek();
}

void DrawLog::settle() {
  for (const at::Generator& generator : generators_) settle(generator);
}

const StreamPosition* DrawLog::find(NodeId node) const {
  const auto found = positions_.find(node);
  return found == positions_.end() ? nullptr : &found->second;
}

}  // namespace blockgraph::detail
