#include <random>

#include "models/llama.h"
#include "models/unet.h"
#include "support/browser.h"
#include "support/pictures.h"
#include "support/seq2seq.h"

namespace page_test {

using support::graph_of;
using support::layers;
using testing::AllOf;
using testing::Contains;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;
using Texts = std::vector<std::string>;

class Page : public testing::Test {
 protected:
  static void SetUpTestSuite() { browser = support::Browser::start(); }
  static void TearDownTestSuite() { browser.reset(); }
  void SetUp() override {
    if (!browser) GTEST_SKIP() << "There is no chromium on PATH.";
  }
  void TearDown() override {
    if (browser) {
      EXPECT_THAT(browser->complaints(), IsEmpty());
    }
  }

  void open(const bg::Graph& graph, const bg::DrawOptions& options = {}) {
    bg::draw(graph, scratch / "a.html", options);
    browser->open(scratch / "a.html");
  }

  static std::string all(const std::string& selector) {
    return "[...document.querySelectorAll(`" + selector + "`)]";
  }
  static std::string one(const std::string& selector) { return all(selector) + "[0]"; }
  static Texts texts(const std::string& selector) {
    return browser->evaluate(all(selector) + ".map((e) => e.textContent)");
  }
  static Texts labels() { return texts("#scene text:not(.heading), #scene tspan"); }
  static std::string label(const std::string& text) {
    return all("#scene text, #scene tspan") +
           ".find((e) => e.textContent == " + nlohmann::json(text).dump() + ")";
  }
  static std::string part_of(const std::string& text, const std::string& part) {
    return label(text) + ".closest('[data-thing]').querySelector(':scope > " + part + "')";
  }
  static double measure(const std::string& text, const std::string& what) {
    return browser->evaluate(label(text) + ".getBoundingClientRect()." + what);
  }
  static std::map<std::string, std::string> details() {
    return browser->evaluate("Object.fromEntries(" + all("dt") +
                             ".map((e) => [e.textContent, e.nextSibling.textContent]))");
  }
  static void search(const std::string& words) {
    browser->press("/");
    browser->type(words);
  }

  /// Opens every block. Then no two boxes may overlap, no edge may cross one, and every edge must
  /// end at one or at a port.
  static void expect_tidy_when_open() {
    const std::string faults = browser->evaluate(R"js({
      for (let fold; (fold = document.querySelector(".fold[aria-expanded=false]")); ) fold.click();
      const faults = [];
      for (const level of document.querySelectorAll("#scene g:has(> .edge)")) {
        const boxes = [...level.querySelectorAll(":scope > [data-thing]")].map((e) => {
          const { e: x, f: y } = e.transform.baseVal[0]?.matrix ?? { e: 0, f: 0 };
          const box = (e.querySelector(":scope > .shape") ?? e).getBBox();
          return { port: e.tagName == "circle", x: x + box.x, y: y + box.y, w: box.width, h: box.height };
        });
        const has = (b, p, by) => p.x > b.x - by && p.x < b.x + b.w + by && p.y > b.y - by && p.y < b.y + b.h + by;
        boxes.forEach((a, i) => boxes.slice(0, i).forEach((b) => {
          if (a.x < b.x + b.w && b.x < a.x + a.w && a.y < b.y + b.h && b.y < a.y + a.h) faults.push("overlap");
        }));
        for (const edge of level.querySelectorAll(":scope > .edge")) {
          const points = Array.from({ length: 21 }, (_, i) => edge.getPointAtLength((edge.getTotalLength() * i) / 20));
          if (points.some((p) => boxes.some((b) => !b.port && has(b, p, -4)))) faults.push("crossing");
          if (![points[0], points[20]].every((p) => boxes.some((b) => has(b, p, 1)))) faults.push("loose end");
        }
      }
      faults.join();
    })js");
    EXPECT_EQ(faults, "");
  }

  static inline std::unique_ptr<support::Browser> browser;
  support::Scratch scratch;
};

