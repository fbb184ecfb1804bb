#include <thread>

#include "models/resnet.h"
#include "models/unet.h"
#include "support/inference.h"
#include "support/training.h"

namespace inference_test {

using support::near;
using support::refuses;
using support::unsettle;

template <class Model>
bg::Graph expect_like_eager(Model model, const Tensor& x) {
  unsettle(*model.ptr());
  const Tensor state = support::generator_state();
  const auto traced = bg::wrap(model).trace(bg::lazy_tensor(x.sizes(), x.options()));
  const auto fast = bg::optimize_for_inference(traced);
  EXPECT_TRUE(support::same_bits(state, support::generator_state()));
  const Tensor first = fast(x);
  const Tensor other = x.flip(-1);
  EXPECT_TRUE(near(fast(other), model->forward(other)));
  EXPECT_TRUE(near(first, model->forward(x)));
  EXPECT_FALSE(first.requires_grad());
  EXPECT_EQ(fast.summary().multiply_adds, traced.summary().multiply_adds);
  return fast.graph();
}

const models::ResNetConfig kResNet{.bottleneck = true, .depths = {2, 1, 1, 1}, .classes = 10};

TEST(Inference, TheExampleModelsStayNearEager) {
  const bg::Graph resnet = expect_like_eager(models::ResNet(kResNet), torch::randn({2, 3, 64, 64}));
  EXPECT_TRUE(bg::nodes_of(resnet, "aten::batch_norm").empty());
  EXPECT_FALSE(bg::nodes_in(resnet, "layer1.1.conv2").empty());
  const bg::Graph gpt =
      expect_like_eager(models::Gpt2(support::small_gpt(0.1)), support::tokens(2, 32));
  EXPECT_TRUE(bg::nodes_of(gpt, "aten::dropout").empty());
  expect_like_eager(models::UNet(models::UNetConfig{}), torch::randn({1, 3, 32, 32}));
}

struct Mixed : nn::Module {
  Tensor forward(const Tensor& x) {
    Tensor y = torch::leaky_relu(a(x), 0.2);
    const Tensor gate = y.mean({2, 3}, true).sigmoid();
    Tensor z = norm(depthwise(y * gate));
    z.select(1, 0).mul_(2);
    z += y;
    const Tensor both = b(z) + b(torch::hardtanh(b(y), -0.5, 0.5));
    return head(torch::silu(both).view({x.size(0), 8, -1}).transpose(1, 2)).tanh() + both.sum();
  }
  nn::Conv2d a =
      register_module("a", nn::Conv2d(nn::Conv2dOptions(1, 8, {3, 1}).stride(2).dilation({2, 1})));
  nn::Conv2d depthwise = register_module(
      "depthwise", nn::Conv2d(nn::Conv2dOptions(8, 8, 3).padding(1).groups(8).bias(false)));
  nn::BatchNorm2d norm =
      register_module("norm", nn::BatchNorm2d(nn::BatchNorm2dOptions(8).affine(false)));
  nn::Conv2d b = register_module("b", nn::Conv2d(8, 8, 1));
  nn::Linear head = register_module("head", nn::Linear(8, 64));
};

TEST(Inference, AwkwardPatternsStayNearEager) {
  expect_like_eager(nn::ModuleHolder<Mixed>(), torch::randn({2, 1, 64, 64}));
  expect_like_eager(
      nn::Conv2d(nn::Conv2dOptions(5, 1, 1).stride({1, 2}).padding(1).dilation({1, 3})),
      torch::randn({2, 5, 4, 1}));
}

struct Scaled : nn::Module {
  Tensor forward(const Tensor& x) { return conv(x) * scale + shift; }
  nn::Conv2d conv = register_module("conv", nn::Conv2d(4, 6, 3));
  Tensor scale = register_parameter("scale", torch::randn({6, 1, 1}));
  Tensor shift = register_parameter("shift", torch::randn({1, 6, 1, 1}));
};

TEST(Inference, NormsAndScalesFoldIntoTheLayerBefore) {
  const Tensor image = torch::randn({2, 4, 5, 5});
  for (const bg::Graph& graph :
       {expect_like_eager(
            nn::Sequential(nn::ConvTranspose2d(nn::ConvTranspose2dOptions(4, 6, 3).groups(2)),
                           nn::BatchNorm2d(6)),
            image),
        expect_like_eager(nn::Sequential(nn::Linear(4, 6), nn::BatchNorm1d(6)),
                          torch::randn({3, 4})),
        expect_like_eager(nn::ModuleHolder<Scaled>(), image)})
    EXPECT_EQ(graph.nodes().size(), 1) << graph;
  // This norm's channels are not the layer's.
  expect_like_eager(nn::Sequential(nn::Linear(4, 6), nn::BatchNorm1d(6)), torch::randn({3, 6, 4}));
}

struct Coder : nn::Module {
  void write(const Tensor& x) const { memory.copy_(fc->forward(x)); }
  void assign(const Tensor& x) { memory = fc(x); }
  Tensor read(const Tensor& x) const { return x + memory * 2; }
  Tensor forward(const Tensor& x) { return (mu = fc(x)).tanh(); }
  Tensor with_table(const Tensor& x) {
    if (!tables.contains(x.size(0))) tables[x.size(0)] = torch::arange(2.0) + 1;
    return fc(x) * tables[x.size(0)];
  }
  Tensor recur(const Tensor& x) { return memory = fc(x + memory); }
  mutable nn::Linear fc = register_module("fc", nn::Linear(2, 2));
  Tensor memory = register_buffer("memory", torch::zeros({1, 2})), mu;
  std::map<int64_t, Tensor> tables;
};

TEST(Inference, EntryPointsSeeEachOthersWritesAndRefuseAfterAnAssignment) {
  const torch::NoGradGuard no_grad;
  const Tensor x = torch::randn({1, 2});
  const auto model = std::make_shared<Coder>();
  const auto net = bg::wrap(model);
  const auto read = bg::optimize_for_inference(net.trace_with(&Coder::read, x));
  const auto write = bg::optimize_for_inference(net.trace_with(&Coder::write, x));
  for (const Tensor& input : {x, x * 3}) {
    write(input);
    EXPECT_TRUE(near(read(x), x + model->fc(input) * 2));
  }
  model->assign(x);
  EXPECT_TRUE(refuses([&] { read(x); }, {"a member of Coder", "in place"}));
}

TEST(Inference, AForwardThatChangesMembersIsRefusedAndTheRemediesWork) {
  const torch::NoGradGuard no_grad;
  const Tensor x = torch::randn({1, 2});
  for (const auto method : {&Coder::forward, &Coder::with_table, &Coder::recur}) {
    const auto model = support::seeded<Coder>();
    const auto eager = support::seeded<Coder>();
    const auto net = bg::wrap(model);
    const auto optimize = [&] { return bg::optimize_for_inference(net.trace_with(method, x)); };
    EXPECT_TRUE(refuses(optimize, {"optimize_for_inference", "ptimize the net"}));
    const auto fast = bg::optimize_for_inference(net);
    for (const Tensor& input : {x, x * 3})
      EXPECT_TRUE(near(fast.call_with(method, input), ((*eager).*method)(input)));
    if (method == &Coder::with_table) {
      EXPECT_TRUE(near(optimize()(x), eager->with_table(x)));
    }
  }
}

TEST(Inference, ItIsASnapshotThatChecksItsArguments) {
  nn::Sequential model(nn::Conv1d(2, 4, 3), nn::BatchNorm1d(4),
                       nn::LayerNorm(std::vector<int64_t>{6}), nn::Dropout(), nn::Linear(6, 2));
  model->to(torch::kDouble);
  const Tensor x = torch::randn({3, 2, 8}, torch::kDouble);
  model[3]->eval();
  EXPECT_TRUE(refuses([&] { bg::optimize_for_inference(bg::wrap(model).trace(x)); },
                      {"aten::batch_norm in 1", "eval()"}));
  model->eval();
  const auto fast = bg::optimize_for_inference(bg::wrap(model).trace(x));
  const Tensor expected = model->forward(x);
  for (const Tensor& parameter : model->parameters()) parameter.data().zero_();
  model->train();
  EXPECT_TRUE(near(fast(x.transpose(0, 2).contiguous().transpose(0, 2)), expected));
  EXPECT_TRUE(refuses([&] { fast(x[0]); }, {"argument 0 is float64[2, 8]"}));
  const c10::InferenceMode inference;
  EXPECT_TRUE(near(fast(x), expected));
}

struct Caching : nn::Module {
  Tensor forward(const Tensor& x) { return x * total.add_(x.sum()); }
  Tensor total = register_buffer("total", torch::zeros({}));
};

TEST(Inference, StateThatForwardWritesStaysTheModels) {
  const auto model = std::make_shared<Caching>();
  const auto fast = bg::optimize_for_inference(bg::wrap(model).trace(torch::ones(2)));
  fast(torch::ones(2));
  EXPECT_TRUE(support::same_bits(fast(torch::ones(2)), torch::full({2}, 4.0)));
  EXPECT_EQ(model->total.item<float>(), 4);
}

TEST(Inference, ReplacedOrOverlappingStateIsRefused) {
  const auto model = std::make_shared<Caching>();
  const auto fast = bg::optimize_for_inference(bg::wrap(model).trace(torch::ones(1)));
  EXPECT_TRUE(
      refuses([&] { fast(model->total.view({1})); }, {"writes to total", "argument 0", "clone"}));
  model->total = torch::zeros({});
  EXPECT_TRUE(refuses([&] { fast(torch::ones(1)); }, {"member of Caching", "another tensor"}));
}

auto optimized(const std::function<Tensor(Tensor)>& body, const Tensor& x) {
  return bg::optimize_for_inference(support::wrap_lambda(body).trace(x));
}

TEST(Inference, NaNGoesThroughEveryActivation) {
  const Tensor weight = torch::randn({32, 32, 3, 3}) / 17;
  const Tensor x = torch::randn({2, 32, 24, 24});
  x[0][0][5][5] = NAN;
  for (const auto& activate : std::vector<std::function<Tensor(const Tensor&)>>{
           [](auto& y) { return y.relu(); }, [](auto& y) { return torch::hardtanh(y, 0, 6); },
           [](auto& y) { return torch::leaky_relu(y, 0); },
           [](auto& y) { return torch::leaky_relu(y); },
           [](auto& y) { return torch::hardswish(y); }, [](auto& y) { return torch::gelu(y); }}) {
    const auto body = [&](Tensor y) {
      for (int i = 0; i < 3; ++i) y = activate(torch::conv2d(y, weight, {}, 1, 1));
      return y;
    };
    EXPECT_TRUE(support::same_bits(optimized(body, x)(x).isnan(), body(x).isnan()));
  }
}

TEST(Inference, ABiasMayBeASliceAndAViewMayBeReshapedInPlace) {
  const Tensor weight = torch::randn({32, 32, 3, 3}) / 17;
  const Tensor biases = torch::randn({32, 2});
  const Tensor x = torch::randn({2, 32, 24, 24});
  for (const auto& body : std::vector<std::function<Tensor(Tensor)>>{
           [&](Tensor y) {
             for (int i = 0; i < 3; ++i) y = torch::conv2d(y, weight, biases.select(1, 0), 1, 1);
             return y;
           },
           [](const Tensor& y) { return y - y.detach().transpose_(2, 3); }}) {
    const Tensor expected = body(x);
    EXPECT_TRUE(near(optimized(body, x)(x), expected));
    EXPECT_TRUE(x.is_contiguous());
  }
}

TEST(Inference, AnyDrawInTrainModeIsRefused) {
  const auto model =
      std::make_shared<support::Lambda>([](const Tensor& x) { return x * torch::rand_like(x); });
  const auto optimize = [&] {
    return bg::optimize_for_inference(bg::wrap(model).trace(torch::ones(2)));
  };
  EXPECT_TRUE(refuses(optimize, {"aten::rand_like", "train mode"}));
  model->eval();
  EXPECT_EQ(bg::nodes_of(optimize().graph(), "aten::rand_like").size(), 1);
}

TEST(Inference, ThreadsShareOneOptimizedTrace) {
  const auto body = [](Tensor x) {
    for (int i = 0; i < 6; ++i) x = torch::mm(x, x).softmax(1);
    return torch::cat({x, x}).sum(0);
  };
  const Tensor x = torch::randn({64, 64});
  const auto shared = bg::optimize_for_inference(support::wrap_lambda(body).trace(x));
  std::vector<std::jthread> threads;
  for (int t = 0; t < 3; ++t) {
    threads.emplace_back([&, input = x * (t + 1)] {
      for (int call = 0; call < 30; ++call) EXPECT_TRUE(near(shared(input), body(input)));
    });
  }
}

}  // namespace inference_test
