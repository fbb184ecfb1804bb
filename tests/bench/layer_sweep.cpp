// Times seeded random layers beside eager, and prints the worst of each kind: in an optimized
// model, or with fast kernels in forward and backward. usage: layer_sweep_benchmarks [serve|train
// [THREADS [LAYERS_OF_EACH_KIND]]]

#include <blockgraph/blockgraph.h>
#include <torch/torch.h>

#include <random>

#include "measure.h"

namespace {

namespace bg = blockgraph;
using torch::Tensor;

struct Layer {
  std::string title;
  std::function<Tensor()> run;
};

Tensor sample(at::IntArrayRef sizes, double spread = 1) {
  return torch::randn(sizes).mul_(spread).requires_grad_(torch::GradMode::is_enabled());
}

Layer convolution(int64_t batch, int64_t in, int64_t out, std::vector<int64_t> plane,
                  int64_t kernel, int64_t stride = 1, int64_t groups = 1, bool last = false) {
  const size_t dims = plane.size();
  std::vector<int64_t> sizes{out, in / groups};
  sizes.resize(dims + 2, kernel);
  plane.insert(plane.begin(), {batch, in});
  Tensor x = sample(plane);
  if (last) x = x.contiguous(at::MemoryFormat::ChannelsLast);
  return {c10::str(x.sizes(), " by ", at::IntArrayRef(sizes), ", stride ", stride),
          [=, w = sample(sizes), b = sample(out)] {
            if (dims == 1) return torch::conv1d(x, w, b, stride, kernel / 2, 1, groups);
            if (dims == 2) return torch::conv2d(x, w, b, stride, kernel / 2, 1, groups);
            return torch::conv3d(x, w, b, stride, kernel / 2, 1, groups);
          }};
}

Layer linear(int64_t rows, int64_t in, int64_t out) {
  return {c10::str(rows, " x ", in, " x ", out),
          [x = sample({rows, in}), w = sample({out, in}), b = sample(out)] {
            return torch::addmm(b, x, w.t());
          }};
}

Layer max_pooling(at::IntArrayRef sizes, int64_t kernel, int64_t stride) {
  return {c10::str(sizes, " by ", kernel, ", stride ", stride),
          [=, x = sample(sizes)] { return torch::max_pool2d(x, kernel, stride); }};
}

class Layers {
 public:
  using Kinds = std::vector<std::pair<std::string, Layer (Layers::*)()>>;
  static Kinds kinds() {
    return {{"linear", &Layers::any_linear},
            {"batched product", &Layers::product},
            {"attention", &Layers::attention},
            {"convolution", &Layers::dense},
            {"channels last", &Layers::channels_last},
            {"depthwise", &Layers::depthwise},
            {"grouped", &Layers::grouped},
            {"1-D convolution", &Layers::line},
            {"3-D convolution", &Layers::volume},
            {"transposed", &Layers::transposed},
            {"pooling", &Layers::pooling},
            {"norm and softmax", &Layers::rows},
            {"LSTM and GRU", &Layers::recurrent}};
  }

 private:
  int64_t pick(std::initializer_list<int64_t> all) { return all.begin()[random_() % all.size()]; }
  /// Returns a number whose logarithm is uniform.
  int64_t upto(int64_t least, int64_t most) {
    const double share = static_cast<double>(random_()) / std::mt19937::max();
    return std::llround(static_cast<double>(least) *
                        std::pow(static_cast<double>(most) / static_cast<double>(least), share));
  }
  int64_t channels() { return pick({3, 8, 16, 24, 32, 64, 96, 128, 256}); }

