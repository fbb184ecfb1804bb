// Exports a public model to ONNX with named dimensions. The language model takes and gives its
// cache. usage: export gpt2|resnet18|smollm2 FOLDER FILE.onnx

#include <blockgraph/blockgraph.h>
#include <blockgraph/onnx.h>

#include <iostream>

#include "gpt2_keys.h"
#include "models/decoding.h"
#include "models/gpt2.h"
#include "models/resnet.h"

namespace bg = blockgraph;

namespace {

template <class Model>
auto loaded(Model model, const char* folder, const bg::LoadOptions& options = {}) {
  model->eval();
  auto net = bg::wrap(model);
  bg::load_weights(net, folder, options);
  return net;
}

void export_gpt2(const char* folder, const char* file) {
  const auto net =
      loaded(bg::defer([] { return models::Gpt2(); }), folder, {.map_key = map_gpt2_key});
  const bg::Dim batch("batch", 1, 8), length("length", 1, 1024);
  bg::export_onnx(net.trace(bg::lazy_tensor({batch, length}, torch::kLong)), file,
                  {.input_names = {"tokens"}, .output_names = {"logits"}});
}

void export_resnet(const char* folder, const char* file) {
  const auto net = loaded(bg::defer([] { return models::resnet18(); }), folder);
  const bg::Dim batch("batch", 1, 8), height("height", 32, 1024), width("width", 32, 1024);
  bg::export_onnx(net.trace(bg::lazy_tensor({batch, 3, height, width})), file,
                  {.input_names = {"images"}, .output_names = {"logits"}});
}

void export_smollm2(const char* folder, const char* file) {
  // The checkpoint lacks the rotary frequencies, which the constructor computes.
  const auto net = loaded(bg::defer(models::smollm2_135m), folder, {.allow_missing = true});
  bg::materialize(net["model.rotary_emb"]);
  const bg::Dim length("length", 1, 8), past("past", 0, 127);
  bg::OnnxOptions options{.input_names = {"tokens"}, .output_names = {"logits"}};
  std::vector<torch::Tensor> cache;
  for (int layer = 0; layer < 30; ++layer) {
    for (const std::string kind : {"keys.", "values."}) {
      cache.push_back(bg::lazy_tensor({1, 3, past, 64}));
      options.input_names.push_back(kind + std::to_string(layer));
    }
  }
  const auto tokens = bg::lazy_tensor({1, length}, torch::kLong);
  bg::export_onnx(net.trace_with(models::decode_after, tokens, cache), file, options);
}

}  // namespace

int main(int argc, char** argv) try {
  const std::map<std::string, void (*)(const char*, const char*)> jobs{
      {"gpt2", export_gpt2}, {"resnet18", export_resnet}, {"smollm2", export_smollm2}};
  if (argc != 4 || !jobs.contains(argv[1]))
    throw std::invalid_argument("usage: export gpt2|resnet18|smollm2 FOLDER FILE.onnx");
  const torch::NoGradGuard no_grad;
  jobs.at(argv[1])(argv[2], argv[3]);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
