#include "blockgraph/blocks/trace/trace_family.h"

#include "blockgraph/lazy/dims/description.h"
#include "blockgraph/lazy/graph/same_graph.h"
#include "blockgraph/lazy/shapes/probe.h"
#include "blockgraph/lazy/tensor/lazy_storage.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

/// Whether a trace has failed as eager would, and not for lack of values.
bool is_failure_of_forward(const Error& error) {
  try {
    std::rethrow_if_nested(error);
  } catch (const NeedsData&) {
    return false;
  } catch (const ProbeFailure&) {
    return false;
  } catch (const std::exception& cause) {
    return !is_data_access(cause);
  }
  return false;
}

/// Returns where a later run of forward first differs from the traced one. Throws if the later one
/// does something that no graph can repeat.
std::optional<std::string> first_change(const Recording& traced, const Recording& now) {
  if (now.data().refusal && !traced.data().refusal) throw Error(*now.data().refusal);
  if (auto place = first_difference(traced.data(), now.data(), traced.results)) return place;
  const auto is_same = [](const Constant& a, const Constant& b) {
    return !a.is_comparable() || a.is_same(b);
  };
  const auto changed = std::ranges::mismatch(traced.shape.constants, now.shape.constants, is_same);
  if (changed.in1 == traced.shape.constants.end()) return std::nullopt;
  return changed.in1->name;
}

}  // namespace

Graph rewritten(Graph graph, std::span<const Rewrite> rewrites) {
  for (const Rewrite& rewrite : rewrites) graph = rewrite(graph);
  return graph;
}

TraceFamily::TraceFamily(Block root, std::shared_ptr<const NamedDims> named,
                         std::shared_ptr<const Trace> largest, std::vector<Rewrite> rewrites)
    : root_(std::move(root)),
      named_(std::move(named)),
      largest_(std::move(largest)),
      rewrites_(std::move(rewrites)) {}

const TraceFamily& TraceFamily::of(const TracedFunction& traced, std::string_view operation) {
  if (!traced.has_named_dims()) {
    fail(
        "{}: this trace has no named dimensions. Give lazy_tensor a Dim for a size, and trace "
        "again.",
        operation);
  }
  return traced.family();
}

TraceFamily TraceFamily::with(Rewrite rewrite) const {
  TraceFamily made(root_, named_, largest_, rewrites_);
  made.rewrites_.push_back(std::move(rewrite));
  return made;
}

void TraceFamily::require_steady(const Freezing& freezing) const {
  const auto refuse = [&](std::string_view cause) {
    fail(
        "{}: {}, so no one graph stands for every call. If only the first call is special, make "
        "one and trace again. Otherwise keep such state in arguments or in tensors that change in "
        "place, or {}.",
        freezing.operation, cause, freezing.remedy);
  };
  const auto refuse_single_use = [&](const Trace& trace) {
    if (const auto why = trace.why_single_use()) refuse(*why);
  };
  const Recording& traced = largest_->recording();
  if (!largest_->has_comparable_arguments()) {
    fail("{}: {}, so forward cannot run again to confirm its graph. Add either, or {}.",
         freezing.operation, *largest_->why_single_use(), freezing.remedy);
  }
  // Forward is not run again if that would change the model once more.
  if (!traced.capture.undone) refuse_single_use(*largest_);
  const Gate::Alone alone(*Tree::of(root_).gate, freezing.operation);
  const Point point = largest_point(named_->dims());
  const auto next = trace_at(point, {}, /*keeps_changes=*/true);
  if (const auto place = first_change(traced, next->recording())) {
    fail(
        "{}: forward no longer gives the traced graph, from {} on. If something has changed since "
        "the trace, trace again. If each call changes it, as with a counter behind a pointer, pass "
        "that in as an argument, or {}.",
        freezing.operation, *place, freezing.remedy);
  }
  if (!next->recording().capture.undone) return refuse_single_use(*next);
  const Warmup warmup(next);
  const auto later = trace_at(point, {&warmup, 1}, /*keeps_changes=*/false);
  refuse_single_use(*later);
  for (const ValueData& value : traced.data().values) {
    if (!value.hooks.empty() && !later->recording().capture.assignments.empty())
      refuse("forward replaces a member, which one of its gradient hooks may have captured");
  }
  const GraphData& steady = later->recording().data();
  const auto is_replaced = [&](ValueId id) { return steady[id].source.member != nullptr; };
  for (const NodeData& node : steady.nodes) {
    if (std::ranges::any_of(node.inputs, is_replaced))
      refuse(where(node.site) + " reads a member that forward replaces");
  }
  if (std::ranges::any_of(std::span(steady.outputs).first(later->recording().results), is_replaced))
    refuse("forward returns the earlier tensor of a member that it replaces");
  if (const auto place = first_change(traced, later->recording()))
    refuse(fmt::format("forward changes its state, and its next call differs from {} on", *place));
}

