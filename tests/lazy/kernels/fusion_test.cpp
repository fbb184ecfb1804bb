// Seeded random models hold the kernels and their fusions to eager, at several shapes each, for
// each instruction set that this processor has.

#include <hwy/targets.h>

#include <future>
#include <random>

#include "support/inference.h"

namespace fusion_test {

using support::near;
using Tensors = std::vector<Tensor>;

/// Layers and elementwise ops, in place or not, on earlier results, of which it returns some.
class RandomModel : public nn::Module {
 public:
  explicit RandomModel(uint32_t seed) : seed_(seed), random_(seed) {
    channels_ = std::array<int64_t, 6>{1, 3, 16, 21, 50, 70}[pick(6)];
    for (int i = 0; i < 3; ++i) {
      const std::string name = std::to_string(i);
      const int64_t kernel = std::array<int64_t, 4>{1, 3, 3, 5}[pick(4)];
      convolutions_.emplace_back(
          register_module("conv" + name, nn::Conv2d(nn::Conv2dOptions(channels_, channels_, kernel)
                                                        .padding(kernel / 2)
                                                        .groups(pick(3) == 0 ? channels_ : 1)
                                                        .bias(pick(2) == 0))));
      linears_.emplace_back(register_module(
          "fc" + name, nn::Linear(nn::LinearOptions(channels_, channels_).bias(pick(2) == 0))));
    }
    last_ = register_module(
        "last", nn::Conv2d(nn::Conv2dOptions(channels_, 1 + pick(30), {1 + pick(3), 1 + pick(3)})
                               .stride({1 + pick(2), 1 + pick(3)})
                               .padding({2 + pick(2), 1 + pick(2)})
                               .dilation({1 + pick(2), 1})));
    scale_ = register_parameter("scale", torch::ones(channels_));
    mean_ = register_buffer("mean", torch::ones(channels_));
    support::unsettle(*this);
  }

  Tensor input(int64_t size) const {
    if (seed_ % 8 == 0)
      return torch::randn({1 + size % 2, size, size + 1, channels_}).permute({0, 3, 1, 2});
    if (seed_ % 2 == 0) return torch::randn({1 + size % 2, channels_, size, size + seed_ % 3});
    return size % 2 == 0 ? torch::randn({size, channels_}) : torch::randn({size, 9, channels_});
  }

  Tensors forward(const Tensor& input) {
    random_.seed(seed_);
    Tensors kept{input};
    Tensor x = layer(input);
    for (int step = 0; step < 12; ++step) {
      if (pick(4) == 0) kept.push_back(x);
      const Tensor& other = kept[pick(std::ssize(kept))];
      x = pick(4) == 0 ? layer(x) : pick(2) == 0 ? activate(x) : combine(x, other);
    }
    if (x.dim() == 4) kept.push_back(torch::max_pool2d(last_(x), {3, 2}, {2, 1}, {1, 1}).relu());
    kept.push_back(x);
    return kept;
  }

 private:
  int64_t pick(int64_t count) { return static_cast<int64_t>(random_() % count); }
  Tensor layer(const Tensor& x) {
    return x.dim() == 4 ? convolutions_[pick(3)](x) : linears_[pick(3)](x);
  }

  Tensor activate(Tensor x) {
    const bool in_place = pick(2) == 0;
    switch (pick(9)) {
      case 0:
        return in_place ? x.relu_() : x.relu();
      case 1:
        return in_place ? torch::gelu_(x) : torch::gelu(x, "tanh");
      case 2:
        return in_place ? torch::silu_(x) : torch::silu(x);
      case 3:
        return in_place ? x.sigmoid_() : x.sigmoid();
      case 4:
        return in_place ? x.tanh_() : x.tanh();
      case 5:
        return in_place ? torch::hardswish_(x) : torch::hardswish(x);
      case 6:
        return in_place ? torch::relu6_(x) : torch::hardtanh(x, -0.5, 2);
      case 7:
        return in_place ? torch::leaky_relu_(x, 0) : torch::leaky_relu(x, 0.2);
      default:
        return torch::dropout(x, 0.5, false);
    }
  }

