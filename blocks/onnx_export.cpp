// Decides whether a trace may become a file, and confirms it over its named dimensions.

#include <chrono>

#include "blockgraph/blocks/onnx_interface.h"
#include "blockgraph/blocks/trace_family.h"
#include "blockgraph/lazy/onnx/decompose.h"
#include "blockgraph/lazy/onnx/onnx_file.h"
#include "blockgraph/scope/logger.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {

struct TracedAccess {
  static const TraceCache& cache(const TracedGraph& traced) { return *traced.cache_; }
};

namespace {

/// The version of the "blockgraph." entries among a file's metadata.
constexpr int kOnnxMetadataVersion = 1;
/// More points would take hours.
constexpr int64_t kMostPoints = 1'000'000;

/// Whether a constant of the arguments says only which tensors they hold.
bool describes_structure(std::string_view constant) {
  return constant.ends_with(".size()") || constant.ends_with(".defined()") ||
         constant.ends_with(".has_value()");
}

void require_exportable(const TraceCache& cache, const OnnxOptions& options) {
  const Trace& trace = cache.requested();
  if (is_lazy_mode())
    fail("export_onnx: this thread is tracing. Export outside the traced function.");
  if (cache.is_optimized())
    fail(
        "export_onnx: this trace is optimized, and runs on kernels of its own. Export the trace "
        "that it was made from.");
  if (const auto module = trace.module_in_training())
    fail("export_onnx: {} was traced in train mode. Call eval() on the model, and trace again.",
         *module);
  if (const auto& refusal = trace.recording().data().refusal)
    fail("export_onnx: this graph cannot run. {}", *refusal);
  if (const auto why = trace.why_single_use()) {
    fail(
        "export_onnx: {}, so its graph holds for one call only. Keep state in tensors, and pass an "
        "integer that changes as an argument with a Dim.",
        *why);
  }
  for (const std::string& constant : trace.recording().shape.changed_constants) {
    if (describes_structure(constant)) continue;
    fail(
        "export_onnx: forward changes {}, which is no tensor and so cannot be an output. Keep it "
        "in a "
        "tensor, or change it outside the traced function.",
        constant);
  }
  if (const auto mismatch = trace.check_model();
      mismatch && (!mismatch->tolerable || mismatch->changed_module)) {
    fail("export_onnx: {}. Trace again.",
         mismatch->tolerable
             ? fmt::format("a member of {} has changed since the trace", *mismatch->changed_module)
             : mismatch->cause);
  }
  if (options.samples && *options.samples < 1)
    fail("export_onnx: samples is {}, and must be at least 1.", *options.samples);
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
  fail(
      "export_onnx: no one graph holds for all sizes. {} Narrow the ranges, or export a file for "
      "each "
      "size with at().",
      *fit.objection());
}

void confirm_points(Fit& fit, const OnnxOptions& options) {
  const std::vector<Point> samples = random_points(fit.dims(), options.samples.value_or(0));
  const int64_t total = options.samples ? std::ssize(samples) : count_of(fit.dims());
  Progress progress(options, total);
  for (int64_t i = 0; i < total; ++i) {
    fit.confirm(options.samples ? samples[i] : nth_point(fit.dims(), i));
    require_no_objection(fit);
    progress.report(i + 1);
  }
}

OnnxModel lower_trace(const TraceCache& cache, const lowering::SymbolicGraph& graph,
                      const OnnxOptions& options) {
  const NamedDims* named = cache.family() != nullptr ? &cache.family()->named() : nullptr;
  OnnxModel model =
      lowering::lower(graph, interface_of(cache.requested(), named, graph, options), options.rules);
  model.name = display_path(*graph.data.root);
  model.metadata.emplace_back("blockgraph.version", fmt::to_string(kOnnxMetadataVersion));
  return model;
}

OnnxModel lower_family(const TraceCache& cache, const Graph& largest, const OnnxOptions& options) {
  const Tracer tracer = cache.family()->tracer();
  const int64_t points = count_of(tracer.dims);
  if (std::min(points, options.samples.value_or(points)) > kMostPoints) {
    fail(
        "export_onnx: the named dimensions have {} points, and at most {} can be confirmed. Narrow "
        "the "
        "ranges, give them a step, or set OnnxOptions::samples to less.",
        with_commas(points), with_commas(kMostPoints));
  }
  const auto decomposed = [&](const Point& point, bool placed) {
    return lowering::decompose(tracer.graph_at(point, placed), options.rules);
  };
  Fit fit({tracer.dims, decomposed}, largest);
  const auto lower_fit = [&] { return lower_trace(cache, {fit.pattern().data(), &fit}, options); };
  // The ops that cannot be exported are reported first, and without the wait for all points.
  if (fit.objection())
    lower_trace(*cache.at({}, "export_onnx"), {GraphAccess::data(largest)},
                {.rules = options.rules});
  require_no_objection(fit);
  OnnxModel model = lower_fit();
  const size_t revision = fit.revision();
  confirm_points(fit, options);
  if (fit.revision() != revision) model = lower_fit();
  for (const Dim& dim : fit.dims())
    model.metadata.emplace_back("blockgraph.dim." + dim.name(), range_text(dim));
  model.metadata.emplace_back("blockgraph.confirmed",
                              fit.confirmed() == points ? fmt::format("all {} points", points)
                                                        : fmt::format("a sample of {} of {} points",
                                                                      fit.confirmed(), points));
  return model;
}

}  // namespace

void export_onnx_with(const TracedGraph& traced, const std::filesystem::path& path,
                      const OnnxOptions& options, OnnxEncoder encode) {
  const TraceCache& cache = TracedAccess::cache(traced);
  require_writable(path);
  require_exportable(cache, options);
  const Graph graph = lowering::decompose(cache.graph(), options.rules);
  OnnxModel model = cache.family() != nullptr
                        ? lower_family(cache, graph, options)
                        : lower_trace(cache, {GraphAccess::data(graph)}, options);
  write_onnx(std::move(model), path, options.external_data_above, encode);
}

}  // namespace blockgraph::detail