TEST_F(Page, OpensAndClosesBlocksInPlace) {
  open(graph_of(layers({"a", "b"})), {.depth = 1, .roll = false});
  EXPECT_THAT(labels(), AllOf(Contains("b"), Not(Contains("b.fc"))));
  const double top = measure("b", "top");
  browser->click(label("b"), 2);
  EXPECT_THAT(labels(), AllOf(Contains("b.fc"), Not(Contains("a.fc")), Not(Contains("addmm"))));
  EXPECT_NEAR(measure("b", "top"), top, 3);
  browser->click(part_of("b.fc", ".toggle"));
  EXPECT_THAT(labels(), AllOf(Contains("addmm"), Contains("weight")));
  EXPECT_THAT(texts("#tree [data-link]"), testing::ElementsAre("Sequential", "a", "b", "fc"));
  browser->click(all("#tree button.fold") + "[1]");
  EXPECT_THAT(labels(), Not(Contains("b.fc")));
  browser->click(one("#tree button.fold"));
  EXPECT_THAT(labels(), Contains("a.fc"));
  browser->click(one("#close-all"));
  EXPECT_THAT(labels(), Not(Contains("a.fc")));
}

TEST_F(Page, EqualLayersAreOneBoxUntilOpened) {
  open(graph_of(layers({"a", "b", "c"})));
  EXPECT_THAT(labels(), Not(Contains("c")));
  browser->click(part_of("a–c ×3", ".toggle"));
  EXPECT_THAT(labels(), testing::IsSupersetOf({"a", "b", "c"}));
}

TEST_F(Page, ABlockThatIsCalledTwiceHasItsWeightsInEachCall) {
  const auto twice = [](nn::SequentialImpl& model, const Tensor& x) {
    return model[0]->as<support::Layer>()->forward(model.forward(x).neg());
  };
  open(layers({"a"}).trace_with(twice, torch::ones({1, 2})).graph(), {.depth = 1});
  EXPECT_THAT(labels(), Not(Contains(HasSubstr("weight"))));
  expect_tidy_when_open();
  EXPECT_THAT(labels(), Contains("weight").Times(2));
}

TEST_F(Page, DetailsOfAnOpATensorAndABlock) {
  using testing::Pair;
  const auto net = layers({"a", "b"});
  net["b"].config().stage_id(1).activation_checkpointing(true);
  open(graph_of(net), {.depth = 1});
  browser->click(label("b"));
  EXPECT_THAT(details(),
              testing::IsSupersetOf({Pair("config", "stage_id=1 activation_checkpointing=true"),
                                     Pair("parameters", "6 (24 B)"), Pair("multiply-adds", "4"),
                                     Pair("activations", "16 B")}));
  browser->click(one("#details .link"));
  EXPECT_THAT(details(), testing::IsSupersetOf(
                             {Pair("role", "parameter"), Pair("dtype, shape", "float32 2×2")}));
  browser->click(label("t"));
  EXPECT_EQ(details()["block"], "b.fc");
  EXPECT_THAT(details()["source"], testing::StartsWith("pictures.h:"));
  browser->click(one("#scene .view"));
  EXPECT_THAT(details()["view of"], HasSubstr("b.fc.weight"));

  open(support::wrap_lambda([](const Tensor& x) { return x.softmax(1); })
           .trace(torch::ones({2, 3}))
           .graph());
  browser->click(label("softmax"));
  EXPECT_EQ(details()["dim"], "1");
}

