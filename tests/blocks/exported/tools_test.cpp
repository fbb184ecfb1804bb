// The rest of blockgraph, on a loaded program.

#include "blocks/exported/files.h"
#include "support/inference.h"
#include "support/ranks.h"

namespace {

using namespace support;
using namespace support::exported;
using testing::HasSubstr;

Tensor mean_square(bg::ExportedModule& model, const Tensor& x) {
  return model.forward(x)[0].square().mean();
}

void expect_near_gradients(const nn::Module& actual, const nn::Module& wanted) {
  for (const auto& item : wanted.named_parameters())
    EXPECT_TRUE(near(actual.named_parameters()[item.key()].grad(), item.value().grad()))
        << item.key();
}

std::shared_ptr<bg::ExportedModule> deferred(const std::string& name) {
  return bg::defer([&] { return load(name); });
}

TEST(ExportedTools, CheckpointingGivesTheSameBitsAndRecomputes) {
  const auto plain = load("conv_train"), model = load("conv_train");
  const Tensor x = model->sample_inputs()[0];
  const auto net = bg::wrap(model);
  const int64_t before = net.trace(x).summary().peak_training_bytes;
  net["layers.0"].config().activation_checkpointing(true);
  EXPECT_LT(net.trace(x).summary().peak_training_bytes, before);
  EXPECT_TRUE(same_bits(train(*plain, [&] { return plain->forward(x)[0]; }),
                        train(*model, [&] { return net(x)[0]; })));
}

TEST(ExportedTools, EveryBlockTakesHooks) {
  const auto model = load("conv_eval");
  const auto net = bg::wrap(model);
  const Tensor x = model->sample_inputs()[0];
  std::map<std::string, Tensor> outputs;
  for (const bg::Block& block : net.modules()) {
    block.register_forward_hook([&](const bg::HookCall& call, const Tensor& output) {
      outputs[call.block().path()] = output.clone();
      return output;
    });
  }
  EXPECT_TRUE(same_bits(net(x), model->forward(x)));
  EXPECT_EQ(outputs.size(), net.modules().size());
  const auto weights = model->named_parameters();
  EXPECT_TRUE(
      same_bits(outputs["stem"], torch::conv2d(x, weights["stem.weight"], weights["stem.bias"])));

  const auto other = bg::wrap(model);
  other["layers"].register_forward_hook(
      [](const bg::HookCall&, const Tensor& output) { return output * 0; });
  EXPECT_TRUE(same_bits(other(x)[0][0], weights["head.bias"]));
  EXPECT_TRUE(same_bits(frozen(other.trace(x))(x)[0], weights["head.bias"]));
}

TEST(ExportedTools, ALiveCallRunsEachOpInItsBlock) {
  const auto net = bg::wrap(load("conv_eval"));
  std::vector<std::string> callers;
  net["layers.1.conv.weight"].set_lazy_origin_builder([&](const Tensor& weight) {
    for (auto scope = bg::current_scope()->previous(); scope; scope = scope->previous())
      callers.push_back(scope->path());
    return weight;
  });
  net(torch::ones({2, 3, 6, 6}));
  EXPECT_THAT(callers, testing::IsSupersetOf({"layers.1.conv", "layers.1", "layers", ""}));
}

TEST(ExportedTools, DrawsWithPythonsClassesAndLines) {
  const auto model = load("language");
  std::ostringstream dot;
  bg::write_dot(bg::wrap(model).trace(model->lazy_inputs()).graph(), dot, {.depth = 4});
  EXPECT_THAT(dot.str(), HasSubstr("LayerNorm"));
  EXPECT_THAT(dot.str(), HasSubstr(line_with("y = F.scaled_dot")));
  EXPECT_THAT(dot.str(), HasSubstr("ids_0×ids_1×8"));
}

TEST(ExportedTools, TheFilesRangesBecomeNamedDimensions) {
  const auto notes = [](const std::string& name, const bg::DimValues& largest) {
    const auto model = load(name);
    return c10::str(bg::wrap(model).trace(model->lazy_inputs(largest)).summary());
  };
  EXPECT_THAT(notes("language", {}), HasSubstr("ids_1 from 1 to 12"));
  EXPECT_THAT(notes("language", {{"ids_1", 7}}), HasSubstr("ids_1 from 1 to 7"));
  EXPECT_THAT(notes("even", {}), HasSubstr("x_0 from 4 to 64 in steps of 4"));
  EXPECT_TRUE(refuses([&] { notes("language", {{"batch", 2}}); }, {"batch", "ids_0, ids_1"}));
}

TEST(ExportedTools, ServesAtAnySize) {
  for (const char* name : {"conv_eval", "language"}) {
    const auto model = load(name);
    const auto fast = bg::optimize_for_inference(bg::wrap(model));
    const torch::NoGradGuard no_grad;
    for (const int call : {0, 1}) {
      const Tensors x = Expected(name).inputs(call);
      EXPECT_TRUE(near(fast(x)[0], model->forward(x)[0]));
      EXPECT_TRUE(
          near(bg::optimize_for_inference(bg::wrap(model).trace(x))(x)[0], model->forward(x)[0]));
    }
  }
}

TEST(ExportedTools, TrainsInStages) {
  const auto plain = load("language"), model = load("language");
  const Tensor ids = torch::arange(20).remainder(16).view({4, 5});
  mean_square(*plain, ids).backward();
  const auto net = bg::wrap(model);
  net["layers.1"].config().stage_id(1);
  net.pipeline(mean_square, {.micro_batches = 2}).step(ids);
  expect_near_gradients(*model, *plain);
}

TEST(ExportedTools, TrainsOnShardedReplicas) {
  const auto replica = [](const Backend& backend) {
    const auto plain = load("language"), model = deferred("language");
    const Tensor ids = torch::arange(20).remainder(16).view({4, 5});
    const auto net = bg::wrap(model);
    net.config().sharded(true);
    auto pipeline = net.pipeline(mean_square, {.backend = backend, .replicas = 2});
    const Tensor share = ids.chunk(2)[backend->getRank()];
    pipeline.prepare(share);
    bg::materialize(net);
    torch::optim::SGD own(pipeline.parameters(), 0.1);
    pipeline.step(share);
    own.step();
    mean_square(*plain, ids).backward();
    torch::optim::SGD(plain->parameters(), 0.1).step();
    const auto whole = pipeline.gather();
    const std::string path = "layers.0.qkv.weight";
    EXPECT_TRUE(near(model->named_parameters()[path], plain->named_parameters()[path]));
  };
  in_turn({{2, replica}});
}

TEST(ExportedTools, LoadsTheWeightsOfOneStageAlone) {
  const auto model = deferred("language");
  const auto net = bg::wrap(model);
  net["layers.1"].config().stage_id(1);
  const Tensors ids = model->sample_inputs();
  const auto traced = net.trace(ids);
  bg::load_weights(traced.stage(1), file("language.pt2"));
  EXPECT_TRUE(bg::is_lazy(net["layers.0.qkv.weight"].origin().tensor));
  EXPECT_FALSE(bg::is_lazy(net["layers.1.qkv.weight"].origin().tensor));
  bg::materialize(traced.stage(0));
  EXPECT_TRUE(same_bits(net(ids), load("language")->forward(ids)));
}

TEST(ExportedTools, ADeferredModelConvertsAndNoticesAnotherFile) {
  const Scratch scratch;
  std::filesystem::copy_file(file("conv_eval.pt2"), scratch / "model.pt2");
  const auto open = [&] {
    return bg::defer([&] { return bg::load_exported(scratch / "model.pt2"); });
  };
  const auto converted = open(), stale = open();
  converted->to(torch::kDouble);
  bg::materialize(bg::wrap(converted));
  EXPECT_TRUE(
      same_bits(converted->parameters()[0], load("conv_eval")->parameters()[0].to(torch::kDouble)));
  std::filesystem::copy_file(file("conv_train.pt2"), scratch / "other.pt2");
  std::filesystem::rename(scratch / "other.pt2", scratch / "model.pt2");
  EXPECT_TRUE(refuses([&] { bg::materialize(bg::wrap(stale)); }, {"model.pt2", "replaced"}));
}

TEST(ExportedTools, SavesPythonsStateDict) {
  const auto trained = load("language"), fresh = load("language");
  const Tensors ids = trained->sample_inputs();
  train(*trained, [&] { return trained->forward(ids)[0].mean(); }, 1);
  const Scratch scratch;
  bg::save_weights(bg::wrap(trained), scratch / "model.safetensors");
  const std::string saved = bytes_of(scratch / "model.safetensors");
  EXPECT_THAT(saved, HasSubstr("\"layers.1.qkv.weight\""));
  EXPECT_THAT(saved, testing::Not(HasSubstr("positions")));
  EXPECT_FALSE(same_bits(fresh->forward(ids), trained->forward(ids)));
  bg::load_weights(bg::wrap(fresh), scratch / "model.safetensors");
  EXPECT_TRUE(same_bits(fresh->forward(ids), trained->forward(ids)));
}

}  // namespace
