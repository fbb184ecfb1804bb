// Built at -O0 and -O3 with debug info, and stripped. The truth is written out from the models'
// source in support/expected_placement.h.

#include <blockgraph/blockgraph.h>
#include <gtest/gtest.h>

#include "models/gpt2.h"
#include "models/resnet.h"
#include "models/unet.h"
#include "models/vit.h"
#include "support/expected_placement.h"

namespace {

namespace bg = blockgraph;

bool could_be_in(const bg::Node& node, const std::string& path) {
  return std::ranges::any_of(node.candidates(), [&](const std::string& candidate) {
    return path == candidate || path.starts_with(candidate + '.');
  });
}

void check(const bg::Graph& graph, const expected::Placement& truth) {
  const bool stripped = std::getenv("STRIPPED") != nullptr;
  ASSERT_EQ(graph.nodes().size(), truth.size());
  int right = 0;
  int guessed = 0;
  for (size_t i = 0; i < truth.size(); ++i) {
    const bg::Node& node = graph.nodes()[i];
    const auto& [path, op] = truth[i];
    ASSERT_EQ(node.op_name(), op) << "op " << i;
    right += int{node.block_path() == path};
    guessed += int{node.placement() == bg::Placement::kGuessed};
    if (stripped && node.placement() == bg::Placement::kGuessed) {
      EXPECT_TRUE(could_be_in(node, path)) << "op " << i << ", " << op << ", is in " << path;
    } else {
      EXPECT_EQ(node.block_path(), path) << "op " << i << ", " << op;
    }
    EXPECT_EQ(node.location().file.find("models/") == std::string_view::npos, stripped)
        << "op " << i;
  }
  if (!stripped) {
    EXPECT_EQ(guessed, 0);
  }
  std::cout << right << " of " << truth.size() << " right, " << guessed << " marked as guessed\n";
}

template <class Construct>
bg::Graph trace(Construct construct,
                const torch::Tensor& input = bg::lazy_tensor({2, 3, 224, 224})) {
  return bg::wrap(bg::defer(construct)).trace(input).graph();
}

TEST(ExamplePlacement, TheSummarySaysWhatDebugInfoWouldAdd) {
  const auto net = bg::wrap(bg::defer([] { return models::resnet18(); }));
  const bg::Summary summary = net.trace(bg::lazy_tensor({2, 3, 224, 224})).summary();
  const bool stripped = std::getenv("STRIPPED") != nullptr;
  EXPECT_EQ(summary.ops_without_line, stripped ? summary.ops : 0);
  EXPECT_EQ(c10::str(summary).find("-g1 would add") != std::string::npos, stripped);
}

TEST(ExamplePlacement, ResNet18) {
  check(trace([] { return models::resnet18(); }), expected::resnet18());
}
TEST(ExamplePlacement, ResNet50) {
  check(trace([] { return models::resnet50(); }), expected::resnet50());
}
TEST(ExamplePlacement, Vit) {
  check(trace([] { return models::Vit(); }), expected::vit(12));
}
TEST(ExamplePlacement, UNet) {
  check(trace([] { return models::UNet(); }), expected::unet());
}
TEST(ExamplePlacement, Gpt2) {
  check(trace([] { return models::Gpt2(); }, bg::lazy_tensor({2, 64}, torch::kLong)),
        expected::gpt2(12));
}

}  // namespace