TEST_F(Page, SearchSuggestsAndReveals) {
  open(graph_of(layers({"encoder", "decoder"})));
  search("FC");
  EXPECT_THAT(texts("[role=option]"),
              testing::IsSupersetOf({"encoder.fc Linear", "decoder.fc.bias float32 2"}));
  browser->press("ArrowDown");
  browser->press("Enter");
  EXPECT_THAT(texts("#details h2"), Contains("decoder.fc"));
  EXPECT_THAT(labels(), Contains("decoder.fc"));
  search("addmm encoder");
  browser->click(one("[role=option]"));
  EXPECT_EQ(details()["block"], "encoder.fc");
  search("dcdrwght");
  EXPECT_THAT(texts("[role=option]"), testing::ElementsAre(HasSubstr("decoder.fc.weight")));
  browser->type("q");
  EXPECT_THAT(texts("#suggestions"), Contains("Nothing has that name"));
}

TEST_F(Page, PansAndZooms) {
  open(graph_of(layers({"a"})), {.depth = 1});
  const double left = measure("Layer", "left");
  const double top = measure("Layer", "top");
  const double width = measure("Layer", "width");
  browser->drag(label("Layer"), 40, 30);
  EXPECT_NEAR(measure("Layer", "left"), left + 40, 1);
  EXPECT_THAT(texts("#details h2"), Contains("Sequential"));  // A drag selects nothing.
  browser->scroll(label("Layer"), 100, false);
  EXPECT_NEAR(measure("Layer", "top"), top + 30 - 100, 1);
  browser->scroll(label("Layer"), -100, true);
  EXPECT_GT(measure("Layer", "width"), 1.2 * width);
  browser->click(one("#fit"));
  EXPECT_NEAR(measure("Layer", "left"), left, 1);
}

TEST_F(Page, NamesStayTextAndTheTipHasAllOfALongOne) {
  const std::string name = R"x(</script><img src=x onerror="alert(1)"><!-- &amp; \u0041 слой 層)x";
  open(graph_of(layers({name})), {.depth = 1});
  EXPECT_THAT(labels(), AllOf(Not(Contains(name)), Contains(HasSubstr("</script><im…"))));
  browser->hover(label("Layer"));
  EXPECT_THAT(texts("#tip:not([hidden])"), Contains(testing::StartsWith(name + "\n")));
  search("img");
  browser->press("Enter");
  EXPECT_THAT(texts("#details h2"), Contains(name));
  EXPECT_THAT(texts("img"), IsEmpty());
}

TEST_F(Page, ColoursByStageTimeMemoryOrMultiplyAdds) {
  const auto net = bg::wrap(nn::Sequential(nn::Linear(2, 100), nn::Linear(100, 10), nn::Tanh()));
  net["1"].config().stage_id(1);
  const bg::Graph graph = graph_of(net);
  open(graph, {.profile = bg::Profile(graph, {1, 1, 1, 1, 9})});
  const auto filled = [](const std::string& fill) {
    return texts("#scene [fill='" + fill + "'] ~ .bold");
  };
  EXPECT_EQ(filled("#F58A45"), Texts{"2"});
  EXPECT_THAT(labels(), Contains("ready at 13 s, in parallel 12 s"));
  const auto choose = [](int option) {
    browser->evaluate(c10::str(one("#color"), ".value = ", option, ";", one("#color"),
                               ".dispatchEvent(new Event('change'))"));
  };
  choose(2);
  EXPECT_EQ(filled("#F58A45"), Texts{"0"});
  choose(3);
  EXPECT_EQ(filled("#F58A45"), Texts{"1"});
  choose(0);
  EXPECT_EQ(filled("#F9E3B3"), (Texts{"1", "2"}));
  EXPECT_THAT(texts("#legend > div"),
              testing::IsSupersetOf({"stage 1", "critical path", "parameter"}));
}

TEST_F(Page, AnOpenUNetIsTidy) {
  open(bg::wrap(models::UNet(models::UNetConfig{.width = 2}))
           .trace(bg::lazy_tensor({2, 3, 32, 32}))
           .graph());
  expect_tidy_when_open();
  EXPECT_THAT(labels(), Contains("cat").Times(4));
}

