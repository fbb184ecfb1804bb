#include <fstream>

#include "models/gpt2.h"
#include "models/resnet.h"
#include "support/checks.h"

namespace dims_test {

using support::refuses;
using support::same_bits;
using support::wrap_lambda;
using testing::HasSubstr;
using testing::Not;

const bg::Dim batch("batch", 1, 8), length("length", 1, 100);

models::Gpt2 small_gpt() {
  torch::manual_seed(0);
  return models::Gpt2(models::Gpt2Config{50, 100, 16, 2, 2, 0.0});
}

Tensor named_tokens() { return bg::lazy_tensor({batch, length}, torch::kLong); }
Tensor tokens(int64_t rows, int64_t columns) { return torch::randint(50, {rows, columns}); }

std::string text_of(const std::function<Tensor(Tensor)>& forward) {
  return c10::str(wrap_lambda(forward).trace(bg::lazy_tensor({batch, length})).graph());
}

TEST(Dim, RefusesABadNameOrRange) {
  EXPECT_TRUE(refuses([] { bg::Dim("seq len", 1, 2); }, {"\"seq len\"", "letters"}));
  EXPECT_TRUE(refuses([] { bg::Dim("", 1, 2); }, {"letters"}));
  EXPECT_TRUE(refuses([] { bg::Dim("n", 3, 2); }, {"n is to go from 3 to 2"}));
  EXPECT_TRUE(refuses([] { bg::Dim("n", -1, 2); }, {"0 <= min"}));
  EXPECT_TRUE(refuses([] { bg::Dim("n", 1, 2, 0); }, {"step of n"}));
  EXPECT_TRUE(refuses([] { bg::Dim("n", 32, 100, 32); }, {"end at 96"}));
  const auto net = wrap_lambda([](const Tensor& x) { return x * 2; });
  EXPECT_TRUE(refuses([&] { net.trace(bg::lazy_tensor({batch, bg::Dim("batch", 1, 4)})); },
                      {"named batch goes from 1 to 8, and another from 1 to 4"}));
  EXPECT_TRUE(
      refuses([&] { net.trace(bg::lazy_tensor({batch, 3}).t()); }, {"argument 0 is a view"}));
}

TEST(Dim, EveryEarlierFormOfLazyTensorHasAFixedShape) {
  const std::vector<int64_t> sizes{2, 3};
  const int rows = 2;
  for (const Tensor& x : {bg::lazy_tensor({rows, 3L}), bg::lazy_tensor(sizes),
                          bg::lazy_tensor({sizes.data(), sizes.size()}),
                          bg::lazy_tensor(std::array<int64_t, 2>{2, 3})}) {
    const auto traced = wrap_lambda([](const Tensor& y) { return y * 2; }).trace(x);
    EXPECT_EQ(traced.graph().values()[0].type().to_string(), "float32[2, 3]");
    EXPECT_TRUE(refuses([&] { traced.at({}); }, {"no named dimensions"}));
  }
  EXPECT_EQ(bg::lazy_tensor({}).dim(), 0);
  EXPECT_EQ(bg::lazy_tensor(4).numel(), 4);
}

TEST(NamedDims, AnyShapeInRangeEqualsEagerWithItsGradients) {
  auto eager = small_gpt();
  auto model = small_gpt();
  const auto traced = bg::wrap(model).trace(named_tokens());
  for (const Tensor& x :
       {tokens(1, 1), tokens(3, 77), tokens(8, 1), tokens(8, 100), tokens(2, 100)}) {
    const auto expected = support::train(*eager, [&] { return eager(x); }, 1);
    EXPECT_TRUE(same_bits(expected, support::train(*model, [&] { return traced(x); }, 1)));
    traced.verify(x);
  }
}

TEST(NamedDims, ACallOutsideTheRangesIsRefusedByName) {
  const bg::Dim side("side", 32, 128, 32);
  const auto net = wrap_lambda([](const Tensor& x) { return x * 2; });
  const auto traced = net.trace(bg::lazy_tensor({side, side, 3}));
  const auto call = [&](at::IntArrayRef sizes) {
    return [=, x = torch::ones(sizes)] { traced(x); };
  };
  EXPECT_NO_THROW(call({64, 64, 3})());
  EXPECT_TRUE(refuses(call({160, 160, 3}), {"side is 160 in argument 0", "from 32 to 128"}));
  EXPECT_TRUE(refuses(call({33, 33, 3}), {"side is 33", "in steps of 32"}));
  EXPECT_TRUE(refuses(call({32, 64, 3}), {"side is 32 in argument 0, but 64"}));
  EXPECT_TRUE(refuses(call({32, 32, 4}), {"float32[32, 32, 4], but was float32[side, side, 3]"}));
  EXPECT_TRUE(refuses(call({32}), {"was float32[side, side, 3]"}));
  EXPECT_TRUE(refuses([&] { traced.at({{"size", 32}}); }, {"no dimension named \"size\"", "side"}));
  EXPECT_TRUE(refuses([&] { traced.at({{"side", 5}}); }, {"at: side is 5"}));
  EXPECT_TRUE(refuses([&] { bg::optimize_for_inference(traced); }, {"Optimize the net", "at()"}));
  EXPECT_NO_THROW(bg::optimize_for_inference(traced.at({{"side", 32}}))(torch::ones({32, 32, 3})));
}

TEST(NamedDims, AnIntegerArgumentMayBeNamed) {
  const auto net = wrap_lambda([](const Tensor& x) { return x; });
  const auto window = [](support::Lambda&, const Tensor& x, int position, int width) {
    return x.narrow(0, position, width) * (position + 1);
  };
  const Tensor x = torch::randn({20});
  const auto traced = net.trace_with(window, x, bg::Dim("position", 0, 15), 4);
  EXPECT_THAT(c10::str(traced.graph()), HasSubstr("start=position, length=4"));
  EXPECT_THAT(c10::str(traced.graph()), HasSubstr("other=position + 1"));
  EXPECT_TRUE(same_bits(traced(x, 3, 4), x.narrow(0, 3, 4) * 4));
  EXPECT_TRUE(same_bits(traced(x, size_t{15}, 4L), x.narrow(0, 15, 4) * 16));
  EXPECT_TRUE(same_bits(traced.at({{"position", 2}})(x, 2, 4), x.narrow(0, 2, 4) * 3));
  traced.verify(x, 7, 4);
  EXPECT_TRUE(refuses([&] { traced(x, 16, 4); }, {"position is 16 in argument 1"}));
  EXPECT_TRUE(refuses([&] { traced(x, 3, 5); }, {"argument 2 is 5, but was 4"}));
  EXPECT_TRUE(refuses([&] { traced(x, 0.5, 4); }, {"must be an integer"}));
}

TEST(NamedDims, TextSummaryAndPicturesShowExpressions) {
  const auto traced = bg::wrap(small_gpt()).trace(named_tokens());
  const std::string text = c10::str(traced.graph());
  EXPECT_THAT(text, HasSubstr("float32[batch, length, 16] = aten::embedding"));
  EXPECT_THAT(text, HasSubstr("size=[batch, length, 2, 8]"));
  EXPECT_THAT(text, HasSubstr("end=length"));
  EXPECT_THAT(text, testing::ContainsRegex("confirmed the expressions at [0-9]+ of 800 points"));
  EXPECT_THAT(text, Not(testing::AnyOf(HasSubstr("?"), HasSubstr("# At "))));
  EXPECT_THAT(c10::str(traced.summary(1)), HasSubstr("[batch, length, 50]"));
  EXPECT_THAT(c10::str(traced.summary(1)), HasSubstr("Figures are for batch=8, length=100."));

  const support::Scratch folder;
  for (const char* name : {"a.dot", "a.html"}) {
    bg::draw(traced.graph(), folder / name);
    const std::string drawn = c10::str(std::ifstream(folder / name).rdbuf());
    EXPECT_THAT(drawn, HasSubstr("batch×length×16"));
    EXPECT_THAT(drawn, HasSubstr("length from 1 to 100"));
  }
}

TEST(NamedDims, StridedLayersGiveQuotients) {
  auto model = models::resnet18();
  model->eval();
  const bg::Dim height("height", 33, 512), width("width", 32, 512, 32);
  const auto traced = bg::wrap(model).trace(bg::lazy_tensor({batch, 3, height, width}));
  const std::string text = c10::str(traced.graph());
  EXPECT_THAT(text, HasSubstr("[batch, 64, (height + 1) / 2, width / 2]"));
  EXPECT_THAT(text, HasSubstr("[batch, 512, (height + 31) / 32, width / 32]"));
}

TEST(NamedDims, RealArgumentsAndSlicesThatMayKeepAllHaveExpressions) {
  EXPECT_THAT(text_of([](const Tensor& x) { return x * (1 / std::sqrt(x.size(1))); }),
              HasSubstr("other=1.0 / sqrt(length)"));
  const Tensor table = torch::randn({100});
  const std::string text = text_of([&](const Tensor& x) {
    return (x + table.index({torch::indexing::Slice(0, x.size(1))})).t().contiguous().view(-1);
  });
  EXPECT_THAT(text, HasSubstr("float32[batch * length]"));
  EXPECT_THAT(text, Not(HasSubstr("# At ")));
}

TEST(NamedDims, WhatNoExpressionCoversGivesEagersResultAndIsPointedOut) {
  const auto special = [](const Tensor& x) { return x * (x.size(1) == 77 ? 0.3 : 0.2); };
  const auto loop = [](const Tensor& x) {
    Tensor sum = x.select(1, 0);
    for (int64_t t = 1; t < x.size(1); ++t) sum = sum * 0.5 + x.select(1, t);
    return sum;
  };
  const auto literal = [](const Tensor& x) {
    return x * torch::tensor(std::vector{1.F, static_cast<float>(x.size(1) % 7)}).sum();
  };
  for (const auto& forward : std::vector<std::function<Tensor(Tensor)>>{special, loop, literal}) {
    const auto traced = wrap_lambda(forward).trace(bg::lazy_tensor({batch, length}));
    for (const int64_t columns : {1, 76, 77, 100}) {
      const Tensor x = torch::randn({8, columns});
      EXPECT_TRUE(same_bits(traced(x), forward(x)));
    }
  }
  EXPECT_THAT(text_of(loop), HasSubstr("# At batch=8, length=99, Lambda (dims_test.cpp:"));
  EXPECT_THAT(text_of(literal), HasSubstr("a tensor made from other C++ values"));
  EXPECT_THAT(text_of([](const Tensor& x) { return x * std::log(x.size(1)); }),
              HasSubstr("other=?"));
}

TEST(NamedDims, FiguresAreThoseOfATraceAtThatPoint) {
  const auto net = bg::wrap(small_gpt());
  const auto traced = net.trace(named_tokens());
  const bg::Summary asked = traced.at({{"batch", 3}, {"length", 17}}).summary();
  const bg::Summary fixed = net.trace(tokens(3, 17)).summary();
  EXPECT_EQ(asked.parameters, fixed.parameters);
  EXPECT_EQ(asked.multiply_adds, fixed.multiply_adds);
  EXPECT_EQ(asked.peak_training_bytes, fixed.peak_training_bytes);
  EXPECT_GT(traced.summary().multiply_adds, asked.multiply_adds);
  EXPECT_GT(traced.profile(tokens(3, 17)).seconds(), 0);

  const int64_t budget = fixed.peak_training_bytes;
  EXPECT_EQ(traced.largest_to_fit("batch", budget, {{"length", 17}}), 3);
  EXPECT_EQ(traced.largest_to_fit("batch", budget - 1, {{"length", 17}}), 2);
  EXPECT_EQ(traced.largest_to_fit("batch", budget * 100), 8);
  EXPECT_TRUE(refuses([&] { traced.largest_to_fit("batch", 10); }, {"even batch=1 takes"}));

  const torch::NoGradGuard no_grad;
  const int64_t serving = net.trace(tokens(5, 100)).summary().peak_inference_bytes;
  EXPECT_LT(serving, traced.at({{"batch", 5}}).summary().peak_training_bytes);
  EXPECT_EQ(net.trace(named_tokens()).largest_to_fit("batch", serving), 5);
}

TEST(NamedDims, EditsAreMadeAnewForEachShape) {
  const auto forward = [](const Tensor& x) {
    return x * torch::arange(x.size(1)).cos() + torch::arange(x.size(0)).unsqueeze(1);
  };
  const auto traced = wrap_lambda(forward).trace(bg::lazy_tensor({batch, length}));
  const auto edited = traced.transform([](bg::GraphEditor& editor) {
    bg::eliminate_common_subexpressions(editor);
    bg::fold_constants(editor);
  });
  for (const Tensor& x : {torch::randn({4, 4}), torch::randn({4, 5}), torch::randn({8, 100})})
    EXPECT_TRUE(same_bits(edited(x), forward(x)));
  EXPECT_THAT(c10::str(bg::clone(traced.graph()).graph), Not(HasSubstr("length")));
}

struct Caching : nn::Module {
  Tensor forward(const Tensor& x) {
    if (x.size(1) < 50) short_calls.push_back(std::to_string(x.size(1)));
    last = x.sum();
    return x * 2;
  }
  std::vector<std::string> short_calls;
  Tensor last = torch::zeros({});
};

TEST(NamedDims, ForwardIsNotRunAgainOnceItHasChangedTheModel) {
  const auto model = std::make_shared<Caching>();
  const auto traced = bg::wrap(model).trace(bg::lazy_tensor({batch, length}));
  EXPECT_LE(model->short_calls.size(), 1);
  EXPECT_THAT(c10::str(traced.graph()), HasSubstr("changes a member of Caching"));
  model->forward(torch::ones({2, 3}));
  EXPECT_EQ(model->last.item<float>(), 6);
}

}  // namespace dims_test
