// Places the ops of random trees of modules. This is built at -O0 and -O3 with debug info, and
// without.

#include "support/generated_modules.h"

namespace generated_placement_test {

using generated::Generator;
using generated::Loop;
using generated::Pair;
using generated::Truth;
using generated::Wave;

struct Tally {
  int ops = 0, right = 0, guessed = 0;
};

testing::AssertionResult is_never_wrong_unmarked(const nn::Sequential& model, const Truth& truth,
                                                 Tally& tally) {
  const auto net = bg::wrap(model);
  const bg::Graph graph = net.trace(bg::lazy_tensor({1, 2})).graph();
  if (graph.nodes().size() != truth.size())
    return testing::AssertionFailure() << "the generator counts wrongly";
  for (size_t n = 0; n < truth.size(); ++n) {
    const bg::Node node = graph.nodes()[n];
    const auto is_true = [&](const bg::Block& block) {
      return block.origin().module.get() == truth[n];
    };
    const auto holds_true = [&](const std::string& path) {
      return std::ranges::any_of(net[path].modules(), is_true);
    };
    const bool right = is_true(net[node.block_path()]);
    const bool guessed = node.placement() == bg::Placement::kGuessed;
    tally = {tally.ops + 1, tally.right + int{right}, tally.guessed + int{guessed}};
    if (right || (guessed && std::ranges::any_of(node.candidates(), holds_true))) continue;
    const std::vector<bg::Block> all = net.modules();
    return testing::AssertionFailure()
           << "op " << n << ", " << node.op_name() << ", is in "
           << std::ranges::find_if(all, is_true)->path() << " and not in " << node.block_path()
           << " or " << testing::PrintToString(node.candidates()) << '\n'
           << net << graph;
  }
  return testing::AssertionSuccess();
}

TEST(GeneratedPlacement, WrongAndUnmarkedNeverHappens) {
  Tally tally;
  const char* more = std::getenv("PLACEMENT_SEEDS");
  const unsigned seeds = more != nullptr ? std::stoul(more) : 600;
  for (unsigned seed = 0; seed < seeds; ++seed) {
    const auto [model, truth] = Generator(seed).sequence(1 + static_cast<int>(seed % 3));
    EXPECT_TRUE(is_never_wrong_unmarked(model, truth, tally)) << "seed " << seed;
  }
  std::cout << tally.right << " of " << tally.ops << " generated ops right, " << tally.guessed
            << " marked as guessed\n";
  if (std::getenv("STRIPPED") == nullptr) {
    EXPECT_GT(tally.right, tally.ops * 0.85);
  }
}

TEST(GeneratedPlacement, ALoopOverSequentialsIsToldApartByTheirClasses) {
  const auto all = std::make_shared<Loop>();
  Truth truth;
  for (size_t i = 0; i < 9; ++i) {
    nn::Sequential part = i % 3 < 2 ? nn::Sequential(nn::Linear(2, 2), nn::ReLU())
                          : i < 6   ? nn::Sequential(nn::Tanh())
                                    : nn::Sequential(Wave());
    if (part->size() == 2) truth.insert(truth.end(), 2, part[0].get());
    truth.push_back(part[part->size() - 1].get());
    all->parts.emplace_back(all->register_module("layer_" + std::to_string(i), part));
    all->order.push_back(i);
  }
  Tally tally;
  EXPECT_TRUE(is_never_wrong_unmarked(nn::Sequential(all), truth, tally));
  if (std::getenv("STRIPPED") != nullptr) return;
  EXPECT_EQ(tally.right, tally.ops);
  EXPECT_EQ(tally.guessed, 2);  // Either Tanh could have run in the other's place.
}

struct Helped : nn::Module {
  static Tensor mask_for(const Tensor& x) { return x > 0; }
  Tensor forward(const Tensor& x) { return x.sin(); }
};

struct Helping : nn::Module {
  Tensor forward(const Tensor& x) {
    const Tensor mask = Helped::mask_for(x);
    return child->forward(x) * mask;
  }
  std::shared_ptr<Helped> child = register_module("child", std::make_shared<Helped>());
};

TEST(NamedPlacement, AStaticMethodIsNoCall) {
  const bg::Graph graph = bg::wrap(std::make_shared<Helping>()).trace(torch::ones(2)).graph();
  EXPECT_THAT(support::ops_of(graph), testing::ElementsAre(" gt", "child sin", " mul"));
}

TEST(NamedPlacement, ANameInAnotherStyleCountsAndAGuessedBorderIsRefused) {
  const Tensor x = torch::ones({1, 2});
  const auto styled = bg::wrap(std::make_shared<Pair>("early_act", "later_act")).trace(x);
  EXPECT_EQ(styled.summary().guessed_ops, 0);
  EXPECT_EQ(bg::extract(styled.graph(), "early_act").nodes()[0].op_name(), "aten::relu");

  const auto unrelated = bg::wrap(std::make_shared<Pair>("a1", "a2")).trace(x);
  EXPECT_TRUE(support::refuses([&] { bg::extract(unrelated.graph(), "a1"); },
                               {"may have run in", ". Start that block's method"}));
  EXPECT_TRUE(support::refuses([&] { unrelated.with_outputs({"a2"}); }, {"may have run in"}));
  EXPECT_THAT(bg::outputs_of(unrelated.graph(), "fc"), testing::SizeIs(1));
}

}  // namespace generated_placement_test
