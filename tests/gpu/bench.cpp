// Our side of bench.py, which has the same work in Python. Prints a name and a figure on each line.
// usage: gpu_benchmarks DEVICE

#include <ATen/DeviceAccelerator.h>
#include <blockgraph/blockgraph.h>

#include <iostream>

#include "../bench/measure.h"
#include "models/gpt2.h"
#include "models/resnet.h"

namespace {

namespace bg = blockgraph;
using torch::Tensor;

class Meter {
 public:
  explicit Meter(at::Device device) : device_(device) {}

  /// The median time of a call, among calls that follow each other without a wait.
  double milliseconds(const bench::Action& action, int calls) const {
    const auto repeated = [&] {
      for (int call = 0; call < calls; ++call) action();
      if (!device_.is_cpu()) at::accelerator::synchronizeDevice(0);
    };
    return bench::medians({repeated}, device_.is_cpu() ? 1 : 7)[0] / calls;
  }

  /// The most bytes that the device's tensors take during `action`.
  static int64_t peak_bytes(const bench::Action& action) {
    at::accelerator::resetPeakStats(0);
    action();
    return at::accelerator::getDeviceStats(0).allocated_bytes[0].peak;
  }

 private:
  at::Device device_;
};

void measure_training(at::Device device) {
  const auto loss = [](models::Gpt2Impl& model, const Tensor& x) {
    return torch::cross_entropy_loss(model.forward(x).flatten(0, 1), x.flatten());
  };
  models::Gpt2 model(models::Gpt2Config{.dropout = 0});
  model->to(device);
  const auto net = bg::wrap(model);
  const Tensor x = torch::randint(50257, {device.is_cpu() ? 1 : 8, device.is_cpu() ? 16 : 1024},
                                  at::device(device).dtype(torch::kLong));
  const auto step = [&] {
    model->zero_grad();
    net.call_with(loss, x).backward();
  };
  for (const std::string mode : {"plain", "checkpointed"}) {
    for (const bg::Block& layer : net["h"].children())
      layer.config().activation_checkpointing(mode != "plain");
    std::cout << mode << "_ms " << Meter(device).milliseconds(step, 2) << '\n';
    if (device.is_cpu()) continue;
    model->zero_grad();
    std::cout << mode << "_bytes " << Meter::peak_bytes(step) << '\n'
              << mode << "_predicted " << net.trace_with(loss, x).summary().peak_training_bytes
              << '\n';
  }
}

template <class Model>
void measure_inference(const std::string& name, Model model, const Tensor& x) {
  model->to(x.device());
  model->eval();
  const c10::InferenceMode mode;
  const auto fast = bg::optimize_for_inference(bg::wrap(model).trace(x));
  TORCH_CHECK(torch::allclose(fast(x), model->forward(x), 1e-2, 1e-2), name, " differs from eager");
  std::cout << name << "_ms "
            << Meter(x.device()).milliseconds([&] { fast(x); }, x.is_cpu() ? 1 : 50) << '\n';
}

}  // namespace

int main(int argc, char** argv) try {
  const at::Device device(argc == 2 ? argv[1] : "cuda");
  measure_training(device);
  measure_inference("resnet", models::resnet50(), torch::randn({1, 3, 224, 224}, device));
  measure_inference("gpt", models::Gpt2(),
                    torch::randint(50257, {1, 128}, at::device(device).dtype(torch::kLong)));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