  Layer any_linear() { return linear(upto(1, 2048), upto(16, 2048), upto(1, 2048)); }
  Layer product() {
    const int64_t batch = upto(1, 32), depth = upto(8, 256);
    const Tensor a = sample({batch, upto(1, 256), depth});
    const int64_t columns = upto(4, 256);
    const Tensor b = pick({0, 1}) == 0 ? sample({batch, depth, columns})
                                       : sample({batch, columns, depth}).transpose(1, 2);
    return {c10::str(a.sizes(), b.sizes(), b.strides()), [=] { return torch::matmul(a, b); }};
  }
  Layer attention() {
    const Tensor x =
        sample({upto(1, 4), upto(4, 768), upto(2, 8), pick({16, 32, 64, 128})}).transpose(1, 2);
    const bool causal = pick({0, 1}) == 1;
    return {c10::str(x.sizes(), causal ? ", causal" : ""),
            [=] { return torch::scaled_dot_product_attention(x, x, x, {}, 0, causal); }};
  }
  Layer plane_by(int64_t in, int64_t out, int64_t groups, bool last = false) {
    const int64_t side = upto(2, 96);
    const int64_t batch = side < 20 ? upto(1, 32) : 1;
    const int64_t kernel = pick({groups > 1 ? 3 : 1, 3, 3, 5, in / groups < 9 ? 7 : 1});
    return convolution(batch, in, out, {side, side + pick({0, 1})}, kernel, pick({1, 1, 2}), groups,
                       last);
  }
  Layer dense() { return plane_by(channels(), channels(), 1); }
  Layer channels_last() { return plane_by(channels(), channels(), 1, true); }
  Layer depthwise() {
    const int64_t width = 2 * channels();
    return plane_by(width, width, width);
  }
  Layer grouped() {
    const int64_t groups = pick({2, 4, 32}), each = pick({2, 4, 8, 16});
    return plane_by(groups * each, groups * each, groups);
  }
  Layer line() {
    const int64_t in = channels();
    const bool each = pick({0, 0, 1}) == 1;
    return convolution(upto(1, 8), in, each ? in : channels(), {upto(8, 2048)}, pick({1, 3, 5, 15}),
                       pick({1, 1, 2, 3}), each ? in : 1);
  }
  Layer volume() {
    const int64_t side = upto(4, 24);
    return convolution(upto(1, 2), upto(2, 48), upto(4, 48), {upto(2, 12), side, side},
                       pick({1, 3, 3}), pick({1, 1, 2}));
  }
  Layer transposed() {
    const int64_t side = upto(2, 48), kernel = pick({2, 3, 4}), stride = pick({1, 2, 2, 2});
    const Tensor x = sample({upto(1, 4), channels(), side, side});
    const Tensor w = sample({x.size(1), channels(), kernel, kernel});
    return {c10::str(x.sizes(), " by ", w.sizes(), ", stride ", stride),
            [=] { return torch::conv_transpose2d(x, w, {}, stride, (kernel - 1) / 2); }};
  }
  Layer pooling() {
    const int64_t side = upto(6, 128);
    return max_pooling({upto(1, 4), channels(), side, side}, pick({2, 3, 5}), pick({1, 2, 3}));
  }
  Layer rows() {
    const Tensor x = sample({upto(8, 2048), upto(8, 2048)});
    if (pick({0, 1}) == 0) return {c10::str("softmax ", x.sizes()), [=] { return x.softmax(-1); }};
    if (torch::GradMode::is_enabled() && pick({0, 1}) == 0) {
      const int64_t side = upto(2, 48);
      const Tensor images = sample({upto(2, 16), channels(), side, side});
      return {c10::str("batch norm ", images.sizes()), [=, w = sample(images.size(1))] {
                return torch::batch_norm(images, w, w, {}, {}, true, 0.1, 1e-5, false);
              }};
    }
    return {c10::str("norm ", x.sizes()),
            [=, w = sample(x.size(1))] { return torch::layer_norm(x, w.sizes(), w, w); }};
  }
  Layer recurrent() {
    const int64_t gates = pick({3, 4}), width = upto(16, 512);
    const Tensor x = sample({upto(1, 64), upto(1, 64), upto(8, 256)});
    const Tensor h = torch::zeros({1, x.size(1), width});
    const std::vector weights{sample({gates * width, x.size(2)}, 1. / 16),
                              sample({gates * width, width}, 1. / 16)};
    return {c10::str(x.sizes(), " by ", gates, " x ", width), [=] {
              return gates == 3
                         ? std::get<0>(torch::gru(x, h, weights, false, 1, 0, false, false, false))
                         : std::get<0>(
                               torch::lstm(x, {h, h}, weights, false, 1, 0, false, false, false));
            }};
  }

  std::mt19937 random_;
};

/// Returns how many times as fast as eager the layer is, and the microseconds that it adds.
std::pair<double, double> compare(const Layer& layer) {
  const bool trains = torch::GradMode::is_enabled();
  const auto net = bg::wrap(torch::nn::Identity());
  net.config().fast_kernels(trains);
  const auto fast = bg::optimize_for_inference(net);
  const Tensor gradient = torch::randn_like(layer.run());
  // The data is asked for, since a served result that nothing reads is never computed.
  const auto run = [&] {
    trains ? layer.run().backward(gradient) : void(layer.run().const_data_ptr());
  };
  const double once = bench::milliseconds(run);
  // A short layer is repeated, as it would be within a model.
  const auto repeats = static_cast<int>(1 / once) + 1;
  const auto repeat = [&](auto&... /*model*/) {
    for (int i = 0; i < repeats; ++i) run();
  };
  const auto ours = [&] { trains ? net.call_with(repeat) : fast.call_with(repeat); };
  const auto times = bench::medians({repeat, ours}, once > 5 ? 3 : 7);
  return {times[0] / times[1], 1000 * (times[1] - times[0]) / repeats};
}

}  // namespace

int main(int argc, char** argv) try {
  const torch::AutoGradMode grad_mode(argc > 1 && std::string_view(argv[1]) == "train");
  torch::set_num_threads(argc > 2 ? std::stoi(argv[2]) : 1);
  const int count = argc > 3 ? std::stoi(argv[3]) : 40;
  for (const Layer& layer :
       {convolution(64, 256, 256, {1, 1}, 1), convolution(1, 64, 3, {128, 128}, 9),
        convolution(32, 64, 64, {6, 7}, 3), linear(16384, 64, 1),
        max_pooling({1, 1, 1024, 1024}, 1024, 1024)})
    bench::report(layer.title, compare(layer).first, "times as fast as eager");
  const Tensor tiny = sample(4);
  bench::report("An op that is left to libtorch", compare({"", [&] { return tiny.neg(); }}).second,
                "microseconds more (target: under 1)");

  Layers layers;
  for (const auto& [kind, make] : Layers::kinds()) {
    std::vector<std::tuple<double, double, std::string>> results;
    for (int i = 0; i < count; ++i) {
      const Layer layer = (layers.*make)();
      const auto [ratio, added] = compare(layer);
      results.emplace_back(ratio, added, layer.title);
    }
    std::ranges::sort(results);
    bench::report(kind + ": the median", std::get<0>(results[results.size() / 2]),
                  "times as fast as eager");
    for (size_t i = 0; const auto& [ratio, added, title] : results) {
      if (i++ > 0 && ratio >= 0.95) break;
      bench::report("  " + title, ratio,
                    c10::str("(target: 0.95), ", std::lround(added), " microseconds more"));
    }
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
