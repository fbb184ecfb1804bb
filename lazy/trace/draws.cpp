#include "blockgraph/lazy/trace/draws.h"

#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>
#include <cstring>

#include "blockgraph/lazy/run/generators.h"
#include "blockgraph/lazy/trace/twister.h"

namespace blockgraph::detail {
namespace {

bool is_at(const at::Generator& generator, const at::Tensor& state) {
  return state.defined() && std::memcmp(state_of(generator).const_data_ptr(),
                                        state.const_data_ptr(), state.nbytes()) == 0;
}

}  // namespace

void skip_draws(at::Generator generator, uint64_t count) {
  if (count == 0) return;
  const std::scoped_lock lock(generator.mutex());
  auto* impl = generator.get<at::CPUGeneratorImpl>();
  at::mt19937 engine = impl->engine();
  discard(engine, count);
  impl->set_engine(engine);
}

void StreamPosition::seek() const {
  set_state(generator, state);
  skip_draws(generator, skip);
}

void DrawLog::add(NodeId node, const at::Generator& generator, std::optional<uint64_t> draws) {
  auto stream =
      std::ranges::find(streams_, generator, [](const Stream& s) { return s.next.generator; });
  if (stream == streams_.end())
    stream = streams_.insert(stream, Stream{.next = {.generator = generator}});
  if (!is_at(generator, stream->parked)) {
    stream->next = {generator, state_of(generator)};
    // One step on, so that seeding it to the very same state shows as well.
    if (generator.device().is_cpu()) skip_draws(generator, 1);
    stream->parked = state_of(generator);
  }
  stream->next.draws = draws;
  positions_.emplace(node, stream->next);
  stream->next.skip += draws.value_or(0);
}

void DrawLog::settle() {
  for (Stream& stream : streams_) {
    if (is_at(stream.next.generator, stream.parked)) stream.next.seek();
    stream.parked.reset();
  }
}

void DrawLog::restart(const at::Generator& generator) {
  for (Stream& stream : streams_) {
    if (stream.next.generator == generator) stream.parked.reset();
  }
}

const StreamPosition* DrawLog::find(NodeId node) const {
  const auto found = positions_.find(node);
  return found == positions_.end() ? nullptr : &found->second;
}

std::vector<at::Generator> DrawLog::generators() const {
  std::vector<at::Generator> generators;
  for (const Stream& stream : streams_) generators.push_back(stream.next.generator);
  return generators;
}

}  // namespace blockgraph::detail
