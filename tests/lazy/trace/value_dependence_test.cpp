// Traces of models whose sizes and branches depend on values.

#include <ATen/record_function.h>

#include <fstream>

#include "models/moe.h"
#include "support/checks.h"

namespace value_dependence_test {

using support::frozen;
using support::refuses;
using support::same_bits;
using support::trains_like_eager;
using support::wrap_lambda;
using testing::HasSubstr;

/// How often the kernel of an op runs on real data during `action`.
int count_runs(const char* op, const std::function<void()>& action) {
  static int runs = 0;
  static std::string_view name;
  runs = 0;
  name = op;
  const auto handle = at::addThreadLocalCallback(
      at::RecordFunctionCallback([](const at::RecordFunction& call) {
        const Tensor& input = call.name() == name ? call.inputs()[0].toTensor() : Tensor();
        runs += int{input.defined() && !bg::is_lazy(input) && !input.is_meta()};
        return std::unique_ptr<at::ObserverContext>();
      }).needsInputs(true));
  action();
  at::removeCallback(handle);
  return runs;
}

TEST(ValueDependence, AMixtureOfExpertsIsTracedLookedAtAndReplayed) {
  const auto model = support::seeded<models::MoeImpl>(models::MoeConfig{.layers = 2});
  const auto eager = support::seeded<models::MoeImpl>(models::MoeConfig{.layers = 2});
  const auto net = bg::wrap(model);
  net["layers"].config().activation_checkpointing(true);
  const Tensor x = torch::randn({50, 16});
  torch::manual_seed(7);
  const auto before = support::state_of(*model);
  const auto traced = net.trace(x);

  const bg::Summary summary = traced.summary();
  int64_t rows = 0;
  for (const bg::SummaryRow& row : summary.rows) {
    if (row.class_name != "Expert") continue;
    rows += row.outputs.at(0).sizes[0];
    EXPECT_EQ(row.outputs[0].value_dependent, 1) << row.path;
  }
  EXPECT_EQ(rows, 2 * 2 * 50);
  EXPECT_EQ(summary.rows[0].outputs.at(0).to_string(), "float32[50, 8]");
  EXPECT_GT(summary.peak_training_bytes, 0);
  EXPECT_THAT(c10::str(summary), HasSubstr("A size after a ~ depends on values"));
  EXPECT_THAT(c10::str(traced.graph()),
              testing::ContainsRegex(R"(int64\[~[0-9]+, 2\] = aten::nonzero)"));
  const support::Scratch scratch;
  bg::draw(traced.graph(), scratch.path() / "moe.dot", {.depth = 4});
  EXPECT_THAT(c10::str(std::ifstream(scratch.path() / "moe.dot").rdbuf()), HasSubstr("float32 ~"));
  // The routing follows from dropout, so looking at it takes the draws of the trace.
  torch::manual_seed(1);
  EXPECT_GT(traced.profile(x).seconds("layers.1.experts.2"), 0);
  EXPECT_THAT(traced.draw_activations(scratch.path() / "a.png", {.samples = 1}, x),
              testing::SizeIs(1));
  traced.verify(x);
  torch::manual_seed(7);
  EXPECT_TRUE(same_bits(before, support::state_of(*model)));

  const auto program = frozen(traced);
  EXPECT_TRUE(refuses([&] { program(-x); }, {"aten::nonzero in layers.0 (moe.h:", "net(...)"}));
  EXPECT_TRUE(same_bits(before, support::state_of(*model)));
  EXPECT_TRUE(same_bits(support::train(
                            *eager, [&] { return eager->forward(x); }, 1),
                        support::train(*model, [&] { return program(x); }, 1)));
}

struct Packed : nn::Module {
  Tensor forward(const Tensor& x) {
    namespace rnn = nn::utils::rnn;
    const auto packed = rnn::pack_padded_sequence(x, torch::tensor({2, 5, 3}), true, false);
    return std::get<0>(
        rnn::pad_packed_sequence(std::get<0>(lstm->forward_with_packed_input(packed))));
  }
  nn::LSTM lstm = register_module(
      "lstm", nn::LSTM(nn::LSTMOptions(4, 6).num_layers(2).dropout(0.2).bidirectional(true)));
};

/// The loss of a detector, over the anchors that have a target.
struct Detecting : nn::Module {
  Tensor forward(const Tensor& x) {
    const Tensor boxes = head(x);
    const Tensor positive = x.select(1, 0) > 0;
    if (!positive.any().item<bool>()) return boxes.sum() * 0;
    const Tensor classes = std::get<0>(torch::_unique(x.index({positive}).argmax(1)));
    return torch::smooth_l1_loss(boxes.index({positive}), x.index({positive})) * classes.size(0) +
           boxes.masked_select(x < 0).square().mean();
  }
  nn::Linear head = register_module("head", nn::Linear(4, 4));
};

TEST(ValueDependence, APackedLstmAndADetectorsLossTrainLikeEager) {
  const Tensor sequences = torch::randn({3, 5, 4});
  EXPECT_TRUE(trains_like_eager<Packed>(sequences));
  EXPECT_TRUE(support::calls_train_like_eager<Detecting>(torch::randn({20, 4})));
  // The lengths are literals, so the input need not be real.
  const bg::Summary summary =
      bg::wrap(std::make_shared<Packed>()).trace(bg::lazy_tensor({3, 5, 4})).summary();
  EXPECT_EQ(summary.rows.at(1).outputs.at(0).to_string(), "float32[~10, 12]");
  EXPECT_GT(summary.multiply_adds, 0);
}

TEST(ValueDependence, WhatFollowsFromLiteralsNeedsNoRealInput) {
  const auto body = [](support::Lambda&, const Tensor& x) {
    return std::vector{x.index({~torch::eye(4, torch::kBool)}), torch::one_hot(torch::arange(4))};
  };
  const auto traced = wrap_lambda({}).trace_with(body, bg::lazy_tensor({4, 4}));
  const bg::Graph& graph = traced.graph();
  EXPECT_THAT(graph.value(graph.outputs()[0]).type().sizes, testing::ElementsAre(12));
  EXPECT_THAT(graph.value(graph.outputs()[1]).type().sizes, testing::ElementsAre(4, 4));
  const Tensor x = torch::randn({4, 4});
  support::Lambda unused({});
  EXPECT_TRUE(same_bits(bg::Program(graph)({x}), body(unused, x)));
}

struct Dropping : nn::Module {
  Tensor forward(const Tensor& x) {
    const Tensor y = torch::dropout(norm(x.add_(0.5)), 0.5, true);
    if (y.isinf().any().item<bool>()) return x;
    return torch::rand({1}).item<float>() < 0.5 ? y : y * y.nonzero().size(0);
  }
  nn::BatchNorm1d norm = register_module("norm", nn::BatchNorm1d(4));
};

TEST(ValueDependence, ReadsAfterDrawsGetEagersNumbersAndAMissChangesNothing) {
  const Tensor x = torch::randn({8, 4});
  for (int seed = 0; seed < 6; ++seed) {
    const auto eager = std::make_shared<Dropping>();
    const auto model = std::make_shared<Dropping>();
    torch::manual_seed(seed);
    const Tensor expected = eager->forward(x.clone());
    const auto after = support::state_of(*eager);

    const Tensor leaf = x.clone().requires_grad_();
    const Tensor input = leaf * 1;
    torch::manual_seed(seed);
    const auto traced = frozen(bg::wrap(model).trace(input));
    EXPECT_TRUE(same_bits(traced(input.clone()), expected));
    EXPECT_TRUE(same_bits(support::state_of(*model), after));

    // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): the call could replace it.
    const auto history = input.grad_fn();
    EXPECT_TRUE(
        refuses([&] { traced(input); }, {"Dropping (value_dependence_test.cpp:", "net(...)"}));
    EXPECT_TRUE(same_bits(support::state_of(*model), after));
    EXPECT_TRUE(same_bits(input, x));
    EXPECT_EQ(input.grad_fn(), history);
  }
}

TEST(ValueDependence, NeitherATraceNorAReplayComputesAnOpTwice) {
  constexpr int kSteps = 40;
  const auto net = wrap_lambda([](const Tensor& x) {
    const Tensor sum = torch::zeros_like(x);
    Tensor y = x;
    for (int step = 0; step < kSteps; ++step) {
      y = y.sin();
      if (sum.add_(y).isnan().any().item<bool>()) break;
    }
    return sum.cos();
  });
  // Too large for all the steps to be kept.
  const Tensor x = torch::randn(1 << 20);
  std::optional<bg::Traced<Tensor>> traced;
  EXPECT_EQ(count_runs("aten::sin", [&] { traced = net.trace(x); }), kSteps);
  const auto program = frozen(*traced);
  EXPECT_EQ(count_runs("aten::sin", [&] { program(x); }), kSteps);
  EXPECT_EQ(count_runs("aten::cos", [&] { net.trace(x); }), 0);
}

TEST(ValueDependence, PassesKeepAnOpWhoseSizeForwardRead) {
  const auto body = [](const Tensor& x) { return x * x.nonzero().size(0); };
  const auto traced = wrap_lambda(body).trace(torch::ones(3));
  const auto edited =
      traced.transform([](bg::GraphEditor& editor) { bg::eliminate_dead_code(editor); });
  const auto check = [](const auto& each) {
    EXPECT_TRUE(same_bits(each(-torch::ones(3)), -torch::full({3}, 3.0)));
    EXPECT_TRUE(refuses([&] { each(torch::arange(3.0)); }, {"aten::nonzero", "net(...)"}));
  };
  check(frozen(edited));
  check(bg::optimize_for_inference(traced));
  EXPECT_TRUE(same_bits(edited(torch::arange(3.0)), body(torch::arange(3.0))));
}

/// Keeps the rows with a positive score, as non-maximum suppression in C++ does.
struct Suppressing : nn::Module {
  Tensor forward(const Tensor& x) {
    const Tensor scores = norm(head(x));
    const auto cells = scores.accessor<float, 2>();
    std::vector<int64_t> kept;
    for (int64_t row = 0; row < scores.size(0); ++row) {
      if (cells[row][0] > 0) kept.push_back(row);
    }
    const Tensor boxes = x.index_select(0, torch::tensor(kept));
    if (remembers) past[past.size()] = boxes;
    return boxes * scores.sum();
  }
  nn::Linear head = register_module("head", nn::Linear(4, 2));
  nn::BatchNorm1d norm = register_module("norm", nn::BatchNorm1d(2));
  bool remembers = false;
  std::map<size_t, Tensor> past;
};

TEST(ValueDependence, ForwardMayReadThroughAPointerAndIsThenRunInPlaceOfItsGraph) {
  const Tensor x = torch::randn({9, 4});
  EXPECT_TRUE(
      support::trains_like_eager_by<Suppressing>([](const auto& traced) { return traced; }, x));
  const auto eager = support::seeded<Suppressing>();
  const auto model = support::seeded<Suppressing>();
  eager->remembers = model->remembers = true;
  const auto traced = bg::wrap(model).trace(x);
  EXPECT_EQ(traced.summary().rows[0].outputs.at(0).sizes, at::DimVector(eager->forward(x).sizes()));
  EXPECT_TRUE(same_bits(model->past.at(0), eager->past.at(0)));
  EXPECT_TRUE(same_bits(model->buffers(), eager->buffers()));
  EXPECT_TRUE(refuses([&] { traced.profile(x); }, {"data pointer", "net(...)"}));
}

}  // namespace value_dependence_test
