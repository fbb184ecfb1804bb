#include <fstream>

#include "support/checks.h"

namespace draw_test {

namespace fs = std::filesystem;
using support::refuses;
using testing::HasSubstr;

std::string read(const fs::path& file) { return c10::str(std::ifstream(file).rdbuf()); }

std::string dot_of(const bg::Graph& graph, const bg::DrawOptions& options = {}) {
  std::ostringstream stream;
  bg::write_dot(graph, stream, options);
  return stream.str();
}

struct Layer : nn::Module {
  Tensor forward(const Tensor& x) { return fc(x).relu(); }
  nn::Linear fc = register_module("fc", nn::Linear(2, 2));
};

bg::Net<nn::SequentialImpl> two_layers(const std::string& first = "a") {
  return bg::wrap(nn::Sequential({{first, Layer()}, {"b", Layer()}}));
}

TEST(Draw, NestsBlocksDownToTheDepth) {
  const bg::Graph graph = two_layers().trace(torch::ones({1, 2})).graph();
  EXPECT_THAT(dot_of(graph), AllOf(HasSubstr("cluster_3"), HasSubstr("<B>b.fc</B>"),
                                   HasSubstr("Linear: t, addmm")));
  EXPECT_THAT(dot_of(graph, {.depth = 1}), AllOf(HasSubstr("Layer: 3 ops"), Not(HasSubstr("b.fc")),
                                                 Not(HasSubstr("cluster_1"))));
  EXPECT_THAT(dot_of(graph), Not(HasSubstr("a.fc.weight")));
  EXPECT_THAT(dot_of(graph, {.parameters = true}), HasSubstr("a.fc.weight"));
}

TEST(Draw, ShowsStagesAndCheckpoints) {
  const auto net = two_layers();
  const bg::Graph graph = net.trace(torch::ones({1, 2})).graph();
  EXPECT_THAT(dot_of(graph), AllOf(Not(HasSubstr("stage")), Not(HasSubstr("checkpointed"))));
  net["b"].config().stage_id(1).activation_checkpointing(true);
  EXPECT_THAT(dot_of(graph),
              AllOf(HasSubstr("stage 0"), HasSubstr("stage 1"), HasSubstr("Layer, checkpointed")));
}

TEST(Draw, AFrozenModelKeepsEveryOp) {
  const auto net = two_layers();
  const std::string trainable = dot_of(net.trace(torch::ones({1, 2})).graph());
  for (const bg::Block& block : net.parameters()) block.origin().tensor.set_requires_grad(false);
  EXPECT_EQ(dot_of(net.trace(torch::ones({1, 2})).graph()), trainable);
}

TEST(Draw, WritesEachFormatAndItsFolders) {
  const support::Scratch scratch;
  const bg::Graph graph = two_layers().trace(torch::ones({1, 2})).graph();
  const fs::path folder = scratch / "new $(folder)/-x";
  for (const auto& [name, magic] : {std::pair("a.dot", "digraph"),
                                    {"a.svg", "<?xml"},
                                    {"a.PNG", "\x89PNG"},
                                    {"a.pdf", "%PDF"}}) {
    bg::draw(graph, folder / name);
    EXPECT_THAT(read(folder / name), testing::StartsWith(magic));
  }
  EXPECT_EQ(std::distance(fs::directory_iterator(folder), {}), 4);
}

TEST(Draw, ShowsNamesAsTyped) {
  const support::Scratch scratch;
  const std::string name = R"(Feed "F" <b>&amp; \N [слой] 層)";
  const auto net = two_layers(name);
  EXPECT_EQ(net[name + ".fc"].name_prefix(), name + '.');
  const auto traced = net.trace(torch::ones({1, 2}));
  for (const std::string& text :
       {c10::str(net), c10::str(traced.summary()), c10::str(traced.graph())}) {
    EXPECT_THAT(text, HasSubstr(name + ".fc"));
  }
  bg::draw(traced.graph(), scratch / "a.svg");
  EXPECT_THAT(read(scratch / "a.svg"),
              HasSubstr(R"(>Feed &quot;F&quot; &lt;b&gt;&amp;amp; \N [слой] 層.fc<)"));
}

TEST(Draw, AFailureNamesItsCauseAndLeavesNoFile) {
  const support::Scratch scratch;
  const bg::Graph graph = two_layers().trace(torch::ones({1, 2})).graph();
  EXPECT_TRUE(refuses([&] { bg::draw(graph, scratch / "a"); }, {"no extension"}));
  EXPECT_TRUE(refuses([&] { bg::draw(graph, scratch / "a.docx"); }, {"docx", "svg"}));
  EXPECT_TRUE(refuses([&] { bg::draw(graph, scratch / "a.dot", {.depth = -1}); }, {"depth"}));
  EXPECT_TRUE(
      refuses([&] { bg::draw(graph, "/dev/null/a.svg"); }, {"cannot write /dev/null/a.svg"}));
  const std::string path = std::getenv("PATH");
  setenv("PATH", scratch.path().c_str(), 1);
  EXPECT_TRUE(refuses([&] { bg::draw(graph, scratch / "a.svg"); }, {"Install Graphviz"}));
  setenv("PATH", path.c_str(), 1);
  EXPECT_TRUE(fs::is_empty(scratch.path()));
}

}  // namespace draw_test