TEST_F(Page, TheCachesOfRolledLayersShareABox) {
  const Tensor tokens = torch::ones({1, 1}, torch::kLong);
  open(bg::wrap(std::make_shared<seq2seq::Model>(2))
           .trace(tokens, tokens.clone(), seq2seq::caches(2), seq2seq::caches(2))
           .graph(),
       {.depth = 2});
  // The keys and the values come in, go out, and pass from the projections to the layers.
  EXPECT_THAT(labels(), AllOf(Contains("decoder.layers.0–1 ×2"), Contains("and 1 more").Times(6),
                              Not(Contains("argument 2[1]"))));
  expect_tidy_when_open();
}

TEST_F(Page, RandomWiringIsTidyAlsoInParts) {
  for (const int ops : {0, 1, 40, 200}) {
    const auto net = support::wrap_lambda([&](const Tensor& x) {
      std::mt19937 random(ops);
      std::vector<Tensor> made{x};
      const auto pick = [&] {
        return made[random() % 4 == 0
                        ? 0
                        : made.size() - 1 - random() % std::min<size_t>(made.size(), 5)];
      };
      for (int op = 0; op < ops; ++op) made.push_back(pick() + pick());
      return made.back();
    });
    open(net.trace(torch::ones(2)).graph());
    expect_tidy_when_open();
    EXPECT_THAT(labels(), Contains("add").Times(ops));
  }
}

TEST_F(Page, The70BModelIsSmallAndSearchable) {
  const auto net = bg::wrap(bg::defer([] { return models::Llama(models::llama_70b()); }));
  open(net.trace(bg::lazy_tensor({1, 4096}, torch::kLong)).graph());
  EXPECT_LT(std::filesystem::file_size(scratch / "a.html"), 5'000'000);
  EXPECT_EQ(details()["parameters"], "68,976,648,192 (257 GiB)");
  search("layers.79.mlp.up_proj");
  browser->press("Enter");
  EXPECT_THAT(labels(), Contains("model.layers.79.mlp.up_proj"));
}

TEST_F(Page, HasATableThatSortsAndLeadsToTheGraph) {
  const nn::Sequential model({{"small", nn::Linear(2, 3)}, {"<large>", nn::Linear(3, 50)}});
  open(graph_of(bg::wrap(model)));
  browser->click(one("[data-view=table]"));
  EXPECT_EQ(texts("#table td:first-child"), (Texts{"Sequential", "small", "<large>"}));
  const std::string heading =
      all("#table th button") + ".find((e) => e.textContent.startsWith('Parameters'))";
  browser->click(heading);
  EXPECT_EQ(texts("#table td:nth-child(5)"), (Texts{"209", "200", "9"}));
  browser->click(heading);
  browser->click(one("#table .link"));
  EXPECT_EQ(texts("#details h2"), Texts{"small"});
  EXPECT_THAT(texts("#table:not([hidden])"), IsEmpty());
}

TEST_F(Page, ShowsTheSummarysPeakWithAndWithoutCheckpointing) {
  const auto net = layers({"a", "b", "c", "d"});
  const auto traced = net.trace(bg::lazy_tensor({100000, 2}));
  const auto peak = [&] { return traced.summary().peak_training_bytes; };
  std::vector<int64_t> peaks{peak()};
  net["a"].config().activation_checkpointing(true);
  peaks.push_back(peak());
  open(traced.graph());
  browser->click(one("[data-view=memory]"));
  EXPECT_THAT(texts("#peaks h2"), testing::ElementsAre(HasSubstr("Without checkpointing"),
                                                       HasSubstr("With checkpointing")));
  EXPECT_THAT(texts("#peaks .link"), Contains(HasSubstr("result of relu")));
  const std::string curves = "JSON.parse(document.getElementById('data').textContent).memory";
  EXPECT_EQ(browser->evaluate(curves + ".map((c) => Math.max(...c.points))"), peaks);
  EXPECT_EQ(browser->evaluate(curves + ".map((c) => c.byUse.reduce((a, b) => a + b))"), peaks);
}

}  // namespace page_test