std::optional<std::string> TraceFamily::find_drift() const {
  const Gate::Alone alone(*Tree::of(root_).gate, "trace");
  const auto next = trace_at(largest_point(named_->dims()), warmups_, /*keeps_changes=*/false);
  return first_change(largest_->recording(), next->recording());
}

std::shared_ptr<const Trace> TraceFamily::trace_at(const Point& point,
                                                   std::span<const Warmup> warmups,
                                                   bool keeps_changes) const {
  const Warm warm(warmups);
  const ModesGuard modes(largest_->recording().data().modes);
  return std::make_shared<Trace>(root_, named_->call_at(point, all_lazy_),
                                 CaptureOptions{.spares_tensors = true,
                                                .keeps_changes = keeps_changes,
                                                .counts = std::vector<int64_t>()});
}

// A cache may grow with the sizes, so the first call has the largest, and under bounds more follow
// at the largest of each dimension. A cache that is made anew whenever a size changes shows at the
// smallest sizes. The graph that makes it is then the one for all sizes.
TraceFamily TraceFamily::after_first_call() const {
  const Gate::Alone alone(*Tree::of(root_).gate, "export_onnx");
  TraceFamily made = *this;
  made.all_lazy_ = true;
  // A first call that could not be undone may have registered its table, which the blocks then
  // lack.
  if (const Tree& tree = Tree::of(root_);
      !largest_->recording().capture.undone && tree.builders == 0)
    made.root_ = Tree::root_of(std::make_shared<Tree>(tree.blocks[0].module));
  const auto capture_of = [](const auto& trace) -> const Capture& {
    return trace->recording().capture;
  };
  const std::vector<Dim>& dims = named_->dims();
  const auto first_call = [&](const Point& point) {
    return made.trace_at(point, made.warmups_, /*keeps_changes=*/true);
  };
  const auto warm_up = [&](const std::shared_ptr<const Trace>& trace) {
    if (capture_of(trace).undone) made.warmups_.emplace_back(trace);
    made.largest_ = made.trace_at(largest_point(dims), made.warmups_, /*keeps_changes=*/false);
  };
  const auto first = made.largest_ = first_call(largest_point(dims));
  if (!capture_of(first).changed.empty() || first->why_single_use()) warm_up(first);
  made.steady_ = made.largest_;
  if (dims.empty() || made.steady_->why_single_use() || stop_) return made;
  std::vector<Point> others = highest_points(dims);
  others.push_back(smallest_point(dims));
  try {
    for (const Point& point : others) {
      const auto other = first_call(point);
      if (!capture_of(other).undone && other->why_single_use()) {
        made.steady_ = other;
        break;
      }
      if (capture_of(other).changed != capture_of(made.steady_).changed) warm_up(other);
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a fit reports it, with the point.
  }
  return made;
}

std::pair<Graph, Graph> TraceFamily::after_either_first_call(const Point& point) const {
  const Gate::Alone alone(*Tree::of(root_).gate, "export_onnx");
  const auto after = [&](std::span<const Warmup> warmups) {
    const Graph graph = finish(trace_at(point, warmups, /*keeps_changes=*/false)->graph(), warmups);
    // The tables have to outlive the warm-ups.
    GraphData data = GraphAccess::data(graph);
    for (ValueData& value : data.values) {
      if (value.source.live && value.source.member == nullptr)
        value.source = {.kept = value.source.get()};
    }
    return GraphAccess::make(std::move(data));
  };
  const Warmup own(trace_at(point, {}, /*keeps_changes=*/true));
  return {after({&own, 1}), after(warmups_)};
}

Graph TraceFamily::finish(Graph graph, std::span<const Warmup> warmups) const {
  for (const Warmup& warmup : warmups) graph = warmup.with_contents(graph);
  return rewritten(std::move(graph), rewrites_);
}

Tracer TraceFamily::tracer() const {
  std::vector<Dim> dims = named_->dims();
  for (const int64_t most : largest_->recording().capture.counts) {
    std::string name = fmt::format("count{}", dims.size() - named_->dims().size());
    while (std::ranges::count(dims, name, &Dim::name) > 0) name += '_';
    dims.emplace_back(name, 0, std::min<int64_t>(most, std::numeric_limits<int32_t>::max()));
  }
  return {std::move(dims), named_->dims().size(), std::bind_front(&TraceFamily::graph_at, this)};
}

Graph TraceFamily::describe(const Graph& largest) const {
  if (const auto why = largest_->why_single_use()) {
    return describe_without_fit(named_->dims(), largest,
                                fmt::format("No expressions were looked for, since {}.", *why));
  }
  return describe_with(Fit(tracer(), largest), largest);
}

Recording TraceFamily::record_at(const Point& point, bool placed,
                                 std::span<const Warmup> warmups) const {
  if (stop_) throw Error(*stop_);
  const Tree& tree = Tree::of(root_);
  const Warm warm(warmups);
  const ModesGuard modes(largest_->recording().data().modes);
  ModelView model = tree.view("trace");
  std::vector<int64_t> counts(point.begin() + std::ssize(named_->dims()), point.end());
  for (size_t i = 0; i < counts.size(); ++i) {
    if (counts[i] == largest_->recording().capture.counts[i]) counts[i] = AssumedCounts::kMost;
  }
  // A rewrite may look for blocks.
  const CaptureOptions options{.only_to_compare = !placed && rewrites_.empty(),
                               .similar = &largest_->recording().data(),
                               .spares_tensors = true,
                               .counts = std::move(counts),
                               .others_wait = [&] { return tree.gate->has_waiting_calls(); }};
  Recording recording =
      record(std::move(model), named_->call_at(point, all_lazy_), options, /*keeps_results=*/false);
  if (const Capture& capture = recording.capture; capture.unrepeatable && !capture.undone) {
    stop_ = fmt::format("with {} it {}.", point_text(named_->dims(), point), *capture.unrepeatable);
    throw Error(*stop_);
  }
  return recording;
}

Graph TraceFamily::graph_at(Point& point, bool placed) const {
  std::optional<Gate::Alone> alone(std::in_place, *Tree::of(root_).gate, "trace");
  const Recording& first = largest_->recording();
  const auto counts = std::span(point).subspan(named_->dims().size());
  std::vector<Warmup> warmups = warmups_;
  std::optional<Recording> recording;
  try {
    recording = record_at(point, placed, warmups);
  } catch (const Error& error) {
    if (counts.empty() || !is_failure_of_forward(error)) throw;
    // Eager fails for these counts too. The sizes still have to be confirmed, so with the largest.
    std::ranges::copy(first.capture.counts, counts.begin());
    recording = record_at(point, placed, warmups);
  }
  // A cache is not made anew at the sizes of the last warm-up. It is without that one, or else
  // after one more that shares no size with this point.
  const auto is_unlike = [&] { return recording->capture.changed != first.capture.changed; };
  if (is_unlike() && !warmups_.empty()) {
    warmups.pop_back();
    recording = record_at(point, placed, warmups);
  }
  if (is_unlike() && !warmups_.empty()) {
    warmups = warmups_;
    warmups.emplace_back(
        trace_at(opposite_point(named_->dims(), point), warmups, /*keeps_changes=*/true));
    recording = record_at(point, placed, warmups);
  }
  const Capture& capture = recording->capture;
  if (capture.unrepeatable && is_unlike())
    fail("with {} it {}.", point_text(named_->dims(), point), *capture.unrepeatable);
  if (recording->data().refusal && !first.data().refusal) throw Error(*recording->data().refusal);
  if (recording->names != first.names ||
      recording->shape.changed_constants != first.shape.changed_constants ||
      !std::ranges::equal(capture.assignments, first.capture.assignments, {}, &Assignment::member,
                          &Assignment::member))
    fail("it gives other results, or changes other members or arguments.");
  std::copy_n(capture.counts.begin(), std::min(counts.size(), capture.counts.size()),
              counts.begin());
  alone.reset();
  return finish(capture.graph, warmups);
}

}  // namespace blockgraph::detail
