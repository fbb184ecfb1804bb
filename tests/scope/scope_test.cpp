#include <spdlog/sinks/ostream_sink.h>
#include <spdlog/spdlog.h>

#include <thread>

#include "support/checks.h"

namespace scope_test {

using testing::HasSubstr;

struct Parent : nn::Module {
  explicit Parent(const nn::Linear& linear) : shared(register_module("shared", linear)) {}
  Tensor forward(const Tensor& x) { return own(shared(x)); }
  nn::Linear shared;
  nn::Tanh own = register_module("own", nn::Tanh());
};

bg::Net<nn::SequentialImpl> two_parents() {
  const nn::Linear linear(2, 2);
  return bg::wrap(nn::Sequential(Parent(linear), Parent(linear)));
}

TEST(Scope, InheritsAndOverridesOnlyWhatIsSet) {
  const auto net = two_parents();
  EXPECT_EQ(net["0.own"].scope()->stage_id(), std::nullopt);
  EXPECT_FALSE(net["0.own"].scope()->activation_checkpointing());
  net["0"].config().stage_id(2).activation_checkpointing(true);
  net["0.own"].config().activation_checkpointing(false);
  EXPECT_EQ(net["0.own"].scope()->stage_id(), 2);
  EXPECT_FALSE(net["0.own"].scope()->activation_checkpointing());
  EXPECT_TRUE(net["0.shared.weight"].scope()->activation_checkpointing());
  EXPECT_EQ(net["0.own"].prev_scope(), net["0"].scope());
  EXPECT_EQ(net.prev_scope(), nullptr);
}

TEST(Scope, ASharedBlockInheritsFromEachCallerAndConfigIsLive) {
  const auto net = two_parents();
  const bg::Graph graph = net.trace(torch::ones({1, 2})).graph();
  net["0"].config().stage_id(0);
  net["1"].config().stage_id(1);
  std::vector<int> stages;
  for (const bg::Node& node : graph.nodes()) stages.push_back(node.scope().stage_id().value_or(-1));
  EXPECT_THAT(stages, testing::ElementsAre(0, 0, 0, 1, 1, 1));
}

TEST(Scope, ContextsNestPerThreadAndUnwind) {
  const auto net = two_parents();
  net["0"].config().stage_id(5);
  try {
    const auto outer = net["0"].scope_context();
    const auto inner = net["1.own"].scope_context();
    EXPECT_EQ(bg::current_scope()->path(), "1.own");
    EXPECT_EQ(bg::current_scope()->previous()->path(), "0");
    EXPECT_EQ(bg::current_scope()->stage_id(), 5);
    std::thread([] { EXPECT_EQ(bg::current_scope(), nullptr); }).join();
    throw std::runtime_error("unwind");
  } catch (const std::runtime_error&) {
    EXPECT_EQ(bg::current_scope(), nullptr);
  }
}

TEST(Scope, LazyModeIsPerThreadAndEndsWithTheTrace) {
  const auto net = two_parents();
  const auto body = [&](nn::SequentialImpl& /*model*/, const Tensor& x) {
    EXPECT_TRUE(bg::is_lazy_mode());
    EXPECT_TRUE(bg::is_lazy(x));
    std::thread([] { EXPECT_FALSE(bg::is_lazy_mode() || bg::is_lazy(torch::ones(1))); }).join();
    const auto context = net["1.own"].scope_context();
    return x.view({3});
  };
  EXPECT_TRUE(support::refuses([&] { net.trace_with(body, torch::ones(2)); },
                               {"1.own (scope_test.cpp:", "shape '[3]' is invalid"}));
  EXPECT_FALSE(bg::is_lazy_mode());
  EXPECT_EQ(bg::current_scope(), nullptr);
}

TEST(Scope, AGuardDoesNothingOutsideTracing) {
  const nn::Module module;
  const bg::ScopeGuard guard(module);
  const bg::ScopeGuard region("region");
  EXPECT_EQ(bg::current_scope(), nullptr);
}

TEST(LazyOrigin, IsBuiltOnceInItsOwnScopeAndSharedByTies) {
  const auto net = two_parents();
  int builds = 0;
  net["1.shared.weight"].set_lazy_origin_builder([&](const Tensor& weight) {
    ++builds;
    EXPECT_EQ(bg::current_scope()->path(), "0.shared.weight");
    return weight * 0;
  });
  const Tensor x = torch::ones({1, 2});
  const auto traced = net.trace_with(
      [&](nn::SequentialImpl& model, const Tensor& input) {
        Tensor y = model.forward(input);
        EXPECT_TRUE(bg::is_lazy(net["0.shared.bias"].lazy_origin()));
        EXPECT_TRUE(
            net["0.shared.weight"].lazy_origin().is_same(net["1.shared.weight"].lazy_origin()));
        return y;
      },
      x);
  EXPECT_EQ(builds, 1);
  EXPECT_EQ(support::ops_of(traced.graph()).front(), "0.shared.weight mul");
  EXPECT_TRUE(support::same_bits(support::frozen(traced)(x)[0],
                                 net["0.shared.bias"].origin().tensor.tanh()));

  net["0.shared.weight"].set_lazy_origin_builder(nullptr);
  EXPECT_TRUE(
      support::refuses([&] { support::frozen(traced); }, {"no longer gives the traced graph"}));
}

TEST(Log, IsQuietByDefaultAndReportsByLevel) {
  const auto net = two_parents();
  const auto log_at = [&](std::optional<bg::LogLevel> level) {
    net.trace(torch::ones({1, 2}));  // Makes sure that the logger exists.
    std::ostringstream text;
    auto& sinks = spdlog::get("blockgraph")->sinks();
    const auto usual =
        std::exchange(sinks, {std::make_shared<spdlog::sinks::ostream_sink_mt>(text)});
    if (level) bg::set_log_level(*level);
    net.trace(torch::ones({1, 2}));
    bg::set_log_level(bg::LogLevel::kWarnings);
    sinks = usual;
    return text.str();
  };
  EXPECT_EQ(log_at(std::nullopt), "");
  EXPECT_THAT(log_at(bg::LogLevel::kPhases),
              AllOf(HasSubstr("tracing Sequential"), Not(HasSubstr("1.own"))));
  EXPECT_THAT(log_at(bg::LogLevel::kBlocks),
              AllOf(HasSubstr("block 1.own:Tanh"), Not(HasSubstr("aten::tanh"))));
  EXPECT_THAT(log_at(bg::LogLevel::kOps), HasSubstr("aten::tanh in 1.own"));
}

}  // namespace scope_test
