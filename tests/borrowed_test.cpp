// One test for each thing that blockgraph borrows from libtorch without a promise from it. The
// architecture page lists them. A failure here after an upgrade says which one has changed.

#include <ATen/CPUGeneratorImpl.h>
#include <torch/library.h>

#include <fstream>

#include "support/logs.h"
#include "support/memory.h"

namespace borrowed_test {

using c10::DispatchKey;
using support::refuses;
using support::same_bits;
using support::wrap_lambda;
using testing::ElementsAre;
using testing::HasSubstr;

bg::Graph graph_of(const std::function<Tensor(Tensor)>& body) {
  return wrap_lambda(body).trace(bg::lazy_tensor({4, 4}, torch::requires_grad())).graph();
}

TEST(Borrowed, TheTwoDispatchKeysLieAroundAutogradAndAutocast) {
  EXPECT_GT(DispatchKey::DeferredInit, DispatchKey::AutocastCPU);
  EXPECT_GT(DispatchKey::DeferredInit, DispatchKey::AutocastPrivateUse1);
  EXPECT_GT(DispatchKey::DeferredInit, DispatchKey::AutogradFunctionality);
  EXPECT_LT(DispatchKey::CustomRNGKeyId, DispatchKey::BackendSelect);
  EXPECT_GT(DispatchKey::CustomRNGKeyId, DispatchKey::Dense);
  EXPECT_THAT(support::ops_of(graph_of([](const Tensor& x) { return torch::linear(x, x); })),
              ElementsAre(" linear"));
}

void pass_on(const c10::OperatorHandle& /*op*/, torch::jit::Stack* /*stack*/) {}

TEST(Borrowed, AnotherHolderOfTheUpperKeyGetsAClearMessage) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // A new process has not claimed the key yet.
  const auto trace_beside_another = [] {
    auto other = MAKE_TORCH_LIBRARY_IMPL(_, DeferredInit);
    other.fallback(torch::CppFunction::makeFromBoxedFunction<&pass_on>());
    const bool refused = refuses([] { graph_of([](const Tensor& x) { return x + 1; }); },
                                 {"DeferredInit", "another library", "Load only one"});
    std::_Exit(refused && torch::ones(2).sum().item<float>() == 2 ? 0 : 1);
  };
  EXPECT_EXIT(trace_beside_another(), testing::ExitedWithCode(0), "");
}

TEST(Borrowed, AModulesPrivateRegistriesHoldWhatItRegistered) {
  const nn::Sequential model(nn::BatchNorm1d(2));
  const auto net = bg::wrap(model);
  EXPECT_EQ(net.children().size(), 1);
  EXPECT_EQ(net.parameters().size(), model->parameters().size());
  EXPECT_EQ(net.buffers().size(), model->buffers().size());
}

TEST(Borrowed, AStorageThrowsOurTextWhenAskedForItsData) {
  const auto throws_ours = testing::ThrowsMessage<c10::Error>(HasSubstr("a shape and no data"));
  EXPECT_THAT([] { bg::lazy_tensor({2}).const_data_ptr(); }, throws_ours);
  EXPECT_THAT([] { bg::lazy_tensor({2}).mutable_data_ptr(); }, throws_ours);
}

TEST(Borrowed, AStoragesPrivateFlagOpensItToPointersAgain) {
  float read = 0;
  const auto body = [&](const Tensor& x) {
    read = *(x + 1).const_data_ptr<float>();
    return x;
  };
  wrap_lambda(body).trace(torch::ones(1));
  EXPECT_EQ(read, 2);
}

TEST(Borrowed, AMetaKernelThatNeedsDataSaysMetaTensor) {
  EXPECT_THAT([] { torch::empty(2, torch::kMeta).cpu(); },
              testing::ThrowsMessage<c10::Error>(HasSubstr("meta tensor")));
}

struct Square : torch::autograd::Function<Square> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& x) {
    context->save_for_backward({x});
    return x * x;
  }
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 torch::autograd::variable_list given) {
    return {2 * given[0] * context->get_saved_variables()[0]};
  }
};

/// Its node cannot list what it saved, since it keeps a value that compiled autograd does not know.
struct Secretive : torch::autograd::Function<Secretive> {
  struct Secret : torch::CustomClassHolder {};
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& x) {
    context->saved_data["secret"] = c10::IValue::make_capsule(c10::make_intrusive<Secret>());
    return Square::forward(context, x);
  }
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 torch::autograd::variable_list given) {
    return Square::backward(context, std::move(given));
  }
};

int64_t held_when_checkpointed(const std::function<Tensor(Tensor)>& body) {
  const auto net = wrap_lambda(body);
  net.config().activation_checkpointing(true);
  const Tensor x = torch::rand({256, 256}, torch::requires_grad());
  return support::held_by([&] { return net(x); });
}

constexpr int64_t kActivationBytes = 256 * 256 * sizeof(float);

TEST(Borrowed, AutogradsNodesListWhatTheySaved) {
  const auto body = [](const Tensor& x) { return Square::apply(x.sin().mm(x).softmax(0)).sum(); };
  EXPECT_EQ(support::logged_by([&] { EXPECT_LT(held_when_checkpointed(body), kActivationBytes); }),
            "");
}

TEST(Borrowed, ANodeThatDoesNotListWhatItSavedIsReported) {
  const auto body = [](const Tensor& x) { return Secretive::apply(x.sin()).sum(); };
  EXPECT_THAT(
      support::logged_by([&] { EXPECT_GE(held_when_checkpointed(body), kActivationBytes); }),
      testing::AllOf(HasSubstr("Secretive"), HasSubstr("keeps them in memory")));
}

