// Exports one model with random weights, and prints the milliseconds that tracing and exporting
// take together, for export_peers.py. usage: export_benchmarks resnet|gpt fixed|named FILE

#include <blockgraph/blockgraph.h>
#include <blockgraph/onnx.h>

#include "measure.h"
#include "models/gpt2.h"
#include "models/resnet.h"

namespace {

namespace bg = blockgraph;

template <class Model>
void measure(Model model, const torch::Tensor& example, const char* file) {
  model->eval();
  const bg::OnnxOptions options{.input_names = {"x"}, .progress = [](int64_t, int64_t) {}};
  std::cout << bench::milliseconds([&] {
    bg::export_onnx(bg::wrap(model).trace(example), file, options);
  }) << '\n';
}

}  // namespace

int main(int argc, char** argv) try {
  TORCH_CHECK(argc == 4, "usage: export_benchmarks resnet|gpt fixed|named FILE");
  torch::set_num_threads(1);
  const bool is_named = std::string_view(argv[2]) == "named";
  const bg::Size batch = is_named ? bg::Size(bg::Dim("batch", 1, 8)) : 1;
  if (std::string_view(argv[1]) == "resnet") {
    measure(models::resnet50(), bg::lazy_tensor({batch, 3, 224, 224}), argv[3]);
  } else {
    const bg::Size length = is_named ? bg::Size(bg::Dim("length", 1, 1024)) : 128;
    measure(models::Gpt2(), bg::lazy_tensor({batch, length}, torch::kLong), argv[3]);
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
