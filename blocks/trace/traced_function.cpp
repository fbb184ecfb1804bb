#include "blockgraph/blocks/traced_function.h"

#include <c10/util/ScopeExit.h>

#include "blockgraph/blocks/live_runner.h"
#include "blockgraph/blocks/trace/callers.h"
#include "blockgraph/blocks/trace/freezing.h"
#include "blockgraph/lazy/graph/same_graph.h"
#include "blockgraph/lazy/live/live_call.h"
#include "blockgraph/lazy/live/verify.h"
#include "blockgraph/lazy/tensor/fast_kernels.h"
#include "blockgraph/scope/logger.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

/// The caller must have the model to itself.
std::shared_ptr<const Trace> trace_of(const Block& root, const Invocation& call,
                                      CaptureOptions options) {
  try {
    return std::make_shared<Trace>(root, call, options);
  } catch (const NeedsPointers& need) {
    log(LogLevel::kPhases, "{} Tracing again, with every op computed.", message_of(need));
    options.computes_all = true;
    return std::make_shared<Trace>(root, call, options);
  }
}

[[noreturn]] void refuse_other_types(std::string_view operation) {
  fail(
      "{}: these arguments must have the same C++ types as the traced ones. Convert them, or call "
      "net(...).",
      operation);
}

}  // namespace

TracedFunction::TracedFunction(Block root, std::shared_ptr<const TraceFamily> family, Graph graph)
    : root_(std::move(root)),
      family_(std::move(family)),
      graph_(std::move(graph)),
      described_(has_named_dims() ? family_->describe(graph_) : graph_),
      caller_(family_->rewrites().empty() ? call_live(root_)
                                          : call_edited(root_, *family_, graph_)) {}

TracedFunction::Pointer TracedFunction::of(const Block& root, TraceFamily family) {
  Graph graph = rewritten(with_origin(root, family), family.rewrites());
  return Pointer(
      new TracedFunction(root, std::make_shared<TraceFamily>(std::move(family)), std::move(graph)));
}

TracedFunction::Pointer TracedFunction::trace(const Block& root, const Example& example) {
  const auto named = NamedDims::of(example);
  std::optional<Gate::Alone> alone(std::in_place, *Tree::of(root).gate, "trace");
  const auto trace =
      trace_of(root, named->call_at(largest_point(named->dims())), named->capture_options());
  alone.reset();
  if (named->dims().empty())
    named->release_tensors(/*keeps_data=*/rests_on_values(trace->recording().data()));
  return of(root, {root, named, trace, {}});
}

TracedFunction::Pointer TracedFunction::edited(Rewrite rewrite) const {
  if (optimized_)
    fail(
        "transform: this trace is optimized already. Transform it first, and for an inner value "
        "trace a function that returns it.");
  Graph graph = rewrite(graph_);
  return Pointer(new TracedFunction(
      root_, std::make_shared<TraceFamily>(family_->with(std::move(rewrite))), std::move(graph)));
}

TracedFunction::Pointer TracedFunction::optimized() const {
  if (optimized_) fail("optimize_for_inference: this trace is optimized already.");
  if (has_named_dims()) {
    fail(
        "optimize_for_inference: this trace has named dimensions, and an optimized trace holds for "
        "one shape. Optimize the net, which then takes any shape, or choose a shape with at().");
  }
  auto made = std::make_shared<TracedFunction>(*this);
  std::tie(made->caller_, made->graph_) = call_optimized(root_, unedited(), graph_);
  made->described_ = made->graph_;
  made->optimized_ = true;
  return made;
}

TracedFunction::Pointer TracedFunction::at(const DimValues& values,
                                           std::string_view operation) const {
  const NamedDims& named = TraceFamily::of(*this, operation).named();
  const Point point = named.point_of(values, operation);
  std::optional<Gate::Alone> alone(std::in_place, *Tree::of(root_).gate, operation);
  const ModesGuard modes(unedited().recording().data().modes);
  const auto trace = trace_of(root_, named.call_at(point), named.capture_options());
  alone.reset();
  return of(root_, {root_, named.fixed_at(point), trace, family_->rewrites()});
}

