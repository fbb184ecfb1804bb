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

}  // namespace summary_test
