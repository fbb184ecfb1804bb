#include "support/checks.h"

namespace summary_test {

using testing::ElementsAre;
using testing::HasSubstr;

struct Model : nn::Module {
  Model() { frozen->weight.set_requires_grad(false); }
  Tensor forward(const Tensor& x) {
    const Tensor mask = torch::ones({3});
    const Tensor hidden = frozen(x);
    return head(hidden).relu() * mask;
  }
  nn::Linear frozen = register_module("frozen", nn::Linear(4, 8));
  nn::Linear spare = register_module("spare", nn::Linear(2, 2));
  nn::Linear head = register_module("head", nn::Linear(8, 3));
};

TEST(Summary, CountsEachBlock) {
  const auto model = std::make_shared<Model>();
  const auto traced = bg::wrap(model).trace(bg::lazy_tensor({5, 4}));
  const bg::Summary summary = traced.summary();
  EXPECT_EQ(summary.parameters, 40 + 6 + 27);
  EXPECT_EQ(summary.frozen, 32);
  EXPECT_EQ(summary.trainable, 41);
  EXPECT_EQ(summary.unused, 6);
  EXPECT_THAT(summary.unused_parameters, ElementsAre("spare.weight", "spare.bias"));
  EXPECT_EQ(summary.multiply_adds, 5 * 4 * 8 + 5 * 8 * 3);
  EXPECT_EQ(summary.activation_bytes, 4 * (3 + 5 * 8 + 3 * 5 * 3));
  ASSERT_EQ(summary.rows.size(), 4);
  EXPECT_THAT(summary.rows[3].inputs.at(0).sizes, ElementsAre(5, 8));
  EXPECT_THAT(summary.rows[3].outputs.at(0).sizes, ElementsAre(5, 3));
  EXPECT_EQ(traced.summary(0).rows.size(), 1);

  traced(torch::ones({5, 4})).sum().backward();
  EXPECT_FALSE(model->spare->weight.grad().defined());
}

TEST(Summary, ShowsStagesAndCheckpointsAsTheyAreSetNow) {
  const auto net = bg::wrap(std::make_shared<Model>());
  const auto traced = net.trace(bg::lazy_tensor({5, 4}));
  EXPECT_THAT(c10::str(traced.summary()), Not(HasSubstr("Stage")));
  net["head"].config().stage_id(1).activation_checkpointing(true);
  EXPECT_EQ(c10::str(traced.summary()),
            "Block     Class   Input   Output  Parameters  Frozen  Unused  Mult-adds  Activations  "
            "Stage  Checkpoint\n"
            "--------------------------------------------------------------------------------------"
            "-----------------\n"
            "Model     Model   [5, 4]  [5, 3]          73      32       6        280        352 B  "
            "  0,1  partly\n"
            "  frozen  Linear  [5, 4]  [5, 8]          40      32                160        160 B  "
            "    0\n"
            "  spare   Linear                           6               6\n"
            "  head    Linear  [5, 8]  [5, 3]          27                        120         60 B  "
            "    1  yes\n"
            "--------------------------------------------------------------------------------------"
            "-----------------\n"
            "Parameters: 73 (41 trainable, 32 frozen, 6 unused)\n"
            "Multiply-adds: 280\n"
            "Activations: 352 B from 7 ops\n"
            "Peak training memory: 920 B\n"
            "Unused: spare.weight, spare.bias\n");
}

int64_t multiply_adds(const std::function<Tensor(Tensor)>& body, torch::IntArrayRef sizes) {
  return support::wrap_lambda(body).trace(bg::lazy_tensor(sizes)).summary().multiply_adds;
}

TEST(Summary, CountsProductsOfEveryForm) {
  const Tensor w = torch::ones({5, 7});
  EXPECT_EQ(
      multiply_adds([&](const Tensor& x) { return torch::einsum("...i, ij -> ...j", {x, w}); },
                    {2, 3, 5}),
      2 * 3 * 5 * 7);
  EXPECT_EQ(multiply_adds([&](const Tensor& x) { return torch::einsum("bi,ij,kj->bk", {x, w, w}); },
                          {2, 5}),
            2 * 2 * 5 * 7);
  EXPECT_EQ(
      multiply_adds([&](const Tensor& x) { return torch::tensordot(x, w, {-1}, {0}); }, {2, 5}),
      2 * 5 * 7);
  nn::ConvTranspose1d up(nn::ConvTranspose1dOptions(4, 6, 3).stride(2).groups(2));
  EXPECT_EQ(multiply_adds([&](const Tensor& x) { return up(x); }, {1, 4, 10}), 4 * 10 * 3 * 3);
  nn::GRU gru(3, 5);
  EXPECT_EQ(multiply_adds([&](const Tensor& x) { return std::get<0>(gru(x)); }, {7, 2, 3}),
            7 * 2 * 3 * 5 * (3 + 5));
}

// But for the last two, which it does not count, the figures are half those of PyTorch 2.11's
// FlopCounterMode.
TEST(Summary, CountsAsPyTorchDoes) {
  using torch::ones;
  const auto count = [](const std::function<Tensor()>& work) {
    return multiply_adds([&](const Tensor& /*x*/) { return work(); }, {1});
  };
  EXPECT_EQ(count([] {
              return torch::scaled_dot_product_attention(ones({1, 2, 4, 16}), ones({8, 2, 6, 16}),
                                                         ones({8, 2, 6, 16}));
            }),
            12288);
  EXPECT_EQ(count([] {
              return torch::scaled_dot_product_attention(ones({2, 8, 4, 16}), ones({2, 2, 6, 16}),
                                                         ones({2, 2, 6, 8}), {}, 0, false, {},
                                                         true);
            }),
            9216);
  EXPECT_EQ(count([] { return ones({3, 1, 4, 5}).matmul(ones({2, 5, 6})); }), 720);
  EXPECT_EQ(
      count([] {
        return torch::linalg_multi_dot({ones({10, 3}), ones({3, 20}), ones({20, 2}), ones(2)});
      }),
      130);
  EXPECT_EQ(count([] { return torch::linalg_matrix_power(ones({4, 4}), 11); }), 320);
  EXPECT_EQ(count([] { return torch::baddbmm(ones(1), ones({2, 3, 4}), ones({2, 4, 5})); }), 120);
  EXPECT_EQ(count([] {
              return torch::conv_transpose2d(ones({2, 4, 5, 5}), ones({4, 3, 3, 3}), {}, 2, 0, 0,
                                             2);
            }),
            5400);
  EXPECT_EQ(count([] {
              return torch::conv3d(ones({2, 4, 5, 5, 5}), ones({6, 2, 3, 3, 3}), {}, 1,
                                   at::IntArrayRef{0}, 1, 2);
            }),
            17496);
  EXPECT_EQ(count([] { return torch::addbmm(ones(1), ones({2, 3, 4}), ones({2, 4, 5})); }), 120);
  EXPECT_EQ(count([] { return torch::conv_tbc(ones({7, 2, 4}), ones({3, 4, 5}), ones(5)); }),
            5 * 2 * 5 * 3 * 4);
}

TEST(Summary, NamesHeavyOpsThatItCannotCount) {
  const auto net = support::wrap_lambda(
      [](const Tensor& x) { return torch::fft::rfft(torch::cdist(x, x)).abs(); });
  EXPECT_THAT(c10::str(net.trace(torch::ones({3, 3})).summary()),
              HasSubstr("Not among the multiply-adds: aten::cdist ×1, aten::fft_rfft ×1"));
}

TEST(Summary, AnIdentityInASequentialHasItsShapes) {
  const auto net = bg::wrap(nn::Sequential(nn::Linear(2, 3), nn::Identity(), nn::Linear(3, 4)));
  const bg::SummaryRow row = net.trace(torch::ones({5, 2})).summary().rows.at(2);
  EXPECT_EQ(row.calls, 1);
  EXPECT_THAT(row.outputs.at(0).sizes, ElementsAre(5, 3));
}

}  // namespace summary_test
