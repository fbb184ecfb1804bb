#include "support/checks.h"

namespace autograd_test {

using support::frozen;
using support::refuses;
using support::same_bits;
using torch::autograd::AutogradContext;
using torch::autograd::Function;
using torch::autograd::variable_list;

struct Reverse : Function<Reverse> {
  static Tensor forward(AutogradContext* context, const Tensor& x, double scale) {
    context->saved_data["scale"] = scale;
    return x;
  }
  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    return {grads[0] * -context->saved_data["scale"].toDouble(), Tensor()};
  }
};

/// Two results, of which it saves one, and a backward that is not the true one.
struct Skewed : Function<Skewed> {
  static variable_list forward(AutogradContext* context, const Tensor& x, const Tensor& weight) {
    const Tensor y = (x * weight).exp();
    context->save_for_backward({x, weight, y});
    return {y, x.sign()};
  }
  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    return {grads[0] * saved[1] + grads[1],
            (grads[0] * saved[0] * saved[2]).view({-1, 2}).sum(0) * 3};
  }
};

struct RoundInPlace : Function<RoundInPlace> {
  static Tensor forward(AutogradContext* context, const Tensor& x) {
    context->mark_dirty({x});
    return x.round_();
  }
  static variable_list backward(AutogradContext* /*context*/, const variable_list& grads) {
    return {grads[0]};
  }
};

struct Peeking : Function<Peeking> {
  static Tensor forward(AutogradContext* /*context*/, const Tensor& x) { return x * 2; }
  static variable_list backward(AutogradContext* /*context*/, const variable_list& grads) {
    return {grads[0] / grads[0].norm().item<double>()};
  }
};

struct Unmarked : Function<Unmarked> {
  static variable_list forward(AutogradContext* context, const Tensor& x, const Tensor& other) {
    context->mark_non_differentiable({other});
    return {x * other, other};
  }
  static variable_list backward(AutogradContext* /*context*/, const variable_list& grads) {
    return {grads[0] * 3, Tensor()};
  }
};

/// Scales the gradient by a buffer that it also advances.
struct Metered : Function<Metered> {
  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& meter) {
    context->saved_data["meter"] = meter;
    return x * meter;
  }
  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    return {grads[0] * context->saved_data["meter"].toTensor().add_(1), Tensor()};
  }
};

struct Keeping : Function<Keeping> {
  static inline Tensor* place = nullptr;
  static Tensor forward(AutogradContext* /*context*/, const Tensor& x) { return x * 2; }
  static variable_list backward(AutogradContext* /*context*/, const variable_list& grads) {
    return {*place = grads[0] * 2};
  }
};

using Body = std::function<Tensor(const Tensor& hidden, const Tensor& weight)>;

struct Model : nn::Module {
  explicit Model(Body function) : body(std::move(function)) {}
  Tensor forward(const Tensor& x) { return body(fc(x), weight); }
  nn::Linear fc = register_module("fc", nn::Linear(2, 2));
  Tensor weight = register_parameter("weight", torch::randn(2) / 4);
  Body body;
};

testing::AssertionResult trains(const Body& body) {
  return support::trains_like_eager<Model>(torch::linspace(-1, 1, 6).view({3, 2}), body);
}

TEST(CustomFunction, KeepsItsBackward) {
  EXPECT_TRUE(trains([](const Tensor& h, const Tensor&) { return Reverse::apply(h, 0.5); }));
  EXPECT_TRUE(trains([](const Tensor& h, const Tensor& w) {
    return Reverse::apply(Reverse::apply(h, 2.0), 0.5) * Reverse::apply(w, 3.0) + h;
  }));
  EXPECT_TRUE(trains([](const Tensor& h, const Tensor& w) { return Skewed::apply(h, w)[0].t(); }));
  EXPECT_TRUE(trains([](const Tensor& h, const Tensor& w) {
    const variable_list both = Skewed::apply(h, w);
    return both[1] * h + both[0];
  }));
  EXPECT_TRUE(
      trains([](const Tensor& h, const Tensor& w) { return RoundInPlace::apply(h * 4) * w; }));
}

