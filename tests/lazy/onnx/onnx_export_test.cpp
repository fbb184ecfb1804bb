#include <sys/resource.h>

#include <csignal>
#include <fstream>

#include "models/gpt2.h"
#include "support/memory.h"
#include "support/onnx_files.h"

namespace onnx_export_test {

namespace F = nn::functional;
namespace fs = std::filesystem;
using support::close_to;
using support::OnnxFile;
using support::refuses;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::StartsWith;
using Forward = std::function<Tensor(Tensor)>;

const bg::Dim batch("batch", 1, 2), length("length", 1, 100);

template <class Model>
struct Wrapped : bg::Net<Model> {
  std::shared_ptr<Model> model;
};

template <class Model, class... Args>
auto for_inference(Args&&... args) {
  const auto model = std::make_shared<Model>(std::forward<Args>(args)...);
  model->eval();
  return Wrapped<Model>{bg::wrap(model), model};
}

auto trace(const Forward& forward, const Tensor& example = bg::lazy_tensor({batch, length})) {
  return for_inference<support::Lambda>(forward).trace(example);
}

auto small_gpt() { return for_inference<models::Gpt2Impl>(models::Gpt2Config{50, 100, 16, 2, 2}); }

auto exporting(const bg::TracedGraph& traced, const bg::OnnxOptions& options = {}) {
  return [=] { OnnxFile{traced, options}; };
}

std::string contents(const fs::path& path) { return c10::str(std::ifstream(path).rdbuf()); }

TEST(OnnxExport, NodesAndWeightsKeepTheirNames) {
  const OnnxFile file(small_gpt().trace(bg::lazy_tensor({2, 5}, torch::kLong)),
                      {.input_names = {"tokens"}, .output_names = {"logits"}});
  EXPECT_THAT(file.inputs(), ElementsAre("tokens[2, 5]"));
  EXPECT_THAT(file.outputs(), ElementsAre("logits[2, 5, 50]"));
  EXPECT_THAT(file.nodes(), Contains(StartsWith("/h.1/attn/c_attn/MatMul from gpt2.h:")));
  EXPECT_THAT(file.weights(), Contains("h.1.attn.c_attn.weight"));
  EXPECT_EQ(file.metadata().at("blockgraph.version"), "1");
}

TEST(OnnxExport, BadNamesAreRefused) {
  const auto traced = trace([](const Tensor& x) { return x * 2; }, torch::ones({2}));
  EXPECT_TRUE(refuses(exporting(traced, {.input_names = {"a", "b"}}),
                      {"has 2 names", "inputs are: input0"}));
  EXPECT_TRUE(refuses(exporting(traced, {.input_names = {"a"}, .output_names = {"a"}}),
                      {"two inputs or outputs are named \"a\""}));
  EXPECT_THAT(
      OnnxFile(traced, {.input_names = {"/Mul_output"}, .output_names = {"größe \"1\""}}).outputs(),
      ElementsAre("größe \"1\"[2]"));
}

struct Tied : nn::Module {
  Tied() { second->weight.set_data(first->weight); }
  Tensor forward(const Tensor& x) { return second(first(x)); }
  nn::Linear first = register_module("first", nn::Linear(64, 64));
  nn::Linear second = register_module("second", nn::Linear(64, 64));
};

TEST(OnnxExport, TiedWeightsAreStoredOnceAndAsTheyAreNow) {
  const auto net = for_inference<Tied>();
  const Tensor x = torch::randn({3, 64});
  const auto traced = net.trace(x);
  for (const Tensor& parameter : net.model->parameters()) parameter.detach().mul_(2);
  const OnnxFile file(traced);
  EXPECT_THAT(file.weights(), ElementsAre("first.weight", "first.bias", "second.bias"));
  EXPECT_TRUE(close_to({net(x)}, file({x})));
}

TEST(OnnxExport, ExternalDataIsWrittenWithoutACopyAndMovesWithTheFile) {
  const support::Scratch folder;
  const auto net = small_gpt();
  const Tensor x = torch::randint(50, {2, 5});
  const auto traced = net.trace(x);
  fs::create_directory(folder / "a");
  for (int times = 0; times < 2; ++times) {
    net.model->wte->weight.detach().normal_();
    const auto write = [&] {
      bg::export_onnx(traced, folder / "a/gpt.onnx", {.external_data_above = 0});
    };
    EXPECT_LT(support::TensorMemory::get().peak_of(write), net.model->wpe->weight.nbytes());
  }
  fs::rename(folder / "a", folder / "b");
  EXPECT_EQ(std::distance(fs::directory_iterator(folder / "b"), {}), 2);
  EXPECT_GT(fs::file_size(folder / "b/gpt.onnx.data"), fs::file_size(folder / "b/gpt.onnx"));
  EXPECT_TRUE(close_to({net(x)}, OnnxFile(folder / "b/gpt.onnx")({x})));
}

/// While one lives, a write beyond the first bytes of a file fails, as on a full disk.
class FullDisk {
 public:
  FullDisk() : handler_(std::signal(SIGXFSZ, SIG_IGN)) {
    getrlimit(RLIMIT_FSIZE, &usual_);
    const rlimit small{10'000, usual_.rlim_max};
    setrlimit(RLIMIT_FSIZE, &small);
  }
  ~FullDisk() {
    setrlimit(RLIMIT_FSIZE, &usual_);
    static_cast<void>(std::signal(SIGXFSZ, handler_));
  }

 private:
  void (*handler_)(int);
  rlimit usual_{};
};

TEST(OnnxExport, AFailedExportLeavesTheEarlierFilesWhole) {
  const support::Scratch folder;
  const fs::path path = folder / "model.onnx";
  bg::export_onnx(for_inference<Tied>().trace(torch::ones({1, 64})), path,
                  {.external_data_above = 0});
  const std::string before = contents(path) + contents(folder / "model.onnx.data");
  const auto traced = small_gpt().trace(bg::lazy_tensor({batch, length}, torch::kLong));
  const auto stop = [](int64_t done, int64_t) { TORCH_CHECK(done < 50, "stopped"); };
  EXPECT_THROW(bg::export_onnx(traced, path, {.progress = stop}), c10::Error);
  for (const int64_t limit : {0L, 1L << 30}) {
    const auto write = [&] {
      const FullDisk full;
      bg::export_onnx(traced.at({}), path, {.external_data_above = limit});
    };
    EXPECT_TRUE(refuses(write, {"export_onnx", "File too large"}));
  }
  EXPECT_TRUE(contents(path) + contents(folder / "model.onnx.data") == before);
  EXPECT_EQ(std::distance(fs::directory_iterator(folder.path()), {}), 2);
  EXPECT_TRUE(refuses([&] { bg::export_onnx(traced, folder.path()); }, {"is a folder"}));
  EXPECT_TRUE(refuses([&] { bg::export_onnx(traced, folder / "no/a.onnx"); }, {"does not exist"}));
}

TEST(OnnxExport, TheFileRecordsItsRangesAndRefusesOtherSizes) {
  const bg::Dim side("side", 4, 12, 4);
  const auto net = for_inference<support::Lambda>(Forward());
  const auto add = [](support::Lambda&, const Tensor& x, const Tensor& y) { return x + y; };
  std::vector<int64_t> reports;
  const OnnxFile file(
      net.trace_with(add, bg::lazy_tensor({batch, side}), bg::lazy_tensor({batch, 1})),
      {.progress = [&](int64_t done, int64_t total) { reports.push_back(total - done); }});
  EXPECT_THAT(reports, ElementsAre(5, 4, 3, 2, 1, 0));
  EXPECT_EQ(file.metadata().at("blockgraph.dim.side"), "from 4 to 12 in steps of 4");
  EXPECT_EQ(file.metadata().at("blockgraph.confirmed"), "all 6 points");
  const auto failure = [&](int64_t rows, int64_t columns, int64_t others) -> std::string {
    try {
      file({torch::ones({rows, columns}), torch::ones({others, 1})});
    } catch (const std::exception& error) {
      return error.what();
    }
    return "";
  };
  EXPECT_EQ(failure(2, 8, 2), "");
  for (const int64_t columns : {0, 6, 16})
    EXPECT_THAT(failure(2, columns, 2), HasSubstr("side must be from 4 to 12"));
  EXPECT_THAT(failure(3, 8, 3), HasSubstr("batch must be from 1 to 2"));
  EXPECT_THAT(failure(2, 8, 1), HasSubstr("the same in all inputs"));
}

TEST(OnnxExport, TheChecksOfTheRangesLeaveEverySizeKnown) {
  const OnnxFile file(
      trace([](const Tensor& x) { return x.relu(); }, bg::lazy_tensor({batch, 3, 5})));
  EXPECT_THAT(file.nodes(),
              testing::IsSupersetOf({StartsWith("/ranges/Mul"), StartsWith("/Relu")}));
  EXPECT_EQ(std::ranges::count(file.operators(), "Reshape"), 1);
}

TEST(OnnxExport, TheFileSaysAtWhichPointsItWasConfirmed) {
  const auto sum = [](const Tensor& x) { return x.sum(1); };
  const auto traced = trace(sum, bg::lazy_tensor({batch, bg::Dim("huge", 1, 1'000'000)}));
  EXPECT_TRUE(refuses(exporting(traced), {"over 1,000,000 points", "OnnxOptions::samples"}));
  EXPECT_TRUE(refuses(exporting(traced, {.samples = 0}), {"at least 1"}));
  auto metadata = OnnxFile(traced, {.samples = 100}).metadata();
  EXPECT_THAT(metadata.at("blockgraph.confirmed"),
              testing::MatchesRegex("a sample of 1[0-9][0-9] of 2000000 points"));
  EXPECT_EQ(metadata.at("blockgraph.coverage"), "100 random points");

  const auto square = trace(sum, bg::lazy_tensor({bg::Dim("rows", 1, 200), length}));
  metadata = OnnxFile(square).metadata();
  EXPECT_THAT(metadata.at("blockgraph.coverage"), StartsWith("every value of each dimension"));
  EXPECT_THAT(metadata.at("blockgraph.confirmed"),
              testing::MatchesRegex("a sample of 7[0-9][0-9] of 20000 points"));
  EXPECT_EQ(OnnxFile(square, {.samples = 20'000}).metadata().at("blockgraph.confirmed"),
            "all 20000 points");
}

TEST(OnnxExport, ABranchAtOneSizeOfAnyDimensionShowsInLargeRanges) {
  const bg::Dim images("batch", 1, 8), height("height", 32, 1024), width("width", 32, 1024);
  for (const auto& [axis, size] : {std::pair(0, 5), {1, 777}, {2, 33}}) {
    const auto traced =
        trace([&](const Tensor& x) { return x.size(axis) == size ? x.sin() : x.cos(); },
              bg::lazy_tensor({images, height, width}));
    EXPECT_TRUE(refuses(exporting(traced), {c10::str("=", size), "aten::sin in place of"}));
  }
}

TEST(OnnxExport, ABranchAtOneSquareSizeShowsToo) {
  const auto traced = trace(
      [](const Tensor& x) { return x.size(0) == 224 && x.size(1) == 224 ? x.sin() : x.cos(); },
      bg::lazy_tensor({bg::Dim("height", 32, 1024), bg::Dim("width", 32, 1024)}));
  EXPECT_TRUE(refuses(exporting(traced), {"height=224, width=224"}));
}

TEST(OnnxExport, RangesThatAreBoundedTogetherAreConfirmedAndChecked) {
  const Tensor table = torch::randn({448});
  const auto lookup = [&](support::Lambda&, const Tensor& x, int64_t start) {
    return x + table.narrow(0, start, x.size(0));
  };
  const bg::Dim fresh("length", 1, 448), past("past", 0, 447);
  const auto net = for_inference<support::Lambda>(Forward());
  const auto traced =
      net.trace_with(lookup, bg::lazy_tensor({fresh}), past.where(past + fresh <= 448));
  const OnnxFile file(traced);
  EXPECT_EQ(file.metadata().at("blockgraph.bounds"), "past + length <= 448");
  EXPECT_THAT(file.metadata().at("blockgraph.confirmed"), testing::EndsWith("of 100576 points"));
  const Tensor x = torch::randn({48});
  EXPECT_TRUE(close_to({traced(x, 400)}, file({x, torch::tensor(400)})));
  EXPECT_THAT([&] { file({x, torch::tensor(401)}); },
              testing::ThrowsMessage<std::exception>(HasSubstr("past + length <= 448")));
  EXPECT_TRUE(refuses([&] { traced(x, 401); }, {"length=48, past=401", "past + length <= 448"}));
  EXPECT_THAT(OnnxFile(traced.at({{"past", 400}})).inputs(), ElementsAre("input0[48]"));
  EXPECT_TRUE(
      refuses([&] { traced.at({{"past", 400}, {"length", 49}}); }, {"past + length <= 448"}));
  EXPECT_EQ(traced.largest_to_fit("past", 1 << 30, {{"length", 100}}), 348);
  const auto bounded = [&](const bg::DimBound& bound) {
    return [&, bound] { net.trace_with(lookup, bg::lazy_tensor({fresh}), past.where(bound)); };
  };
  EXPECT_TRUE(refuses(bounded(2 * fresh * fresh + 1 <= 2),
                      {"2 * length * length + 1 <= 2 does not hold even for"}));
  EXPECT_TRUE(refuses(bounded(past + batch <= 9), {"no dimension named \"batch\""}));
}

TEST(OnnxExport, TheOpsetIsChosenAndAttributesWithTheirDefaultAreLeftOut) {
  const auto traced = trace(
      [](const Tensor& x) {
        return torch::gelu(x).index_put_({torch::arange(2)}, x[0]).softmax(-1);
      },
      torch::ones({3, 4}));
  EXPECT_THAT(OnnxFile(traced, {.opset = 17}).operators(),
              testing::IsSupersetOf({"Erf", "ScatterND"}));
  EXPECT_THAT(OnnxFile(traced).operators(), testing::IsSupersetOf({"Gelu", "ScatterND"}));
  EXPECT_TRUE(refuses(exporting(traced, {.opset = 16}), {"from 17 to 24"}));
  const auto bits = trace([](const Tensor& x) { return x & 3; }, torch::arange(4));
  EXPECT_TRUE(refuses(exporting(bits, {.opset = 17}), {"needs opset 18", "OnnxOptions::opset"}));
  EXPECT_TRUE(close_to({torch::arange(4)}, OnnxFile(bits, {.opset = 18})({torch::arange(4)})));
}

TEST(OnnxExport, WhatForwardDoesAtOneSizeOnlyIsRefusedWithThatSizeAndTheLine) {
  const auto special = trace([](const Tensor& x) { return x * (x.size(1) == 77 ? 0.3 : 0.2); });
  EXPECT_TRUE(refuses(exporting(special), {"length=77", "onnx_export_test.cpp:", "0.3", "at()"}));
  const Tensor x = torch::randn({2, 77});
  EXPECT_TRUE(close_to({x * 0.3}, OnnxFile(special.at({{"length", 77}}))({x})));

  const auto branch = trace([](const Tensor& y) { return y.size(1) == 41 ? y.sin() : y.cos(); });
  EXPECT_TRUE(refuses(exporting(branch),
                      {"length=41", "onnx_export_test.cpp:", "aten::sin in place of aten::cos"}));
  const auto loop = trace([](const Tensor& y) {
    Tensor sum = y.select(1, 0);
    for (int64_t t = 1; t < y.size(1); ++t) sum = sum * 0.5 + y.select(1, t);
    return sum;
  });
  EXPECT_TRUE(refuses(exporting(loop), {"length=99", "onnx_export_test.cpp:"}));
  const auto literal = trace([](const Tensor& y) {
    return y * torch::tensor(std::vector{1.F, y.size(1) == 53 ? 2.F : 3.F}).sum();
  });
  EXPECT_TRUE(
      refuses(exporting(literal), {"length=53", "onnx_export_test.cpp:", "other C++ values"}));
}

TEST(OnnxExport, NumbersFollowTheSizes) {
  const Forward forward = [](const Tensor& x) {
    const int64_t n = x.size(1);
    return F::pad(x * (1 / std::sqrt(n)) + n, F::PadFuncOptions({0, (8 - n % 8) % 8}))
        .slice(1, n / 3)
        .roll(n / 2, 1);
  };
  const OnnxFile file(trace(forward));
  for (int64_t n = 1; n <= 100; ++n) {
    const Tensor x = torch::randn({2, n});
    EXPECT_TRUE(close_to({forward(x)}, file({x}))) << n;
  }
}

TEST(OnnxExport, AScaleFactorMayBeAFraction) {
  for (const double factor : {0.8, 1.7}) {
    const Forward forward = [&](const Tensor& x) {
      return F::interpolate(x, F::InterpolateFuncOptions()
                                   .scale_factor(std::vector{factor, factor})
                                   .mode(torch::kBicubic)
                                   .align_corners(false)
                                   .recompute_scale_factor(false));
    };
    const OnnxFile file(trace(forward, bg::lazy_tensor({1, 2, bg::Dim("height", 4, 64), 9})));
    for (const int64_t height : {4, 5, 37, 64}) {
      const Tensor x = torch::randn({1, 2, height, 9});
      EXPECT_TRUE(close_to({forward(x)}, file({x}))) << factor << ' ' << height;
    }
  }
}

struct Remembering : nn::Module {
  Tensor forward(const Tensor& x, int64_t position) {
    keys.narrow(0, position, x.size(0)).copy_(x);
    total = total + x.sum();
    return keys.narrow(0, 0, position + x.size(0)).mean(0) * total;
  }
  Tensor keys = register_buffer("keys", torch::zeros({12, 3}));
  Tensor total = torch::zeros({});
};

TEST(OnnxExport, StateBecomesInputsAndOutputs) {
  const auto net = for_inference<Remembering>();
  const OnnxFile file(net.trace(bg::lazy_tensor({batch, 3}), bg::Dim("position", 0, 10)));
  EXPECT_THAT(file.inputs(),
              ElementsAre("input0[batch, 3]", "position[]", "keys[12, 3]", "state0[]"));
  EXPECT_THAT(file.outputs(), ElementsAre("output[3]", "keys.out[12, 3]", "state0.out[]"));
  std::vector<Tensor> last{Tensor(), net.model->keys.clone(), net.model->total.clone()};
  for (int64_t position = 0; position <= 10; position += 1 + position % 2) {
    const Tensor x = torch::randn({1 + position % 2, 3});
    last = file({x, torch::tensor(position), last[1], last[2]});
    const Tensor expected = net(x, position);
    EXPECT_TRUE(close_to({expected, net.model->keys, net.model->total}, last));
  }
}

struct Growing : nn::Module {
  Tensor forward(const Tensor& x) { return keys = torch::cat({keys, x}); }
  Tensor keys = torch::zeros({1});
};

struct Counting : nn::Module {
  Tensor forward(const Tensor& x) { return x * ++calls; }
  int64_t calls = 0;
};

TEST(OnnxExport, StateThatAFileCannotCarryIsRefused) {
  const Tensor x = torch::ones({2});
  EXPECT_TRUE(
      refuses(exporting(for_inference<Growing>().trace(x)), {"other sizes", "as an argument"}));
  const auto net = for_inference<Counting>();
  EXPECT_TRUE(
      refuses(exporting(net.trace(x)), {"changes a member of Counting", "Keep state in tensors"}));
  const auto advance = [](Counting&, const Tensor& y, int64_t& position) { return y * position++; };
  EXPECT_TRUE(refuses(exporting(net.trace_with(advance, x, int64_t{3})), {"changes argument 1"}));
  const auto add = [](Counting&, const Tensor& a, const Tensor& b) { return a + b; };
  EXPECT_TRUE(
      refuses(exporting(net.trace_with(add, x, x)), {"argument 0 and argument 1 were one tensor"}));
}

TEST(OnnxExport, TrainModeGuardsAndMissingWeightsAreRefused) {
  const Tensor x = torch::ones({2, 64});
  EXPECT_TRUE(refuses(exporting(bg::wrap(std::make_shared<Tied>()).trace(x)),
                      {"first was traced in train mode", "eval()"}));
  const auto guarded = trace([](const Tensor& y) { return y.sum().item<float>() > 0 ? y : -y; }, x);
  EXPECT_TRUE(refuses(exporting(guarded), {"values to C++ code", "Lambda (onnx_export_test.cpp:"}));
  const auto deferred = bg::defer([] { return std::make_shared<Tied>(); });
  deferred->eval();
  EXPECT_TRUE(refuses(exporting(bg::wrap(deferred).trace(x)), {"first.weight has no data yet"}));
  const torch::NoGradGuard no_grad;
  const auto net = for_inference<Tied>();
  const auto traced = net.trace(x);
  EXPECT_TRUE(refuses(exporting(bg::optimize_for_inference(traced)), {"is optimized"}));
  net.model->train();
  EXPECT_TRUE(refuses(exporting(traced), {"in train mode", "trace again"}));
}

Tensor shift_kernel(const Tensor& x, double amount) { return x + amount; }
Tensor twice_kernel(const Tensor& x) { return x.sin() * 2; }

TORCH_LIBRARY(onnx_test, library) {
  library.def("shift(Tensor x, float amount) -> Tensor");
  library.impl("shift", c10::kCPU, shift_kernel);
  library.def("twice", twice_kernel);
}

template <class... Args>
Tensor custom(const char* name, const Tensor& x, Args... args) {
  return c10::Dispatcher::singleton()
      .findSchemaOrThrow(name, "")
      .typed<Tensor(const Tensor&, Args...)>()
      .call(x, args...);
}

TEST(OnnxExport, AllUnsupportedOpsAreReportedTogether) {
  const auto traced = trace([](const Tensor& x) {
    const Tensor y = custom("onnx_test::shift", x.lgamma(), 0.5);
    return y.lgamma() + torch::poisson(x).view({-1}).digamma().sum();
  });
  EXPECT_TRUE(
      refuses(exporting(traced),
              {"\n  aten::lgamma has no rule: in Lambda (onnx_export_test.cpp:", "), Lambda (",
               "\n  onnx_test::shift has no rule", "\n  aten::poisson has no rule",
               "\n  aten::digamma has no rule", "OnnxOptions::rules"}));
}

TEST(OnnxExport, ACustomOpIsDecomposedOrFollowsTheUsersRule) {
  const Forward forward = [](const Tensor& x) {
    return custom("onnx_test::shift", custom("onnx_test::twice", x),
                  1.0 / static_cast<double>(x.size(1)));
  };
  const auto traced = trace(forward);
  const auto with = [](const bg::OnnxRule& rule) {
    return bg::OnnxOptions{.rules = {{"onnx_test::shift", rule}}};
  };
  const OnnxFile file(traced, with([](bg::OnnxCall& call) {
                        const auto same =
                            call.add("Mul", {call.value("x"), call.literal(torch::ones({1}))});
                        return call.add("Add", {same[0], call.value("amount")});
                      }));
  const Tensor x = torch::randn({2, 7});
  EXPECT_TRUE(close_to({forward(x)}, file({x})));

  const auto refuses_rule = [&](const bg::OnnxRule& rule, const std::string& cause) {
    return refuses(exporting(traced, with(rule)), {cause});
  };
  EXPECT_TRUE(refuses_rule(
      [](bg::OnnxCall& call) {
        return call.add("Elu", {call.value("x")}, {{"alpha", call.constant("amount")}});
      },
      "`amount` follows a named dimension"));
  EXPECT_TRUE(refuses_rule([](bg::OnnxCall& call) { return std::vector{call.value("y")}; },
                           "no argument `y`"));
  EXPECT_TRUE(
      refuses_rule([](bg::OnnxCall&) { return std::vector<bg::OnnxValue>(); }, "returns 0 values"));
  EXPECT_TRUE(
      refuses_rule([](bg::OnnxCall& call) { return call.add("Plus", {call.value("x")}); }, "Plus"));
  EXPECT_TRUE(refuses_rule([](bg::OnnxCall& call) { return call.add("IsNaN", {call.value("x")}); },
                           "ONNX rejects"));
}

TEST(OnnxExport, ARuleMayUseAnotherDomain) {
  const Forward forward = [](const Tensor& x) { return torch::gelu(x, "tanh"); };
  const auto rule = [](bg::OnnxCall& call) {
    return call.add("com.microsoft::FastGelu", {call.value("self")});
  };
  const Tensor x = torch::randn({2, 7});
  const OnnxFile file(trace(forward, x), {.rules = {{"aten::gelu", rule}}});
  EXPECT_THAT(file.nodes(), ElementsAre(HasSubstr("FastGelu")));
  EXPECT_TRUE(close_to({forward(x)}, file({x})));
}

struct Doubling : torch::autograd::Function<Doubling> {
  static Tensor forward(torch::autograd::AutogradContext* /*context*/, const Tensor& x) {
    return x * 2;
  }
  static std::vector<Tensor> backward(torch::autograd::AutogradContext* /*context*/,
                                      std::vector<Tensor> gradients) {
    return {gradients[0] * 2};
  }
};

TEST(OnnxExport, EdgeCasesEqualEager) {
  const Tensor x = torch::randn({1, 2, 4, 5}, torch::requires_grad());
  const Tensor blind = torch::arange(4).unsqueeze(1) > torch::arange(4);
  const auto resized = [](const Tensor& y, double factor) {
    return F::interpolate(y, F::InterpolateFuncOptions()
                                 .scale_factor(std::vector{factor, factor})
                                 .mode(torch::kNearest)
                                 .recompute_scale_factor(false));
  };
  const std::vector<Forward> forwards{
      [](const Tensor& y) { return y; },
      [](const Tensor& y) { return Doubling::apply(y) + 1; },
      [&](const Tensor& y) { return torch::scaled_dot_product_attention(y, y, y, blind); },
      [](const Tensor& y) { return (y.to(torch::kHalf) / 100 * 1e5).to(torch::kFloat).isinf(); },
      [](const Tensor& y) {
        return (y * 9).to(torch::kLong).div(-4, "trunc") +
               (y * 9).to(torch::kLong).floor_divide(-4);
      },
      [](const Tensor& y) { return y.remainder(-0.7) + y.atan2(y.flip(3)); },
      [](const Tensor& y) { return torch::avg_pool2d(y, {3}, {2}, {1}, true, true); },
      [](const Tensor& y) { return torch::avg_pool2d(y, {3}, {2}, {1}, true, false, 5); },
      [](const Tensor& y) {
        return std::get<1>(torch::max_pool2d_with_indices(y, {2}, {3}, {1}, {2}, true));
      },
      [](const Tensor& y) { return y.narrow(3, -2, 2) * y.diagonal(-1, 3, 2).sum(); },
      [&](const Tensor& y) { return resized(y, 3); },
      [&](const Tensor& y) { return resized(y, 0.7); },
      [&](const Tensor& y) { return resized(y, 1.3); },
      [&](const Tensor& y) { return resized(y, 2.5); }};
  EXPECT_TRUE(refuses(exporting(trace([&](const Tensor& y) { return resized(y, 2.15); }, x)),
                      {"give a size"}));
  for (size_t i = 0; i < forwards.size(); ++i)
    EXPECT_TRUE(close_to({forwards[i](x)}, OnnxFile(trace(forwards[i], x))({x}))) << i;
}

}  // namespace onnx_export_test
