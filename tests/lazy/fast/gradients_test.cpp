// Compares the fast kernels' results and gradients with float64, on seeded random programs.

#include <hwy/targets.h>

#include <random>

#include "support/checks.h"

namespace gradients_test {

using Tensors = std::vector<Tensor>;
using Program = std::function<Tensor(const Tensors&)>;

/// Returns the result and the inputs' gradients. At the second `order`, it adds the gradients of a
/// function of those.
Tensors outcome_of(const Program& program, const Tensors& given, at::ScalarType dtype, bool fast,
                   int order) {
  Tensors inputs;
  for (const Tensor& input : given)
    inputs.push_back(input.to(dtype, false, /*copy=*/true).requires_grad_());
  const auto net = support::wrap_lambda([&](const Tensor&) { return program(inputs); });
  net.config().fast_kernels(fast);
  torch::manual_seed(1);
  Tensors all{net(inputs[0])};
  for (Tensors last = all; order-- > 0; all.insert(all.end(), last.begin(), last.end())) {
    Tensor loss = torch::zeros({}, dtype);
    for (const Tensor& each : last) {
      if (each.defined()) loss = loss + (each * torch::randn(each.sizes()).to(dtype)).sum();
    }
    if (!loss.requires_grad()) break;
    last = torch::autograd::grad({loss}, inputs, {}, true, /*create_graph=*/order > 0,
                                 /*allow_unused=*/true);
  }
  return all;
}

class FastGradients : public testing::Test {
 protected:
  int64_t between(int64_t least, int64_t most) {
    return std::uniform_int_distribution(least, most)(engine_);
  }
  bool chance(int64_t one_in) { return between(1, one_in) == 1; }

  /// Runs so many cases on one thread and on three, and on each instruction set. More than half
  /// must have left libtorch's kernels.
  void repeat(int cases, const std::function<void()>& one) {
    const int threads = torch::get_num_threads();
    const char* more = std::getenv("GRADIENT_CASES");
    cases *= more != nullptr ? std::stoi(more) : 1;
    for (int i = 0; i < cases && !HasFailure(); ++i) {
      SCOPED_TRACE(c10::str("case ", i));
      engine_.seed(i);
      torch::manual_seed(i);
      torch::set_num_threads(i % 8 == 0 ? 3 : 1);
      // The better sets have the lower bits.
      const int64_t best = std::array<int64_t, 3>{1, HWY_AVX2, HWY_SSE2}.at(i % 3);
      hwy::SetSupportedTargetsForTest(hwy::SupportedTargets() & -best);
      one();
      hwy::SetSupportedTargetsForTest(0);
    }
    torch::set_num_threads(threads);
    EXPECT_GT(differing_, cases / (is_left_to_blas_ ? 40 : 2));
  }

  /// Each tensor must be as near to float64's as eager's is, or nearly, and have eager's strides.
  void check(const Program& program, const Tensors& inputs, int order = 1) {
    const Tensors exact = outcome_of(program, inputs, torch::kDouble, false, order);
    const Tensors eager = outcome_of(program, inputs, torch::kFloat, false, order);
    const Tensors fast = outcome_of(program, inputs, torch::kFloat, true, order);
    ASSERT_EQ(fast.size(), exact.size());
    EXPECT_EQ(fast[0].is_contiguous(), eager[0].is_contiguous());
    differing_ += int{!support::same_bits(fast, eager)};
    for (size_t i = 0; i < exact.size(); ++i) {
      const auto error = [&](const Tensor& got) {
        return got.defined() && exact[i].defined() ? (got - exact[i]).abs().max().item<double>()
               : got.defined() || exact[i].defined()
                   ? (got.defined() ? got : exact[i]).abs().max().item<double>()
                   : 0;
      };
      const double largest = exact[i].defined() ? exact[i].abs().max().item<double>() : 0;
      ASSERT_LE(error(fast[i]), 4 * error(eager[i]) + 4e-6 * largest + 1e-6)
          << "tensor " << i << " of " << inputs[0].sizes() << ", " << inputs.back().sizes();
    }
  }