TEST(CustomFunction, ShowsInTheGraphAndHasSecondGradients) {
  const auto model = std::make_shared<Model>(
      [](const Tensor& h, const Tensor& w) { return Skewed::apply(h, w)[0]; });
  const Tensor x = torch::randn({3, 2});
  const auto traced = bg::wrap(model).trace(x);
  EXPECT_EQ(traced.graph().nodes().back().op_name(), "autograd_test::Skewed");
  const auto second = [&](const Tensor& y) {
    const Tensor first =
        torch::autograd::grad({y.square().sum()}, {model->weight}, {}, true, true)[0];
    return torch::autograd::grad({first.square().sum()}, model->parameters());
  };
  EXPECT_TRUE(same_bits(second(frozen(traced)(x)), second(model->forward(x))));
}

TEST(CustomFunction, ABackwardThatReadsValuesRefusesTrainingOnly) {
  const auto model =
      std::make_shared<Model>([](const Tensor& h, const Tensor&) { return Peeking::apply(h); });
  const Tensor x = torch::randn({3, 2});
  const auto traced = bg::wrap(model).trace(x);
  EXPECT_TRUE(refuses([&] { frozen(traced)(x); },
                      {"Model (autograd_test.cpp:", "Peeking", "item()", "NoGradGuard"}));
  EXPECT_EQ(traced.summary().ops, 3);
  const torch::NoGradGuard no_grad;
  EXPECT_TRUE(same_bits(support::replayed(bg::wrap(model), x), model->forward(x)));
}

TEST(CustomFunction, MayReturnAnInputWithoutAGradient) {
  EXPECT_TRUE(trains([](const Tensor& h, const Tensor& w) {
    const variable_list both = Unmarked::apply(h, h * w);
    return both[0] + both[1] * w;
  }));
}

struct Metering : nn::Module {
  Tensor forward(const Tensor& x) { return Metered::apply(Metered::apply(fc(x), meter), meter); }
  nn::Linear fc = register_module("fc", nn::Linear(2, 2));
  Tensor meter = register_buffer("meter", torch::ones(2));
};

TEST(CustomFunction, ItsBackwardMayWriteToABuffer) {
  EXPECT_TRUE(support::trains_like_eager<Metering>(torch::ones({3, 2})));
}

TEST(CustomFunction, AChangeToWhatItSavedStopsBackwardAsInEager) {
  const auto overwriting = [](Metering& m, const Tensor& x) {
    const Tensor y = Skewed::apply(m.fc(x), m.meter)[0];
    m.meter.add_(1);
    return y.sum();
  };
  const auto model = std::make_shared<Metering>();
  const Tensor x = torch::ones(2);
  const auto throws = testing::ThrowsMessage<c10::Error>(testing::HasSubstr("inplace operation"));
  EXPECT_THAT([&] { overwriting(*model, x).backward(); }, throws);
  const auto traced = bg::wrap(model).trace_with(overwriting, x);
  EXPECT_THAT([&] { frozen(traced)(x).backward(); }, throws);
}

struct Stateful : nn::Module {
  nn::Linear fc = register_module("fc", nn::Linear(2, 2));
  Tensor kept = torch::ones(2);
};

TEST(CustomFunction, ABackwardThatKeepsATensorIsRefusedAndUndone) {
  const auto model = std::make_shared<Stateful>();
  Keeping::place = &model->kept;
  const Tensor x = torch::ones(2);
  const auto traced = bg::wrap(model).trace_with(
      [](Stateful& m, const Tensor& input) { return Keeping::apply(m.fc(input)); }, x);
  Keeping::place = nullptr;
  EXPECT_TRUE(refuses([&] { frozen(traced)(x); }, {"Keeping", "it keeps a tensor"}));
  EXPECT_TRUE(same_bits(model->kept, x));
}

TEST(Hooks, AHookOnAnActivationRuns) {
  EXPECT_TRUE(trains([](const Tensor& h, const Tensor& w) {
    Tensor y = h * w;
    h.register_hook([](const Tensor& grad) { return grad * -2; });
    y.register_hook([](const Tensor& grad) { return grad.clamp(-0.01, 0.01); });
    return y;
  }));
}

