#include "support/training.h"

namespace passes_test {

using support::same_bits;
using testing::ElementsAre;
using Pass = bg::PassReport (*)(bg::GraphEditor&);
using Names = std::vector<std::string>;

/// The ops after `pass`, whose result on `x` has to be eager's.
Names after(Pass pass, const std::function<Tensor(Tensor)>& body,
            const Tensor& x = torch::ones(4)) {
  const auto edited = support::wrap_lambda(body).trace(x).transform(pass);
  torch::manual_seed(0);
  const Tensor expected = body(x.clone());
  torch::manual_seed(0);
  EXPECT_TRUE(same_bits(edited(x), expected));
  Names ops;
  for (const bg::Node& node : edited.graph().nodes()) ops.push_back(node.op_name().substr(6));
  return ops;
}

TEST(Passes, DeadCodeGoesButWritesAndDrawsStay) {
  EXPECT_THAT(after(bg::eliminate_dead_code,
                    [](const Tensor& x) {
                      x.sin().cos();
                      torch::rand(2);
                      const Tensor y = x + 1;
                      y.slice(0, 1).exp_().mul_(2);
                      return y + torch::rand(4);
                    }),
              ElementsAre("rand", "add", "slice", "exp_", "mul_", "rand", "add"));
}

TEST(Passes, EqualCallsMergeUnlessAWriteOrATypeIsBetweenThem) {
  EXPECT_THAT(after(bg::eliminate_common_subexpressions,
                    [](const Tensor& x) {
                      const Tensor a = x.sin().cos();
                      const Tensor b = x.sin().cos();
                      return a * b;
                    }),
              ElementsAre("sin", "cos", "mul"));
  EXPECT_EQ(after(bg::eliminate_common_subexpressions,
                  [](const Tensor& x) {
                    const Tensor y = x.to(torch::kLong);
                    const Tensor before = y.neg();
                    y.add_(1);
                    const Tensor whole = y * 2;
                    return before + y.neg() + whole + y * 2.0 + (torch::rand(4) - torch::rand(4));
                  })
                .size(),
            13);
}

TEST(Passes, WhatFollowsFromShapesIsFoldedButNotTheModelsTensors) {
  const Tensor held = torch::ones(4);
  EXPECT_THAT(after(bg::fold_constants,
                    [&](const Tensor& x) {
                      const Tensor table = torch::arange(4).sqrt() + 1;
                      const Tensor y = x * table;
                      return y + held.exp();
                    }),
              ElementsAre("mul", "exp", "add"));
  EXPECT_THAT(after(bg::fold_constants, [](const Tensor& x) { return torch::ones(4).add_(x); }),
              ElementsAre("ones", "add_"));
}

TEST(Passes, InPlaceTakesOnlyWhatIsDying) {
  EXPECT_THAT(after(bg::rewrite_in_place, [](const Tensor& x) { return x + x.exp().sin(); }),
              ElementsAre("exp", "sin_", "add_"));
  EXPECT_THAT(after(bg::rewrite_in_place,
                    [](const Tensor& x) {
                      const Tensor a = x.exp();
                      const Tensor b = a.view({2, 2}).sin();
                      return a.sum() > b;
                    }),
              ElementsAre("exp", "view", "sin", "sum", "gt"));
  // exp saves its result and sin its input, and a sum with a number saves nothing.
  EXPECT_THAT(after(
                  bg::rewrite_in_place, [](const Tensor& x) { return ((x.exp() + 1) + 2).sin(); },
                  torch::ones(4, torch::requires_grad())),
              ElementsAre("exp", "add", "add_", "sin"));
}

struct Average : nn::Module {
  Tensor forward(const Tensor& x) {
    const Tensor change = x * 0.1;
    mean.copy_(mean * 0.9 + change);
    return x - mean;
  }
  Tensor mean = register_buffer("mean", torch::ones(4));
};

TEST(Passes, InPlaceSparesSavedScalarsAndWhatAFilledTensorsGradientNeeds) {
  const std::vector<std::function<Tensor(Tensor)>> losses{
      [](const Tensor& x) { return x.square().mean().sqrt() * 0.5; },
      [](const Tensor& x) {
        const Tensor filled = torch::zeros(4);
        filled.narrow(0, 0, 2).copy_(x.narrow(0, 0, 2));
        const Tensor gate = x.detach().sigmoid();
        const Tensor gated = filled * gate;
        return (gated + (gate - 1)).sum();
      }};
  const Tensor x = torch::randn(4).requires_grad_();
  for (const auto& loss : losses) {
    const auto edited = support::wrap_lambda(loss).trace(x).transform(bg::rewrite_in_place);
    EXPECT_TRUE(
        same_bits(torch::autograd::grad({edited(x)}, {x}), torch::autograd::grad({loss(x)}, {x})));
  }
}

TEST(Passes, InPlaceKeepsTheOrderOfAComplexProduct) {
  EXPECT_THAT(after(
                  bg::rewrite_in_place, [](const Tensor& x) { return x * x.exp(); },
                  torch::randn(63, torch::kComplexFloat)),
              ElementsAre("exp", "mul"));
}

TEST(Passes, AnUpdateIsDoneInItsState) {
  const auto eager = std::make_shared<Average>();
  const auto model = std::make_shared<Average>();
  const Tensor x = torch::randn(4);
  std::string report;
  const auto edited = bg::wrap(model).trace(x).transform(
      [&](bg::GraphEditor& g) { report = c10::str(bg::rewrite_in_place(g)); });
  EXPECT_THAT(support::ops_of(edited.graph()), ElementsAre(" mul", " mul_", " add_", " sub"));
  EXPECT_EQ(report, "in place: 1 aten::copy_\n");
  for (int call = 0; call < 2; ++call)
    EXPECT_TRUE(same_bits({edited(x), model->mean}, {eager->forward(x), eager->mean}));
}

struct NoSineInPlace : bg::GraphObserver {
  void on_import(const bg::Node& node) override { TORCH_CHECK(node.op_name() != "aten::tanh_"); }
  void validate(const bg::GraphEditor& editor) override {
    for (const bg::Node& node : editor.nodes()) TORCH_CHECK(node.op_name() != "aten::sin_");
  }
};

TEST(Passes, WhatIsVetoedOrFailsValidationIsReverted) {
  const auto body = [](const Tensor& x) {
    return x.exp().neg().sin().cos().tanh().abs().sin().sqrt();
  };
  EXPECT_THAT(after(
                  [](bg::GraphEditor& editor) {
                    editor.attach(std::make_shared<NoSineInPlace>());
                    bg::PassReport report = bg::rewrite_in_place(editor);
                    EXPECT_EQ(report.total(), 4);
                    EXPECT_EQ(report.reverted, 3);
                    return report;
                  },
                  body),
              ElementsAre("exp", "neg_", "sin", "cos_", "tanh", "abs_", "sin", "sqrt_"));
}

TEST(Passes, AllTogetherTrainAGptLikeEager) {
  const Tensor x = support::tokens(2);
  const auto eager = support::seeded<models::Gpt2Impl>(support::small_gpt(0.1));
  const auto model = support::seeded<models::Gpt2Impl>(support::small_gpt(0.1));
  int64_t changes = 0;
  const auto edited = bg::wrap(model).trace(x).transform([&](bg::GraphEditor& editor) {
    for (const Pass pass : {bg::fold_constants, bg::eliminate_common_subexpressions,
                            bg::eliminate_dead_code, bg::rewrite_in_place})
      changes += pass(editor).total();
  });
  EXPECT_GT(changes, 4);
  const auto expected = support::train(*eager, [&] { return eager->forward(x); });
  EXPECT_TRUE(same_bits(expected, support::train(*model, [&] { return edited(x); })));
}

TEST(Passes, AResultDoesNotInheritWhatAViewHides) {
  after(bg::rewrite_in_place, [](const Tensor& x) {
    return ((x * 2).view({2, 2})[1] + 1).as_strided({2}, {1}, 0).neg();
  });
  after(bg::rewrite_in_place,
        [](const Tensor& x) { return torch::view_as_real(torch::complex(x, x * 2).conj() * 2); });
  EXPECT_THAT(after(bg::rewrite_in_place, [](const Tensor& x) { return (x * 2).chunk(2)[0] + 1; }),
              ElementsAre("mul", "chunk", "add"));
}

TEST(Passes, ArgumentsThatCameToOverlapAreRefused) {
  const auto body = [](support::Lambda& /*model*/, const Tensor& a, const Tensor& b) {
    const Tensor before = b * 2;
    a.add_(1);
    return b * 2 - before;
  };
  const auto traced =
      support::wrap_lambda(nullptr).trace_with(body, torch::ones(2), torch::ones(2));
  const auto edited = traced.transform(bg::eliminate_common_subexpressions);
  const Tensor both = torch::ones({2, 2});
  EXPECT_TRUE(same_bits(edited(both[0], both[0]), torch::full({2}, 2.0)));
  const auto program = support::frozen(edited);
  EXPECT_TRUE(same_bits(program(both[0], both[1]), torch::zeros(2)));
  EXPECT_TRUE(support::refuses([&] { program(both[0], both[0]); },
                               {"aten::add_", "argument 0", "argument 1"}));
}

}  // namespace passes_test
