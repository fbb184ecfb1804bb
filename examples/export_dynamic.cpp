// Exports a detector, whose number of boxes depends on the image, and an encoder-decoder with a
// growing cache. Their weights are random. usage: export_dynamic [FOLDER]

#include <blockgraph/blockgraph.h>
#include <blockgraph/onnx.h>

#include <iostream>

#include "models/detector.h"
#include "models/translator.h"

namespace bg = blockgraph;

namespace {

void export_detector(const std::filesystem::path& folder) {
  models::Detector model;
  model->eval();
  const bg::Dim batch("batch", 1, 8), height("height", 32, 1024), width("width", 32, 1024);
  bg::export_onnx(
      bg::wrap(model).trace(bg::lazy_tensor({batch, 3, height, width})), folder / "detector.onnx",
      {.input_names = {"images"}, .output_names = {"image", "boxes", "scores", "labels"}});
}

void export_translator(const std::filesystem::path& folder) {
  models::Translator model;
  model->eval();
  const auto net = bg::wrap(model);
  const bg::Dim batch("batch", 1, 8), words("words", 1, 512);
  const auto source = bg::lazy_tensor({batch, words}, torch::kLong);
  bg::export_onnx(net.trace_with(&models::TranslatorImpl::encode, source), folder / "encoder.onnx",
                  {.input_names = {"source"}, .output_names = {"memory"}});

  // The table of positions ends at 512, so the tokens so far and the new ones are bounded together.
  const bg::Dim length("length", 1, 256), past("past", 0, 511);
  std::vector<torch::Tensor> cache(2);
  for (torch::Tensor& slot : cache)
    slot = bg::lazy_tensor({batch, 4, past.where(past + length <= 512), 32});
  const auto step =
      net.trace_with(&models::TranslatorImpl::decode, source, bg::lazy_tensor({batch, words, 64}),
                     bg::lazy_tensor({batch, length}, torch::kLong), cache);
  bg::export_onnx(step, folder / "decoder.onnx",
                  {.input_names = {"source", "memory", "tokens", "cache.0", "cache.1"},
                   .output_names = {"logits"}});
}

}  // namespace

int main(int argc, char** argv) try {
  const std::filesystem::path folder = argc > 1 ? argv[1] : "out";
  std::filesystem::create_directories(folder);
  const torch::NoGradGuard no_grad;
  export_detector(folder);
  export_translator(folder);
  std::cout << "Wrote detector.onnx, encoder.onnx and decoder.onnx to " << folder << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
