// Seeded random models hold the kernels and their fusions to eager, at several shapes each, for
// each instruction set that this processor has.

#include <hwy/targets.h>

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
    switch (pick(10)) {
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
        if (size == 19) x.view(-1)[seed % x.numel()] = NAN;
        const Tensors ours = fast(x.clone());
        const Tensors eager = model->forward(x.clone());
        for (size_t i = 0; i < eager.size(); ++i)
          ASSERT_TRUE(near(ours[i], eager[i]))
              << "seed " << seed << ", size " << size << ", result " << i;
      }
    }
  });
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

TEST(Fusion, AttentionStaysNearEager) {
  const auto fast = bg::optimize_for_inference(bg::wrap(nn::Identity()));
  std::mt19937 random(0);
  everywhere([&] {
    for (int round = 0; round < 100; ++round) {
      const auto upto = [&](int64_t most) { return 1 + static_cast<int64_t>(random() % most); };
      const int64_t batch = upto(2), group = upto(2), queries = upto(40), keys = upto(40),
                    width = upto(40);
      const Tensor q = torch::randn({batch, queries, 2 * group, width}).transpose(1, 2) * 3;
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
