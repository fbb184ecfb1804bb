// Opens the files in tests/released, whose README says what they hold.

#include "support/checks.h"

namespace released_test {

std::filesystem::path sample(std::string_view name) {
  return std::filesystem::path(BLOCKGRAPH_RELEASED) / name;
}

nn::Sequential make_model() {
  return nn::Sequential(nn::Linear(4, 8), nn::BatchNorm1d(8), nn::ReLU(), nn::Linear(8, 2));
}

void expect_stored_values(const nn::Sequential& model) {
  std::vector<Tensor> tensors = model->parameters();
  for (const Tensor& buffer : model->buffers()) tensors.push_back(buffer);
  ASSERT_EQ(tensors.size(), 9);
  for (int64_t k = 0; const Tensor& tensor : tensors) {
    const Tensor expected = torch::arange(k, k + tensor.numel(), tensor.dtype());
    EXPECT_TRUE(support::same_bits(tensor, expected.view(tensor.sizes()))) << "tensor " << k;
    ++k;
  }
}

TEST(Released, WeightsLoadFromOneFileAndFromShards) {
  for (const char* name :
       {"single", "single/model.safetensors", "sharded", "sharded/model.safetensors.index.json"}) {
    for (const nn::Sequential& model : {make_model(), bg::defer(make_model)}) {
      bg::load_weights(bg::wrap(model), sample(name));
      expect_stored_values(model);
    }
  }
}

TEST(Released, EachStageLoadsItsOwnFile) {
  const nn::Sequential model = bg::defer(make_model);
  const auto net = bg::wrap(model);
  net["3"].config().stage_id(1);
  const auto traced = net.trace(bg::lazy_tensor({3, 4}));
  bg::load_weights(traced.stage(0), sample("stages/stage0.safetensors"));
  bg::load_weights(traced.stage(1), sample("stages/stage1.safetensors"));
  expect_stored_values(model);
}

TEST(Released, AProfileLoadsWithATimeForEveryNode) {
  const bg::Graph graph = bg::wrap(make_model()).trace(bg::lazy_tensor({3, 4})).graph();
  const bg::Profile profile = bg::Profile::load(graph, sample("profile.json"));
  for (const bg::Node& node : graph.nodes()) EXPECT_GT(profile.seconds(node.id()), 0);
}

}  // namespace released_test
