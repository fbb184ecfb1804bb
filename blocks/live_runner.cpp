#include "blockgraph/blocks/live_runner.h"

#include <algorithm>
#include <mutex>

#include "blockgraph/blocks/tree.h"
#include "blockgraph/lazy/live/live_call.h"

namespace blockgraph::detail {

struct LiveRunner::State {
  struct Entry {
    std::type_index type;
    std::shared_ptr<const CallRoute> route;
  };

  Block root;
  std::mutex mutex;
  size_t capacity = kDefaultCapacity;
  /// The most recently used first.
  std::vector<Entry> entries;

  /// With the mutex held. Returns whether the first entry is now that of `type`.
  bool bring_to_front(std::type_index type) {
    const auto found = std::ranges::find(entries, type, &Entry::type);
    if (found == entries.end()) return false;
    std::rotate(entries.begin(), found, found + 1);
    return true;
  }

  void trim() {
    if (entries.size() > capacity)
      entries.erase(entries.begin() + static_cast<ptrdiff_t>(capacity), entries.end());
  }
};

LiveRunner::LiveRunner(const Block& root) : state_(new State{.root = root}) {}

LiveRunner::~LiveRunner() = default;

void LiveRunner::run(std::type_index type, std::span<const at::Tensor* const> arguments,
                     c10::function_ref<void()> body, LiveWatcher* watcher) {
  // Inside a trace, the function's ops belong to that.
  if (is_lazy_mode()) return body();
  State& state = *state_;
  const Tree& tree = Tree::of(state.root);
  const Gate::Shared inside(*tree.gate);
  const bool has_builders = tree.builders > 0;
  // A builder must not be passed over in silence, whereas a flag changes no result.
  if (has_builders) tree.require_unchanged("forward");
  const auto tensors = [&] { return tree.tensors(); };
  LiveOptions options{tree.modules, tensors, arguments, tree.has_checkpoint_flags(), has_builders};
  options.watcher = watcher;
  {
    const std::scoped_lock lock(state.mutex);
    const bool known = state.bring_to_front(type);
    if (known) options.route = state.entries.front().route;
    // Most errors come with a first call, which is therefore watched.
    options.observed = !known && state.capacity > 0;
  }
  const std::shared_ptr<const CallRoute> route = run_live(options, body);
  if (!options.observed && route == options.route) return;
  const std::scoped_lock lock(state.mutex);
  if (!state.bring_to_front(type)) state.entries.insert(state.entries.begin(), {type, nullptr});
  state.entries.front().route = route;
  state.trim();
}

size_t LiveRunner::size() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->entries.size();
}

void LiveRunner::set_capacity(size_t capacity) {
  const std::scoped_lock lock(state_->mutex);
  state_->capacity = capacity;
  state_->trim();
}

}  // namespace blockgraph::detail
