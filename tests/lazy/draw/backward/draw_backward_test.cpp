#include <torch/csrc/autograd/functions/basic_ops.h>

#include <regex>

#include "support/pictures.h"

namespace draw_backward_test {

struct Losses {
  Tensor main;
  std::optional<Tensor> extra;
  int step = 0;
};

}  // namespace draw_backward_test

template <>
struct blockgraph::Flatten<draw_backward_test::Losses> {
  static void visit(draw_backward_test::Losses& losses, auto&& field) {
    field("main", losses.main);
    field("extra", losses.extra);
    field("step", losses.step);
  }
};

namespace draw_backward_test {

namespace fs = std::filesystem;
using support::refuses;
using testing::AllOf;
using testing::Contains;
using testing::HasSubstr;
using testing::IsSupersetOf;
using testing::Not;
using testing::UnorderedElementsAre;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// What a reader sees in a .dot file.
struct Drawn {
  /// The text of each box, with "|" between its cells.
  std::vector<std::string> boxes;
  /// "MulBackward0 > x" for a gradient that goes to x, and "base .. output" for a dotted line.
  std::vector<std::string> arrows;
  std::string source;

  /// The first box with that title.
  std::string operator[](const std::string& title) const {
    const auto box =
        std::ranges::find_if(boxes, [&](auto& text) { return text.starts_with(title + '|'); });
    return box != boxes.end() ? *box : "no such box in:\n" + source;
  }
};

template <class Nest = std::vector<Tensor>>
Drawn drawn(const Nest& outputs, const bg::BackwardOptions& options = {}) {
  const support::Scratch scratch;
  bg::draw_backward(outputs, scratch / "a.dot", options);
  Drawn result{.source = support::read_file(scratch / "a.dot")};
  static const std::regex arrow(R"(n(\d+) -> n(\d+) \[(dir=none)?)");
  static const std::regex cell(R"(>([^<>]*[^<> ]) ?<)");
  std::istringstream lines(result.source);
  for (std::string line; std::getline(lines, line);) {
    const auto title = [&](const std::string& number) {
      const std::string& box = result.boxes.at(std::stoi(number));
      return box.substr(0, box.find('|'));
    };
    if (std::smatch match; std::regex_search(line, match, arrow)) {
      result.arrows.push_back(match[3].matched ? title(match[1]) + " .. " + title(match[2])
                                               : title(match[2]) + " > " + title(match[1]));
    } else if (line.find("<TABLE") != std::string::npos) {
      std::string& box = result.boxes.emplace_back();
      for (std::sregex_iterator each(line.begin(), line.end(), cell), end; each != end; ++each)
        box += (*each)[1].str() + '|';
    }
  }
  return result;
}

Tensor leaf(at::IntArrayRef sizes) { return torch::rand(sizes, torch::requires_grad()); }

struct Scale : torch::autograd::Function<Scale> {
  static Tensor forward(AutogradContext* context, const Tensor& x, double factor) {
    context->save_for_backward({x, Tensor()});
    context->saved_data["factor"] = factor;
    context->saved_data["masks"] = std::vector{x > 0};
    context->saved_data["sizes"] = x.sizes();
    return x * factor;
  }
  static variable_list backward(AutogradContext* context, const variable_list& given) {
    return {given[0] * context->saved_data["factor"].toDouble(), Tensor()};
  }
};

TEST(DrawBackward, ShowsNodesLeavesAndTheOutput) {
  const nn::Linear fc(3, 2);
  const Tensor x = leaf({4, 3});
  const Drawn picture = drawn(fc.ptr()->forward(x).sum(), {.model = bg::wrap(fc)});
  EXPECT_THAT(
      picture.boxes,
      UnorderedElementsAre("output|float32 scalar|", "SumBackward0|float32 scalar|",
                           "AddmmBackward0|float32 4×2|", "bias|float32 2|", "leaf|float32 4×3|",
                           "TBackward0|float32 3×2|", "weight|float32 2×3|"));
  EXPECT_THAT(picture.arrows,
              UnorderedElementsAre("output > SumBackward0", "SumBackward0 > AddmmBackward0",
                                   "AddmmBackward0 > bias", "AddmmBackward0 > leaf",
                                   "AddmmBackward0 > TBackward0", "TBackward0 > weight"));
  EXPECT_THAT(picture.source, AllOf(HasSubstr("Legend"), HasSubstr("3 nodes")));
  EXPECT_EQ(drawn(fc.ptr()->forward(x).sum(), {.names = fc->named_parameters().pairs()}).source,
            picture.source);
}

TEST(DrawBackward, TakesANest) {
  const Tensor x = leaf({2});
  const Tensor y = x.exp();
  const std::map<std::string, Losses> nest{{"train", {y.sum(), y}}, {"test", {x, std::nullopt}}};
  EXPECT_THAT(
      drawn(nest).arrows,
      UnorderedElementsAre("output.train.main > SumBackward0", "SumBackward0 > output.train.extra",
                           "output.train.extra > ExpBackward0", "ExpBackward0 > output.test.main"));
  EXPECT_THAT(drawn({y, y, Tensor(), torch::ones(3)}).boxes,
              UnorderedElementsAre("output[0&#93;|float32 2|", "ExpBackward0|float32 2|",
                                   "leaf|float32 2|", "output[3&#93;|float32 3|requires no grad|"));
}

TEST(DrawBackward, TellsTheResultsOfANodeApart) {
  const auto parts = leaf({5}).split(3);
  EXPECT_THAT(drawn(parts[0].sum() + parts[1].sum()).source,
              AllOf(HasSubstr("result 0: float32 3"), HasSubstr("result 1: float32 2")));
}

TEST(DrawBackward, JoinsAViewToItsBase) {
  const Tensor base = leaf({2, 3}) * 2;
  const Tensor view = base[0];
  EXPECT_THAT(drawn(view).arrows, IsSupersetOf({"base .. output", "output > SelectBackward0",
                                                "SelectBackward0 > base", "base > MulBackward1"}));
  base[1].mul_(leaf({3}));
  const Drawn written = drawn(view, {.saved = true});
  EXPECT_THAT(written.arrows, IsSupersetOf({"output > AsStridedBackward0", "base > CopySlices"}));
  EXPECT_THAT(written["CopySlices"],
              AllOf(HasSubstr("MulBackward0 on a view"), HasSubstr("other|float32 3")));
}

TEST(DrawBackward, NamesNonLeavesInAHigherOrderGraph) {
  const Tensor w = leaf({3});
  const Tensor gradient = torch::autograd::grad({w.tanh().sum()}, {w}, {}, true, true)[0];
  const Tensor adapted = w - gradient;
  const Drawn picture =
      drawn(adapted.sum(), {.names = {{"w", w}, {"adapted", adapted}, {"dw", gradient}}});
  EXPECT_THAT(picture.arrows, IsSupersetOf({"SumBackward0 > adapted", "adapted > SubBackward0",
                                            "SubBackward0 > w", "SubBackward0 > dw",
                                            "dw > TanhBackwardBackward0", "TanhBackward0 > w"}));
}

TEST(DrawBackward, ListsSavedTensorsAndAttributesOnRequest) {
  nn::Sequential model(nn::Conv2d(nn::Conv2dOptions(1, 2, 3).stride(2)), nn::Flatten(),
                       nn::Linear(8, 3));
  const Tensor x = torch::rand({1, 1, 5, 5});
  const Tensor y = model->forward(x).softmax(-1).index({0, torch::tensor({1})});
  const Drawn saved = drawn(y, {.model = bg::wrap(model), .names = {{"x", x}}, .saved = true});
  EXPECT_EQ(saved["ConvolutionBackward0"],
            "ConvolutionBackward0|float32 1×2×2×2|input|float32 1×1×5×5 = x|weight|float32 2×1×3×3 "
            "= 0.weight|");
  EXPECT_THAT(saved["AddmmBackward0"], HasSubstr("mat2|float32 8×3 in 2.weight|"));
  EXPECT_THAT(saved["IndexBackward0"], HasSubstr("indices[0&#93;|int64 1|"));
  // x, two weights, the flat features, the probabilities and the index.
  EXPECT_THAT(saved.source, HasSubstr(c10::str("holding ", 4 * (25 + 18 + 24 + 8 + 3) + 8, " B")));
  const Drawn attributes = drawn(y, {.attributes = true});
  EXPECT_THAT(attributes["ConvolutionBackward0"],
              AllOf(HasSubstr("|groups|1|"), HasSubstr("|stride|[2, 2&#93;|transposed|false|"),
                    Not(HasSubstr("weight"))));
  EXPECT_THAT(attributes["SoftmaxBackward0"], HasSubstr("|float32 1×3|dim|-1|"));

  y.backward();
  const Drawn freed = drawn(y, {.saved = true});
  EXPECT_THAT(freed["SoftmaxBackward0"], HasSubstr("result|freed by backward|"));
  EXPECT_THAT(freed["IndexBackward0"], HasSubstr("indices|freed by backward|"));
}

TEST(DrawBackward, ReadsEachKindOfField) {
  const Tensor x = leaf({2, 3});
  const auto fields = [](const Tensor& y) {
    return drawn(y, {.saved = true, .attributes = true}).boxes.at(y.is_view() ? 2 : 1);
  };
  EXPECT_THAT(fields(x.div(x, "floor")), HasSubstr("|rounding_mode|floor|"));
  EXPECT_THAT(fields(x.clamp(0.25)), HasSubstr("|max|none|min|0.25|"));
  EXPECT_THAT(fields(x.var(1)), HasSubstr("|dim|[1&#93;|keepdim|false|"));
  EXPECT_THAT(fields(x.as_strided({2}, {1})), HasSubstr("|[2, 3&#93; with strides [3, 1&#93;|"));
  EXPECT_THAT(fields(x.to(torch::kDouble)), HasSubstr("|self_options|float32 @cpu|"));
  EXPECT_THAT(fields(torch::cat({x, x})), HasSubstr("|[float32, float32&#93;|"));
  EXPECT_THAT(fields(x.clone().gt_(x)), HasSubstr("|self_info|[2, 3&#93; float32 @cpu|"));
  EXPECT_THAT(fields(x.clone().copy_(x)), HasSubstr("CopyBackwards|float32 2×3|src_options|"));
  EXPECT_THAT(fields(torch::_foreach_mul({x}, std::vector<c10::Scalar>{2.5})[0]),
              HasSubstr("|scalars|[2.5&#93;|"));
}

TEST(DrawBackward, MarksASavedTensorThatHasChanged) {
  const Tensor y = leaf({2}).exp();
  EXPECT_THAT(drawn(y, {.saved = true}).source, Not(HasSubstr("changed")));
  y.add_(1);
  EXPECT_THAT(drawn(y, {.saved = true})["ExpBackward0"], HasSubstr("changed in place"));
  EXPECT_ANY_THROW(y.sum().backward());
}

TEST(DrawBackward, CutsLongText) {
  const Tensor x = leaf({1, 1, 1, 1, 1, 1, 1, 1});
  const Drawn picture =
      drawn(x.flatten(), {.names = {{"a_very_long_name", x}}, .attributes = true, .max_text = 13});
  EXPECT_THAT(picture["ViewBackward0"], HasSubstr("|[1, …1, 1, 1&#93;|"));
  EXPECT_THAT(picture.boxes, Contains(testing::StartsWith("a_ve…ong_name|")));
  EXPECT_THAT(picture.source, HasSubstr("tooltip=\"a_very_long_name\""));
}

TEST(DrawBackward, LooksInsideACustomFunction) {
  const Tensor x = leaf({2});
  const Tensor y = Scale::apply(x, -0.5);
  const bg::BackwardOptions all{.saved = true, .attributes = true};
  EXPECT_EQ(drawn(y, all)["draw_backward_test::Scale"],
            "draw_backward_test::Scale|custom Function|float32 2|saved[0&#93;|float32 "
            "2|masks[0&#93;|bool 2|"
            "factor|-0.5|sizes|[2&#93;|");
  y.sum().backward();
  EXPECT_THAT(drawn(y, all).source, HasSubstr("freed by backward"));

  const auto net = support::wrap_lambda([](const Tensor& input) { return Scale::apply(input, 2); });
  EXPECT_THAT(drawn(support::replayed(net, x), all)["draw_backward_test::Scale"],
              AllOf(HasSubstr("custom Function"), Not(HasSubstr("uint8"))));
}

TEST(DrawBackward, SaysWhereANodeIsNotCovered) {
  const Tensor x = leaf({2});
  const Tensor y = torch::autograd::UndefinedGrad().apply({x})[0];
  EXPECT_THAT(drawn(y, {.saved = true})["UndefinedGradBackward"],
              HasSubstr("its fields are unknown"));
}

TEST(DrawBackward, RecomputesNothingOfACheckpoint) {
  const auto make = [] {
    torch::manual_seed(0);
    return nn::Sequential(nn::Linear(4, 4), nn::BatchNorm1d(4), nn::Dropout(), nn::Tanh());
  };
  nn::Sequential eager = make();
  const Tensor x = torch::arange(12.0).view({3, 4});
  eager->forward(x).sum().backward();
  const std::vector<Tensor> expected = support::state_of(*eager);

  const nn::Sequential model = make();
  const auto net = bg::wrap(model);
  net.config().activation_checkpointing(true);
  const Tensor loss = net(x).sum();
  const uint64_t nodes_made = at::sequence_number::peek();
  EXPECT_THAT(drawn(loss, {.model = net, .saved = true})["TanhBackward0"],
              HasSubstr("checkpointed"));
  EXPECT_EQ(at::sequence_number::peek(), nodes_made);
  loss.backward();
  EXPECT_TRUE(support::same_bits(support::state_of(*model.ptr()), expected));
}

TEST(DrawBackward, ListsTheParametersThatGetNoGradient) {
  nn::Linear shared(nn::LinearOptions(4, 4).bias(false));
  nn::Linear other(4, 4);
  other->bias.set_requires_grad(false);
  const auto net = bg::wrap(
      nn::Sequential({{"a", shared},
                      {"again", shared},
                      {"b", other},
                      {"norm", nn::BatchNorm1d(nn::BatchNorm1dOptions(4).affine(false))}}));
  const Drawn picture = drawn(shared(shared(torch::ones({1, 4}))), {.model = net});
  EXPECT_EQ(std::ranges::count(picture.boxes, "a.weight|float32 4×4|"), 1);
  EXPECT_EQ(std::ranges::count(picture.arrows, "TBackward0 > a.weight"), 2);
  EXPECT_EQ(picture["No gradient"], "No gradient|2 parameters|b.weight|unused|b.bias|frozen|");
  EXPECT_FALSE(shared->weight.grad().defined());
}

TEST(DrawBackward, TakesSparseTensors) {
  const Tensor sparse = torch::eye(3).to_sparse().requires_grad_();
  EXPECT_THAT(
      drawn(torch::_sparse_mm(sparse, leaf({3, 2})), {.names = {{"s", sparse}}, .saved = true})
          .boxes,
      Contains("s|float32 3×3 Sparse|"));
}

TEST(DrawBackward, ShowsNamesAsTyped) {
  const support::Scratch scratch;
  const std::string name = R"(Feed "F" <b>&amp; \N [слой] 層)";
  nn::Sequential model({{name, nn::Linear(2, 2)}});
  bg::draw_backward(model->forward(leaf({1, 2})), scratch / "new/a.svg",
                    {.model = bg::wrap(model), .saved = true});
  EXPECT_THAT(support::read_file(scratch / "new/a.svg"),
              HasSubstr(R"(>Feed &quot;F&quot; &lt;b&gt;&amp;amp; \N [слой] 層.bias<)"));
}

Tensor unrolled(int steps) {
  const Tensor w = leaf({1});
  Tensor h = w;
  for (int step = 0; step < steps; ++step) h = h * w;
  return h;
}

TEST(DrawBackward, TheCanvasGrowsWithTheGraph) {
  const support::Scratch scratch;
  const auto height = [&](int steps) {
    bg::draw_backward(unrolled(steps), scratch / "a.svg");
    const std::string svg = support::read_file(scratch / "a.svg");
    return std::stoi(svg.substr(svg.find("height=\"") + 8));
  };
  EXPECT_GT(height(200), 8 * height(20));
  EXPECT_THAT(drawn(unrolled(20))["leaf"], HasSubstr("one of 21 uses"));
}

TEST(DrawBackward, TagsStandInForManyLongArrows) {
  const auto stacked = [](size_t count) {
    std::vector<Tensor> steps{leaf({1})};
    while (steps.size() < count) steps.push_back(steps.back().sin());
    return drawn(torch::stack(steps));
  };
  EXPECT_EQ(std::ranges::count(stacked(20).arrows, "StackBackward0 > SinBackward0"), 19);
  const Drawn picture = stacked(100);
  EXPECT_EQ(std::ranges::count(picture.arrows, "StackBackward0 #1 > SinBackward0"), 99);
  EXPECT_EQ(std::ranges::count(picture.boxes, "StackBackward0 #1|"), 95);
}

TEST(DrawBackward, OnlyALayoutHasASizeLimit) {
  const support::Scratch scratch;
  const Tensor deep = unrolled(30'000);
  EXPECT_TRUE(
      refuses([&] { bg::draw_backward(deep, scratch / "a.svg"); }, {"60,002 boxes", ".dot"}));
  EXPECT_TRUE(fs::is_empty(scratch.path()));
  bg::draw_backward(deep, scratch / "a.dot");
  EXPECT_THAT(support::read_file(scratch / "a.dot"), HasSubstr("30,000 nodes"));
}

TEST(DrawBackward, AFailureNamesItsCauseAndLeavesNoFile) {
  const support::Scratch scratch;
  const Tensor y = leaf({2}).exp();
  const fs::path file = scratch / "a.svg";
  EXPECT_TRUE(refuses([&] { bg::draw_backward(y, scratch / "a"); }, {"no extension"}));
  EXPECT_TRUE(refuses([&] { bg::draw_backward(y, scratch / "a.docx"); }, {"docx"}));
  EXPECT_TRUE(refuses([&] { bg::draw_backward(y, file, {.max_text = 0}); }, {"max_text is 0"}));
  EXPECT_TRUE(refuses([&] { bg::draw_backward(Tensor(), file); }, {"no defined tensor"}));
  const Tensor part = y.unbind()[0];
  y.mul_(2);
  EXPECT_TRUE(
      refuses([&] { bg::draw_backward(part, file); }, {"output has no valid history", "inplace"}));
  EXPECT_TRUE(fs::is_empty(scratch.path()));
}

}  // namespace draw_backward_test
