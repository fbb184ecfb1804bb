// Milliseconds for one model, a name and a figure a line, for inference_peers.py.
// usage: inference_benchmarks resnet|gpt THREADS

#include <blockgraph/blockgraph.h>

#include "measure.h"
#include "models/gpt2.h"
#include "models/resnet.h"

namespace {

namespace bg = blockgraph;

template <class Model>
void measure(Model model, const torch::Tensor& x, int rounds) {
  model->eval();
  const torch::NoGradGuard no_grad;
  std::cout << "first_trace " << bench::milliseconds([&] { bg::wrap(model).trace(x); }) << '\n';
  const auto net = bg::wrap(model);
  std::cout << "trace " << bench::medians({[&] { net.trace(x); }}, 21)[0] << '\n';
  std::optional<bg::Traced<torch::Tensor>> fast;
  std::cout << "optimizing "
            << bench::milliseconds([&] { fast = bg::optimize_for_inference(net.trace(x)); })
            << '\n';
  const auto times = bench::medians({[&] { model->forward(x); }, [&] { (*fast)(x); }}, rounds);
  const torch::Tensor expected = model->forward(x);
  std::cout << "eager " << times[0] << "\noptimized " << times[1] << "\nerror "
            << (((*fast)(x)-expected).abs().max() / expected.abs().max()).template item<float>()
            << '\n';
}

}  // namespace

int main(int argc, char** argv) try {
  TORCH_CHECK(argc == 3, "usage: inference_benchmarks resnet|gpt THREADS");
  torch::set_num_threads(std::stoi(argv[2]));
  if (std::string_view(argv[1]) == "resnet") {
    measure(models::resnet50(), torch::randn({1, 3, 224, 224}), 30);
  } else {
    measure(models::Gpt2(), torch::randint(50257, {1, 128}, torch::kLong), 10);
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
