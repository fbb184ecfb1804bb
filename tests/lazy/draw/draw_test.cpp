#include "support/pictures.h"

namespace draw_test {

namespace fs = std::filesystem;
using support::dot_of;
using support::graph_of;
using support::layers;
using support::line_with;
using support::occurrences;
using support::read_file;
using support::refuses;
using testing::HasSubstr;

TEST(Draw, NestsBlocksDownToTheDepth) {
  const bg::Graph graph = graph_of(layers({"a", "b"}));
  EXPECT_THAT(
      dot_of(graph, {.roll = false}),
      AllOf(HasSubstr("cluster_3"), HasSubstr("<B>b.fc</B>"), HasSubstr("Linear: t, addmm")));
  EXPECT_THAT(
      dot_of(graph, {.depth = 1, .roll = false}),
      AllOf(HasSubstr("Layer: 3 ops"), Not(HasSubstr("b.fc")), Not(HasSubstr("cluster_1"))));
  EXPECT_THAT(dot_of(graph, {.depth = 0}), HasSubstr("Sequential: 6 ops"));
  EXPECT_THAT(dot_of(graph), Not(HasSubstr("a.fc.weight")));
  EXPECT_THAT(dot_of(graph, {.parameters = true}), HasSubstr("a.fc.weight"));
}

struct EveryRole : nn::Module {
  Tensor forward(const Tensor& x) { return ((x * gain + shift) * unregistered).t().sum(0); }
  Tensor gain = register_parameter("gain", torch::ones({3}));
  Tensor shift = register_buffer("shift", torch::ones({1, 3}));
  Tensor unregistered = torch::ones({1, 1}, torch::kDouble);
};

TEST(Draw, CallsAResultByItsFieldOrKey) {
  const auto heads = [](EveryRole& model, const Tensor& x) {
    return std::pair(std::map<std::string, Tensor>{{"<boxes>", x + 1}, {"scores", x + 2}},
                     model.forward(x));
  };
  const auto traced =
      bg::wrap(std::make_shared<EveryRole>()).trace_with(heads, torch::ones({2, 3}));
  const auto edited = traced.transform(bg::eliminate_dead_code);
  for (const bg::Graph& graph : {traced.graph(), edited.graph()}) {
    EXPECT_THAT(dot_of(graph), AllOf(HasSubstr(">output[0&#93;.&#60;boxes&#62;<"),
                                     HasSubstr(".scores<"), HasSubstr(">output 2<")));
  }
}

struct Keeping : nn::Module {
  Tensor forward(const Tensor& x) { return (last = x.exp()).sin(); }
  Tensor last;
};

TEST(Draw, TellsAnAssignedMemberFromAResult) {
  const auto traced = bg::wrap(nn::Sequential({{"kept", Keeping()}})).trace(torch::ones(2));
  EXPECT_THAT(dot_of(traced.graph()),
              AllOf(HasSubstr(">output 0<"), HasSubstr(">member of kept<")));
}

TEST(Draw, LeadsAWriteThroughAViewOnToThoseWhoSeeIt) {
  const auto net = support::wrap_lambda([](const Tensor& x) {
    Tensor y = x.exp();
    y[0].neg_();
    const Tensor read = y.sum();
    y[1].copy_(read);
    return y;
  });
  // exp, select, neg_, sum, select and copy_.
  const std::string dot = dot_of(net.trace(torch::ones(2)).graph(), {.flat = true});
  EXPECT_THAT(dot, AllOf(HasSubstr("n2 -> n3"), HasSubstr("n2 -> n4"), HasSubstr("n5 -> o0"),
                         Not(HasSubstr("n0 -> n3")), Not(HasSubstr("n0 -> o0"))));
}

TEST(Draw, TellsEachRoleApartAndExplainsIt) {
  const std::string dot =
      dot_of(bg::wrap(std::make_shared<EveryRole>()).trace(torch::ones({2, 3})).graph(),
             {.parameters = true});
  std::set<std::string> styles;
  for (const auto& [box, meaning] : {std::pair("argument 0", "input"),
                                     {">gain<", "parameter"},
                                     {">shift<", "buffer"},
                                     {"float64 1×1", "constant"},
                                     {"float64 2×3", "tensor"},
                                     {"float64 3×2", "view, or changed in place"},
                                     {"output 0", "output"}}) {
    const std::string legend = line_with(dot, c10::str("[label=<", meaning, ">"));
    const size_t begin = legend.find("shape=");
    ASSERT_NE(begin, std::string::npos) << meaning;
    const std::string style = legend.substr(begin, legend.find(" tooltip") - begin);
    EXPECT_THAT(line_with(dot, box), HasSubstr(style));
    styles.insert(style);
  }
  EXPECT_EQ(styles.size(), 7);
  EXPECT_THAT(line_with(dot, ">sum<"), HasSubstr("rounded"));
}

struct Renamed : nn::Module {
  Tensor forward(const Tensor& x) { return b(a(x)).neg(); }
  nn::ReLU a = register_module("one", nn::ReLU());
  nn::ReLU b = register_module("two", nn::ReLU());
};

TEST(Draw, DashesGuessedBlocks) {
  const std::string dot =
      dot_of(bg::wrap(std::make_shared<Renamed>()).trace(torch::ones(2)).graph(), {.roll = false});
  EXPECT_THAT(line_with(dot, "<B>one</B>"), HasSubstr("dashed"));
  EXPECT_THAT(line_with(dot, ">neg<"), AllOf(HasSubstr("rounded"), Not(HasSubstr("dashed"))));
  EXPECT_THAT(dot, HasSubstr("block guessed"));
}

TEST(Draw, RollsEqualLayersThatFeedEachOther) {
  const auto net = layers({"0", "1", "2", "3", "4"});
  const bg::Graph graph = graph_of(net);
  EXPECT_THAT(dot_of(graph), HasSubstr("0–4 ×5"));
  EXPECT_EQ(occurrences(dot_of(graph), ">relu<"), 1);
  EXPECT_EQ(occurrences(dot_of(graph), " -> v"), 2);  // To the result of fc, and to the output.
  EXPECT_EQ(occurrences(dot_of(graph, {.roll = false}), ">relu<"), 5);
  EXPECT_THAT(dot_of(graph, {.depth = 1}), HasSubstr("Layer: 3 ops each"));

  net["2"].config().stage_id(1);
  net["4.fc"].config().activation_checkpointing(true);
  EXPECT_THAT(dot_of(graph),
              AllOf(HasSubstr("0–1 ×2"), HasSubstr("2–3 ×2"), HasSubstr("<B>4</B>")));
}

struct Heads : nn::Module {
  Tensor forward(const Tensor& x) {
    const Tensor first = a(x);
    return first + b(x);
  }
  nn::Linear a = register_module("a", nn::Linear(2, 2));
  nn::Linear b = register_module("b", nn::Linear(2, 2));
};

TEST(Draw, DoesNotRollLayersSideBySideOrWithOtherAttributes) {
  EXPECT_THAT(dot_of(bg::wrap(std::make_shared<Heads>()).trace(torch::ones({1, 2})).graph()),
              Not(HasSubstr("×2</B>")));
  const auto slopes = [](double second) {
    return dot_of(graph_of(bg::wrap(nn::Sequential(
        nn::LeakyReLU(), nn::LeakyReLU(nn::LeakyReLUOptions().negative_slope(second))))));
  };
  EXPECT_THAT(slopes(0.01), HasSubstr("×2</B>"));
  EXPECT_THAT(slopes(0.2), Not(HasSubstr("×2</B>")));
}

struct Skipping : nn::Module {
  Skipping() {
    for (int i = 0; i < 5; ++i) list->push_back(support::Layer());
  }
  Tensor forward(Tensor x) {
    std::vector<Tensor> results;
    for (const auto& layer : *list) results.push_back(x = layer->as<support::Layer>()->forward(x));
    return results[1] + x;
  }
  nn::ModuleList list = register_module("list", nn::ModuleList());
};

TEST(Draw, ARollEndsWhereAResultLeavesIt) {
  EXPECT_THAT(dot_of(bg::wrap(std::make_shared<Skipping>()).trace(torch::ones({1, 2})).graph()),
              AllOf(HasSubstr("list.0–1 ×2"), HasSubstr("list.2–4 ×3")));
}

TEST(Draw, ShortensALongNameAndKeepsItForHovering) {
  const support::Scratch scratch;
  std::string name;
  for (int i = 0; i < 30; ++i) name += "слой";
  bg::draw(graph_of(layers({name})), scratch / "a.svg");
  EXPECT_THAT(read_file(scratch / "a.svg"),
              AllOf(HasSubstr(">слойслойслой…слойслойслойслойслой.fc<"),
                    HasSubstr("title=\"" + name + ".fc")));
}

TEST(Draw, ColoursByCost) {
  const bg::Graph graph =
      graph_of(bg::wrap(nn::Sequential(nn::Linear(2, 100), nn::Linear(100, 10))));
  const auto darkest = [&](bg::ColorBy by, const std::string& block) {
    return line_with(dot_of(graph, {.color = by}), "<B>" + block + "</B>").find("#F58A45") !=
           std::string::npos;
  };
  EXPECT_TRUE(darkest(bg::ColorBy::kMemory, "0") && !darkest(bg::ColorBy::kMemory, "1"));
  EXPECT_TRUE(darkest(bg::ColorBy::kMultiplyAdds, "1") &&
              !darkest(bg::ColorBy::kMultiplyAdds, "0"));
  EXPECT_TRUE(refuses([&] { dot_of(graph, {.color = bg::ColorBy::kTime}); }, {"takes a profile"}));
}

TEST(Draw, FlatDotHasEveryOpAndNoFrames) {
  const support::Scratch scratch;
  const bg::Graph graph = graph_of(layers({"a|{\"<b>\\", "b"}));
  const std::string dot = dot_of(graph, {.flat = true});
  EXPECT_THAT(dot, AllOf(Not(HasSubstr("subgraph")), HasSubstr(R"(|addmm\lblock: b.fc\l)")));
  EXPECT_EQ(occurrences(dot, "block: "), 6);
  EXPECT_EQ(occurrences(dot, " -> "), 7);
  bg::draw(graph, scratch / "a.svg", {.flat = true});
  EXPECT_THAT(read_file(scratch / "a.svg"), HasSubstr("block: a｜｛＂＜b＞＼.fc"));
}

TEST(Draw, ModelExplorerGetsNamespacesAndEdgesThatLeadSomewhere) {
  const support::Scratch scratch;
  bg::draw(graph_of(layers({"a/\"", "b"})), scratch / "a.json");
  const nlohmann::json file = support::read_json(scratch / "a.json");
  std::set<std::string> results;
  std::vector<std::string> boxes;
  for (const auto& node : file["graphs"][0]["nodes"]) {
    for (const auto& edge : node.value("incomingEdges", nlohmann::json::array()))
      EXPECT_TRUE(results.contains(c10::str(edge["sourceNodeId"], edge["sourceNodeOutputId"])));
    for (const auto& output : node.value("outputsMetadata", nlohmann::json::array()))
      results.insert(c10::str(node["id"], output["id"]));
    boxes.push_back(node["namespace"].get<std::string>() + ' ' + node["label"].get<std::string>());
  }
  EXPECT_THAT(boxes, testing::IsSupersetOf({" argument 0", "b/b.fc b.fc.weight", "b/b.fc addmm",
                                            "a\\/\" relu", " output 0"}));
}

TEST(Draw, AGraphWithoutOpsHasItsInputAndOutput) {
  const support::Scratch scratch;
  const bg::Graph graph =
      support::wrap_lambda([](Tensor x) { return x; }).trace(torch::ones(2)).graph();
  bg::draw(graph, scratch / "a.svg", {.profile = support::rising_profile(graph)});
  EXPECT_THAT(read_file(scratch / "a.svg"), HasSubstr("argument 0, output 0"));
}

TEST(Draw, RefusesMoreBoxesThanGraphvizCanLayOut) {
  const support::Scratch scratch;
  const auto net = support::wrap_lambda([](Tensor x) {
    for (int i = 0; i < 3000; ++i) x = x.neg();
    return x;
  });
  const bg::Graph graph = net.trace(torch::ones(2)).graph();
  EXPECT_TRUE(refuses([&] { bg::draw(graph, scratch / "a.svg", {.roll = false}); },
                      {"6001 boxes", ".html"}));
  bg::draw(graph, scratch / "a.dot", {.roll = false});
  EXPECT_EQ(occurrences(read_file(scratch / "a.dot"), ">neg<"), 3000);
}

TEST(Draw, ShowsStagesAndCheckpoints) {
  const auto net = layers({"a", "b"});
  const bg::Graph graph = graph_of(net);
  EXPECT_THAT(dot_of(graph), AllOf(Not(HasSubstr("stage")), Not(HasSubstr("checkpointed"))));
  net["b"].config().stage_id(1).activation_checkpointing(true);
  EXPECT_THAT(dot_of(graph),
              AllOf(HasSubstr("stage 0"), HasSubstr("stage 1"), HasSubstr("Layer, checkpointed")));
}

TEST(Draw, AFrozenModelKeepsEveryOp) {
  const auto net = layers({"a", "b"});
  const std::string trainable = dot_of(graph_of(net));
  for (const bg::Block& block : net.parameters()) block.origin().tensor.set_requires_grad(false);
  EXPECT_EQ(dot_of(graph_of(net)), trainable);
}

TEST(Draw, WritesEachFormatAndItsFolders) {
  const support::Scratch scratch;
  const bg::Graph graph = graph_of(layers({"a", "b"}));
  const fs::path folder = scratch / "new $(folder)/-x";
  for (const auto& [name, magic] : {std::pair("a.dot", "digraph"),
                                    {"a.svg", "<?xml"},
                                    {"a.PNG", "\x89PNG"},
                                    {"a.pdf", "%PDF"},
                                    {"a.html", "<!doctype"},
                                    {"a.json", "{"}}) {
    bg::draw(graph, folder / name);
    EXPECT_THAT(read_file(folder / name), testing::StartsWith(magic));
  }
  EXPECT_EQ(std::distance(fs::directory_iterator(folder), {}), 6);
}

TEST(Draw, ShowsNamesAsTyped) {
  const support::Scratch scratch;
  const std::string name = R"(Feed "F" <b>&amp; \N [слой] 層)";
  const auto net = layers({name});
  EXPECT_EQ(net[name + ".fc"].name_prefix(), name + '.');
  const auto traced = net.trace(torch::ones({1, 2}));
  for (const std::string& text :
       {c10::str(net), c10::str(traced.summary()), c10::str(traced.graph())}) {
    EXPECT_THAT(text, HasSubstr(name + ".fc"));
  }
  bg::draw(traced.graph(), scratch / "a.svg");
  EXPECT_THAT(read_file(scratch / "a.svg"),
              HasSubstr(R"(>Feed &quot;F&quot; &lt;b&gt;&amp;amp; \N [слой] 層.fc<)"));
  EXPECT_THAT(read_file(scratch / "a.svg"), HasSubstr(R"(\N [слой] 層.fc, Linear)"));
}

TEST(Draw, AFailureNamesItsCauseAndLeavesNoFile) {
  const support::Scratch scratch;
  const bg::Graph graph = graph_of(layers({"a", "b"}));
  EXPECT_TRUE(refuses([&] { bg::draw(graph, scratch / "a"); }, {"no extension"}));
  EXPECT_TRUE(refuses([&] { bg::draw(graph, scratch / "a.docx"); }, {"docx", "svg", "html"}));
  EXPECT_TRUE(refuses([&] { bg::draw(graph, scratch / "a.dot", {.depth = -1}); }, {"depth"}));
  EXPECT_TRUE(
      refuses([&] { bg::draw(graph, "/dev/null/a.svg"); }, {"cannot write /dev/null/a.svg"}));
  const std::string path = std::getenv("PATH");
  setenv("PATH", scratch.path().c_str(), 1);
  EXPECT_TRUE(refuses([&] { bg::draw(graph, scratch / "a.svg"); }, {"Install Graphviz"}));
  EXPECT_TRUE(refuses([&] { bg::draw(graph, scratch / "a.html"); }, {"Install Graphviz"}));
  setenv("PATH", path.c_str(), 1);
  EXPECT_TRUE(fs::is_empty(scratch.path()));
}

}  // namespace draw_test
