// What hooks get and what their results do, in `net(...)`.

#include <torch/csrc/autograd/custom_function.h>

#include <thread>

#include "models/moe.h"
#include "support/training.h"

namespace hooks_test {

using support::refuses;
using support::same_bits;
using Tensors = std::vector<Tensor>;

bg::ForwardHook keep_in(Tensors& seen) {
  return [&seen](const bg::HookCall&, const Tensor& tensor) {
    return seen.push_back(tensor.clone()), tensor;
  };
}
bg::ForwardHook times(double factor) {
  return [=](const bg::HookCall&, const Tensor& tensor) { return tensor * factor; };
}

/// A module with the children `fc`, `drop` and `relu`, whose forward a test gives.
struct Parts : nn::Module {
  Tensor forward(const Tensor& x) { return relu(drop(fc(x))); }
  nn::Linear fc = register_module("fc", nn::Linear(3, 3));
  nn::Dropout drop = register_module("drop", nn::Dropout(0.0));
  nn::ReLU relu = register_module("relu", nn::ReLU(true));
};

class Hooks : public testing::Test {
 protected:
  std::shared_ptr<Parts> model_ = support::seeded<Parts>();
  bg::Net<Parts> net_ = bg::wrap(model_);
  Tensor x_ = torch::randn({4, 3});
  Tensor y_ = model_->fc(x_);
};

TEST_F(Hooks, RunInOrderFromTheFirstCallUntilTheyAreRemoved) {
  const auto first =
      net_["fc"].register_forward_hook([](const bg::HookCall&, const Tensor& y) { return y + 1; });
  net_["fc"].register_forward_hook(times(2));
  net_["fc"].register_forward_pre_hook(times(3));
  EXPECT_TRUE(same_bits(net_(x_), ((model_->fc(x_ * 3) + 1) * 2).relu()));
  EXPECT_THAT(net_.to_string(),
              testing::HasSubstr("(fc:Linear:MODULE) forward_pre_hooks=1 forward_hooks=2"));
  first.remove();
  first.remove();
  EXPECT_TRUE(same_bits(net_(x_), (model_->fc(x_ * 3) * 2).relu()));
  EXPECT_TRUE(same_bits(model_->forward(x_), y_.relu()));
}

TEST_F(Hooks, SeeAValueBeforeItIsOverwrittenAndGetItsGradient) {
  Tensors seen;
  Tensor gradient;
  net_["fc"].register_forward_hook(keep_in(seen));
  net_["relu"].register_forward_pre_hook(keep_in(seen));
  net_["relu"].register_forward_hook(keep_in(seen));
  net_["fc"].register_forward_hook([&](const bg::HookCall&, const Tensor& y) {
    y.register_hook([&](const Tensor& given) { gradient = given; });
    return y;
  });
  net_(x_).sum().backward();
  EXPECT_TRUE(same_bits(seen, {y_, y_, y_.relu()}));
  EXPECT_TRUE(same_bits(gradient, (y_ > 0).to(torch::kFloat)));
}

TEST_F(Hooks, AReplacementCountsOnItsOwnSideOfTheBorderOnly) {
  net_["fc"].register_forward_pre_hook(times(2));
  net_["drop"].register_forward_hook(times(3));
  const auto residual = [](Parts& m, const Tensor& x) {
    const Tensor y = m.fc(x);
    const Tensor dropped = m.drop(y);
    return x + y + dropped;
  };
  const Tensor y = model_->fc(x_ * 2);
  EXPECT_TRUE(same_bits(net_.call_with(residual, x_), x_ + y + y * 3));
}

TEST_F(Hooks, AnOpInPlaceWritesToTheReplacement) {
  net_["fc"].register_forward_hook(times(-1));
  net_["relu"].register_forward_pre_hook(times(2));
  EXPECT_TRUE(same_bits(net_(x_), (y_ * -2).relu()));
  EXPECT_TRUE(refuses(
      [&] { net_.call_with([](Parts& m, const Tensor& x) { return m.fc(x).unsqueeze_(0); }, x_); },
      {"unsqueeze_ changes the sizes"}));
}

TEST_F(Hooks, InputsAreAsTheCallReadThemEvenIfTheyAreOverwrittenLater) {
  const torch::NoGradGuard no_grad;
  net_["fc"].register_forward_hook(
      [](const bg::HookCall& call, const Tensor& y) { return y + call.inputs()[0]; });
  const auto overwrite = [](Parts& m, const Tensor& x) {
    const Tensor y = m.fc(x);
    x.zero_();
    return y;
  };
  EXPECT_TRUE(same_bits(net_.call_with(overwrite, x_.clone()), y_ + x_));
}

TEST_F(Hooks, TheRootsCallEndsWhereItsForwardDoes) {
  Tensors seen;
  net_.register_forward_hook(keep_in(seen));
  net_.register_forward_hook(times(2));
  const Tensor loss =
      net_.call_with([](Parts& m, const Tensor& x) { return m.forward(x + 0).sum(); }, x_);
  EXPECT_TRUE(same_bits(seen, {y_.relu()}));
  EXPECT_TRUE(same_bits(loss, (y_.relu() * 2).sum()));
}

TEST_F(Hooks, OneThatThrowsNamesItsBlockAndLeavesTheNetUsable) {
  const auto handle = net_["fc"].register_forward_hook(
      [](const bg::HookCall&, const Tensor&) -> Tensor { throw std::runtime_error("no way"); });
  EXPECT_TRUE(refuses([&] { net_(x_); }, {"the forward hook of fc threw: no way"}));
  EXPECT_TRUE(refuses([&] { net_.trace(x_); }, {"the forward hook of fc threw: no way"}));
  handle.remove();
  EXPECT_TRUE(same_bits(net_(x_), y_.relu()));
}

struct Twice : torch::autograd::Function<Twice> {
  static Tensor forward(torch::autograd::AutogradContext* /*context*/, const Tensor& x) {
    return x * 2;
  }
  static Tensors backward(torch::autograd::AutogradContext* /*context*/, Tensors given) {
    return {given[0] * 2};
  }
};

TEST_F(Hooks, AReplacementThatWouldBePassedByIsRefusedWithARemedyThatWorks) {
  struct Opaque {
    Tensor y;
  };
  const auto hide = [](Parts& m, const Tensor& x) { return Opaque{m.fc(x)}; };
  Tensors seen;
  net_["fc"].register_forward_hook(keep_in(seen));
  net_.call_with(hide, x_);
  net_.call_with([](Parts& m, const Tensor& x) { m.fc(x); }, x_);
  EXPECT_TRUE(same_bits(seen, {y_, y_}));

  const auto handle = net_["fc"].register_forward_hook(times(3));
  EXPECT_TRUE(refuses([&] { net_.call_with(hide, x_); }, {"hook of fc", "Flatten"}));
  EXPECT_TRUE(refuses(
      [&] { net_.call_with([](Parts& m, const Tensor& x) { return Twice::apply(m.fc(x)); }, x_); },
      {"custom autograd Function", "x.alias()"}));
  net_.call_with([](Parts& m, const Tensor& x) { return Twice::apply(m.fc(x).alias()); }, x_)
      .sum()
      .backward();
  EXPECT_TRUE(same_bits(model_->fc->bias.grad(), torch::full(3, 24.0)));

  handle.remove();
  net_["fc"].register_forward_hook([](const bg::HookCall&, const Tensor& y) { return y[0]; });
  EXPECT_TRUE(refuses([&] { net_(x_); }, {"returned float32[3] for float32[4, 3]"}));
}

TEST_F(Hooks, ThreadsCallSideBySideWhileHooksComeAndGo) {
  net_["fc"].register_forward_hook(times(2));
  const Tensor expected = (y_ * 2).relu();
  std::jthread other([&] {
    for (int i = 0; i < 200; ++i) EXPECT_TRUE(same_bits(net_(x_), expected));
  });
  for (int i = 0; i < 200; ++i) {
    const auto handle = net_["drop"].register_forward_hook(times(1));
    EXPECT_TRUE(same_bits(net_(x_), expected));
    handle.remove();
  }
}

TEST(HookRegistration, IsRefusedWhereNoCallCouldBeSeen) {
  const auto net = bg::wrap(models::Gpt2(support::small_gpt()));
  EXPECT_TRUE(refuses([&] { net["h"].register_forward_hook(times(1)); }, {"h has no forward"}));
  EXPECT_TRUE(refuses([&] { net["wte.weight"].register_forward_hook(times(1)); }, {"builder"}));
  EXPECT_TRUE(refuses(
      [&] { bg::wrap(nn::MultiheadAttention(4, 2))["out_proj"].register_forward_hook(times(1)); },
      {"never calls it"}));
  EXPECT_TRUE(refuses([&] { net["wte"].register_forward_pre_hook(nullptr); }, {"is empty"}));
  EXPECT_TRUE(
      refuses([&] { bg::wrap(nn::Identity()).register_forward_hook(times(1)); }, {"runs no op"}));
}

TEST(HookRegistration, AHookKeepsNoModelAliveAndAHandleMayOutliveIt) {
  auto model = std::make_shared<Parts>();
  const std::weak_ptr<Parts> weak = model;
  const bg::HookHandle handle = bg::wrap(std::move(model))["fc"].register_forward_hook(times(1));
  EXPECT_TRUE(weak.expired());
  handle.remove();
}

struct Stateful : nn::Module {
  std::pair<Tensor, Tensor> forward(const Tensor& x, const Tensor& y) {
    past = past.defined() ? past + x : x + 0;
    return {offset + x, past * y};
  }
  Tensor offset = torch::ones(2), past;
};

TEST(HookCalls, CountCallsAndTensorsAndLeaveMembersAlone) {
  const auto net = bg::wrap(std::make_shared<Stateful>());
  std::vector<std::string> seen;
  const auto note = [&](const char* kind) {
    return [&seen, kind](const bg::HookCall& call, const Tensor& tensor) {
      seen.push_back(c10::str(kind, call.number(), call.index(), call.inputs().size()));
      return tensor;
    };
  };
  net.register_forward_pre_hook(note("in"));
  net.register_forward_hook(note("out"));
  net.call_with(
      [](Stateful& m, Tensor x, Tensor y) {
        for (int i = 0; i < 2; ++i) std::tie(x, y) = m.forward(x, y);
        return x + y;
      },
      torch::ones(2), torch::ones(2));
  EXPECT_THAT(seen, testing::ElementsAre("in000", "in011", "out002", "in100", "out012", "in111",
                                         "out102", "out112"));
}

/// A block whose forward is one of several bodies, and a parent that calls it once or in a loop.
struct Varied : nn::Module {
  enum class Body : uint8_t { kTwice, kCube, kFactory, kFrozen, kRecurrent };
  Tensor forward(const Tensor& x) {
    if (body == Body::kTwice) return fc(fc(x));
    if (body == Body::kCube) return fc(x * x * x);
    if (body == Body::kFactory)
      return fc(torch::arange(2) + torch::tensor({1.0F, 2.0F}) + torch::zeros_like(x) + x);
    if (body == Body::kRecurrent) return state = fc(x) + state;
    const torch::NoGradGuard frozen;
    return fc(x);
  }
  Body body = Body::kTwice;
  Tensor state = torch::zeros(2);
  nn::Linear fc = register_module("fc", nn::Linear(2, 2));
};

struct Caller : nn::Module {
  Tensor forward(const Tensor& x) { return inner->forward(x) + 1; }
  Tensor summed(const Tensor& x) {
    Tensor sum = x;
    for (int i = 0; i < 3; ++i) sum = sum + inner->forward(x);
    return sum;
  }
  std::shared_ptr<Varied> inner = register_module("inner", std::make_shared<Varied>());
  Tensor query = register_parameter("query", torch::randn(2));
};

TEST(HookCalls, HaveOneInputAndOneOutputWhateverTheBlockBeginsWith) {
  using enum Varied::Body;
  const Tensor x = torch::randn(2);
  for (const Varied::Body body : {kTwice, kCube, kFactory}) {
    const auto model = std::make_shared<Caller>();
    model->inner->body = body;
    const auto net = bg::wrap(model);
    net["inner"].register_forward_pre_hook(
        [](const bg::HookCall&, const Tensor& input) { return input + 1; });
    net["inner"].register_forward_hook(
        [](const bg::HookCall& call, const Tensor& y) { return y * call.inputs()[0]; });
    const auto expected = [&](const Tensor& input) {
      return model->inner->forward(input + 1) * (input + 1) + 1;
    };
    EXPECT_TRUE(same_bits(net(x), expected(x))) << static_cast<int>(body);
    EXPECT_TRUE(same_bits(support::replayed(net, x), expected(x))) << static_cast<int>(body);
    EXPECT_TRUE(same_bits(net.call_with([](Caller& m) { return m.forward(m.query); }),
                          expected(model->query)));
    if (body != kFactory) {
      EXPECT_TRUE(refuses([&] { net.call_with(&Caller::summed, x); }, {"inner has a hook"}));
    }
  }
}

TEST(HookCalls, AReplacementDoesNotFlowBackIntoTheBlocksOwnState) {
  const auto model = std::make_shared<Caller>();
  model->inner->body = Varied::Body::kRecurrent;
  const auto net = bg::wrap(model);
  net["inner"].register_forward_hook(times(2));
  const Tensor x = torch::randn(2);
  EXPECT_TRUE(
      torch::allclose(net.call_with(&Caller::summed, x), x + 12 * model->inner->fc(x), 1e-5, 1e-5));
}

TEST(HookCalls, AnAdapterOnABlockThatTurnsGradOffIsTrained) {
  const auto model = std::make_shared<Caller>();
  model->inner->body = Varied::Body::kFrozen;
  const auto net = bg::wrap(model);
  const Tensor shift = net["inner"].register_parameter("shift", torch::zeros(2));
  net["inner"].register_forward_hook(
      [&](const bg::HookCall&, const Tensor& y) { return y + shift; });
  net(torch::ones(2)).sum().backward();
  EXPECT_TRUE(same_bits(shift.grad(), torch::ones(2)));
}

TEST_F(Hooks, AGradientThatForwardTakesGoesThroughTheReplacementOrIsRefused) {
  net_["fc"].register_forward_hook(times(2));
  const auto slope = [](Parts& m, const Tensor& x, bool aliased) {
    const Tensor u = aliased ? m.fc(x).alias() : m.fc(x);
    return torch::autograd::grad({u}, {x}, {torch::ones_like(u)})[0];
  };
  x_.requires_grad_();
  EXPECT_TRUE(
      refuses([&] { net_.call_with(slope, x_, false); }, {"takes a gradient", "y.alias()"}));
  EXPECT_TRUE(same_bits(net_.call_with(slope, x_, true), 2 * slope(*model_, x_, false)));
}

TEST(HookCalls, FollowTheRoutingOfAMixtureOfExperts) {
  torch::manual_seed(0);
  models::Moe model(models::MoeConfig{.dropout = 0});
  const auto net = bg::wrap(model);
  std::set<std::string> ran;
  for (const bg::Block& block : net.modules()) {
    if (block.class_name() != "Expert") continue;
    block.register_forward_hook([&](const bg::HookCall& call, const Tensor& output) {
      EXPECT_TRUE(same_bits(
          output, call.block().origin().module->as<models::Expert>()->forward(call.inputs()[0])));
      ran.insert(call.block().path());
      return output;
    });
  }
  std::set<std::set<std::string>> routes;
  for (int batch = 0; batch < 8; ++batch) {
    model->train(batch % 2 == 0);
    const Tensor x = torch::randn({1, models::MoeConfig().features});
    EXPECT_TRUE(same_bits(net(x), model(x)));
    EXPECT_EQ(ran.size(), 2 * models::MoeConfig().layers);
    routes.insert(std::exchange(ran, {}));
  }
  EXPECT_GT(routes.size(), 1);
}

TEST(HookCalls, WithoutGradNoActivationOutlivesItsUse) {
  nn::Sequential model;
  for (int i = 0; i < 20; ++i) model->push_back(nn::Linear(2, 2));
  const auto net = bg::wrap(model);
  std::vector<c10::weak_intrusive_ptr<at::TensorImpl, at::UndefinedTensorImpl>> results;
  for (const bg::Block& layer : net.children()) {
    layer.register_forward_hook([&](const bg::HookCall&, const Tensor& y) {
      EXPECT_LE(std::ranges::count_if(results, [](const auto& each) { return !each.expired(); }),
                2);
      Tensor replaced = y * 2;
      results.emplace_back(replaced.getIntrusivePtr());
      return replaced;
    });
  }
  const torch::NoGradGuard no_grad;
  net(torch::ones({1, 2}));
  EXPECT_EQ(results.size(), 20);
}

}  // namespace hooks_test
