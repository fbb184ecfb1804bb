#include "blockgraph/blocks/trace_cache.h"

#include <ATen/EmptyTensor.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <mutex>

#include "blockgraph/blocks/live_runner.h"
#include "blockgraph/blocks/trace/optimized_trace.h"
#include "blockgraph/blocks/trace/trace.h"
#include "blockgraph/blocks/trace/trace_family.h"
#include "blockgraph/lazy/live/live_call.h"
#include "blockgraph/lazy/live/verify.h"
#include "blockgraph/scope/logger.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

void require_function(const Invocation& call, std::string_view operation) {
  if (call.run) return;
  fail(
      "{}: this call has to run forward, for which its arguments must have the same C++ types as "
      "the traced ones. Convert them, or call net(...).",
      operation);
}

/// For each argument, the tensor that it is, or null.
std::vector<const at::Tensor*> tensor_arguments(const Leaves& leaves) {
  std::vector<const at::Tensor*> tensors;
  for (size_t begin = 0; const size_t end : leaves.ends)
    tensors.push_back(end == std::exchange(begin, end) + 1 ? &leaves.tensors[end - 1] : nullptr);
  return tensors;
}

}  // namespace

struct TraceCache::State {
  struct Entry {
    std::type_index types = typeid(void);
    std::shared_ptr<const Trace> trace;
    std::shared_ptr<const Runner> runner;
    bool operator==(const Entry&) const = default;
  };

  Block root;
  bool watch_gradients = false;
  /// The trace that the user asked for.
  Entry requested;
  std::vector<Rewrite> rewrites;
  std::shared_ptr<const OptimizedTrace> inference;
  std::optional<TraceFamily> family;
  /// This is set if the trace has named dimensions.
  std::optional<Graph> described;
  LiveRunner live{root};
  std::mutex mutex;
  /// The edited graphs of calls with other strides or modes, the most recently used first.
  std::vector<Entry> variants;

  Gate& gate() const { return *Tree::of(root).gate; }

  /// Sets `requested`. The caller must have the model to itself.
  void trace(const Invocation& call, TraceOptions options) {
    options.watch_gradients = watch_gradients;
    std::shared_ptr<const Trace> made;
    try {
      made = std::make_shared<Trace>(root, call, options);
    } catch (const NeedsPointers& need) {
      log(LogLevel::kPhases, "{} Tracing again, with every op computed.", message_of(need));
      options.computes_all = true;
      made = std::make_shared<Trace>(root, call, options);
    }
    requested = {call.types, made, {made, &made->runner()}};
  }

  /// Sets `family`, and with named dimensions `described`.
  void describe(std::shared_ptr<const NamedDims> named) {
    family.emplace(root, std::move(named), requested.trace, rewrites, watch_gradients);
    if (!family->named().dims().empty()) described = family->describe(requested.runner->graph());
  }

  std::unique_ptr<State> fixed_at(const Point& point, std::string_view operation) const {
    // NOLINTNEXTLINE(modernize-make-unique): it cannot fill an aggregate from braces.
    std::unique_ptr<State> fixed(new State{root, watch_gradients, {}, rewrites});
    {
      const Gate::Alone alone(gate(), operation);
      allow_tolerable(requested.trace->check_model());
      const ModesGuard modes(requested.trace->recording().data().modes);
      fixed->trace(family->named().call_at(point), {{.counts = std::vector<int64_t>()}});
    }
    if (!rewrites.empty()) {
      fixed->requested.runner =
          std::make_shared<Runner>(rewritten(fixed->requested.trace->graph(), rewrites));
    }
    fixed->describe(family->named().fixed_at(point));
    return fixed;
  }

  std::vector<Entry> snapshot() {
    const std::scoped_lock lock(mutex);
    return variants;
  }

  void remember(const Entry& entry) {
    const std::scoped_lock lock(mutex);
    std::erase(variants, entry);
    variants.insert(variants.begin(), entry);
    if (variants.size() > LiveRunner::kDefaultCapacity) variants.pop_back();
  }

