#include "blockgraph/blocks/cli/commands.h"

#include <ATen/Parallel.h>
#include <fmt/format.h>

#include <algorithm>
#include <chrono>

#include "blockgraph/blocks/onnx/onnx.h"
#include "blockgraph/blocks/optimized.h"
#include "blockgraph/lazy/tensor/lazy_tensor.h"
#include "blockgraph/scope/error.h"

namespace blockgraph::cli {
namespace {

using Json = nlohmann::ordered_json;

Json json_of(const Totals& totals) {
  return {{"parameters", totals.parameters},
          {"trainable", totals.trainable},
          {"multiply_adds", totals.multiply_adds},
          {"activation_bytes", totals.activation_bytes},
          {"ops", totals.ops}};
}

Json json_of(const std::vector<TensorType>& types) {
  Json texts = Json::array();
  for (const TensorType& type : types) texts.push_back(type.to_string());
  return texts;
}

/// Returns the output's path, which by default is in this folder and is named after the model.
std::filesystem::path output_of(const Request& request, std::string_view extension) {
  std::filesystem::path output = !request.output.empty()
                                     ? request.output
                                     : request.file.filename().replace_extension(extension);
  if (std::error_code absent; std::filesystem::equivalent(output, request.file, absent))
    throw Error(
        fmt::format("{} is the model itself. Name another file with --output.", output.string()));
  return output;
}

Report wrote(const std::filesystem::path& file) {
  return {fmt::format("Wrote {}\n", file.string()), {{"file", file.string()}}};
}

Tensors real_inputs(const Model& model, const Request& request) {
  Tensors inputs = model.inputs(request.inputs);
  if (std::ranges::any_of(inputs, is_lazy))
    throw Error("timing needs one size for each axis. Give --input no range.");
  return inputs;
}

double median_seconds(int runs, const std::function<void()>& call) {
  constexpr int kWarmUps = 2;
  std::vector<double> seconds;
  while (std::ssize(seconds) < runs + kWarmUps) {
    const auto start = std::chrono::steady_clock::now();
    call();
    seconds.push_back(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  std::sort(seconds.begin() + kWarmUps, seconds.end());
  return seconds[kWarmUps + runs / 2];
}

}  // namespace

Report summarize(const Model& model, const Request& request, Progress& progress) {
  progress.set("tracing");
  const Summary summary = model.trace(model.inputs(request.inputs)).summary(request.depth);
  Json json = json_of(summary);
  json["peak_training_bytes"] = summary.peak_training_bytes;
  json["peak_inference_bytes"] = summary.peak_inference_bytes;
  for (const SummaryRow& row : summary.rows) {
    Json block{{"path", row.path},
               {"class", row.class_name},
               {"calls", row.calls},
               {"inputs", json_of(row.inputs)},
               {"outputs", json_of(row.outputs)}};
    block.update(json_of(row));
    json["blocks"].push_back(std::move(block));
  }
  return {c10::str(summary), std::move(json)};
}

Report draw_model(const Model& model, const Request& request, Progress& progress) {
  progress.set("tracing");
  const Tensors inputs =
      request.is_timed ? real_inputs(model, request) : model.inputs(request.inputs);
  const auto traced = model.trace(inputs);
  DrawOptions options = request.drawing;
  options.depth = request.depth;
  progress.set("timing");
  if (request.is_timed) options.profile = traced.profile(inputs);
  progress.set("drawing");
  const std::filesystem::path file = output_of(request, ".html");
  draw(traced.graph(), file, options);
  return wrote(file);
}

Report write_onnx([[maybe_unused]] const Model& model, [[maybe_unused]] const Request& request,
                  [[maybe_unused]] Progress& progress) {
#ifdef BLOCKGRAPH_HAS_ONNX
  progress.set("tracing");
  const at::NoGradGuard no_grad;
  const ExportedModule* exported = model.exported();
  // A scripted module can still change its mode, and a file for ONNX is one for inference.
  if (exported == nullptr && model.net().origin().module->is_training())
    model.net().origin().module->eval();
  if (exported != nullptr && exported->is_training())
    throw Error(
        "the model was exported in train mode. Call eval() in Python, and export it again.");
  const bool has_ranges = exported != nullptr && request.inputs.empty();
  if (!has_ranges && !request.largest.empty())
    throw Error("--largest shortens the ranges of a .pt2 file, and does not go with --input.");
  const auto traced = model.trace(has_ranges ? exported->lazy_inputs(request.largest)
                                             : model.inputs(request.inputs));
  OnnxOptions options = request.onnx;
  if (exported != nullptr) {
    options.input_names = exported->input_names();
    // A result that is None is no output, so the names would no longer line up.
    if (exported->output_names().size() == traced.graph().outputs().size())
      options.output_names = exported->output_names();
  }
  options.progress = [&](int64_t done, int64_t total) {
    progress.set(fmt::format("confirmed {} of {} sizes", done, total));
  };
  progress.set("translating");
  const std::filesystem::path file = output_of(request, ".onnx");
  export_onnx(traced, file, options);
  Report report = wrote(file);
  // The first note has the ranges of the named dimensions.
  if (const Summary summary = traced.summary(0); !summary.notes.empty()) {
    report.text += summary.notes.front() + '\n';
    report.json["ranges"] = summary.notes.front();
  }
  for (const auto& [name, value] :
       exported != nullptr ? exported->sample_integers() : std::vector<Named<int64_t>>()) {
    report.text += fmt::format("{} is fixed as {}.\n", name, value);
    report.json["fixed"][name] = value;
  }
  return report;
#else
  throw Error("this blockgraph was built without ONNX. Build it with -Donnx=enabled.");
#endif
}

Report plan(const Model& model, const Request& request, Progress& progress) {
  progress.set("planning");
  const TrainingPlan plan =
      model.trace(model.inputs(request.inputs)).plan_training(request.training);
  Json json{{"replicas", plan.options.replicas},
            {"micro_batches", plan.stages.micro_batches},
            {"sharded", plan.sharded},
            {"checkpointed", plan.checkpointed},
            {"seconds", plan.seconds}};
  for (const StageLoad& stage : plan.stages.stages) {
    json["stages"].push_back({{"first_block", stage.first_block},
                              {"load", stage.load},
                              {"weight_bytes", stage.weight_bytes},
                              {"peak_bytes", stage.peak_bytes}});
  }
  return {c10::str(plan), std::move(json)};
}

Report benchmark(const Model& model, const Request& request, Progress& progress) {
  const at::NoGradGuard no_grad;
  const Tensors inputs = real_inputs(model, request);
  progress.set("timing the model as it is");
  const double eager =
      median_seconds(request.runs, [&] { model.net().call_with(Model::forward, inputs); });
  progress.set("timing the optimized model");
  const auto fast = optimize_for_inference(model.net());
  const double optimized =
      median_seconds(request.runs, [&] { fast.call_with(Model::forward, inputs); });
  return {fmt::format(
              "Median of {} calls without gradients, with {} threads:\n  eager      {:10.3f} ms\n"
              "  optimized  {:10.3f} ms, {:.2f} times as fast\n",
              request.runs, at::get_num_threads(), eager * 1e3, optimized * 1e3, eager / optimized),
          {{"runs", request.runs},
           {"threads", at::get_num_threads()},
           {"eager_seconds", eager},
           {"optimized_seconds", optimized}}};
}

}  // namespace blockgraph::cli