TracedFunction::Pointer TracedFunction::again(const Invocation& call,
                                              std::string_view operation) const {
  const NamedDims& named = family_->named();
  unedited().check_arguments(call.arguments, named, operation);
  if (optimized_ || (!call.run && !has_named_dims() && !unedited().has_comparable_arguments()))
    return shared_from_this();
  const Point point = named.point_of(call.arguments);
  Invocation own = call.run ? call : named.call_at(point);
  own.arguments.tensors = call.arguments.tensors;
  std::optional<Gate::Alone> alone(std::in_place, *Tree::of(root_).gate, operation);
  const ModesGuard modes(unedited().recording().data().modes);
  const auto trace = trace_of(root_, own, {});
  alone.reset();
  if (!has_named_dims() && is_same_graph(trace->recording().data(), unedited().recording().data()))
    return shared_from_this();
  return of(root_, {root_, named.fixed_at(point), trace, family_->rewrites()});
}

TracedFunction::Pointer TracedFunction::runnable_for(const Invocation& call,
                                                     std::string_view operation) const {
  const auto is_replaced = [](const ValueData& value) { return value.source.member != nullptr; };
  if (has_named_dims() || std::ranges::any_of(unedited().recording().data().values, is_replaced))
    return again(call, operation);
  unedited().check_arguments(call.arguments, family_->named(), operation);
  return shared_from_this();
}

std::optional<Invocation> TracedFunction::substitute_for(const Invocation& call,
                                                         std::string_view operation) const {
  const NamedDims& named = family_->named();
  unedited().check_arguments(call.arguments, named, operation);
  if (call.run) return std::nullopt;
  if (!unedited().has_comparable_arguments() || unedited().recording().shape.arguments ||
      !std::ranges::all_of(call.arguments.constants, &Constant::is_comparable))
    refuse_other_types(operation);
  Invocation own = named.call_at(named.point_of(call.arguments));
  own.arguments.tensors = call.arguments.tensors;
  return own;
}

Outcome TracedFunction::call(const Invocation& call) const {
  if (is_lazy_mode()) {
    if (optimized_ || !family_->rewrites().empty())
      fail(
          "traced: an edited graph cannot be called while this thread traces. Edit the outer "
          "trace.");
    // Inside another trace, the function's ops belong to that.
    if (Outcome outcome; call.run) {
      run_in_trace(Tree::of(root_), [&] { outcome = call.run(call.arguments.tensors); });
      return outcome;
    }
  }
  const std::optional<Invocation> substitute = substitute_for(call, "traced");
  Outcome outcome = caller_->call(substitute ? *substitute : call);
  if (substitute && outcome.arguments) refuse_other_types("traced");
  return outcome;
}

void TracedFunction::verify(const Invocation& call) const {
  const Invocation own = substitute_for(call, "verify").value_or(call);
  const Pointer runnable = runnable_for(own, "verify");
  const Recording& recording = runnable->unedited().recording();
  const Tree& tree = Tree::of(root_);
  const Gate::Alone alone(*tree.gate, "verify");
  const ModesGuard modes(recording.data().modes);
  const FastKernels::Ban exact;
  const Runner traced(recording.capture.graph);
  const std::vector<at::Tensor> inputs = traced.for_rehearsal(own.arguments.tensors);
  Verification verification(traced, inputs);
  std::vector<at::Tensor> results;
  {
    // A trace of this very call tells which members it will assign. Where it changes other C++
    // state, its tensors must move on with that.
    std::optional<Trace> now;
    if (runnable->unedited().can_take_back_a_call())
      now.emplace(root_, own, CaptureOptions{.keeps_changes = true});
    const auto undo = c10::make_scope_exit([&] {
      if (!(now ? *now : runnable->unedited()).can_take_back_a_call()) return;
      verification.undo_eager();
      if (now) now->recording().capture.changes.undo();
    });
    const auto tensors = [&] { return tree.tensors(); };
    Outcome outcome;
    const auto visit_result = [&](auto visit) { return outcome.visit_result(visit); };
    run_live({.index = tree.modules,
              .tensors = tensors,
              .has_builders = tree.builders > 0,
              .watcher = &verification,
              .hooks = tree.hooks(),
              .results = visit_result},
             [&] { outcome = own.run(inputs); });
    results = std::move(outcome.tensors);
    for (at::Tensor& result : results) result = result.detach().clone();
  }
  verification.check_eager(results);
  if (optimized_ || !family_->rewrites().empty())
    verification.check_edited(Runner(runnable->graph_), recording.results);
}

const Trace& TracedFunction::unedited() const { return family_->largest(); }
bool TracedFunction::has_named_dims() const { return !family_->named().dims().empty(); }

}  // namespace blockgraph::detail