  Tensor combine(const Tensor& x, const Tensor& other) {
    const Tensor each = x.dim() == 4 ? scale_.view({-1, 1, 1}) : scale_;
    switch (pick(18)) {
      case 0:
        return x.add_(other);
      case 1:
        return other + x;
      case 2:
        return x * other.sigmoid();
      case 3:
        return x.mul_(each) + each;
      case 4:
        return (x + 0.5).mul_(-1.5);
      case 5:
        return x.dim() == 3
                   ? x + x
                   : torch::batch_norm(x, scale_, {}, mean_, scale_, false, 0, 1e-5, false);
      case 6:
        return layer(other) + layer(x);
      case 7:
        return x.select(0, 0).neg_(), x;
      case 8:
        return torch::add(x, other, 2);
      case 9:
        return x * x.mean(-1, true).sigmoid() - other / 3;
      case 10:
        return x.dim() == 4 ? torch::hardsigmoid(torch::adaptive_avg_pool2d(x, {1, 1})) * x
                            : x * x.sigmoid();
      case 11:
        return x.size(-1) < 8 ? x : torch::layer_norm(x + other, x.size(-1), {}, {}, 0.1);
      case 12:
        return x.softmax(-1) / (each + 1);
      case 13:
        return torch::cat({x.tanh(), other}, 1).narrow(1, 1, x.size(1)).clone();
      case 14:
        return x.masked_fill(each > 1, -2);
      case 15:
        return std::async([&] { return x.neg_() + other; }).get();
      case 16:
        return x.dim() == 4 ? torch::avg_pool2d(x, 3, 1, 1)
                            : torch::rms_norm(x, channels_, scale_, 0.1);
      default:
        return x + x.const_data_ptr<float>()[0];
    }
  }

