// Takes whole training steps with AdamW on one model, for steps_peers.py, which has the same
// models. usage: steps_benchmarks MODEL

#include <blockgraph/blockgraph.h>

#include "models/gpt2.h"
#include "models/llama.h"
#include "models/resnet.h"
#include "models/unet.h"
#include "served_models.h"
#include "server.h"

namespace {

namespace bg = blockgraph;
namespace nn = torch::nn;
using torch::Tensor;
using LossFunction = Tensor (*)(nn::SequentialImpl& model, const Tensor& x, const Tensor& y);

Tensor classify(nn::SequentialImpl& model, const Tensor& x, const Tensor& y) {
  return torch::cross_entropy_loss(model.forward(x).flatten(0, -2), y.flatten());
}

Tensor regress(nn::SequentialImpl& model, const Tensor& x, const Tensor& y) {
  return torch::mse_loss(model.forward(x), y);
}

/// Returns the residual of Poisson's equation in two dimensions.
Tensor poisson(nn::SequentialImpl& model, const Tensor& points, const Tensor& y) {
  const Tensor x = points.detach().requires_grad_();
  const auto slope = [&](const Tensor& u) {
    return torch::autograd::grad({u.sum()}, {x}, {}, true, /*create_graph=*/true)[0];
  };
  const Tensor first = slope(model.forward(x));
  return torch::mse_loss(
      slope(first.select(1, 0)).select(1, 0) + slope(first.select(1, 1)).select(1, 1), y);
}

void train(nn::Sequential model, LossFunction loss, const Tensor& x, const Tensor& y) {
  torch::optim::AdamW optimizer(model->parameters(), 1e-5);
  const auto ours = [&](std::optional<at::ScalarType> precision) -> bench::Action {
    const auto net = bg::wrap(model);
    net.config().fast_kernels(true).precision(precision);
    return [&, net] {
      optimizer.zero_grad();
      net.call_with(loss, x, y).backward();
      bg::fused_step(optimizer);
    };
  };
  const auto eager = [&] {
    optimizer.zero_grad();
    loss(*model, x, y).backward();
    optimizer.step();
  };
  // Backward has twice forward's products. The two second derivatives make six forwards of one.
  const int64_t forward = bg::wrap(model).trace(x).summary().multiply_adds;
  bench::print("multiply_adds", static_cast<double>(3 * forward * (loss == poisson ? 6 : 1)));
  bench::answer(
      {{"ours", ours(std::nullopt)}, {"bfloat16", ours(torch::kBFloat16)}, {"eager", eager}});
}

nn::Sequential physics_informed() {
  nn::Sequential model(nn::Linear(2, 128), nn::Tanh());
  for (int i = 0; i < 3; ++i) model->extend(*nn::Sequential(nn::Linear(128, 128), nn::Tanh()));
  model->push_back(nn::Linear(128, 1));
  return model;
}

void run(const std::string& name) {
  using nn::Sequential;
  const auto labels = [](int64_t classes, at::IntArrayRef sizes) {
    return torch::randint(classes, sizes, torch::kLong);
  };
  const Tensor tokens = labels(4096, {8, 128});
  const Tensor images = torch::randn({8, 3, 224, 224});
  if (name == "gpt") {
    const models::Gpt2Config config{
        .vocabulary = 4096, .width = 384, .layers = 4, .heads = 6, .dropout = 0};
    return train(Sequential(models::Gpt2(config)), classify, tokens, tokens);
  }
  if (name == "llama") {
    const models::LlamaConfig config{.vocabulary = 4096,
                                     .width = 384,
                                     .mlp_width = 1024,
                                     .layers = 4,
                                     .heads = 6,
                                     .kv_heads = 2};
    return train(Sequential(models::Llama(config)), classify, tokens, tokens);
  }
  if (name == "resnet18")
    return train(Sequential(models::resnet18()), classify, images, labels(1000, 8));
  if (name == "mobilenet")
    return train(served::mobile_net(false), classify, images, labels(1000, 8));
  if (name == "unet")
    return train(Sequential(models::UNet(models::UNetConfig{.width = 32})), regress,
                 torch::randn({2, 3, 128, 128}), torch::randn({2, 2, 128, 128}));
  if (name == "gru")
    return train(Sequential(served::Tagger<nn::GRU, nn::GRUOptions>()), classify,
                 labels(1000, {32, 50}), labels(50, {32, 50}));
  if (name == "lstm")
    return train(Sequential(served::Tagger<nn::LSTM, nn::LSTMOptions>()), classify,
                 labels(1000, {32, 50}), labels(50, {32, 50}));
  if (name == "policy")
    return train(served::policy(), regress, torch::randn({64, 24}), torch::randn({64, 6}));
  if (name == "physics")
    return train(physics_informed(), poisson, torch::rand({1024, 2}), torch::randn(1024));
  throw std::invalid_argument("there is no model named " + name);
}

}  // namespace

int main(int argc, char** argv) try {
  torch::set_num_threads(1);
  run(argc > 1 ? argv[1] : "");
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
