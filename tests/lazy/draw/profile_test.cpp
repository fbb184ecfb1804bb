#include "support/pictures.h"

namespace profile_test {

using support::dot_of;
using support::graph_of;
using support::layers;
using support::line_with;
using support::occurrences;
using support::refuses;
using support::rising_profile;
using testing::HasSubstr;

TEST(Profile, SumsByBlockAndByOp) {
  const bg::Profile profile = rising_profile(graph_of(layers({"a", "b"})));
  EXPECT_DOUBLE_EQ(profile.seconds(), 21e-3);
  EXPECT_DOUBLE_EQ(profile.seconds("b"), 15e-3);
  EXPECT_DOUBLE_EQ(profile.seconds("b.fc"), 9e-3);
  EXPECT_TRUE(refuses([&] { profile.seconds("c"); }, {"no op ran", " c"}));
  EXPECT_THAT(c10::str(profile), AllOf(HasSubstr("15 ms   71.4%       1  b\n"),
                                       HasSubstr("9 ms   42.9%       2  aten::relu\n")));
  EXPECT_TRUE(refuses([&] { bg::Profile(profile.graph(), {1, 2}); }, {"2 timings for 6 nodes"}));
  EXPECT_TRUE(refuses([&] { bg::Profile(profile.graph(), {1, 2, -1, 4, 5, 6}); }, {"node 2"}));
}

TEST(Profile, ComesBackFromItsFileOntoAnotherTrace) {
  const support::Scratch scratch;
  const bg::Profile measured =
      layers({"a \"\\", "b"}).trace(torch::ones({1, 2})).profile(torch::ones({1, 2}));
  measured.save(scratch / "new/a.json");
  const bg::Graph again = graph_of(layers({"a \"\\", "b"}));
  const bg::Profile loaded = bg::Profile::load(again, scratch / "new/a.json");
  for (const bg::Node& node : again.nodes())
    EXPECT_EQ(loaded.seconds(node.id()), measured.seconds(node.id()));
  EXPECT_EQ(dot_of(again, {.profile = loaded}), dot_of(again, {.profile = measured}));
}

TEST(Profile, TakesArgumentsWithOtherStrides) {
  const auto traced = support::wrap_lambda([](const Tensor& x) {
                        return x.view({6}).relu();
                      }).trace(torch::ones({2, 3}));
  EXPECT_GT(traced.profile(torch::ones({3, 2}).t()).seconds(), 0);
}

TEST(Profile, ItsFileNestsOpsInTheirBlocks) {
  const support::Scratch scratch;
  rising_profile(graph_of(layers({"a", "b"}))).save(scratch / "a.json");
  const nlohmann::json trace = support::read_json(scratch / "a.json");
  std::vector<std::tuple<std::string, double, double>> slices;
  for (const auto& event : trace["traceEvents"]) {
    if (event["ph"] == "X") slices.emplace_back(event["name"], event["ts"], event["dur"]);
  }
  EXPECT_THAT(slices, testing::IsSupersetOf(decltype(slices){{"Sequential", 0, 21000},
                                                             {"b", 6000, 15000},
                                                             {"b.fc", 6000, 9000},
                                                             {"addmm", 10000, 5000}}));
}

TEST(Profile, ReadsFormatOneAlsoAsAnEditorSavesIt) {
  const support::Scratch scratch;
  const bg::Graph graph = support::wrap_lambda([](const Tensor& x) { return x.softmax(1).relu(); })
                              .trace(torch::ones({2, 3}))
                              .graph();
  std::ofstream(scratch / "a.json")
      << "\xEF\xBB\xBF"
         R"({"otherData": {"blockgraph_profile": 1}, "traceEvents": [)"
         "\r\n"
         R"x({"cat": "op", "args": {"node": 1, "seconds": 2, "signature": "aten::relu(float32[2, 3])"}},)x"
         R"x({"cat": "op", "args": {"node": 0, "seconds": 0.5, "signature": "aten::softmax(float32[2, 3], dim=1)"}}]})x"
         "\r\n";
  EXPECT_EQ(bg::Profile::load(graph, scratch / "a.json").seconds(bg::NodeId{0}), 0.5);
}

TEST(Profile, OneOfAnotherGraphOrABadFileIsRefused) {
  const support::Scratch scratch;
  const auto net = layers({"a", "b"});
  const bg::Profile profile = rising_profile(graph_of(net));
  profile.save(scratch / "a.json");
  const bg::Graph wider = net.trace(torch::ones({5, 2})).graph();
  for (const char* name : {"x.svg", "x.html", "x.json"}) {
    EXPECT_TRUE(refuses([&] { bg::draw(wider, scratch / name, {.profile = profile}); },
                        {"another graph", "float32[1, 2]", "float32[5, 2]", "a.fc"}));
    EXPECT_FALSE(std::filesystem::exists(scratch / name));
  }
  EXPECT_TRUE(refuses([&] { bg::Profile::load(graph_of(layers({"a"})), scratch / "a.json"); },
                      {"a.json", "6 ops, and this graph 3"}));
  EXPECT_TRUE(refuses([&] { bg::Profile::load(wider, scratch / "none.json"); },
                      {"cannot read", "none.json"}));
  EXPECT_TRUE(refuses([&] { bg::Profile::load(wider, scratch.path()); }, {"directory"}));
  const std::string whole = support::read_file(scratch / "a.json");
  for (const auto& [text, cause] : std::vector<std::pair<std::string, std::string>>{
           {whole.substr(0, 200), "parse error"},
           {R"({"traceEvents": []})", "otherData"},
           {R"({"otherData": {"blockgraph_profile": 2}})", "format is 2"}}) {
    std::ofstream(scratch / "b.json") << text;
    EXPECT_TRUE(refuses([&] { bg::Profile::load(profile.graph(), scratch / "b.json"); },
                        {"b.json", cause}));
  }
}

TEST(Profile, EmphasisesThreePercentilesInSteps) {
  const auto net = support::wrap_lambda([](Tensor x) {
    for (int i = 0; i < 100; ++i) x = x.neg();
    return x;
  });
  const bg::Graph graph = net.trace(torch::ones(2)).graph();
  const std::string dot = dot_of(graph, {.roll = false, .profile = rising_profile(graph)});
  // Each is in the legend once more.
  EXPECT_EQ(occurrences(dot, "#FDE3B4"), 20 + 1);
  EXPECT_EQ(occurrences(dot, "#FBB669"), 5 + 1);
  EXPECT_EQ(occurrences(dot, "#F58A45"), 5 + 1);
  EXPECT_THAT(dot, AllOf(HasSubstr("over 70 ms (70th percentile)"), HasSubstr(">100 ms<")));
}

TEST(Profile, ShowsWhenTensorsAreReadyAndTheCriticalPath) {
  const auto diamond = support::wrap_lambda([](const Tensor& x) {
    const Tensor slow = x.sin();
    return slow + x.cos();
  });
  const bg::Graph graph = diamond.trace(torch::ones(2)).graph();
  const std::string dot = dot_of(graph, {.profile = bg::Profile(graph, {5, 2, 1})});
  EXPECT_THAT(
      dot, AllOf(HasSubstr("ready at 7 s, in parallel 2 s"), HasSubstr("8 s, critical path 6 s")));
  EXPECT_THAT(line_with(dot, "output 0"), HasSubstr("ready at 8 s, in parallel 6 s"));
  EXPECT_THAT(line_with(dot, "v1 -> b2"), HasSubstr("penwidth"));
  EXPECT_THAT(line_with(dot, "v2 -> b2"), AllOf(HasSubstr("weight"), Not(HasSubstr("penwidth"))));
}

TEST(Profile, AWriteWaitsForThoseThatReadItsMemory) {
  const auto net = support::wrap_lambda([](const Tensor& x) {
    const Tensor read = x.sin();
    return x.neg_();
  });
  const bg::Graph graph = net.trace(torch::ones(2)).graph();
  EXPECT_THAT(dot_of(graph, {.profile = bg::Profile(graph, {5, 2})}),
              HasSubstr("critical path 7 s"));
}

TEST(Profile, RolledLayersAddUp) {
  const bg::Graph graph = graph_of(layers({"a", "b"}));
  const std::string dot = dot_of(graph, {.profile = rising_profile(graph)});
  EXPECT_THAT(line_with(dot, ">relu<"), HasSubstr(">9 ms for all 2<"));
  EXPECT_THAT(dot, HasSubstr("ready at 3 ms"));
  EXPECT_THAT(line_with(dot, "output 0"), HasSubstr("ready at 21 ms"));
}

}  // namespace profile_test