  uint32_t seed_;
  std::mt19937 random_;
  int64_t channels_;
  std::vector<nn::Conv2d> convolutions_;
  std::vector<nn::Linear> linears_;
  nn::Conv2d last_{nullptr};
  Tensor scale_, mean_;
};

/// Runs `check` for each instruction set and number of threads.
void everywhere(const std::function<void()>& check) {
  const torch::NoGradGuard no_grad;
  const int threads = torch::get_num_threads();
  for (const int64_t target : std::array<int64_t, 3>{0, HWY_AVX2, HWY_SSE2}) {
    if (target != 0 && (hwy::SupportedTargets() & target) == 0) continue;
    SCOPED_TRACE(target);
    hwy::SetSupportedTargetsForTest(target);
    torch::set_num_threads(target == HWY_AVX2 ? 1 : 2);
    check();
    hwy::SetSupportedTargetsForTest(0);
  }
  torch::set_num_threads(threads);
}

TEST(Fusion, RandomModelsStayNearEager) {
  uint32_t seed = 0;
  everywhere([&] {
    for (const uint32_t end = seed + 100; seed < end; ++seed) {
      const auto model = support::seeded<RandomModel>(seed);
      const auto fast = bg::optimize_for_inference(bg::wrap(model));
      for (const int64_t size : {1, 2, 7, 14, 19}) {
        const Tensor x = model->input(size);
        if (size == 19) x.data_ptr<float>()[seed % x.numel()] = NAN;
        const Tensors ours = fast(x.clone());
        const Tensors eager = model->forward(x.clone());
        for (size_t i = 0; i < eager.size(); ++i)
          ASSERT_TRUE(near(ours[i], eager[i]))
              << "seed " << seed << ", size " << size << ", result " << i;
      }
    }
  });
}

// Strides in dimensions of size 1 decide whether a later convolution has its channels last.
TEST(Fusion, EachResultHasEagersStridesEvenInDimensionsOfSizeOne) {
  const torch::NoGradGuard no_grad;
  const auto fast = bg::optimize_for_inference(bg::wrap(nn::Identity()));
  for (uint32_t seed = 0; seed < 1500; ++seed) {
    const auto chain = [&](auto&... /*model*/) {
      std::mt19937 random(seed);
      const auto pick = [&](int64_t count) { return static_cast<int64_t>(random() % count); };
      const auto shuffled = [&](const std::vector<int64_t>& sizes) {
        std::vector<int64_t> order{0, 2, 3, 1};
        if (pick(2) == 0) std::ranges::shuffle(order, random);
        return pick(3) == 0 ? torch::ones(sizes) : torch::empty_permuted(sizes, order).fill_(1);
      };
      const int64_t channels = 1 + 3 * pick(2);
      Tensor x = shuffled({1 + pick(2), channels, 1 + 8 * pick(2), 1 + 15 * pick(2)});
      const Tensor each = torch::ones(channels);
      std::vector<std::vector<int64_t>> strides;
      for (int step = 0; step < 8; ++step) {
        std::vector<int64_t> sizes = x.sizes().vec();
        for (int64_t& size : sizes) size = pick(3) == 0 ? 1 : size;
        const std::array<std::function<Tensor()>, 10> ops{
            [&] { return torch::conv2d(x, torch::ones({channels, channels, 3, 3}), each, 1, 1); },
            [&] { return torch::batch_norm(x, each, each, each, each, false, 0, 1e-5, false); },
            [&] { return x + shuffled(sizes); },
            [&] { return shuffled(sizes) * x; },
            [&] { return x * 2; },
            [&] { return x.relu(); },
            [&] { return torch::relu6(x); },
            [&] { return pick(2) == 0 ? torch::hardswish(x) : torch::gelu(x); },
            [&] { return x * torch::adaptive_avg_pool2d(x, {1, 1}).sigmoid(); },
            [&] { return torch::max_pool2d(x, 3, 1, 1); }};
        x = ops.at(step == 0 ? 0 : pick(ops.size()))();
        strides.push_back(x.strides().vec());
      }
      return strides;
    };
    ASSERT_EQ(fast.call_with(chain), chain()) << "seed " << seed;
  }
}

TEST(Fusion, ActivationsMatchOverTheWholeRange) {
  nn::Linear identity(nn::LinearOptions(1, 1).bias(false));
  nn::init::ones_(identity->weight);
  const auto fast = bg::optimize_for_inference(bg::wrap(identity));
  const Tensor x = torch::cat({torch::linspace(-12, 12, 2001),
                               torch::tensor({NAN, -INFINITY, -1e10F, 1e10F, -100.0F, 100.0F})})
                       .view({-1, 1});
  using Function = Tensor (*)(const Tensor&);
  everywhere([&] {
    for (const Function activate : std::initializer_list<Function>{
             torch::relu, torch::relu6, torch::silu, torch::sigmoid, torch::tanh, torch::hardswish,
             [](const Tensor& y) { return torch::gelu(y); },
             [](const Tensor& y) { return torch::gelu(y, "tanh"); }}) {
      const Tensor ours =
          fast.call_with([&](nn::LinearImpl& layer) { return activate(layer.forward(x)); });
      EXPECT_TRUE(torch::allclose(ours, activate(x.to(torch::kDouble)).to(torch::kFloat), 1e-5,
                                  1e-6, true));
    }
  });
}

TEST(Fusion, DeepAndWideProductsStayNearEager) {
  everywhere([] {
    torch::manual_seed(0);
    nn::Linear layer(1100, 101);
    nn::Conv2d conv(nn::Conv2dOptions(130, 53, 3).stride(2));
    nn::Conv2d tiled(nn::Conv2dOptions(17, 49, 3).padding({0, 2}));
    const auto check = [](auto& model, const Tensor& x, at::ScalarType weights = torch::kFloat,
                          double tolerance = 1e-4) {
      EXPECT_TRUE(
          near(bg::optimize_for_inference(bg::wrap(model), {weights})(x), model(x), tolerance))
          << x.sizes();
    };
    for (const int64_t rows : {0, 1, 5, 8, 17, 300}) {
      check(layer, torch::randn({rows, 1100}));
      check(layer, torch::randn({1100, rows}).t(), torch::kBFloat16, 1e-2);
      check(layer, torch::randn({rows, 1100}), torch::kInt8, 2e-2);
    }
    check(conv, torch::randn({2, 130, 15, 15}));
    check(conv, torch::randn({2, 130, 9, 9}).contiguous(at::MemoryFormat::ChannelsLast));
    check(tiled, torch::randn({2, 17, 45, 30}));
    check(tiled, torch::randn({1, 17, 7, 301}));
    const Tensor overflowing = torch::randn({1, 17, 20, 20});
    overflowing[0][3][9][9] = INFINITY;
    check(tiled, overflowing);
  });
}

/// Seeded calls of single layers, with sizes down to 1.
class RandomLayers : public testing::Test {
 protected:
  int64_t upto(int64_t most) { return 1 + static_cast<int64_t>(random_() % most); }
  void check(const std::function<Tensors()>& call, int round) {
    const Tensors ours = fast_.call_with([&](auto& /*model*/) { return call(); });
    const Tensors eager = call();
    for (size_t i = 0; i < eager.size(); ++i)
      EXPECT_TRUE(near(ours[i], eager[i])) << "round " << round;
  }

