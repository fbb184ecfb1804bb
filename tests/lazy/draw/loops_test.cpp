#include "read_png.h"
#include "support/pictures.h"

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
