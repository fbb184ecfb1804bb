#include <regex>

#include "models/translator.h"
#include "read_png.h"
#include "support/pictures.h"
#include "support/seq2seq.h"
#include "support/tangle.h"

namespace loops_test {

using support::dot_of;
using support::occurrences;
using support::refuses;
using testing::HasSubstr;
using testing::Not;

struct Rnn : nn::Module {
  Tensor forward(const Tensor& x, bool unbound) {
    Tensor h = torch::zeros({1, 4});
    const std::vector<Tensor> inputs = unbound ? x.unbind() : std::vector<Tensor>();
    std::vector<Tensor> all;
    for (int64_t t = 0; t < x.size(0); ++t)
      all.push_back(h = cell(unbound ? inputs[t] : x[t], h).tanh());
    return torch::stack(all);
  }
  nn::GRUCell cell = register_module("cell", nn::GRUCell(3, 4));
};

bg::Graph rnn(int64_t steps, bool unbound) {
  return bg::wrap(std::make_shared<Rnn>()).trace(bg::lazy_tensor({steps, 1, 3}), unbound).graph();
}

TEST(Loops, StepsAreDrawnOnceWithAnArrowToTheNext) {
  const support::Scratch scratch;
  for (const bool unbound : {false, true}) {
    const bg::Graph graph = rnn(1000, unbound);
    const std::string dot = dot_of(graph);
    EXPECT_THAT(dot, HasSubstr("loop ×1000"));
    EXPECT_EQ(occurrences(dot, "dir=back"), 1);
    EXPECT_LT(occurrences(dot, "\n"), 60);
    EXPECT_THAT(dot_of(rnn(10, unbound), {.roll = false}), Not(HasSubstr("loop ×")));
    bg::draw(graph, scratch / "a.svg");
    bg::draw(graph, scratch / "a.html");
    EXPECT_EQ(occurrences(support::read_file(scratch / "a.svg"), ">loop ×1000<"), 1);
  }
}

struct Wired : nn::Module {
  using State = std::pair<Tensor, Tensor>;
  explicit Wired(int kind) : wiring(kind) {}
  State forward(const State& state, const Tensor& input) {
    const auto& [a, b] = state;
    if (wiring < 2) return {fc(a) + (wiring == 0 ? a : input), b};
    const State next{fc(a), b.sin()};
    return wiring == 2 ? next : State(next.second, next.first);
  }
  int wiring;
  nn::Linear fc = register_module("fc", nn::Linear(2, 2));
};

TEST(Loops, RollingHidesNoDifferenceInWiring) {
  const auto picture = [](int wiring) {
    nn::ModuleList list;
    for (int i = 0; i < 3; ++i) list->push_back(std::make_shared<Wired>(wiring));
    const auto call = [](nn::ModuleListImpl& layers, const Tensor& x, const Tensor& y) {
      Wired::State state{x, y};
      for (const auto& layer : layers) state = layer->as<Wired>()->forward(state, x);
      return state.first + state.second;
    };
    return dot_of(
        bg::wrap(list).trace_with(call, torch::ones({1, 2}), torch::ones({1, 2})).graph());
  };
  const auto arrows_back = [](const std::string& dot) {
    return support::line_with(dot, "dir=back");
  };
  EXPECT_THAT(picture(0), HasSubstr("0–2 ×3"));
  EXPECT_THAT(picture(1), HasSubstr("1–2 ×2"));
  EXPECT_THAT(picture(2), HasSubstr("0–2 ×3"));
  EXPECT_THAT(picture(3), HasSubstr("0–2 ×3"));
  EXPECT_NE(arrows_back(picture(2)), arrows_back(picture(3)));
}

TEST(Loops, TheManyReadersOfOneTensorNameIt) {
  const auto net = support::wrap_lambda([](const Tensor& x) {
    Tensor y = x;
    for (int i = 0; i < 20; ++i) y = y * x;
    return y;
  });
  const std::string dot = dot_of(net.trace(torch::ones(2)).graph(), {.roll = false});
  EXPECT_THAT(dot, HasSubstr("argument 0: 20 boxes read it"));
  EXPECT_EQ(occurrences(dot, "also reads argument 0"), 19);
  EXPECT_EQ(occurrences(dot, "v0 -> "), 1);
}

using Tensors = std::vector<Tensor>;
using Titles = std::vector<std::string>;

/// The titles of the rolls, and of the calls that are not their block's first.
Titles rolls_in(const std::string& dot) {
  const std::regex title("<B>([^<]*( ×|call)[^<]*)</B>");
  return {std::sregex_token_iterator(dot.begin(), dot.end(), title, 1), {}};
}

Tensor tokens(int64_t length) { return bg::lazy_tensor({1, length}, torch::kLong); }

TEST(Caches, EachStackOfAnEncoderDecoderIsRolled) {
  const auto traced = bg::wrap(std::make_shared<seq2seq::Model>())
                          .trace(tokens(9), tokens(1), seq2seq::caches(), seq2seq::caches());
  const std::string dot = dot_of(traced.graph());
  EXPECT_EQ(rolls_in(dot), (Titles{"encoder.layers.0–5 ×6", "loop over decoder.layers.0–5 ×6",
                                   "decoder.layers.0–5 ×6"}));
  EXPECT_THAT(dot, AllOf(HasSubstr("<B>decoder.layers.0.cross.k_proj<"),
                         Not(HasSubstr("<B>decoder.layers.1"))));
  // The keys and the values, coming in and going out.
  EXPECT_EQ(occurrences(dot, "and 5 more"), 4);
  EXPECT_EQ(occurrences(dot, "<B>argument"), 4);
  EXPECT_EQ(occurrences(dot, "<B>output"), 3);
  EXPECT_EQ(occurrences(dot_of(traced.graph(), {.depth = 1}), "and 5 more"), 4);
  EXPECT_EQ(occurrences(dot_of(traced.graph(), {.roll = false}), "<B>argument"), 14);
  EXPECT_EQ(
      occurrences(dot_of(traced.graph(), {.depth = 3, .roll = false}), "<B>decoder.layers.0<"), 1);
}

TEST(Caches, MayBeSlicesOfOneTensorOrBeWrittenInPlace) {
  const auto net = bg::wrap(std::make_shared<seq2seq::Model>());
  const auto stacked = [](seq2seq::Model& model, const Tensor& source, const Tensor& cache) {
    const auto [y, keys, values] =
        model.forward(source, source.slice(1, 0, 1), cache[0].unbind(), cache[1].unbind());
    return std::tuple(y, torch::stack(keys), torch::stack(values));
  };
  const std::string dot =
      dot_of(net.trace_with(stacked, tokens(9), bg::lazy_tensor({2, 6, 1, 2, 3, 8})).graph());
  EXPECT_THAT(rolls_in(dot), testing::Contains("decoder.layers.0–5 ×6"));
  EXPECT_EQ(occurrences(dot, ">float32 1×2×3×8<"), 2);

  const auto in_place = [](seq2seq::Model& model, const Tensor& source, const Tensor& cache) {
    const torch::NoGradGuard no_grad;
    return model.decoder->in_place(source.slice(1, 0, 1), model.encoder->forward(source), cache);
  };
  EXPECT_THAT(
      rolls_in(
          dot_of(net.trace_with(in_place, tokens(9), bg::lazy_tensor({6, 2, 1, 2, 8, 8})).graph())),
      testing::Contains("loop over decoder.layers.0–5 ×6").Times(2));
}

TEST(Caches, LayersWithoutAForwardAreRolledWithTheOpsBetweenTheirParts) {
  const models::Translator model(models::TranslatorConfig{.layers = 12});
  EXPECT_THAT(rolls_in(dot_of(bg::wrap(model).trace(tokens(9), tokens(5)).graph())),
              testing::ElementsAre("loop ×12", "loop over encoder.0–11 ×12", "embedding (2nd call)",
                                   "loop over decoder.0–11 ×12"));
}

struct Adding : nn::Module {
  Tensor forward(const Tensor& x, const Tensor& extra) { return fc(x + extra).relu(); }
  nn::Linear fc = register_module("fc", nn::Linear(2, 2));
};

/// The picture of four layers, each of which gets the result before it and `extra(i, results)`.
std::string adding(const std::function<Tensor(size_t, const Tensors&)>& extra) {
  nn::ModuleList list;
  for (int i = 0; i < 4; ++i) list->push_back(std::make_shared<Adding>());
  const auto call = [&](nn::ModuleListImpl& layers, const Tensor& x) {
    Tensors results{x.exp(), x.exp().exp(), x.sin(), x.cos()};
    for (size_t i = 0; i < layers.size(); ++i)
      results.push_back(layers[i]->as<Adding>()->forward(results.back(), extra(i, results)));
    return results.back();
  };
  return dot_of(bg::wrap(list).trace_with(call, torch::ones({1, 2})).graph(), {.depth = 1});
}

TEST(Caches, ARollHasAnArrowFromEachOpThatFeedsOneOfItsLayers) {
  // The first two layers read results of exp, and the third that of sin.
  const std::string dot = adding([](size_t i, const Tensors& results) { return results[i]; });
  EXPECT_THAT(rolls_in(dot), testing::Contains("0–1 ×2"));
  const std::string roll = support::line_with(dot, "0–1 ×2");
  EXPECT_EQ(occurrences(dot, " -> " + roll.substr(0, roll.find(' ') + 1)), 3);
}

TEST(Caches, AResultThatSkipsALayerIsNotTakenForOne) {
  EXPECT_EQ(rolls_in(adding([](size_t, const Tensors& results) { return results.end()[-2]; })),
            Titles());
}

TEST(Tangles, HaveNamesInPlaceOfTheirLongestArrows) {
  const auto tangled = [](int ops) {
    const auto net = support::wrap_lambda(
        [ops](const Tensor& x) { return support::tangle(x, ops, /*chained=*/true); });
    return net.trace(torch::ones(2)).graph();
  };
  EXPECT_THAT(dot_of(tangled(40)), AllOf(Not(HasSubstr("nslimit")), Not(HasSubstr("also reads"))));
  const bg::Graph graph = tangled(300);
  const std::string dot = dot_of(graph, {.roll = false});
  EXPECT_THAT(dot, HasSubstr("nslimit"));

  // Each op still shows what it reads, and each name is that of a box.
  int named = 0;
  for (int box = 0; const bg::Node& node : graph.nodes()) {
    for (const bg::ValueId input : node.inputs()) {
      const auto id = static_cast<uint32_t>(input);
      if (id == 0 || dot.find(c10::str("v", id, " -> b", box, " [")) != std::string::npos) continue;
      EXPECT_THAT(support::line_with(dot, c10::str("b", box, " [label")),
                  HasSubstr(c10::str("also reads %", id, "<")));
      EXPECT_THAT(dot, HasSubstr(c10::str(">%", id, ": ")));
      ++named;
    }
    ++box;
  }
  EXPECT_THAT(named, testing::AllOf(testing::Gt(100), testing::Lt(280)));
}

TEST(Graphviz, IsStoppedAfterTheTimeout) {
  const support::Scratch scratch;
  const bg::Graph graph = rnn(400, true);
  bg::set_graphviz_timeout(std::chrono::milliseconds(100));
  EXPECT_TRUE(refuses([&] { bg::draw(graph, scratch / "a.svg", {.roll = false}); },
                      {"stopped after 0.1 s", ".html", "set_graphviz_timeout"}));
  bg::set_graphviz_timeout(std::chrono::minutes(1));
  EXPECT_FALSE(std::filesystem::exists(scratch / "a.svg"));
  EXPECT_TRUE(refuses([] { bg::set_graphviz_timeout({}); }, {"0 ms"}));
}

TEST(TimelinePng, HasTheBarsWhereTheEventsAre) {
  const support::Scratch scratch;
  bg::draw(
      bg::Timeline{.events = {{.end = 0.5},
                              {.kind = bg::Timeline::Kind::kBackward, .start = 0.5, .end = 1}}},
      scratch / "a.png");
  const Tensor pixels = read_png(scratch / "a.png");
  const auto colour_at = [&](double across) {
    return pixels[pixels.size(0) * 72 / 132][static_cast<int64_t>(across * pixels.size(1))].to(
        torch::kLong);
  };
  EXPECT_TRUE(support::same_bits(colour_at(0.2), torch::tensor({0xC7, 0xE0, 0xEF})));
  EXPECT_TRUE(support::same_bits(colour_at(0.9), torch::tensor({0x00, 0x72, 0xB2})));
}

}  // namespace loops_test
