#include "support/checks.h"

namespace reads_test {

using support::frozen;
using support::refuses;
using support::replayed;
using support::same_bits;
using support::wrap_lambda;

struct Branching : nn::Module {
  Tensor forward(const Tensor& x, const Tensor& lengths) {
    const Tensor y = drop(norm(x));
    return y.narrow(1, 0, lengths[0].item<int64_t>());
  }
  nn::BatchNorm1d norm = register_module("norm", nn::BatchNorm1d(4));
  nn::Dropout drop = register_module("drop", nn::Dropout(0.5));
};

TEST(Reads, AnItemBecomesAGuardWhoseMissChangesNothing) {
  const auto model = std::make_shared<Branching>();
  const auto net = bg::wrap(model);
  const Tensor x = torch::randn({3, 4});
  const auto traced = frozen(net.trace(bg::lazy_tensor({3, 4}), torch::tensor({2, 9})));
  EXPECT_EQ(traced(x, torch::tensor({2, 5})).size(1), 2);
  const auto before = support::state_of(*model);
  EXPECT_TRUE(refuses([&] { traced(x, torch::tensor({3, 9})); },
                      {"Branching (reads_test.cpp:", "Trace again"}));
  EXPECT_TRUE(same_bits(before, support::state_of(*model)));

  for (const int length : {1, 3, 1, 3})
    EXPECT_EQ(net(x, torch::tensor({length, 0})).size(1), length);
  EXPECT_EQ(model->norm->num_batches_tracked.item<int64_t>(), 5);
}

TEST(Reads, WhatCannotBeComputedIsRefusedWithItsCause) {
  const auto net = bg::wrap(std::make_shared<Branching>());
  EXPECT_TRUE(refuses([&] { net.trace(torch::ones({3, 4}), bg::lazy_tensor({2}, torch::kLong)); },
                      {"Branching (reads_test.cpp:",
                       "calls item() on a value computed from argument 1", "torch::where"}));
}

TEST(Reads, ASwallowedRefusalStillCounts) {
  const auto net = wrap_lambda([](const Tensor& x) {
    try {
      return x.nonzero();
    } catch (const std::exception&) {
      return x;
    }
  });
  EXPECT_TRUE(refuses([&] { frozen(net.trace(bg::lazy_tensor({2})))(torch::ones(2)); },
                      {"reads_test.cpp:", "try block"}));
}

TEST(Reads, AValueFollowsWritesThroughViews) {
  const auto body = [](const Tensor& x) {
    const Tensor y = x * 2;
    y.slice(0, 1).add_(x[0]);
    return x * y.sum().item<float>();
  };
  const Tensor x = torch::randn(3);
  EXPECT_TRUE(same_bits(replayed(wrap_lambda(body), x), body(x)));
}

TEST(Reads, AnAnswerDoesNotHoldAfterAWriteThatTheTraceDidNotSee) {
  const auto net = wrap_lambda([](const Tensor& x) { return x; });
  const auto body = [](support::Lambda&, const Tensor& written, const Tensor& read) {
    written.add_(1);
    return written * read[0].item<float>();
  };
  const auto traced = net.trace_with(body, torch::ones(2), torch::ones(2));
  const Tensor data = torch::ones(3);
  EXPECT_TRUE(refuses([&] { frozen(traced)(data.narrow(0, 0, 2), data.narrow(0, 1, 2)); },
                      {"aten::add_", "shares memory with argument 1"}));
  EXPECT_TRUE(same_bits(data, torch::ones(3)));
}

TEST(Reads, TheCountOfASparseTensorsEntriesIsGuarded) {
  const auto net = wrap_lambda([](const Tensor& x) { return x.to_dense() * x._nnz(); });
  for (const Tensor& dense : {torch::tensor({1.F, 0.F}), torch::tensor({1.F, 1.F})})
    EXPECT_TRUE(same_bits(replayed(net, dense.to_sparse()), dense * dense.sum()));
  const auto traced = net.trace(torch::ones(2).to_sparse());
  EXPECT_TRUE(refuses([&] { frozen(traced)(torch::arange(2.0).to_sparse()); }, {"reads a value"}));
}

TEST(Reads, ACumulativeBatchNormTrainsLikeEager) {
  const auto make = [] {
    return nn::BatchNorm1d(nn::BatchNorm1dOptions(4).momentum(std::nullopt));
  };
  nn::BatchNorm1d eager = make();
  nn::BatchNorm1d model = make();
  const auto net = bg::wrap(model);
  const Tensor x = torch::randn({3, 4});
  const auto expected = support::train(*eager, [&] { return eager(x); });
  EXPECT_TRUE(same_bits(expected, support::train(*model, [&] { return replayed(net, x); })));
}

TEST(Reads, PrintingShowsTheValueAndGuardsIt) {
  std::ostringstream printed;
  const auto net = wrap_lambda([&](const Tensor& x) {
    printed << x * 2;
    return x + 1;
  });
  const Tensor x = torch::randn({2, 2, 3});
  const auto traced = net.trace(x);
  EXPECT_EQ(printed.str(), c10::str(x * 2));
  EXPECT_TRUE(same_bits(frozen(traced)(x), x + 1));
  EXPECT_TRUE(refuses([&] { frozen(traced)(-x); }, {"reads_test.cpp:", "prints a tensor"}));
  EXPECT_TRUE(refuses([&] { net.trace(bg::lazy_tensor({2})); },
                      {"prints a value computed from argument 0"}));
}

struct Attending : nn::Module {
  Tensor forward(const Tensor& query, const Tensor& memory) {
    const Tensor noise = torch::rand(1);
    calls += 1;
    return std::get<0>(attention(query, memory, memory)) + noise;
  }
  Tensor calls = register_buffer("calls", torch::zeros(1));
  nn::MultiheadAttention attention = register_module("attention", nn::MultiheadAttention(4, 2));
};

TEST(Reads, AttentionsComparisonIsAssumedAndAMissIsUndone) {
  const auto eager = support::seeded<Attending>();
  const auto model = support::seeded<Attending>();
  const auto net = bg::wrap(model);
  const Tensor x = torch::randn({3, 1, 4});
  const auto traced = net.trace(bg::lazy_tensor({3, 1, 4}), bg::lazy_tensor({3, 1, 4}));
  const auto before = support::state_of(*model);
  const int64_t version = model->calls._version();
  EXPECT_TRUE(
      refuses([&] { frozen(traced)(x, x.clone()); }, {"attention (reads_test.cpp:", "equal()"}));
  EXPECT_TRUE(same_bits(before, support::state_of(*model)));
  EXPECT_EQ(model->calls._version(), version);

  for (const Tensor& memory : {x, x.clone(), -x}) {
    const auto expected = support::train(*eager, [&] { return eager->forward(x, memory); });
    EXPECT_TRUE(same_bits(expected, support::train(*model, [&] { return net(x, memory); })));
  }
}

}  // namespace reads_test
