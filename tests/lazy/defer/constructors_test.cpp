#include "support/checks.h"

namespace constructors_test {

using support::same_bits;
using Model = std::shared_ptr<nn::Module>;

std::vector<Tensor> dense_state(const Model& model) {
  std::vector<Tensor> state = model->parameters();
  for (const Tensor& buffer : model->buffers()) state.push_back(buffer.to_dense());
  return state;
}

testing::AssertionResult defers_like_eager(const std::function<void(nn::Module&)>& fill) {
  const auto construct = [&] {
    torch::manual_seed(0);
    auto model = std::make_shared<nn::Module>();
    model->register_module("first", nn::Linear(3, 3));
    fill(*model);
    model->register_module("last", nn::Linear(3, 3));
    return model;
  };
  const Model model = bg::defer(construct);
  if (!bg::is_lazy(model->parameters().back()))
    return testing::AssertionFailure() << "it was not deferred";
  bg::materialize(bg::wrap(model));
  return same_bits(dense_state(model), dense_state(construct()));
}

TEST(DeferredConstructor, MayReadAndWriteASmallTensorThroughAPointer) {
  float rate = 0;
  bg::defer([&] {
    const Tensor rates = torch::linspace(0, 0.3, 4);
    return rate = rates.accessor<float, 1>()[2];
  });
  EXPECT_FLOAT_EQ(rate, 0.2F);
  EXPECT_TRUE(defers_like_eager([](nn::Module& model) {
    const Tensor order = torch::randperm(5);
    const Tensor table = (torch::arange(6).view({2, 3}) * 2).to(torch::kFloat);
    auto* values = table.data_ptr<float>();
    values[1] += static_cast<float>(order.const_data_ptr<int64_t>()[0]);
    table[1].mul_(3);
    values[0] = values[5] + values[1];
    model.register_buffer("table", table);
    model.register_buffer("later", table + torch::rand(3).data_ptr<float>()[1]);
  }));
}

TEST(DeferredConstructor, MayUseOpsWhoseResultsDependOnValues) {
  EXPECT_TRUE(defers_like_eager([](nn::Module& model) {
    const Tensor mask = torch::rand({200, 200}) > 0.5;
    model.register_buffer("places", mask.nonzero());
    model.register_buffer("graph", torch::eye(3).to_sparse() * 2);
  }));
}

TEST(DeferredConstructor, MayCallTorchLoad) {
  const support::Scratch scratch;
  torch::save(nn::Linear(3, 3), scratch / "layer.pt");
  torch::save(torch::arange(4), scratch / "table.pt");
  EXPECT_TRUE(defers_like_eager([&](nn::Module& model) {
    nn::Linear backbone = model.register_module("backbone", nn::Linear(3, 3));
    torch::load(backbone, scratch / "layer.pt");
    Tensor table;
    torch::load(table, scratch / "table.pt");
    model.register_buffer("table", table + 1);
  }));
}

TEST(DeferredModel, StaysDeferredWhenItIsConverted) {
  const auto construct = [] {
    torch::manual_seed(0);
    return nn::Sequential(nn::Linear(3, 4), nn::BatchNorm1d(4));
  };
  nn::Sequential eager = construct();
  nn::Sequential model = bg::defer(construct);
  for (const at::ScalarType dtype : {torch::kBFloat16, torch::kBFloat16, torch::kDouble}) {
    eager->to(dtype);
    model->to(dtype);
  }
  EXPECT_TRUE(std::ranges::all_of(model->parameters(), bg::is_lazy));
  const auto net = bg::wrap(model);
  const Tensor x = torch::randn({2, 3}, torch::kDouble);
  const auto traced = net.trace(x);
  bg::materialize(net);
  EXPECT_TRUE(same_bits(dense_state(model.ptr()), dense_state(eager.ptr())));
  EXPECT_TRUE(same_bits(support::frozen(traced)(x), eager->forward(x)));
}

}  // namespace constructors_test
