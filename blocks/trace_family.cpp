#include "blockgraph/blocks/trace_family.h"

#include "blockgraph/lazy/dims/description.h"
#include "blockgraph/lazy/members/module_regions.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {

Graph rewritten(Graph graph, std::span<const Rewrite> rewrites) {
  for (const Rewrite& rewrite : rewrites) graph = rewrite(graph);
  return graph;
}

TraceFamily::TraceFamily(Block root, std::shared_ptr<const NamedDims> named,
                         std::shared_ptr<const Trace> largest, std::vector<Rewrite> rewrites,
                         bool watch_gradients)
    : root_(std::move(root)),
      named_(std::move(named)),
      largest_(std::move(largest)),
      rewrites_(std::move(rewrites)),
      watch_gradients_(watch_gradients) {}

const TraceFamily& TraceFamily::of(const TraceCache& cache, std::string_view operation) {
  if (cache.family() == nullptr) {
    fail(
        "{}: this trace has no named dimensions. Give lazy_tensor a Dim for a size, and trace "
        "again.",
        operation);
  }
  return *cache.family();
}

Tracer TraceFamily::tracer() const {
  return {named_->dims(), std::bind_front(&TraceFamily::graph_at, this)};
}

Graph TraceFamily::describe(const Graph& largest) const {
  if (const auto why = largest_->why_single_use()) {
    return describe_without_fit(named_->dims(), largest,
                                fmt::format("No expressions were looked for, since {}.", *why));
  }
  return describe_with(Fit(tracer(), largest), largest);
}

Graph TraceFamily::graph_at(const Point& point, bool placed) const {
  const Tree& tree = Tree::of(root_);
  std::optional<Gate::Alone> alone(std::in_place, *tree.gate, "trace");
  if (stop_) throw Error(*stop_);
  const Recording& first = largest_->recording();
  const ModesGuard modes(first.data().modes);
  ModelView model = tree.view("trace");
  if (watch_gradients_) add_gradients(model.registered, model.regions);
  // A rewrite may look for blocks.
  const CaptureOptions options{.only_to_compare = !placed && rewrites_.empty(),
                               .others_wait = [&] { return tree.gate->has_waiting_calls(); }};
  const Recording recording =
      record(std::move(model), named_->call_at(point), options, /*keeps_results=*/false);
  const Capture& capture = recording.capture;
  if (capture.unrepeatable) {
    stop_ = fmt::format("with {} it {}.", point_text(named_->dims(), point), *capture.unrepeatable);
    throw Error(*stop_);
  }
  if (recording.data().refusal && !first.data().refusal) throw Error(*recording.data().refusal);
  if (recording.names != first.names ||
      recording.shape.changed_constants != first.shape.changed_constants ||
      !std::ranges::equal(capture.assignments, first.capture.assignments, {}, &Assignment::member,
                          &Assignment::member))
    fail("it gives other results, or changes other members or arguments.");
  alone.reset();
  return rewritten(capture.graph, rewrites_);
}

}  // namespace blockgraph::detail
