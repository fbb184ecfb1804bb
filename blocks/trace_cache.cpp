#include "blockgraph/blocks/trace_cache.h"

#include <ATen/EmptyTensor.h>

#include <algorithm>
#include <mutex>

#include "blockgraph/blocks/trace.h"
#include "blockgraph/scope/logger.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {

struct TraceCache::State {
  using Entry = std::pair<std::type_index, std::shared_ptr<const Trace>>;

  Block root;
  bool watch_gradients = false;
  /// The trace that the user asked for, if they did.
  std::unique_ptr<const Trace> stated;
  std::mutex mutex;
  size_t capacity = kDefaultCapacity;
  /// The most recently used first.
  std::vector<Entry> entries;
  int short_lived = 0;

  std::vector<Entry> snapshot() {
    const std::scoped_lock lock(mutex);
    return entries;
  }

  void remember(const Entry& entry) {
    const std::scoped_lock lock(mutex);
    std::erase(entries, entry);
    entries.insert(entries.begin(), entry);
    trim();
  }

  void trim() {
    if (entries.size() > capacity)
      entries.erase(entries.begin() + static_cast<ptrdiff_t>(capacity), entries.end());
  }

  std::optional<Outcome> try_cached(const Invocation& call) {
    for (const Entry& entry : snapshot()) {
      if (entry.first != call.types || entry.second->check(call)) continue;
      try {
        Outcome outcome = entry.second->replay(call);
        remember(entry);
        return outcome;
      } catch (const GuardMiss& miss) {
        log(LogLevel::kPhases, "{}", message_of(miss));
      }
    }
    return std::nullopt;
  }

  Outcome trace_and_replay(const Invocation& call, bool assume_unequal) {
    const auto trace =
        std::make_shared<const Trace>(root, call, TraceOptions{{assume_unequal}, watch_gradients});
    Outcome outcome = trace->replay(call);
    if (trace->is_reusable()) remember({call.types, trace});
    if (const auto reason = trace->why_short_lived()) {
      // Once or twice is how a model fills a cache of its own.
      const std::scoped_lock lock(mutex);
      if (++short_lived == 3) log(LogLevel::kWarnings, "{}, so calls are traced anew", *reason);
    }
    return outcome;
  }
};

TraceCache::TraceCache(const Block& root) : state_(new State{.root = root}) {}

TraceCache::TraceCache(const Block& root, const Invocation& call, bool watch_gradients)
    : TraceCache(root) {
  state_->watch_gradients = watch_gradients;
  state_->stated = std::make_unique<Trace>(root, call, TraceOptions{{}, watch_gradients});
  state_->stated->warn_of_lasting_change();
}

TraceCache::~TraceCache() = default;

Outcome TraceCache::call(const Invocation& call) {
  // Inside another trace, the function's ops belong to that.
  if (is_lazy_mode() && call.run) return call.run(call.arguments.tensors);
  if (state_->stated) {
    const auto mismatch = state_->stated->check(call);
    if (!mismatch) return state_->stated->replay(call);
    if (!mismatch->incidental) throw Error(mismatch->text);
    if (!call.run) {
      fail(
          "replay: this call needs a trace of its own, for which its arguments must have the same "
          "C++ types as the traced ones. Convert them, or trace again.");
    }
  }
  if (auto outcome = state_->try_cached(call)) return std::move(*outcome);
  try {
    return state_->trace_and_replay(call, true);
  } catch (const GuardMiss&) {  // Only an assumption can miss on the very call that was traced.
    return state_->trace_and_replay(call, false);
  }
}

const Block& TraceCache::root() const { return state_->root; }
const Trace& TraceCache::stated() const { return *state_->stated; }
const Graph& TraceCache::graph() const { return state_->stated->graph(); }
size_t TraceCache::size() const { return state_->snapshot().size(); }

void TraceCache::set_capacity(size_t capacity) {
  const std::scoped_lock lock(state_->mutex);
  state_->capacity = capacity;
  state_->trim();
}

const at::Tensor& placeholder() {
  static const at::Tensor tensor = at::detail::empty_cpu({0}, at::kByte);
  return tensor;
}

bool same_leaves(const Leaves& a, const Leaves& b) {
  return a.names == b.names &&
         std::ranges::equal(a.tensors, b.tensors, [](auto& x, auto& y) { return x.is_same(y); }) &&
         std::ranges::equal(a.constants, b.constants, &Constant::is_same);
}

}  // namespace blockgraph::detail