TEST(Hooks, WhatAReplayCannotRepeatIsRefused) {
  const Tensor x = torch::ones(2, torch::requires_grad());
  const auto hooked = support::wrap_lambda([](const Tensor& input) {
    input.register_hook([](const Tensor& grad) { return -grad; });
    return input * 2;
  });
  EXPECT_TRUE(refuses([&] { support::replayed(hooked, x); }, {"hook on an input"}));
  const auto differentiating = support::wrap_lambda([](const Tensor& input) {
    return torch::autograd::grad({input.tanh().sum()}, {input}, {}, true, true)[0];
  });
  const auto traced = differentiating.trace(x);
  EXPECT_TRUE(refuses([&] { frozen(traced)(x); }, {"autograd_test.cpp:", "grad()"}));
}

TEST(Hooks, AHookMayNotCaptureWhatEachCallMakesAnew) {
  const Tensor x = torch::ones(2);
  const auto activation = [](Stateful& m, const Tensor& input) {
    Tensor y = m.fc(input);
    y.register_hook([mask = y > 0](const Tensor& grad) { return grad * mask; });
    return y;
  };
  const auto member = [](Stateful& m, const Tensor& input) {
    Tensor y = m.fc(input);
    y.register_hook([kept = m.kept](const Tensor& grad) { return grad * kept; });
    m.kept = m.kept * 2;
    return y;
  };
  const auto net = bg::wrap(std::make_shared<Stateful>());
  EXPECT_TRUE(refuses([&] { frozen(net.trace_with(activation, x))(x); },
                      {"autograd_test.cpp:", "captured a tensor that forward makes"}));
  EXPECT_TRUE(refuses([&] { frozen(net.trace_with(member, x)); },
                      {"replaces a member", "hooks may have captured"}));
}

TEST(Hooks, OneOnAMemberWithAHistoryIsTakenOffAndRefused) {
  const Tensor x = torch::ones(2);
  for (const bool retain : {false, true}) {
    const auto model = std::make_shared<Stateful>();
    model->kept = model->fc->bias * 1;
    const auto hooking = [retain](Stateful& m, const Tensor& input) {
      if (retain) {
        m.kept.retain_grad();
      } else {
        m.kept.register_hook([](const Tensor& grad) { return grad * 2; });
      }
      return input * m.kept;
    };
    const auto traced = bg::wrap(model).trace_with(hooking, x);
    EXPECT_TRUE(refuses([&] { frozen(traced)(x); }, {"gradient hook on", "where that is made"}))
        << retain;
    EXPECT_FALSE(model->kept.retains_grad());
    model->kept.sum().backward();
    EXPECT_TRUE(same_bits(model->fc->bias.grad(), x));
  }
}

/// Truncates its history by hand, and asks whether there was any.
struct Truncating : Stateful {
  Tensor forward(const Tensor& x) {
    kept.detach_();
    const Tensor start = kept.requires_grad() ? kept * 100 : kept;
    return kept = fc(x + start).tanh();
  }
};

struct Caching : nn::Module {
  Tensor forward(const Tensor& x) {
    cache.detach_();
    cache.narrow(0, 1, 1).copy_(fc(x));
    return cache * (cache.requires_grad() ? 2 : 100);
  }
  nn::Linear fc = register_module("fc", nn::Linear(2, 2));
  Tensor cache = register_buffer("cache", torch::zeros({3, 2}));
};

TEST(History, OfAMemberFollowsDetachAndWritesInPlace) {
  EXPECT_TRUE(support::calls_train_like_eager<Truncating>(torch::ones(2)));
  EXPECT_TRUE(support::calls_train_like_eager<Caching>(torch::ones({1, 2})));

  const auto model = std::make_shared<Truncating>();
  model->forward(torch::ones(2));
  bg::wrap(model).trace(torch::ones(2));
  EXPECT_TRUE(model->kept.requires_grad() && !model->kept.is_leaf());
}

}  // namespace autograd_test
