// Holds the borders at which hooks run to what the modules' code says. This is built at -O0 and -O3
// with debug info, and without.

#include "models/bert.h"
#include "models/detector.h"
#include "models/gpt2.h"
#include "models/llama.h"
#include "models/moe.h"
#include "models/resnet.h"
#include "models/translator.h"
#include "models/unet.h"
#include "models/vit.h"
#include "support/generated_modules.h"

namespace borders_test {

using Tensors = std::vector<Tensor>;

Tensor changed(const Tensor& x) { return x * 1.5 + 0.25; }

/// Runs the generated modules as their forwards do, with `changed` at the borders of one of them.
struct Oracle {
  Tensor call(nn::Module& module, const Tensor& x) {
    if (&module != hooked) return body(module, x);
    // A call that runs no op cannot be seen.
    if (Oracle{}.body(module, x).is_same(x)) return x;
    return changed(outputs.emplace_back(body(module, changed(inputs.emplace_back(x)))));
  }

  Tensor body(nn::Module& module, Tensor x) {
    const auto each = [&](const auto& children) {
      for (const auto& child : children) x = call(*child, x);
      return x;
    };
    if (auto* residual = module.as<generated::Residual>()) return x + call(*residual->body, x);
    if (auto* gains = module.as<generated::Gains>()) return each(gains->list->children()).abs();
    if (auto* pair = module.as<generated::Pair>())
      return call(*pair->laterAct, call(*pair->fc, call(*pair->earlyAct, x)).exp());
    if (auto* loop = module.as<generated::Loop>()) {
      for (const size_t i : loop->order) x = call(*loop->parts[i], x);
      return x;
    }
    if (auto* gain = module.as<generated::Gain>()) return gain->forward(x);
    if (auto* linear = module.as<nn::Linear>()) return linear->forward(x);
    if (module.as<generated::Wave>() != nullptr) return x.sin();
    if (module.as<nn::ReLU>() != nullptr) return x.relu();
    return module.as<nn::Tanh>() != nullptr ? x.tanh() : each(module.children());
  }