  std::optional<Outcome> try_replay(const Invocation& call) {
    const Gate::Shared inside(gate());
    const auto mismatch = requested.trace->check(call);
    if (!mismatch && requested.trace->is_replayable())
      return requested.trace->replay(call, *requested.runner);
    allow_tolerable(mismatch);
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

  Outcome run_forward(const Invocation& call) {
    Outcome outcome;
    live.run(call.types, tensor_arguments(call.arguments),
             [&] { outcome = call.run(call.arguments.tensors); });
    return outcome;
  }

  /// Edits need a graph. Forward runs lazily, as the call that it is, and its graph does the rest.
  Outcome run_edited(const Invocation& call) {
    requested.runner->require_real(call.arguments.tensors);
    const Gate::Alone alone(gate(), "replay");
    const auto trace = std::make_shared<const Trace>(
        root, call,
        TraceOptions{{.assume_unequal = false, .counts_as_call = true}, watch_gradients});
    const Capture& capture = trace->recording().capture;
    Entry entry{call.types, trace, nullptr};
    try {
      entry.runner = std::make_shared<Runner>(rewritten(trace->graph(), rewrites));
      entry.runner->require_data(call.arguments.tensors);
    } catch (...) {
      if (capture.unrepeatable) {
        carry_out(trace->recording().data(), call.arguments.tensors, capture.survivors,
                  {.writes = [](auto&) { return true; }, .draws = true});
      }
      throw;
    }
    auto fill_in = c10::make_scope_exit([&] {
      carry_out(trace->recording().data(), call.arguments.tensors, capture.survivors, {});
    });
    Outcome outcome = trace->replay(call, *entry.runner);
    fill_in.release();
    if (trace->is_replayable()) remember(entry);
    return outcome;
  }
};

TraceCache::TraceCache(std::unique_ptr<State> state) : state_(std::move(state)) {}

TraceCache::TraceCache(const Block& root, const Example& example, bool watch_gradients)
    : state_(new State{root, watch_gradients}) {
  // The call refers to what the example owns, which the named dimensions keep.
  const Invocation call = example.invoke();
  const auto named = NamedDims::of(example, call.arguments);
  {
    const Gate::Alone alone(state_->gate(), "trace");
    if (named->dims().empty()) {
      state_->trace(call, {});
    } else {
      state_->trace(named->call_at(largest_point(named->dims())),
                    {{.counts = std::vector<int64_t>()}, watch_gradients, named});
    }
  }
  state_->describe(named);
}

TraceCache::TraceCache(const TraceCache& other, std::function<Graph(const Graph&)> rewrite)
    : state_(new State{other.root(), other.state_->watch_gradients, other.state_->requested,
                       other.state_->rewrites}) {
  if (other.state_->inference)
    fail(
        "transform: this trace is optimized already. Transform it first, and for an inner value "
        "trace a function that returns it.");
  state_->requested.runner = std::make_shared<Runner>(rewrite(other.graph()));
  state_->rewrites.push_back(std::move(rewrite));
  state_->describe(other.retracer().shared_dims());
}

TraceCache::TraceCache(const TraceCache& other, ForInference /*tag*/)
    : state_(new State{other.root(), false, other.state_->requested}) {
  if (other.state_->inference) fail("optimize_for_inference: this trace is optimized already.");
  if (other.family() != nullptr) {
    fail(
        "optimize_for_inference: this trace has named dimensions, and an optimized trace holds for "
        "one shape. Optimize the net, which then takes any shape, or choose a shape with at().");
  }
  state_->inference = std::make_shared<OptimizedTrace>(root(), requested(), other.graph(),
                                                       !other.state_->rewrites.empty());
  state_->requested.runner = std::make_shared<Runner>(state_->inference->graph());
}

TraceCache::~TraceCache() = default;

Outcome TraceCache::call(const Invocation& call) {
  if (is_lazy_mode()) {
    if (state_->inference || !state_->rewrites.empty())
      fail(
          "replay: an edited graph cannot be called while this thread traces. Edit the outer "
          "trace.");
    // Inside another trace, the function's ops belong to that.
    require_function(call, "replay");
    return call.run(call.arguments.tensors);
  }
  if (state_->inference) return state_->inference->call(call, runner());
  if (auto outcome = state_->try_replay(call)) return std::move(*outcome);
  require_function(call, "replay");
  if (!state_->rewrites.empty()) return state_->run_edited(call);
  runner().require_real(call.arguments.tensors);
  return state_->run_forward(call);
}

void TraceCache::verify(const Invocation& call) const {
  if (const auto fixed = at(call)) return fixed->verify(call);
  const Gate::Alone alone(state_->gate(), "verify");
  const Trace& trace = requested();
  const Recording& recording = trace.recording();
  allow_tolerable(trace.check(call));
  require_function(call, "verify");
  const ModesGuard modes(recording.data().modes);
  const std::vector<at::Tensor> inputs = trace.runner().for_rehearsal(call.arguments.tensors);
  Verification verification(trace.runner(), inputs);

  std::vector<std::pair<at::Tensor*, at::Tensor>> members;
  for (const Assignment& assignment : recording.capture.assignments) {
    if (trace.is_replayable()) members.emplace_back(assignment.member, *assignment.member);
  }
  std::vector<at::Tensor> results;
  {
    const auto undo = c10::make_scope_exit([&] {
      if (!trace.is_replayable()) return;  // Its C++ state has moved on, and so must its tensors.
      verification.undo_eager();
      for (const auto& [member, tensor] : members) *member = tensor;
    });
    const Tree& tree = Tree::of(root());
    const auto tensors = [&] { return tree.tensors(); };
    run_live({.index = tree.modules,
              .tensors = tensors,
              .has_builders = tree.builders > 0,
              .around = std::bind_front(&Verification::see_eager, &verification)},
             [&] { results = call.run(inputs).tensors; });
    for (at::Tensor& result : results) result = result.detach().clone();
  }
  verification.check_eager(results);
  if (&runner() != &trace.runner()) verification.check_edited(runner(), recording.results);
}

const Block& TraceCache::root() const { return state_->root; }
const Trace& TraceCache::requested() const { return *state_->requested.trace; }
const Runner& TraceCache::runner() const { return *state_->requested.runner; }
const Graph& TraceCache::graph() const { return runner().graph(); }
bool TraceCache::is_optimized() const { return state_->inference != nullptr; }

const TraceFamily* TraceCache::family() const {
  return state_->described ? &*state_->family : nullptr;
}
const TraceFamily& TraceCache::retracer() const { return state_->family.value(); }
const Graph& TraceCache::described() const {
  return state_->described ? *state_->described : graph();
}

std::shared_ptr<TraceCache> TraceCache::at(const DimValues& values,
                                           std::string_view operation) const {
  const Point point = TraceFamily::of(*this, operation).named().point_of(values, operation);
  return std::shared_ptr<TraceCache>(new TraceCache(state_->fixed_at(point, operation)));
}

std::shared_ptr<TraceCache> TraceCache::at(const Invocation& call) const {
  if (family() == nullptr) return nullptr;
  allow_tolerable(requested().check_arguments(call.arguments));
  const Point point = family()->named().point_of(call.arguments);
  return std::shared_ptr<TraceCache>(new TraceCache(state_->fixed_at(point, "trace")));
}

const at::Tensor& placeholder() {
  static const at::Tensor tensor = at::detail::empty_cpu({0}, at::kByte);
  return tensor;
}

bool note_changes(const Leaves& before, const Leaves& after, Outcome& outcome) {
  const auto is_same = [](const at::Tensor& a, const at::Tensor& b) { return a.is_same(b); };
  if (before.names == after.names && std::ranges::equal(before.tensors, after.tensors, is_same) &&
      std::ranges::equal(before.constants, after.constants, &Constant::is_same))
    return false;
  outcome.names.insert(outcome.names.end(), after.names.begin(), after.names.end());
  std::unordered_map<std::string_view, const Constant*> earlier;
  for (const Constant& constant : before.constants) earlier[constant.name] = &constant;
  for (const Constant& constant : after.constants) {
    const auto was = earlier.find(constant.name);
    if (was != earlier.end() && !was->second->is_same(constant))
      outcome.changed_constants.push_back(constant.name);
  }
  return true;
}

}  // namespace blockgraph::detail