  /// On Intel's processors, most plain products stay in MKL.
  bool is_left_to_blas_ = false;

 private:
  std::mt19937 engine_;
  int differing_ = 0;
};

TEST_F(FastGradients, Products) {
  is_left_to_blas_ = true;
  repeat(120, [&] {
    const auto size = [&] { return chance(8) ? between(200, 700) : between(1, 70); };
    const int64_t rows = size(), depth = size(), columns = size(),
                  batch = chance(3) ? between(1, 3) : 0;
    const std::array turned{chance(2), chance(2)};
    const auto matrix = [&](int64_t a, int64_t b, bool turns) {
      const Tensor m =
          torch::randn({std::max<int64_t>(batch, 1), turns ? b : a, (turns ? a : b) + 3});
      return batch > 0 ? m : m[0];
    };
    const int64_t cut = chance(2) ? 3 : 0;
    check(
        [&](const Tensors& t) {
          const auto side = [&](size_t i) {
            const Tensor part = t[i].narrow(-1, 1, t[i].size(-1) - 3);
            const Tensor own = cut > 0 ? part : part.contiguous();
            return turned.at(i) ? own.transpose(-1, -2) : own;
          };
          return batch > 0 ? side(0).bmm(side(1)) + t[2] : torch::addmm(t[2], side(0), side(1));
        },
        {matrix(rows, depth, turned[0]), matrix(depth, columns, turned[1]), torch::randn(columns)},
        2);
  });
}

TEST_F(FastGradients, Convolutions) {
  repeat(250, [&] {
    const int64_t dims = chance(5) ? 1 : chance(8) ? 3 : 2;
    const bool transposed = chance(4), is_depthwise = chance(5), is_common = dims == 2 && chance(3);
    const int64_t groups = is_depthwise ? between(2, 20) : chance(5) ? between(2, 3) : 1;
    const auto channels = [&] {
      return is_common && groups == 1 ? between(30, 90) : between(1, 24);
    };
    const int64_t inputs = is_depthwise ? 1 : channels(),
                  outputs = is_depthwise ? between(1, 2) : channels();
    std::vector<int64_t> x{between(1, 5), groups * (transposed ? outputs : inputs)},
        weight{groups * outputs, inputs};
    std::vector<int64_t> stride, padding, dilation, extra;
    const bool is_point = chance(6);
    for (int64_t dim = 0; dim < dims; ++dim) {
      weight.push_back(is_common ? 3 : is_point ? 1 : between(1, dims == 3 ? 3 : 5));
      stride.push_back(is_common || chance(2) ? 1 : between(2, 3));
      dilation.push_back(!is_common && chance(4) ? between(2, 3) : 1);
      const int64_t reach = (weight.back() - 1) * dilation.back();
      padding.push_back(is_point ? 0 : chance(2) ? reach / 2 : between(0, 3));
      extra.push_back(transposed ? between(0, stride.back() - 1) : 0);
      x.push_back((transposed ? 2 * padding.back() : reach) + between(1, dims == 1 ? 900
                                                                         : dims == 2
                                                                             ? (chance(8) ? 60 : 18)
                                                                             : 9));
    }
    SCOPED_TRACE(c10::str(at::IntArrayRef(weight), at::IntArrayRef(stride),
                          at::IntArrayRef(padding), at::IntArrayRef(dilation), transposed));
    check(
        [&](const Tensors& t) {
          return at::convolution(t[0], t[1], t[2], stride, padding, dilation, transposed, extra,
                                 groups);
        },
        {torch::randn(x), torch::randn(weight),
         torch::randn(groups * (transposed ? inputs : outputs))},
        chance(6) ? 2 : 1);
  });
}

TEST_F(FastGradients, Attention) {
  repeat(80, [&] {
    const int64_t batch = between(1, 2), groups = between(1, 3), heads = groups * between(1, 2),
                  width = between(1, 70);
    const int64_t queries = between(4, 110), keys = chance(2) ? queries : between(1, 130),
                  kind = between(0, 3);
    const Tensor allowed =
        (torch::rand({kind == 2 ? batch : 1, 1, kind == 2 ? 1 : queries, keys}) < 0.6);
    check(
        [&](const Tensors& t) {
          return at::scaled_dot_product_attention(
              t[0].transpose(1, 2), t[1], t[2].transpose(1, 2),
              kind < 2 ? std::nullopt : std::optional(allowed), 0, /*is_causal=*/kind == 1,
              kind == 0 ? std::optional(0.3) : std::nullopt, /*enable_gqa=*/true);
        },
        {torch::randn({batch, queries, heads, width}), torch::randn({batch, groups, keys, width}),
         torch::randn({batch, keys, groups, width})});
  });
}

TEST_F(FastGradients, RecurrentLayers) {
  repeat(50, [&] {
    const bool is_lstm = chance(2), has_biases = !chance(4), batch_first = chance(2),
               uses_output = !chance(4), shares_state = chance(3);
    const int64_t layers = between(1, 2), sides = between(1, 2), width = between(1, 80),
                  features = between(1, 30), batch = between(1, 13), length = between(1, 7);
    Tensors inputs{
        torch::randn({batch_first ? batch : length, batch_first ? length : batch, features}),
        torch::randn({layers * sides, batch, width}), torch::randn({layers * sides, batch, width})};
    for (int64_t i = 0, gates = (is_lstm ? 4 : 3) * width; i < layers * sides; ++i) {
      inputs.insert(inputs.end(), {torch::randn({gates, i < sides ? features : sides * width}) / 6,
                                   torch::randn({gates, width}) / 6});
      if (has_biases) inputs.insert(inputs.end(), {torch::randn(gates), torch::randn(gates)});
    }
    check(
        [&](const Tensors& t) {
          const Tensors weights(t.begin() + 3, t.end());
          Tensor y, last, cell;
          if (is_lstm) {
            std::tie(y, last, cell) =
                at::lstm(t[0], {t[1], t[shares_state ? 1 : 2]}, weights, has_biases, layers, 0,
                         true, sides == 2, batch_first);
          } else {
            std::tie(y, last) =
                at::gru(t[0], t[1], weights, has_biases, layers, 0, true, sides == 2, batch_first);
          }
          return uses_output ? y + last.sum() : is_lstm ? cell : last;
        },
        inputs, chance(2) ? 2 : 1);
  });
}

TEST_F(FastGradients, NormsAndActivations) {
  repeat(140, [&] {
    const int64_t channels = between(1, 9), width = between(4, 70), kind = between(0, 2),
                  after = between(0, 3);
    const bool has_weight = !chance(4);
    const Tensor x = torch::randn({between(1, 40), channels, 3, width}) * (chance(4) ? 30 : 1) +
                     (chance(4) ? 100 : 0);
    const std::vector<int64_t> sizes =
        kind == 0 ? std::vector{channels} : std::vector<int64_t>{3, width};
    check(
        [&](const Tensors& t) {
          const auto own = [&](size_t i) {
            return has_weight ? std::optional(t[i]) : std::nullopt;
          };
          const Tensor mean = torch::ones(channels, t[0].dtype()),
                       variance = torch::ones(channels, t[0].dtype());
          Tensor y = kind == 0   ? at::batch_norm(t[0], own(1), own(2), mean, variance, true, 0.1,
                                                  1e-5, false)
                     : kind == 1 ? at::layer_norm(t[0], sizes, own(1), own(2))
                                 : at::rms_norm(t[0], sizes, own(1), 1e-5);
          y = after == 0   ? at::gelu(y)
              : after == 1 ? at::gelu(y, "tanh")
              : after == 2 ? at::silu(y)
                           : y.tanh();
          return y + (mean.mean() + variance.log().mean()) / 10;
        },
        {x, 2 * torch::randn(sizes), torch::randn(sizes)}, chance(2) ? 2 : 1);
  });
}

TEST_F(FastGradients, CrossEntropy) {
  repeat(40, [&] {
    const int64_t classes = between(100, 900), rows = 17000 / classes + between(1, 9),
                  reduction = between(0, 2);
    const double smoothing = chance(2) ? 0.1 : 0;
    const int64_t ignored = chance(2) ? -100 : 3;
    const Tensor targets =
        torch::randint(classes, rows, torch::kLong).masked_fill(torch::rand(rows) < 0.2, ignored);
    check(
        [&](const Tensors& t) {
          return at::cross_entropy_loss(t[0] + t[1], targets, {}, reduction, ignored, smoothing);
        },
        {torch::randn({rows, classes}) * (chance(3) ? 50 : 1), torch::full(1, chance(3) ? 1e3 : 0)},
        chance(2) ? 2 : 1);
  });
}

TEST_F(FastGradients, MaxPoolingChoosesEagersElement) {
  const auto net = support::wrap_lambda([&](const Tensor& x) { return x; });
  net.config().fast_kernels(true);
  for (int i = 0; i < 150; ++i) {
    const int64_t kernel = between(1, 4), stride = between(1, 4), padding = between(0, kernel / 2),
                  dilation = between(1, 2);
    Tensor x = torch::randint(3, {2, 3, between(8, 40), between(8, 70)}, torch::kFloat);
    x.masked_fill_(torch::rand_like(x) < 0.02, NAN)
        .masked_fill_(torch::rand_like(x) < (chance(4) ? 0.5 : 0), -INFINITY);
    if (chance(4)) x = x.to(torch::kBFloat16);
    const auto pool = [&](auto& /*model*/) {
      return at::max_pool2d_with_indices(x, kernel, stride, padding, dilation);
    };
    const auto [y, positions] = net.call_with(pool);
    const auto [expected, expected_positions] = pool(net);
    ASSERT_TRUE(support::same_bits({y.nan_to_num(7), positions},
                                   {expected.nan_to_num(7), expected_positions}))
        << "case " << i;
  }
}

TEST_F(FastGradients, ANumberThatIsNotFiniteReachesWhatDependsOnItAndNoMore) {
  const Tensor targets = torch::arange(256) % 64;
  const std::vector<Program> programs{
      [](const Tensors& t) { return at::conv2d(t[0], t[1], {}, 1, 1); },
      [](const Tensors& t) { return at::conv2d(t[0], t[1], {}, 2, 1); },
      [](const Tensors& t) { return at::conv2d(t[0], t[1].narrow(1, 0, 1), {}, 1, 1, 1, 32); },
      [](const Tensors& t) { return at::batch_norm(t[0], {}, {}, {}, {}, true, 0.1, 1e-5, false); },
      [](const Tensors& t) { return at::layer_norm(t[0], 16); },
      [](const Tensors& t) { return at::scaled_dot_product_attention(t[0], t[0], t[0]); },
      [&](const Tensors& t) {
        return at::cross_entropy_loss(t[0].view({256, 64}), targets, {}, at::Reduction::None);
      }};
  for (const float value : {NAN, INFINITY}) {
    for (const Program& program : programs) {
      const Tensors inputs{torch::randn({2, 32, 16, 16}), torch::randn({32, 32, 3, 3})};
      inputs[0][1][5][7][7] = value;
      const Tensors exact = outcome_of(program, inputs, torch::kDouble, false, 1);
      const Tensors fast = outcome_of(program, inputs, torch::kFloat, true, 1);
      for (size_t i = 0; i < exact.size(); ++i) {
        if (!exact[i].defined()) continue;
        EXPECT_TRUE(fast[i].isfinite().equal(exact[i].isfinite()))
            << "program " << &program - programs.data() << ", tensor " << i << ", " << value;
      }
    }
  }
}

}  // namespace gradients_test
