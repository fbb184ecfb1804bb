// Serves one model with random weights, for inference_peers.py. The action "profile" prints one.
// usage: inference_benchmarks MODEL [avx2]

#include <blockgraph/blockgraph.h>
#include <hwy/targets.h>

#include "models/bert.h"
#include "models/decoding.h"
#include "models/gpt2.h"
#include "models/resnet.h"
#include "models/unet.h"
#include "models/vit.h"
#include "served_models.h"
#include "server.h"

namespace {

namespace bg = blockgraph;
namespace nn = torch::nn;
using bench::Actions;
using bench::answer;
using bench::print;
using torch::Tensor;

/// Large and plain work, on which libtorch's kernels or ours reach the machine's limits.
void machine() {
  constexpr int64_t kSize = 1536;
  nn::Linear square(nn::LinearOptions(kSize, kSize).bias(false));
  nn::Linear tall(nn::LinearOptions(kSize, 100'000).bias(false));
  const auto fast_square = bg::optimize_for_inference(bg::wrap(square));
  const auto fast_tall = bg::optimize_for_inference(bg::wrap(tall));
  const Tensor x = torch::randn({kSize, kSize});
  print("multiply_adds", kSize * kSize * kSize);
  print("bytes", static_cast<double>(tall->weight.nbytes()));
  answer({{"eager_product", [&] { square(x); }},
          {"our_product", [&] { fast_square(x); }},
          {"eager_read", [&] { tall(x[0]); }},
          {"our_read", [&] { fast_tall(x[0]); }}});
}

/// An action calls the model on all `requests`.
void serve(nn::Sequential model, const std::vector<Tensor>& requests) {
  model->eval();
  // With libtorch's default weights, a deep model's result would hardly depend on its input.
  for (const Tensor& weight : model->parameters()) {
    if (weight.dim() > 3) nn::init::kaiming_normal_(weight);
  }
  print("first_trace", bench::milliseconds([&] { bg::wrap(model).trace(requests[0]); }));
  const auto net = bg::wrap(model);
  const auto fast = bg::optimize_for_inference(net);
  const auto ours = [&] {
    for (const Tensor& x : requests) fast(x);
  };
  const auto eager = [&] {
    for (const Tensor& x : requests) model->forward(x);
  };
  print("peak_megabytes",
        bench::peak_megabytes([&] { print("first_call", bench::milliseconds(ours)); }));
  int64_t multiply_adds = 0;
  for (const Tensor& x : requests) multiply_adds += net.trace(x).summary().multiply_adds;
  print("multiply_adds", static_cast<double>(multiply_adds));
  print("parameters", static_cast<double>(net.trace(requests[0]).summary().parameters));
  const Tensor expected = model->forward(requests[0]);
  print("error", ((fast(requests[0]) - expected).abs().max() / expected.abs().max()).item<float>());
  const auto in_precision = [&](at::ScalarType dtype) -> bench::Action {
    const auto own = bg::wrap(model);
    own.config().precision(dtype);
    return [&, lowered = bg::optimize_for_inference(own)] {
      for (const Tensor& x : requests) lowered(x);
    };
  };
  answer({{"ours", ours},
          {"bfloat16", in_precision(torch::kBFloat16)},
          {"int8", in_precision(torch::kInt8)},
          {"eager", eager},
          {"trace", [&] { net.trace(requests[0]); }},
          {"profile", [&] { std::cout << fast.profile(requests[0]); }}});
}

/// Each action decodes a token, after a prompt of 32, and is named by its cache and its weights.
void decoding() {
  using Kind = models::KeyCache::Kind;
  models::Llama model = models::smollm2_135m();
  model->eval();
  const auto net = bg::wrap(model);
  const Tensor token = torch::ones({1, 1}, torch::kLong);
  print("parameters", static_cast<double>(net.trace(token).summary().parameters));
  Actions actions;
  for (const auto& [name, dtype] : {std::pair<std::string, at::ScalarType>{"eager", torch::kFloat},
                                    {"float32", torch::kFloat},
                                    {"bfloat16", torch::kBFloat16},
                                    {"int8", torch::kInt8}}) {
    const auto fast = bg::optimize_for_inference(net, {.weights = dtype});
    const auto cache = std::make_shared<models::KeyCache>(Kind::kIndexed, 1024);
    fast.call_with(models::decode, token.repeat({1, 32}), *cache);
    actions[name] = [&, fast, cache, is_eager = name == "eager"] {
      is_eager ? models::decode(*model, token, *cache)
               : fast.call_with(models::decode, token, *cache);
    };
    actions["profile"] = [&, fast, cache] {
      std::cout << fast.profile_with(models::decode, token, std::ref(*cache));
    };
  }
  answer(actions);
}

Tensor tokens(int64_t batch, int64_t length) {
  return torch::randint(1, 1000, {batch, length}, torch::kLong);
}

/// Returns 30 requests, each of another shape. inference_peers.py has the same ones.
std::vector<Tensor> traffic() {
  std::vector<Tensor> requests;
  for (int64_t i = 0; i < 30; ++i) requests.push_back(tokens(1 + i * 3 % 8, 5 + i * 37 % 60));
  return requests;
}

void run(const std::string& name) {
  using nn::Sequential;
  const Tensor image = torch::randn({1, 3, 224, 224});
  if (name == "machine") return machine();
  if (name == "smollm2") return decoding();
  if (name == "resnet") return serve(Sequential(models::resnet50()), {image});
  if (name == "resnet18") return serve(Sequential(models::resnet18()), {image});
  if (name == "gpt") return serve(Sequential(models::Gpt2()), {tokens(1, 128)});
  if (name == "minilm") return serve(Sequential(models::Bert()), traffic());
  if (name == "mobilenet") return serve(served::mobile_net(false), {image});
  if (name == "efficientnet") return serve(served::mobile_net(true), {image});
  if (name == "convnext") return serve(served::convnext_tiny(), {image});
  if (name == "unet")
    return serve(Sequential(models::UNet(models::UNetConfig{.width = 32})),
                 {torch::randn({1, 3, 128, 128})});
  if (name == "vit")
    return serve(Sequential(models::Vit(models::VitConfig{.width = 384, .heads = 6})), {image});
  if (name == "by_hand") return serve(served::transformer_by_hand(), {tokens(2, 256)});
  if (name == "lstm")
    return serve(Sequential(served::Tagger<nn::LSTM, nn::LSTMOptions>()), {tokens(8, 50)});
  if (name == "gru")
    return serve(Sequential(served::Tagger<nn::GRU, nn::GRUOptions>()), {tokens(1, 100)});
  if (name == "conv1d") return serve(served::convolutions_1d(), {torch::randn({1, 40, 1000})});
  if (name == "tower") return serve(served::board_tower(), {torch::randn({16, 3, 6, 7})});
  if (name == "atari") return serve(served::atari(), {torch::randn({1, 4, 84, 84})});
  TORCH_CHECK(name == "policy", "there is no model named ", name);
  serve(served::policy(), {torch::randn({1, 24})});
}

}  // namespace

int main(int argc, char** argv) try {
  TORCH_CHECK(argc == 2 || argc == 3, "usage: inference_benchmarks MODEL [avx2]");
  if (argc == 3) hwy::SetSupportedTargetsForTest(HWY_AVX2);
  torch::set_num_threads(1);
  const torch::NoGradGuard no_grad;
  run(argv[1]);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
