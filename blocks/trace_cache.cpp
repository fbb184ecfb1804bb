#include "blockgraph/blocks/trace_cache.h"

#include <ATen/EmptyTensor.h>

#include <algorithm>
#include <mutex>

#include "blockgraph/blocks/trace.h"
#include "blockgraph/lazy/passes/inference.h"
#include "blockgraph/scope/logger.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {

struct TraceCache::State {
  struct Entry {
    std::type_index types;
    std::shared_ptr<const Trace> trace;
    std::shared_ptr<const Runner> runner;
    bool operator==(const Entry&) const = default;
  };

  Block root;
  bool watch_gradients = false;
  /// The trace that the user asked for, if they did.
  std::optional<Entry> stated;
  std::vector<std::function<Graph(const Graph&)>> rewrites;
  std::shared_ptr<const Inference> inference;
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
      if (entry.types != call.types || entry.trace->check(call)) continue;
      try {
        Outcome outcome = entry.trace->replay(call, *entry.runner);
        remember(entry);
        return outcome;
      } catch (const GuardMiss& miss) {
        log(LogLevel::kPhases, "{}", message_of(miss));
      }
    }
    return std::nullopt;
  }

  Entry trace(const Invocation& call, bool assume_unequal) const {
    const auto made =
        std::make_shared<const Trace>(root, call, TraceOptions{{assume_unequal}, watch_gradients});
    if (rewrites.empty()) return {call.types, made, {made, &made->runner()}};
    Graph graph = made->graph();
    for (const auto& rewrite : rewrites) graph = rewrite(graph);
    return {call.types, made, std::make_shared<Runner>(graph)};
  }

  Outcome trace_and_replay(const Invocation& call, bool assume_unequal) {
    const Entry entry = trace(call, assume_unequal);
    Outcome outcome = entry.trace->replay(call, *entry.runner);
    if (entry.trace->is_reusable()) remember(entry);
    if (const auto reason = entry.trace->why_short_lived()) {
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
  state_->stated = state_->trace(call, true);
  stated().warn_of_lasting_change();
}

TraceCache::TraceCache(const TraceCache& other, std::function<Graph(const Graph&)> rewrite)
    : TraceCache(other.root()) {
  if (other.state_->inference)
    fail(
        "transform: this trace is optimized already. Transform it first, and for an inner value "
        "trace a function that returns it.");
  state_->watch_gradients = other.state_->watch_gradients;
  state_->stated = other.state_->stated;
  state_->stated->runner = std::make_shared<Runner>(rewrite(other.graph()));
  state_->rewrites = other.state_->rewrites;
  state_->rewrites.push_back(std::move(rewrite));
}

TraceCache::TraceCache(const TraceCache& other, ForInference /*tag*/) : TraceCache(other.root()) {
  const Trace& trace = other.stated();
  if (other.state_->inference) fail("optimize_for_inference: this trace is optimized already.");
  if (const auto reason = trace.why_short_lived())
    fail("optimize_for_inference: {}, so no one graph stands for every call.", *reason);
  if (!trace.captured().assignments.empty())
    log(LogLevel::kWarnings,
        "optimize_for_inference: the members that forward assigns stay as they are");
  if (const auto module = allow_incidental(trace.check_model()))
    fail("optimize_for_inference: a member of {} has changed since the trace. Trace again.",
         *module);
  if (const auto draw = trace.draw_in_training())
    refuse_training(GraphAccess::data(trace.graph()), *draw);
  state_->stated = other.state_->stated;
  state_->inference = std::make_shared<Inference>(other.graph());
  state_->stated->runner = std::make_shared<Runner>(state_->inference->graph());
}

TraceCache::~TraceCache() = default;

Outcome TraceCache::call(const Invocation& call) {
  if (is_lazy_mode() && (state_->inference || !state_->rewrites.empty()))
    fail(
        "replay: an edited graph cannot be called while this thread traces. Edit the outer trace.");
  // Inside another trace, the function's ops belong to that.
  if (is_lazy_mode() && call.run) return call.run(call.arguments.tensors);
  if (state_->inference) {
    if (const auto mismatch = stated().check_arguments(call.arguments))
      fail("replay: {}. Trace this call too, and optimize that trace.", mismatch->cause);
    stated().require_written_state();
    runner().check_call(call.arguments.tensors);
    return stated().outcome_of((*state_->inference)(call.arguments.tensors));
  }
  // Each check walks the whole model, so in other modes the variants come first.
  const bool variants_first =
      state_->stated && Modes::current() != GraphAccess::data(graph()).modes;
  if (auto outcome = variants_first ? state_->try_cached(call) : std::nullopt)
    return std::move(*outcome);
  if (state_->stated) {
    const auto mismatch = stated().check(call);
    if (!mismatch) return stated().replay(call, runner());
    allow_incidental(mismatch);
    if (!call.run) {
      fail(
          "replay: this call needs a trace of its own, for which its arguments must have the same "
          "C++ types as the traced ones. Convert them, or trace again.");
    }
  }
  if (auto outcome = variants_first ? std::nullopt : state_->try_cached(call))
    return std::move(*outcome);
  try {
    return state_->trace_and_replay(call, true);
  } catch (const GuardMiss&) {  // Only an assumption can miss on the very call that was traced.
    return state_->trace_and_replay(call, false);
  }
}

const Block& TraceCache::root() const { return state_->root; }
const Trace& TraceCache::stated() const { return *state_->stated->trace; }
const Runner& TraceCache::runner() const { return *state_->stated->runner; }
const Graph& TraceCache::graph() const { return runner().graph(); }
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
