// Measures one model, and prints a name and a figure a line, for inference_peers.py. Times are in
// milliseconds, and the weights are random.
// usage: inference_benchmarks machine|resnet|gpt|minilm|smollm2 THREADS

#include <blockgraph/blockgraph.h>

#include "measure.h"
#include "models/bert.h"
#include "models/decoding.h"
#include "models/gpt2.h"
#include "models/resnet.h"

namespace {

namespace bg = blockgraph;
namespace nn = torch::nn;
using torch::Tensor;

void print(const std::string& name, double figure) { std::cout << name << ' ' << figure << '\n'; }

/// The best rates that libtorch's kernels or ours reach on large, plain work.
void machine() {
  constexpr int64_t kSize = 1536;
  nn::Linear square(nn::LinearOptions(kSize, kSize).bias(false));
  nn::Linear tall(nn::LinearOptions(kSize, 100'000).bias(false));
  const Tensor x = torch::randn({kSize, kSize});
  const auto best = [](nn::Linear& layer, const Tensor& input) {
    const auto fast = bg::optimize_for_inference(bg::wrap(layer));
    return std::ranges::min(
        bench::medians({[&] { layer(input); }, [&] { fast(input); },
                        [&] { input.size(0) > 1 ? layer(input) : layer->weight.sum(); }},
                       7));
  };
  print("multiply_adds_per_ms", kSize * kSize * kSize / best(square, x));
  print("bytes_per_ms", static_cast<double>(tall->weight.nbytes()) / best(tall, x.narrow(0, 0, 1)));
}

template <class Model>
void fixed_shape(Model model, const Tensor& x, int rounds) {
  model->eval();
  print("first_trace", bench::milliseconds([&] { bg::wrap(model).trace(x); }));
  const auto net = bg::wrap(model);
  print("trace", bench::medians({[&] { net.trace(x); }}, 21)[0]);
  print("multiply_adds", static_cast<double>(net.trace(x).summary().multiply_adds));
  const auto fast = bg::optimize_for_inference(net);
  const auto graph = bg::optimize_for_inference(net.trace(x));
  print("first_call", bench::milliseconds([&] { fast(x); }));
  const auto times =
      bench::medians({[&] { model->forward(x); }, [&] { fast(x); }, [&] { graph(x); }}, rounds);
  print("eager", times[0]);
  print("optimized", times[1]);
  print("optimized_trace", times[2]);
  const Tensor expected = model->forward(x);
  print("error", ((fast(x) - expected).abs().max() / expected.abs().max()).template item<float>());
}

/// 60 requests, each of another shape. inference_peers.py has the same ones.
void traffic() {
  std::vector<Tensor> requests;
  for (int64_t i = 0; i < 60; ++i)
    requests.push_back(torch::randint(1, 30'000, {1 + i * 3 % 8, 5 + i * 37 % 60}, torch::kLong));
  const auto serve = [&](auto&& call) {
    for (const Tensor& tokens : requests) call(tokens);
  };
  models::Bert model(nullptr);
  std::optional<bg::Optimized<models::BertImpl>> fast;
  print("peak_megabytes", bench::peak_megabytes([&] {
          model = models::Bert();
          model->eval();
          fast = bg::optimize_for_inference(bg::wrap(model));
          print("first_call", bench::milliseconds([&] { serve(*fast); }));
        }));
  const auto net = bg::wrap(model);
  int64_t multiply_adds = 0;
  serve([&](const Tensor& tokens) { multiply_adds += net.trace(tokens).summary().multiply_adds; });
  print("multiply_adds", static_cast<double>(multiply_adds));
  print("weights_megabytes",
        static_cast<double>(net.trace(requests[0]).summary().parameters) * 4e-6);
  const auto times = bench::medians({[&] { serve(model); }, [&] { serve(*fast); }}, 2);
  print("eager", times[0]);
  print("optimized", times[1]);
}

/// The time of a token, after a prompt of 32.
void decoding() {
  using Kind = models::KeyCache::Kind;
  models::Llama model = models::smollm2_135m();
  model->eval();
  const auto net = bg::wrap(model);
  const auto fast = bg::optimize_for_inference(net);
  const auto int8 = bg::optimize_for_inference(net, {.weights = torch::kInt8});
  const auto bfloat16 = bg::optimize_for_inference(net, {.weights = torch::kBFloat16});
  const Tensor token = torch::ones({1, 1}, torch::kLong);
  print("weights_megabytes", static_cast<double>(net.trace(token).summary().parameters) * 4e-6);
  for (const auto& [name, kind] : {std::pair<std::string, Kind>{"growing", Kind::kGrowing},
                                   {"indexed", Kind::kIndexed},
                                   {"masked", Kind::kMasked}}) {
    std::vector<models::KeyCache> caches;
    for (int i = 0; i < 4; ++i)
      fast.call_with(models::decode, token.repeat({1, 32}), caches.emplace_back(kind, 128));
    const auto times =
        bench::medians({[&] { models::decode(*model, token, caches[0]); },
                        [&] { fast.call_with(models::decode, token, caches[1]); },
                        [&] { bfloat16.call_with(models::decode, token, caches[2]); },
                        [&] { int8.call_with(models::decode, token, caches[3]); }},
                       31);
    for (size_t i = 0; const char* variant : {"_eager", "_float32", "_bfloat16", "_int8"})
      print(name + variant, times[i++]);
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const std::map<std::string, bench::Action> jobs{
      {"machine", machine},
      {"resnet", [] { fixed_shape(models::resnet50(), torch::randn({1, 3, 224, 224}), 12); }},
      {"gpt",
       [] { fixed_shape(models::Gpt2(), torch::randint(50257, {1, 128}, torch::kLong), 4); }},
      {"minilm", traffic},
      {"smollm2", decoding}};
  TORCH_CHECK(argc == 3 && jobs.contains(argv[1]),
              "usage: inference_benchmarks machine|resnet|gpt|minilm|smollm2 THREADS");
  torch::set_num_threads(std::stoi(argv[2]));
  const torch::NoGradGuard no_grad;
  jobs.at(argv[1])();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
