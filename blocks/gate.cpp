#include "blockgraph/blocks/gate.h"

#include <map>

#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

thread_local const Gate::Shared* innermost_call = nullptr;

}  // namespace

std::shared_ptr<Gate> Gate::of(const void* module) {
  struct Registry {
    std::mutex mutex;
    std::map<const void*, std::weak_ptr<Gate>> gates;
  };
  static auto* const registry = new Registry;  // A static model may outlive any other static.
  const std::scoped_lock lock(registry->mutex);
  std::weak_ptr<Gate>& known = registry->gates[module];
  if (std::shared_ptr<Gate> gate = known.lock()) return gate;
  std::shared_ptr<Gate> gate(new Gate, [module](const Gate* last) {
    delete last;
    const std::scoped_lock again(registry->mutex);
    if (registry->gates[module].expired()) registry->gates.erase(module);
  });
  known = gate;
  return gate;
}

bool Gate::is_held_here() const {
  for (const Shared* call = innermost_call; call != nullptr; call = call->outer_) {
    if (&call->gate_ == this) return true;
  }
  return false;
}

bool Gate::has_waiting_calls() {
  const std::scoped_lock lock(mutex_);
  return waiting_calls_ > 0;
}

Gate::Shared::Shared(Gate& gate)
    : gate_(gate), outer_(innermost_call), counted_(!gate.is_held_here()) {
  std::unique_lock lock(gate.mutex_);
  counted_ &= gate.taker_ != std::this_thread::get_id();
  if (counted_) {
    ++gate.waiting_calls_;
    gate.changed_.wait(lock, [&] { return gate.lazy_runs_ == 0; });
    --gate.waiting_calls_;
    ++gate.calls_;
  }
  innermost_call = this;
}

Gate::Shared::~Shared() {
  innermost_call = outer_;
  if (!counted_) return;
  const std::scoped_lock lock(gate_.mutex_);
  if (--gate_.calls_ == 0 && gate_.lazy_runs_ > 0) gate_.changed_.notify_all();
}

Gate::Alone::Alone(Gate& gate, std::string_view operation) : gate_(gate) {
  if (is_lazy_mode())
    fail("{}: this thread is already tracing. Call forward itself here.", operation);
  std::unique_lock lock(gate.mutex_);
  if (gate.is_held_here() || gate.taker_ == std::this_thread::get_id())
    fail("{}: this thread is inside a call of the same model. Call forward itself here.",
         operation);
  ++gate.lazy_runs_;
  gate.changed_.wait(lock, [&] { return gate.calls_ == 0 && !gate.taker_; });
  gate.taker_ = std::this_thread::get_id();
}

Gate::Alone::~Alone() {
  const std::scoped_lock lock(gate_.mutex_);
  gate_.taker_.reset();
  --gate_.lazy_runs_;
  gate_.changed_.notify_all();
}

}  // namespace blockgraph::detail
