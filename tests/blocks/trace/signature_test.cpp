#include <thread>

#include "support/checks.h"

namespace signature_test {

struct Batch {
  Tensor ids;
  std::optional<Tensor> mask;
  double scale = 1;
};

struct Opaque {
  Tensor tensor;
};

}  // namespace signature_test

template <>
struct blockgraph::Flatten<signature_test::Batch> {
  static void visit(signature_test::Batch& batch, auto&& field) {
    field("ids", batch.ids);
    field("mask", batch.mask);
    field("scale", batch.scale);
  }
};

namespace signature_test {

using support::refuses;
using support::same_bits;

struct Overloaded : nn::Module {
  Tensor forward(const Tensor& x, int64_t power = 2, const std::string& how = "plain") {
    const Tensor y = drop(fc(x)).pow(power);
    return how == "negated" ? -y : y;
  }
  Batch forward(const Batch& batch) {
    const Tensor y = fc(batch.ids) * batch.scale;
    return {batch.mask ? y * *batch.mask : y, std::nullopt, batch.scale + 1};
  }
  nn::Linear fc = register_module("fc", nn::Linear(2, 2));
  nn::Dropout drop = register_module("drop", nn::Dropout(0.0));
};

struct Signature : testing::Test {
  std::shared_ptr<Overloaded> model = std::make_shared<Overloaded>();
  bg::Net<Overloaded> net = bg::wrap(model);
  Tensor x = torch::randn({3, 2});
};

TEST_F(Signature, RefusesAnotherCallByArgumentName) {
  const auto traced = net.trace(x, 3, "negated");
  EXPECT_TRUE(
      same_bits(traced(x, int64_t{3}, std::string("negated")), model->forward(x, 3, "negated")));
  EXPECT_TRUE(refuses([&] { traced(torch::ones({4, 2}), 3, "negated"); },
                      {"argument 0 is float32[4, 2], but was float32[3, 2]"}));
  EXPECT_TRUE(
      refuses([&] { traced(x.to(torch::kDouble), 3, "negated"); }, {"argument 0 is float64"}));
  EXPECT_TRUE(refuses([&] { traced(x, 4, "negated"); }, {"argument 1 is 4, but was 3"}));
  EXPECT_TRUE(refuses([&] { traced(x, 3.0, "negated"); }, {"argument 1 is 3.0"}));
  EXPECT_TRUE(refuses([&] { traced(x, 3, "plain"); }, {"argument 2 is \"plain\""}));
  EXPECT_TRUE(refuses([&] { traced(x); }, {"argument 1"}));
  EXPECT_TRUE(refuses([&] { traced(Tensor(), 3, "negated"); }, {"argument 0"}));
  EXPECT_TRUE(
      refuses([&] { traced(bg::lazy_tensor({3, 2}), 3, "negated"); }, {"argument 0 is lazy"}));
  const auto program = support::frozen(traced);
  model->to(torch::kDouble);
  EXPECT_TRUE(refuses([&] { program(x); }, {"fc.weight has changed", "float64"}));
}

TEST_F(Signature, TheWrappedModuleRemembersABoundedNumberOfKindsOfCall) {
  net.set_cache_capacity(2);
  for (const int64_t rows : {1, 2, 1, 2}) {
    const Tensor input = torch::randn({rows, 2});
    EXPECT_TRUE(same_bits(net(input), model->forward(input)));
  }
  EXPECT_EQ(net.cache_size(), 1);
  for (int power = 1; power < 6; ++power)
    EXPECT_TRUE(same_bits(net(x, power), model->forward(x, power)));
  EXPECT_TRUE(same_bits(net(x, 2, "negated"), model->forward(x, 2, "negated")));
  EXPECT_EQ(net.cache_size(), 2);
}

TEST_F(Signature, ANullPointerIsAConstant) {
  const auto body = [](Overloaded& /*model*/, const Tensor& input, const int* factor) {
    return factor != nullptr ? input * *factor : input.sin();
  };
  model->eval();
  const int* none = nullptr;
  const int two = 2;
  const auto traced = net.trace_with(body, x, none);
  const auto fast = bg::optimize_for_inference(traced);
  EXPECT_TRUE(
      same_bits({traced(x, none), traced(x, nullptr), fast(x, none)}, {x.sin(), x.sin(), x.sin()}));
  EXPECT_TRUE(same_bits(traced(x, &two), x * 2));
  EXPECT_TRUE(refuses([&] { fast(x, &two); }, {"cannot be compared"}));
}

TEST_F(Signature, ANumberIsShownWithTheDigitsThatDiffer) {
  const auto scale = [](auto& /*model*/, const Tensor& input, double by) { return input * by; };
  const auto traced = support::wrap_lambda({}).trace_with(scale, torch::ones(1), 1.0);
  EXPECT_TRUE(refuses([&] { traced(torch::ones(1), 0.9999999); }, {"is 0.9999999, but was 1.0 "}));
}

TEST_F(Signature, FlattensAUsersStruct) {
  const auto traced = support::edited(net.trace(Batch{x, x, 2}));
  const Batch batch{torch::randn({3, 2}), torch::randn({3, 2}), 2};
  const Batch result = traced(batch);
  EXPECT_TRUE(same_bits(result.ids, model->forward(batch).ids));
  EXPECT_EQ(result.scale, 3);
  EXPECT_TRUE(refuses([&] { traced(Batch{x, {}, 2}); }, {"argument 0.mask.has_value() is false"}));
  EXPECT_TRUE(refuses([&] { traced(Batch{x, x[0], 2}); }, {"argument 0.mask is float32[2]"}));
}

TEST_F(Signature, FlattensTheStandardContainers) {
  using Map = std::map<std::string, Tensor>;
  const auto body = [](Overloaded& /*model*/, torch::TensorList list, const Map& map,
                       torch::IntArrayRef sizes) {
    return std::tuple(std::vector{list[1], list[0] + map.at("k")}, std::pair(Tensor(), 7),
                      std::array{list[0].view(sizes)}, Map{{"out", -map.at("k")}});
  };
  const Tensor y = torch::randn({3, 2});
  const std::vector<int64_t> sizes{6};
  const auto traced = support::edited(
      net.trace_with(body, std::vector{x, y}, Map{{"k", x + 1}}, torch::IntArrayRef(sizes)));
  const auto [list, pair, array, map] =
      traced(std::vector{y, x}, Map{{"k", y * 2}}, torch::IntArrayRef(sizes));
  EXPECT_TRUE(list[0].is_same(x));
  EXPECT_TRUE(same_bits({list[1], pair.first, array[0], map.at("out")},
                        {y + y * 2, Tensor(), y.view(6), -(y * 2)}));
  EXPECT_EQ(pair.second, 7);
  EXPECT_TRUE(
      refuses([&] { traced(std::vector{x}, Map{{"k", y}}, sizes); }, {"argument 0.size() is 1"}));
  EXPECT_TRUE(refuses([&] { traced(std::vector{x, y}, Map{{"j", y}}, sizes); },
                      {"argument 1.key 0 is \"j\""}));
}

TEST_F(Signature, AnArgumentThatCannotBeSeenIntoIsNeverStale) {
  Opaque opaque{x};
  const auto traced =
      net.trace_with([](Overloaded& m, const Opaque& o) { return m.forward(o.tensor); }, opaque);
  opaque.tensor = torch::randn({5, 2});
  EXPECT_TRUE(same_bits(traced(opaque), model->forward(opaque.tensor)));
}

TEST_F(Signature, AResultThatCannotBeSeenIntoStopsOnlyTheGraph) {
  const auto traced = net.trace_with(
      [](Overloaded& m, const Tensor& input) { return Opaque{m.forward(input)}; }, x);
  EXPECT_EQ(traced.summary().parameters, 6);
  EXPECT_TRUE(same_bits(traced(x).tensor, model->forward(x)));
  EXPECT_TRUE(
      refuses([&] { support::edited(traced)(x); }, {"signature_test.cpp:", "blockgraph::Flatten"}));
}

TEST_F(Signature, OneTensorMayBePassedTwiceOrNot) {
  const auto body = [](Overloaded& /*model*/, const Tensor& a, const Tensor& b) {
    a.add_(1);
    return a.is_same(b) ? a * b : a - b;
  };
  const Tensor a = torch::ones(2);
  const Tensor b = torch::ones(2);
  for (const auto& traced : {net.trace_with(body, a, a), net.trace_with(body, a, b)}) {
    const Tensor fresh = torch::ones(2);
    EXPECT_TRUE(same_bits(support::edited(traced)(fresh, fresh), torch::full({2}, 4.0)));
    EXPECT_TRUE(same_bits(support::edited(traced)(fresh, b), torch::full({2}, 2.0)));
  }
  EXPECT_TRUE(same_bits(a, torch::ones(2)));
}

TEST_F(Signature, AssignmentsToArgumentsReachTheCaller) {
  const auto body = [](Overloaded& /*model*/, Tensor& input, std::vector<Tensor>& cache,
                       int& position) {
    input = input * 2;
    cache.push_back(input + position++);
  };
  Tensor input = x;
  std::vector<Tensor> cache;
  int position = 5;
  const auto traced = net.trace_with(body, input, cache, position);
  EXPECT_TRUE(input.is_same(x) && cache.empty() && position == 5);
  support::edited(traced)(input, cache, position);
  EXPECT_TRUE(same_bits({input, cache.at(0)}, {x * 2, x * 2 + 5}));
  EXPECT_EQ(position, 6);
}

TEST_F(Signature, OtherStridesAndGradModesAreServed) {
  const auto body = [](Overloaded& m, const Tensor& input) {
    const Tensor flat = m.fc(input.contiguous().view({3, 2}));
    return torch::GradMode::is_enabled() ? flat : -flat;
  };
  const auto traced = support::edited(net.trace_with(body, x));
  const Tensor transposed = torch::randn({2, 3}).t();
  EXPECT_TRUE(same_bits(traced(transposed), body(*model, transposed)));
  const Tensor leaf = x.clone().set_requires_grad(true);
  EXPECT_TRUE(same_bits(torch::autograd::grad({traced(leaf).sum()}, {leaf}),
                        torch::autograd::grad({body(*model, leaf).sum()}, {leaf})));
  {
    const torch::NoGradGuard no_grad;
    EXPECT_TRUE(same_bits(traced(x), body(*model, x)));
    EXPECT_FALSE(traced(x).requires_grad());
  }
  const torch::InferenceMode inference;
  EXPECT_TRUE(same_bits(traced(x.clone()), body(*model, x)));
  EXPECT_TRUE(traced(x).is_inference());
}

TEST_F(Signature, AStorageOffsetThatWasReadIsNotReused) {
  const auto strided = support::wrap_lambda(
      [](const Tensor& input) { return input.as_strided({2}, {2}, input.storage_offset()); });
  const Tensor rows = torch::randn({2, 4});
  const auto traced = support::edited(strided.trace(rows[0]));
  EXPECT_TRUE(same_bits(traced(rows[1]), rows[1].slice(0, 0, 4, 2)));
}

TEST_F(Signature, AWrappedModuleInsideATraceIsTracedThrough) {
  const auto outer = support::wrap_lambda([&](const Tensor& input) { return net(input) + 1; });
  EXPECT_TRUE(same_bits(support::replayed(outer, x), model->forward(x) + 1));
  EXPECT_TRUE(refuses(
      [&] { support::wrap_lambda([&](const Tensor& y) { return net.trace(y)(y); }).trace(x); },
      {"already tracing"}));
}

TEST_F(Signature, ThreadsTraceAndReplayAtOnce) {
  const auto shared = support::edited(net.trace(x));
  const Tensor expected = model->forward(x);
  std::vector<std::jthread> threads;
  for (int64_t i = 1; i <= 4; ++i) {
    threads.emplace_back([&, i] {
      nn::Sequential own(nn::Linear(2, i), nn::LayerNorm(nn::LayerNormOptions({i})), nn::GELU());
      for (int round = 0; round < 20; ++round) {
        EXPECT_TRUE(same_bits(support::replayed(bg::wrap(own), x), own->forward(x)));
        EXPECT_TRUE(same_bits({shared(x), net(x)}, {expected, expected}));
      }
    });
  }
}

}  // namespace signature_test