TEST(Borrowed, AStorageTellsWhenAPointerForWritingIsTaken) {
  const auto body = [](const Tensor& x) {
    const Tensor y = x * 1;
    *y.mutable_data_ptr<float>() = 7;
    return (y * y).sum();
  };
  const auto net = wrap_lambda(body);
  net.config().activation_checkpointing(true);
  const Tensor x = torch::ones(2, torch::requires_grad());
  EXPECT_TRUE(same_bits(torch::autograd::grad({net(x)}, {x})[0], torch::tensor({14.F, 2.F})));
}

TEST(Borrowed, ACustomFunctionIsKnownByItsNodesClassAndByWrapOutputs) {
  struct Same : torch::autograd::Function<Same> {
    // Returning the input makes _wrap_outputs call an op while the node is half made.
    static Tensor forward(torch::autograd::AutogradContext* /*context*/, const Tensor& x) {
      return x;
    }
    static torch::autograd::variable_list backward(torch::autograd::AutogradContext* /*context*/,
                                                   torch::autograd::variable_list given) {
      return {-given[0]};
    }
  };
  const Tensor x = torch::ones(2, torch::requires_grad());
  const auto net = wrap_lambda([](const Tensor& y) { return Same::apply(Square::apply(y)).sum(); });
  EXPECT_TRUE(
      same_bits(torch::autograd::grad({support::replayed(net, x)}, {x})[0], -2 * x.detach()));
}

TEST(Borrowed, AHookOnATensorIsKnownByItsClass) {
  const auto net = wrap_lambda([](const Tensor& x) {
    const Tensor y = x * 1;
    y.register_hook([](const Tensor& gradient) { return gradient * 3; });
    return y.sum();
  });
  const Tensor x = torch::ones(2, torch::requires_grad());
  EXPECT_TRUE(
      same_bits(torch::autograd::grad({support::replayed(net, x)}, {x})[0], 3 * x.detach()));
}

TEST(Borrowed, AttentionsComparisonIsKnownByItsCaller) {
  nn::MultiheadAttention attention(4, 2);
  EXPECT_NO_THROW(graph_of([&](const Tensor& x) {
    return std::get<0>(attention(x.unsqueeze(1), x.unsqueeze(1) + 1, x.unsqueeze(1) + 2));
  }));
}

TEST(Borrowed, PrintingIsKnownByItsCaller) {
  std::string printed;
  wrap_lambda([&](const Tensor& x) {
    printed = c10::str(x + 1);
    return x;
  }).trace(torch::ones(2));
  EXPECT_EQ(printed, c10::str(torch::full({2}, 2.F)));
}

TEST(Borrowed, AnOptimizersStepIsKnownByItsName) {
  const Tensor weight = torch::ones(2, torch::requires_grad());
  weight.sum().backward();
  torch::optim::SGD optimizer({weight}, 0.1);
  const auto step = [&](const Tensor& x) {
    optimizer.step();
    return x;
  };
  EXPECT_TRUE(refuses([&] { graph_of(step); }, {"an optimizer's step"}));
}

TEST(Borrowed, IsAliasOfIsKnownByItsName) {
  const auto compare = [](const Tensor& x) { return x.is_alias_of(x + 1) ? x : -x; };
  EXPECT_TRUE(refuses([&] { graph_of(compare); }, {"calls is_alias_of"}));
}

TEST(Borrowed, LibtorchsModulesAndItsDispatcherShowOnTheStack) {
  const nn::Sequential model{nn::ReLU(), nn::Tanh()};
  EXPECT_THAT(support::ops_of(bg::wrap(model).trace(bg::lazy_tensor({2})).graph()),
              ElementsAre("0 relu", "1 tanh"));
}

TEST(Borrowed, TheModuleOfAnAnyModuleIsFoundByItsHoldersClass) {
  struct Erased : nn::Module {
    Tensor forward(const Tensor& x) {
      layer.get<nn::LeakyReLU>()->options.negative_slope(0.5);
      return layer.forward(x);
    }
    nn::AnyModule layer{nn::LeakyReLU()};
  };
  const auto model = std::make_shared<Erased>();
  bg::wrap(model).trace(torch::ones(1));
  EXPECT_EQ(model->layer.get<nn::LeakyReLU>()->options.negative_slope(), 0.01);
}

TEST(Borrowed, TheCpusGeneratorIsAMersenneTwisterThatInitialisersDrawFromInAKnownWay) {
  const auto construct = [] {
    torch::manual_seed(3);
    return nn::Sequential(nn::Linear(20, 30), nn::Embedding(10, 17), nn::Linear(5, 5));
  };
  const std::vector<Tensor> expected = construct()->parameters();
  const nn::Sequential model = bg::defer(construct);
  bg::materialize(bg::wrap(model)["2"]);
  EXPECT_TRUE(same_bits(model->parameters().back(), expected.back()));
}

TEST(Borrowed, TheGeneratedHeaderNamesTheFieldsOfBackwardNodes) {
  const support::Scratch scratch;
  const Tensor x = torch::ones({2, 2}, torch::requires_grad());
  bg::draw_backward(x.mm(x), scratch / "graph.dot", {.saved = true});
  std::stringstream text;
  text << std::ifstream(scratch / "graph.dot").rdbuf();
  EXPECT_THAT(text.str(), HasSubstr("mat2"));
}

}  // namespace borrowed_test
