#include "blockgraph/blocks/live_runner.h"

#include <mutex>

#include "blockgraph/blocks/tree.h"
#include "blockgraph/lazy/hooks/hook_runner.h"
#include "blockgraph/lazy/live/live_call.h"
#include "blockgraph/scope/recent.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {

struct LiveRunner::State {
  struct Entry {
    std::type_index type;
    std::shared_ptr<const CallRoute> route;
  };

  Block root;
  std::mutex mutex;
  Recent<Entry> entries;
};

LiveRunner::LiveRunner(const Block& root) : state_(new State{.root = root}) {}

LiveRunner::~LiveRunner() = default;

void LiveRunner::run(std::type_index type, std::span<const at::Tensor* const> arguments,
                     c10::function_ref<void()> body, ResultTensors results, LiveWatcher* watcher) {
  State& state = *state_;
  const Tree& tree = Tree::of(state.root);
  if (is_lazy_mode()) return run_in_trace(tree, body);
  const Gate::Shared inside(*tree.gate);
  const bool has_builders = tree.builders > 0;
  auto hooks = tree.hooks();
  // A builder or a hook must not be passed over in silence, whereas a flag changes no result.
  if (has_builders || hooks) tree.require_unchanged("forward");
  const auto tensors = [&] { return tree.tensors(); };
  LiveOptions options{tree.modules, tensors, arguments, tree.has_checkpoint_flags(), has_builders};
  options.mixes_kernels = tree.mixes_kernels();
  options.watcher = watcher;
  options.hooks = std::move(hooks);
  options.results = results;
  const auto has_type = [&](const State::Entry& entry) { return entry.type == type; };
  {
    const std::scoped_lock lock(state.mutex);
    const State::Entry* known = state.entries.find(has_type);
    if (known != nullptr) options.route = known->route;
    // Most errors come with a first call, which is therefore watched.
    options.observed = known == nullptr && state.entries.capacity() > 0;
  }
  const std::shared_ptr<const CallRoute> route = run_live(options, body);
  if (!options.observed && route == options.route) return;
  const std::scoped_lock lock(state.mutex);
  state.entries.erase_if(has_type);
  state.entries.add({type, route});
}

void run_in_trace(const Tree& tree, c10::function_ref<void()> body) {
  const auto hooks = tree.hooks();
  if (hooks && HookRunner::applies(hooks.get())) return body();
  if (hooks) {
    fail(
        "forward: a wrapped {} with {} is called while another model is traced. Put those on the "
        "blocks of the outer model.",
        tree.modules.labels.front()->class_name,
        hooks->mixes_precisions() ? "several precisions" : "hooks");
  }
  const Precisions precisions(tree.modules, nullptr);
  body();
}

size_t LiveRunner::size() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->entries.size();
}

void LiveRunner::set_capacity(size_t capacity) {
  const std::scoped_lock lock(state_->mutex);
  state_->entries.set_capacity(capacity);
}

}  // namespace blockgraph::detail
