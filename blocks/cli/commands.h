#pragma once

#include <nlohmann/json.hpp>

#include "blockgraph/blocks/cli/model.h"
#include "blockgraph/blocks/cli/progress.h"
#include "blockgraph/blocks/onnx_options.h"
#include "blockgraph/lazy/draw/draw.h"

namespace blockgraph::cli {

/// All that the command line can say.
struct Request {
  std::filesystem::path file, output;
  std::vector<std::string> inputs;
  std::optional<int> depth;
  DrawOptions drawing;
  bool is_timed = false;
  OnnxOptions onnx;
  DimValues largest;
  TrainingOptions training;
  int runs = 20;
};

/// What a command found, for a reader and for a program.
struct Report {
  std::string text;
  nlohmann::ordered_json json;
};

using Command = Report (*)(const Model& model, const Request& request, Progress& progress);

Report summarize(const Model& model, const Request& request, Progress& progress);
Report draw_model(const Model& model, const Request& request, Progress& progress);
Report write_onnx(const Model& model, const Request& request, Progress& progress);
Report plan(const Model& model, const Request& request, Progress& progress);
Report benchmark(const Model& model, const Request& request, Progress& progress);

}  // namespace blockgraph::cli
