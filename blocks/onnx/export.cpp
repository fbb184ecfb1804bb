// Decides whether a trace may become a file, and confirms it over its named dimensions.

#include <chrono>

#include "blockgraph/blocks/onnx/interface.h"
#include "blockgraph/blocks/trace/trace_family.h"
#include "blockgraph/lazy/dims/coverage.h"
#include "blockgraph/lazy/onnx/constants.h"
#include "blockgraph/lazy/onnx/decompose.h"
#include "blockgraph/lazy/onnx/onnx_file.h"
#include "blockgraph/scope/logger.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {

struct TracedAccess {
  static const TracedFunction& function_of(const TracedGraph& traced) { return *traced.traced_; }
};

namespace {

/// The version of the "blockgraph." entries among a file's metadata.
constexpr int kOnnxMetadataVersion = 1;

/// Whether a constant of the arguments says only which tensors they hold.
bool describes_structure(std::string_view constant) {
  return constant.ends_with(".size()") || constant.ends_with(".defined()") ||
         constant.ends_with(".has_value()");
}

void require_valid(const OnnxOptions& options) {
  if (options.samples && *options.samples < 1)
    fail("export_onnx: samples is {}, and must be at least 1.", *options.samples);
  if (options.opset < OnnxModel::kOldestOpset || options.opset > OnnxModel::kNewestOpset) {
    fail("export_onnx: opset is {}, and must be from {} to {}.", options.opset,
         OnnxModel::kOldestOpset, OnnxModel::kNewestOpset);
  }
}

void require_steady(const Trace& trace) {
  if (const auto why = trace.why_single_use()) {
    fail(
        "export_onnx: {}, so its graph holds for one call only. Keep state in tensors, and pass an "
        "integer that changes as an argument with a Dim. If it keeps a cache for each size, export "
        "a file for each with at().",
        *why);
  }
}

void require_exportable(const Trace& trace) {
  if (const auto module = trace.module_in_training())
    fail("export_onnx: {} was traced in train mode. Call eval() on the model, and trace again.",
         *module);
  if (const auto& refusal = trace.recording().data().refusal)
    fail("export_onnx: this graph cannot run. {}", *refusal);
  for (const std::string& constant : trace.recording().shape.changed_constants) {
    if (describes_structure(constant)) continue;
    fail(
        "export_onnx: forward changes {}, which is no tensor and so cannot be an output. Keep it "
        "in a tensor, or change it outside the traced function.",
        constant);
  }
}

/// Throws for what stands in the way of running forward again for an export.
void require_traceable(const TracedFunction& traced) {
  const Trace& trace = traced.unedited();
  const Capture& capture = trace.recording().capture;
  if (is_lazy_mode())
    fail("export_onnx: this thread is tracing. Export outside the traced function.");
  if (traced.is_optimized()) {
    fail(
        "export_onnx: this trace is optimized, and runs on kernels of its own. Export the trace "
        "that it was made from.");
  }
  require_exportable(trace);
  // Forward is not run again if that would be unsafe, or would change the model once more.
  if (!trace.has_comparable_arguments() ||
      (!capture.undone && !keeps_only_tables(trace.recording())))
    require_steady(trace);
}

/// Tells the user's function of the progress, or else the log from time to time.
class Progress {
 public:
  Progress(const OnnxOptions& options, int64_t total) : options_(options), total_(total) {}

  void report(int64_t done) {
    constexpr std::chrono::seconds kPause(5);
    if (options_.progress) return options_.progress(done, total_);
    if (Clock::now() - last_ < kPause) return;
    last_ = Clock::now();
    log(LogLevel::kWarnings, "export_onnx: confirmed {} of {} points so far", with_commas(done),
        with_commas(total_));
  }