  const nn::Module* hooked = nullptr;
  Tensors inputs, outputs;
};

/// Whether a class has no forward, and only holds other modules.
bool is_container(std::string_view name) {
  return name.starts_with("Module") || name == "TranslatorLayer";
}

bool starts_with(const Tensors& all, const Tensors& some) {
  return some.size() <= all.size() &&
         support::same_bits(some, Tensors(all.begin(), all.begin() + std::ssize(some)));
}

TEST(GeneratedBorders, AHookGetsTheRightTensorsOrTheCallIsRefused) {
  const char* more = std::getenv("PLACEMENT_SEEDS");
  int tried = 0, refused = 0, late = 0;
  for (unsigned seed = 0; seed < (more != nullptr ? std::stoul(more) : 200); ++seed) {
    torch::manual_seed(seed);
    const nn::Sequential model =
        generated::Generator(seed).sequence(1 + static_cast<int>(seed % 3)).first;
    const auto net = bg::wrap(model);
    const Tensor x = torch::randn({1, 2});
    for (const bg::Block& block : net.modules()) {
      if (block.class_name() == "Identity" || is_container(block.class_name())) continue;
      Oracle oracle{block.origin().module.get()};
      const Tensor expected = oracle.call(*model.ptr(), x);
      Tensors inputs;
      Tensors outputs;
      const auto before =
          block.register_forward_pre_hook([&](const bg::HookCall&, const Tensor& input) {
            return changed(inputs.emplace_back(input));
          });
      const auto after =
          block.register_forward_hook([&](const bg::HookCall&, const Tensor& output) {
            return changed(outputs.emplace_back(output));
          });
      ++tried;
      try {
        const Tensor result = net(x);
        EXPECT_TRUE(support::same_bits(result, expected) &&
                    support::same_bits(inputs, oracle.inputs) &&
                    support::same_bits(outputs, oracle.outputs))
            << "seed " << seed << ", " << block.path() << '\n'
            << net;
      } catch (const bg::Error& error) {
        ++refused;
        EXPECT_THAT(error.what(), testing::HasSubstr("bg::ScopeGuard"));
        late += int{!starts_with(oracle.inputs, inputs) || !starts_with(oracle.outputs, outputs)};
      }
      before.remove();
      after.remove();
    }
  }
  std::cout << refused << " of " << tried << " hooked blocks refused, " << late
            << " of them after a hook had got a wrong tensor\n";
  // Stale words on the stack can mislead the first check, and they differ from build to build.
  EXPECT_LE(late, tried / 500);
  EXPECT_LT(refused, tried * (std::getenv("STRIPPED") != nullptr ? 0.95 : 0.65));
}

/// Hooks all blocks of a model at once, and expects each call of the trace to set its hooks off.
template <class Model, class... Args>
void expect_every_block_to_take_hooks(const Model& model, const Args&... args) {
  SCOPED_TRACE(model->name());
  model.ptr()->eval();
  const auto net = bg::wrap(model);
  std::map<std::string, std::set<int>> expected;
  const bg::Graph graph = net.trace(args...).graph();
  for (const bg::Node& node : graph.nodes()) {
    for (const bg::Scope* scope = &node.scope(); scope != nullptr;
         scope = scope->previous().get()) {
      if (!is_container(scope->class_name()) && scope->call_number() >= 0)
        expected[scope->path()].insert(scope->call_number());
    }
  }
  std::map<std::string, std::set<int>> before;
  std::map<std::string, std::set<int>> after;
  const auto note = [](auto& calls) {
    return [&calls](const bg::HookCall& call, const Tensor& tensor) {
      calls[call.block().path()].insert(call.number());
      return tensor;
    };
  };
  for (const bg::Block& block : net.modules()) {
    if (is_container(block.class_name())) continue;
    block.register_forward_pre_hook(note(before));
    block.register_forward_hook(note(after));
  }
  const auto first = [](const auto& result) -> Tensor {
    if constexpr (std::convertible_to<decltype(result), Tensor>) {
      return result;
    } else {
      return std::get<1>(result);
    }
  };
  EXPECT_TRUE(support::same_bits(first(net(args...)), first(model.ptr()->forward(args...))));
  EXPECT_EQ(after, expected);
  // A block that reads only its arguments' sizes has no input.
  EXPECT_THAT(before, testing::IsSubsetOf(expected));
  EXPECT_GE(before.size() + 1, expected.size());
}

TEST(ExampleBorders, EveryBlockOfTheExampleModelsTakesHooks) {
  const Tensor tokens = torch::randint(1, 20, {2, 5}, torch::kLong);
  const Tensor images = torch::randn({2, 3, 32, 32});
  expect_every_block_to_take_hooks(models::Gpt2(models::Gpt2Config{50, 8, 8, 3, 2}), tokens);
  expect_every_block_to_take_hooks(models::Llama(models::LlamaConfig{50, 8, 16, 4, 2, 1}), tokens);
  expect_every_block_to_take_hooks(models::Bert(), tokens);
  expect_every_block_to_take_hooks(models::Translator(), tokens, tokens + 1);
  expect_every_block_to_take_hooks(models::resnet18(), images);
  expect_every_block_to_take_hooks(models::resnet50(), images);
  expect_every_block_to_take_hooks(models::UNet(models::UNetConfig{.width = 4}), images);
  expect_every_block_to_take_hooks(models::Vit(models::VitConfig{32, 16, 8, 3, 2}), images);
  expect_every_block_to_take_hooks(models::Detector(), images);
  // Which experts are skipped changes how a layer's call ends.
  for (int seed = 0; seed < 12; ++seed) {
    torch::manual_seed(seed);
    expect_every_block_to_take_hooks(models::Moe(),
                                     torch::randn({2, models::MoeConfig().features}));
  }
}

struct Repeating : nn::Module {
  Tensor forward(Tensor x) {
    for (int i = 0; i < 3; ++i) x = fc(x);
    return x;
  }
  nn::Linear fc = register_module("fc", nn::Linear(2, 2));
};

struct Guarded : nn::Module {
  Tensor forward(Tensor x) {
    const bg::ScopeGuard guard(*this);
    for (int i = 0; i < 3; ++i) x = fc(x);
    return x;
  }
  nn::Linear fc = register_module("fc", nn::Linear(2, 2));
};

template <class Inner>
struct Around : nn::Module {
  Tensor forward(const Tensor& x) { return inner->forward(x).sin(); }
  Tensor looping(Tensor x) {
    for (int i = 0; i < count; ++i) x = inner->forward(x);
    return x;
  }
  int count = 2;
  std::shared_ptr<Inner> inner = register_module("inner", std::make_shared<Inner>());
};

TEST(LoopBorders, ALoopInsideABlockIsOneCallAndOneOnBothSidesNeedsAGuard) {
  int calls = 0;
  const auto count = [&](const bg::HookCall&, const Tensor& output) { return ++calls, output; };
  const Tensor x = torch::ones({1, 2});
  const auto net = bg::wrap(std::make_shared<Around<Repeating>>());
  net["inner"].register_forward_hook(count);
  net(x);
  EXPECT_EQ(std::exchange(calls, 0), 1);
  EXPECT_TRUE(support::refuses(
      [&] { net.call_with(&Around<Repeating>::looping, x); },
      {"inner has a hook", "borders_test.cpp:", "forward of Repeating with `bg::ScopeGuard"}));
  EXPECT_EQ(calls, 0);

  const auto guarded = bg::wrap(std::make_shared<Around<Guarded>>());
  guarded["inner"].register_forward_hook(count);
  guarded.call_with(&Around<Guarded>::looping, x);
  EXPECT_EQ(calls, 2);
}

struct Twins : nn::Module {
  Tensor forward(Tensor x) {
    if (!is_guarded) return b(a(x) - 1);
    {
      const bg::ScopeGuard guard(*a);
      x = a(x);
    }
    x = x - 1;
    const bg::ScopeGuard guard(*b);
    return b(x);
  }
  bool is_guarded = false;
  nn::ReLU a = register_module("first", nn::ReLU()), b = register_module("second", nn::ReLU());
};

TEST(LoopBorders, TheRemedyForLibtorchsLayersWorks) {
  const auto model = std::make_shared<Twins>();
  const auto net = bg::wrap(model);
  net["first"].register_forward_hook([](const bg::HookCall&, const Tensor& y) { return y * 5; });
  EXPECT_TRUE(
      support::refuses([&] { net(torch::ones(1)); }, {"first has a hook", "guard(*module)"}));
  model->is_guarded = true;
  EXPECT_EQ(net(torch::ones(1)).item<float>(), 4);
}

}  // namespace borders_test
