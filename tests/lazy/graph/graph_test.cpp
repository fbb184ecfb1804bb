#include <c10/util/ThreadLocalDebugInfo.h>

#include <regex>
#include <set>

#include "support/checks.h"

namespace graph_test {

using testing::ElementsAre;
using testing::HasSubstr;

struct Tiny : nn::Module {
  Tensor forward(const Tensor& x) {
    Tensor y = conv(x).transpose(2, 3);
    y.add_(offset);
    return y * unregistered;
  }
  nn::Conv2d conv =
      register_module("conv", nn::Conv2d(nn::Conv2dOptions(1, 2, 3).stride(2).bias(false)));
  Tensor offset = register_buffer("offset", torch::ones(1));
  Tensor unregistered = torch::ones(1);
};

TEST(Graph, DescribesNodesAndValues) {
  const bg::Graph graph =
      bg::wrap(std::make_shared<Tiny>()).trace(bg::lazy_tensor({1, 1, 7, 9})).graph();
  ASSERT_THAT(support::ops_of(graph), ElementsAre("conv conv2d", " transpose", " add_", " mul"));
  const std::vector<bg::Attribute> attributes = graph.nodes()[0].attributes();
  const auto stride = std::ranges::find(attributes, "stride", &bg::Attribute::name);
  ASSERT_NE(stride, attributes.end());
  EXPECT_THAT(stride->value.toIntVector(), ElementsAre(2, 2));

  std::vector<bg::Role> roles;
  for (const bg::Value& value : graph.values()) roles.push_back(value.role());
  using enum bg::Role;
  EXPECT_THAT(roles, ElementsAre(kInput, kParameter, kActivation, kActivation, kBuffer, kActivation,
                                 kConstant, kOutput));

  const bg::Value& transposed = graph.value(graph.nodes()[1].outputs()[0]);
  EXPECT_THAT(transposed.type().sizes, ElementsAre(1, 2, 4, 3));
  EXPECT_THAT(transposed.type().strides, ElementsAre(24, 12, 1, 4));
  EXPECT_TRUE(transposed.type().requires_grad);
  EXPECT_EQ(transposed.view_of(), graph.nodes()[0].outputs()[0]);
  EXPECT_EQ(transposed.producer(), graph.nodes()[1].id());
  EXPECT_TRUE(support::refuses([&] { graph.node(bg::NodeId{4}); }, {"id 4"}));
}

TEST(Graph, PrintsAsText) {
  const bg::Graph graph =
      bg::wrap(std::make_shared<Tiny>()).trace(bg::lazy_tensor({1, 1, 7, 9})).graph();
  const std::string text = c10::str(graph);
  EXPECT_THAT(text, testing::StartsWith("%0: float32[1, 1, 7, 9] = input argument 0\n"
                                        "%1: float32[2, 1, 3, 3] = parameter conv.weight\n"));
  EXPECT_THAT(
      text,
      HasSubstr("%3: float32[1, 2, 4, 3] view of %2 = aten::transpose.int(self=%2, dim0=2, dim1=3)"
                "  # Tiny, graph_test.cpp:"));
  EXPECT_THAT(text, testing::EndsWith("return %7\n"));
}

TEST(Graph, DifferentNodesNeverPrintAlike) {
  const std::vector<std::function<Tensor(Tensor)>> bodies{
      [](const Tensor& x) { return x.clamp(x, {}); },
      [](const Tensor& x) { return x.clamp({}, x); },
      [](const Tensor& x) { return x.pow(2); },
      [](const Tensor& x) { return x.pow(2.0); },
      [](const Tensor& x) { return x.pow(2.0000001); },
      [](const Tensor& x) { return torch::pow(2, x); },
      [](const Tensor& x) { return x.div(x, "floor"); },
      [](const Tensor& x) { return x.div(x, std::nullopt); },
      [](const Tensor& x) { return x.div(x); },
      [](const Tensor& x) { return torch::NoGradGuard(), x.div(x); },
  };
  std::set<std::string> texts;
  for (const auto& body : bodies) {
    const std::string text = c10::str(support::wrap_lambda(body).trace(torch::ones(2)).graph());
    texts.insert(std::regex_replace(text, std::regex("cpp:[0-9]+"), ""));
  }
  EXPECT_EQ(texts.size(), bodies.size());
  EXPECT_THAT(texts, testing::Contains(HasSubstr("aten::clamp.Tensor(self=%0, min=None, max=%0)")));
}

TEST(Graph, ItsTextCountsRepeatedCalls) {
  const auto thirteen_times = [](nn::SequentialImpl& model, Tensor x) {
    for (int i = 0; i < 13; ++i) x = model.forward(x);
    return x;
  };
  const std::string text = c10::str(bg::wrap(nn::Sequential(nn::Linear(1, 1)))
                                        .trace_with(thirteen_times, torch::ones({1, 1}))
                                        .graph());
  for (const char* title : {"# 0, ", "# 0 (2nd call)", "# 0 (4th call)", "# 0 (13th call)"})
    EXPECT_THAT(text, HasSubstr(title));
}

/// Follows libtorch's CPU allocator on this thread.
class Allocations : public c10::MemoryReportingInfoBase {
 public:
  void reportMemoryUsage(void* /*pointer*/, int64_t bytes, size_t /*allocated*/,
                         size_t /*reserved*/, c10::Device /*device*/) override {
    held_ += bytes;
    peak_ = std::max(peak_, held_);
  }
  bool memoryProfilingEnabled() const override { return true; }

  static int64_t peak_of(const std::function<void()>& action) {
    const auto allocations = std::make_shared<Allocations>();
    const c10::DebugInfoGuard guard(c10::DebugInfoKind::PROFILER_STATE, allocations);
    action();
    return allocations->peak_;
  }

 private:
  int64_t held_ = 0;
  int64_t peak_ = 0;
};

TEST(Graph, TracingAllocatesNothingAndReplayFreesAfterTheLastUse) {
  const auto net = support::wrap_lambda([](Tensor x) {
    for (int i = 0; i < 20; ++i) x = x.sin();
    return x;
  });
  const Tensor x = torch::ones(1 << 18);
  const auto bytes = static_cast<int64_t>(x.nbytes());
  const auto traced = support::frozen(net.trace(x));
  EXPECT_EQ(Allocations::peak_of([&] { net.trace(x); }), 0);
  EXPECT_EQ(Allocations::peak_of([&] { traced(x); }), 2 * bytes);
}

TEST(LazyTensor, HasAShapeAndNoData) {
  const Tensor lazy =
      bg::lazy_tensor({1 << 20, 4, 1 << 10, 1 << 10},
                      torch::dtype(torch::kHalf).memory_format(torch::MemoryFormat::ChannelsLast));
  EXPECT_TRUE(bg::is_lazy(lazy));
  EXPECT_EQ(lazy.stride(1), 1);
  EXPECT_THAT([] { bg::lazy_tensor({2}).sum(); },
              testing::ThrowsMessage<c10::Error>(HasSubstr("no data")));
  EXPECT_TRUE(support::refuses([] { bg::lazy_tensor({2, -1}); }, {"[2, -1]", "negative"}));
  EXPECT_TRUE(support::refuses([] { bg::lazy_tensor({1LL << 40, 1LL << 40}); }, {"overflow"}));
}

}  // namespace graph_test