 private:
  using Clock = std::chrono::steady_clock;
  const OnnxOptions& options_;
  int64_t total_;
  Clock::time_point last_ = Clock::now();
};

void require_no_objection(const Fit& fit) {
  if (!fit.objection()) return;
  fail("export_onnx: no one graph holds for all sizes. {} {}", *fit.objection(),
       fit.counts().empty() ? "Narrow the ranges, or export a file for each size with at()."
                            : "A count is a size that depends on values, as from nonzero. Let "
                              "forward do the same for any count, or keep sizes fixed with a mask. "
                              "For a named dimension, narrow its range.");
}

Coverage require_coverage(const Tracer& tracer, const Graph& graph, const OnnxOptions& options) {
  const std::span<const Dim> dims = tracer.dims;
  auto coverage = choose_coverage(dims.first(tracer.named), dims.subspan(tracer.named),
                                  options.samples, std::ssize(GraphAccess::data(graph).nodes));
  if (!coverage) {
    fail(
        "export_onnx: the named dimensions would have to be confirmed at over {} points. Narrow "
        "the ranges, give them a step, or set OnnxOptions::samples to less.",
        with_commas(kMostPoints));
  }
  return std::move(*coverage);
}

void confirm_points(Fit& fit, std::span<const Point> points, const OnnxOptions& options) {
  Progress progress(options, std::ssize(points));
  for (int64_t done = 0; const Point& point : points) {
    fit.confirm(point);
    require_no_objection(fit);
    progress.report(++done);
  }
}

void record_confirmation(OnnxModel& model, const Fit& fit, const Coverage& coverage) {
  std::vector<std::string> bounds;
  for (const Dim& dim : fit.named_dims()) {
    model.metadata.emplace_back("blockgraph.dim." + dim.name(), range_text(dim));
    std::ranges::transform(dim.bounds(), std::back_inserter(bounds), bound_text);
  }
  if (!bounds.empty())
    model.metadata.emplace_back("blockgraph.bounds", fmt::to_string(fmt::join(bounds, ", ")));
  model.metadata.emplace_back("blockgraph.coverage", coverage.text);
  if (fit.named_dims().empty()) return;
  const std::optional<int64_t> all = count_of(fit.named_dims());
  model.metadata.emplace_back("blockgraph.confirmed",
                              fit.confirmed() == all
                                  ? fmt::format("all {} points", fit.confirmed())
                                  : fmt::format("a sample of {}{} points", fit.confirmed(),
                                                all ? fmt::format(" of {}", *all) : ""));
}

/// The file has the tables that a first call makes at the largest sizes. Throws if a first call at
/// other sizes would give later ones other values, as one with dynamic rotary scaling does.
void require_same_tables(const TraceFamily& family) {
  constexpr int64_t kChecks = 4;
  const std::vector<Dim>& dims = family.named().dims();
  std::vector<Point> points = random_points(dims, kChecks);
  points.push_back(smallest_point(dims));
  for (const Point& point : points) {
    const auto [own, exported] = family.after_either_first_call(point);
    const auto site =
        lowering::find_other_constants(GraphAccess::data(own), GraphAccess::data(exported));
    if (!site) continue;
    fail(
        "export_onnx: at {}, {} computes with other values after a first call at those sizes than "
        "after one at the largest. Call the model once with the sizes whose tables the file should "
        "have, or export a file for each size with at().",
        point_text(dims, point), where(*site));
  }
}

OnnxModel lower_graph(const TraceFamily& family, const lowering::SymbolicGraph& graph,
                      const OnnxOptions& options) {
  return lowering::lower(graph, interface_of(family, graph, options), options.rules, options.opset);
}

OnnxModel lower_family(const TraceFamily& family, const OnnxOptions& options) {
  const Graph largest = lowering::decompose(family.largest_graph(), options.rules);
  Tracer tracer = family.tracer();
  if (tracer.dims.empty()) return lower_graph(family, {GraphAccess::data(largest)}, options);
  const Coverage coverage = require_coverage(tracer, largest, options);
  tracer.graph_at = [&, traced = tracer.graph_at](Point& point, bool placed) {
    return lowering::decompose(traced(point, placed), options.rules);
  };
  Fit fit(std::move(tracer), largest);
  // The ops that cannot be exported are reported first, and without the wait for all points.
  if (fit.objection())
    lowering::report_obstacles(GraphAccess::data(largest), options.rules, options.opset);
  require_no_objection(fit);
  const auto lower_fit = [&] { return lower_graph(family, {fit.pattern().data(), &fit}, options); };
  OnnxModel model = lower_fit();
  const size_t revision = fit.revision();
  if (family.is_warmed_up()) require_same_tables(family);
  confirm_points(fit, coverage.points, options);
  if (fit.revision() != revision) model = lower_fit();
  record_confirmation(model, fit, coverage);
  return model;
}

/// Returns the family of the model as it is now, after its first call.
TraceFamily trace_anew(const TracedFunction& traced, const OnnxOptions& options) {
  std::optional<TraceFamily> family;
  try {
    family = traced.family().after_first_call();
    if (!family->steady().why_single_use()) family->largest_graph();
  } catch (const Error& error) {
    // Where forward needs values, the user's own trace shows all such places.
    const Graph graph = lowering::decompose(traced.graph(), options.rules);
    lowering::report_obstacles(GraphAccess::data(graph), options.rules, options.opset);
    fail("export_onnx: {}", error.what());
  }
  require_steady(family->steady());
  require_exportable(family->largest());
  if (const auto place = family->find_drift()) {
    fail(
        "export_onnx: two calls of forward give different graphs, from {} on, so each call changes "
        "something that it depends on, such as a counter behind a pointer. Pass that in as an "
        "argument, with a Dim if it is an integer.",
        *place);
  }
  return std::move(*family);
}

/// A file draws from its engine's generator, so the user has to know that it draws.
void report_draws(const OnnxModel& model) {
  const auto draws = std::ranges::find(model.metadata, "blockgraph.random",
                                       &std::pair<std::string, std::string>::first);
  if (draws == model.metadata.end()) return;
  log(LogLevel::kWarnings,
      "export_onnx: the file draws other random numbers than libtorch, from the same "
      "distributions, for {}. To control them, pass them in as an input.",
      draws->second);
}

}  // namespace

void export_onnx_with(const TracedGraph& traced, const std::filesystem::path& path,
                      const OnnxOptions& options, OnnxEncoder encode) {
  const TracedFunction& function = TracedAccess::function_of(traced);
  require_writable(path);
  require_valid(options);
  require_traceable(function);
  const TraceFamily family = trace_anew(function, options);
  OnnxModel model = lower_family(family, options);
  model.name = display_path(*family.largest().recording().data().root);
  model.metadata.emplace(model.metadata.begin(), "blockgraph.version",
                         fmt::to_string(kOnnxMetadataVersion));
  report_draws(model);
  write_onnx(std::move(model), path, options.external_data_above, encode);
}

}  // namespace blockgraph::detail