 private:
  std::mt19937 random_;
  bg::Optimized<nn::IdentityImpl> fast_ = bg::optimize_for_inference(bg::wrap(nn::Identity()));
};

TEST_F(RandomLayers, ConvolutionsAndPoolingsStayNearEager) {
  everywhere([&] {
    for (int round = 0; round < 150; ++round) {
      const int64_t dims = upto(3), groups = round % 3 == 0 ? upto(5) : 1;
      const int64_t kernel = upto(4), stride = upto(4), dilation = upto(2), padding = upto(3) - 1;
      std::vector<int64_t> sizes{upto(3), groups * (round % 6 == 0 ? 1 : upto(24))};
      std::vector<int64_t> filter{groups * upto(11), sizes[1] / groups};
      for (int64_t dim = 0; dim < dims; ++dim) {
        filter.push_back(upto(kernel));
        sizes.push_back(dilation * (kernel - 1) + upto(dims == 1 ? 300 : dims == 2 ? 30 : 6));
      }
      Tensor x = torch::randn(sizes);
      if (round % 4 == 0) x = x.movedim(1, -1).contiguous().movedim(-1, 1);
      const Tensor w = torch::randn(filter);
      const Tensor b = torch::randn(filter[0]);
      const Tensor back = torch::randn_like(w).transpose(0, 1).contiguous();
      check(
          [&]() -> Tensors {
            if (dims == 3)
              return {torch::conv3d(x, w, b, stride, padding, dilation, groups).relu()};
            if (dims == 1) {
              const Tensor y = torch::conv1d(x, w, b, 1, "same", dilation, groups);
              return {torch::conv1d(x, w, b, stride, padding, dilation, groups),
                      torch::max_pool1d(y, kernel, stride, kernel / 2),
                      torch::avg_pool1d(y, kernel, stride), torch::adaptive_avg_pool1d(y, 1),
                      groups > 1 ? y : torch::conv_transpose1d(x, back, b, stride, 0, stride - 1)};
            }
            const Tensor y = torch::conv2d(x, w, b, stride, padding, dilation, groups);
            return {
                torch::group_norm(y, groups, b, b, 0.1),
                torch::max_pool2d(y, kernel, stride, kernel / 2),
                torch::avg_pool2d(y, kernel, stride, kernel / 2),
                groups > 1 ? y : torch::conv_transpose2d(x, back, b, stride, 0, 0, 1, dilation)};
          },
          round);
    }
  });
}

TEST_F(RandomLayers, AnOutlierReachesOnlyTheWindowsThatHoldIt) {
  everywhere([&] {
    for (int round = 0; round < 30; ++round) {
      const int64_t side = 12 + upto(20), channels = 16 * upto(4), kernel = 1 + 2 * upto(2);
      const int64_t groups = round % 3 == 0 ? channels : 1;
      const Tensor x = torch::randn({upto(3), channels, side, side});
      x.slice(3, 11).fill_(std::array{-1e9F, -9999.0F, INFINITY, NAN}[round % 4]);
      const Tensor w = torch::randn({channels, channels / groups, kernel, kernel});
      check(
          [&] {
            return Tensors{
                torch::conv2d(x, w, {}, 1, kernel / 2, 1, groups).slice(3, 0, 11 - kernel / 2)};
          },
          round);
    }
  });
}

TEST_F(RandomLayers, HardCasesStayNearEager) {
  const torch::NoGradGuard no_grad;
  const Tensor masked = torch::randn({32, 32, 3, 3});
  masked.select(2, 2).zero_();
  const Tensor image = torch::randn({1, 32, 32, 32});
  image.slice(2, 11).fill_(-1e9);
  const Tensor q = torch::randn({1, 8, 2, 16}).transpose(1, 2);
  const Tensor learned = torch::randn({8, 8}).requires_grad_();
  check(
      [&] {
        return Tensors{
            torch::conv2d(image, masked, {}, 1, 1).slice(2, 0, 11),
            torch::layer_norm(torch::full({4, 768}, 0.7), 768, {}, {}, 1e-12) + 1,
            torch::scaled_dot_product_attention(q, q, q, learned),
            torch::conv2d(image, masked.slice(1, 0, 1), {}, 1, 1'000'000, 1'000'000, 32)};
      },
      0);
}

TEST_F(RandomLayers, ProductsAndAttentionByHandStayNearEager) {
  everywhere([&] {
    for (int round = 0; round < 60; ++round) {
      const int64_t batch = upto(2), heads = upto(3), queries = upto(90), keys = upto(90),
                    width = upto(30);
      const Tensor q = torch::randn({batch, queries, heads, width}).transpose(1, 2);
      const Tensor k = torch::randn({batch, round % 5 == 0 ? 1 : heads, keys, width});
      const Tensor v = torch::randn({batch, heads, keys, upto(40)});
      const Tensor mask = torch::rand({batch, 1, round % 2 == 0 ? 1 : queries, keys}) > 0.5;
      if (round % 7 == 0) mask[0][0][0] = true;
      check(
          [&] {
            const Tensor scores = (q.matmul(k.transpose(2, 3)) / 3).masked_fill(mask, -INFINITY);
            const Tensor weights = torch::dropout(scores.softmax(-1), 0.1, false);
            const Tensor mixed = weights.matmul(v);
            return Tensors{mixed, round % 3 == 0 ? weights : torch::bmm(q[0], q[0].transpose(1, 2)),
                           q.matmul(k[0][0].t().contiguous())};
          },
          round);
    }
  });
}

TEST_F(RandomLayers, RecurrentLayersStayNearEager) {
  everywhere([&] {
    for (int round = 0; round < 16; ++round) {
      const int64_t inputs = upto(40), width = upto(70), layers = upto(3);
      const auto options = [&](auto made) {
        return made.num_layers(layers)
            .bias(round % 2 == 0)
            .bidirectional(round % 4 < 2)
            .batch_first(round % 8 < 4);
      };
      nn::LSTM lstm(options(nn::LSTMOptions(inputs, width)));
      nn::GRU gru(options(nn::GRUOptions(inputs, width)));
      const Tensor x = torch::randn({upto(20), upto(20), inputs});
      check(
          [&] {
            const auto [y, state] = lstm(x, std::get<1>(lstm(x)));
            const auto [z, hidden] = gru(x, std::get<0>(state));
            return Tensors{y, std::get<0>(state), std::get<1>(state), z, hidden};
          },
          round);
    }
  });
}

TEST(Fusion, SumsAreAsExactAsEagers) {
  everywhere([] {
    torch::manual_seed(0);
    nn::Linear layer(1536, 384);
    const Tensor x = torch::randn({300, 1536});
    const Tensor exact = torch::linear(x.to(torch::kDouble), layer->weight.to(torch::kDouble),
                                       layer->bias.to(torch::kDouble));
    const auto error = [&](const Tensor& y) {
      return (y - exact).square().mean().sqrt().item<double>();
    };
    // One long sum has an error of 4e-7 here.
    EXPECT_LT(error(bg::optimize_for_inference(bg::wrap(layer))(x)),
              std::max(1.2 * error(layer(x)), 1.6e-7));
  });
}

TEST(Fusion, ANormWhoseVarianceOverflowsGivesNan) {
  const Tensor x = torch::linspace(-1e20, 1e20, 768);
  const auto fast =
      bg::optimize_for_inference(bg::wrap(nn::LayerNorm(nn::LayerNormOptions({768}))));
  EXPECT_TRUE(fast(x).isnan().all().item<bool>());
}

TEST(Fusion, ASoftmaxKeepsItsSmallestShares) {
  const Tensor x = torch::linspace(0, -100, 101);
  const auto logs = [&](auto&&...) { return x.softmax(0).log(); };
  everywhere([&] {
    EXPECT_TRUE(
        near(bg::optimize_for_inference(bg::wrap(nn::Identity())).call_with(logs), logs(), 1e-3));
  });
}

TEST(Fusion, AttentionStaysNearEager) {
  const auto fast = bg::optimize_for_inference(bg::wrap(nn::Identity()));
  std::mt19937 random(0);
  everywhere([&] {
    for (int round = 0; round < 100; ++round) {
      const auto upto = [&](int64_t most) { return 1 + static_cast<int64_t>(random() % most); };
      const int64_t batch = upto(2), group = upto(2), queries = upto(40), keys = upto(40),
                    width = upto(40);
      Tensor q = torch::randn({batch, queries, 2 * group, width}).transpose(1, 2) * 3;
      if (round % 3 == 0) q = q.contiguous();
      const Tensor k = torch::randn({batch, keys, 2, width}).transpose(1, 2);
      const Tensor v = torch::randn({batch, 2, keys, width});
      if (round % 7 == 0) k[0][1][0][0] = NAN;
      const std::array<std::optional<Tensor>, 5> masks{
          std::nullopt, std::nullopt, torch::rand({batch, 1, 1, keys}) > 0.3,
          torch::rand({queries, keys}) > 0.7, torch::randn({1, 2 * group, queries, keys})};
      const auto attend = [&](auto&&...) {
        return torch::scaled_dot_product_attention(
            q, k, v, masks[round % 5], 0, round % 5 == 1,
            round % 2 == 0 ? std::optional(0.3) : std::nullopt, group > 1);
      };
      EXPECT_TRUE(near(fast.call_with(attend), attend())) << "round " << round;
    }
  });
}

}  // namespace fusion_test
