// What a checkpoint keeps beside the weights and one optimizer.

#include <fcntl.h>
#include <sys/file.h>
#include <sys/resource.h>

#include <fstream>

#include "support/ranks.h"
#include "support/training.h"

namespace training_state_test {

namespace fs = std::filesystem;
namespace optim = torch::optim;
using support::Backend;
using support::refuses;
using support::same_bits;

nn::Sequential small_model() {
  torch::manual_seed(0);
  return nn::Sequential(nn::Linear(4, 8), nn::BatchNorm1d(8), nn::ReLU(), nn::Linear(8, 2));
}

Tensor square_loss(nn::SequentialImpl& model, const Tensor& x) {
  return model.forward(x).to(torch::kFloat).square().mean();
}

using Pipeline = bg::Pipeline<nn::SequentialImpl, decltype(&square_loss)>;

/// Its rate follows from a member of its own, which only its steps change.
struct Warmup : optim::LRScheduler {
  using LRScheduler::LRScheduler;
  std::vector<double> get_lrs() override { return {rate += 0.01}; }
  double rate = 0;
};

/// A run in bfloat16 with float32 master weights, a moving average and two optimizers.
struct Training {
  Training(const Backend& ranks, int stages, bool sharded)
      : net(bg::wrap(small_model())),
        pipeline(net.pipeline(&square_loss, {.micro_batches = 1,
                                             .backend = ranks,
                                             .replicas = ranks ? ranks->getSize() / stages : 1})) {
    net.origin().module->to(torch::kBFloat16);
    net["3"].config().stage_id(stages - 1);
    net.config().sharded(sharded);
    pipeline.prepare(torch::ones({8, 4}, torch::kBFloat16));
    std::vector<Tensor> matrices;
    std::vector<Tensor> vectors;
    for (const Tensor& parameter : pipeline.parameters()) {
      masters.push_back(parameter.detach().to(torch::kFloat).requires_grad_());
      average.push_back(parameter.detach().to(torch::kFloat));
      (parameter.dim() == 2 ? matrices : vectors).push_back(masters.back());
    }
    adam.emplace(matrices, 0.01);
    sgd.emplace(vectors, optim::SGDOptions(0.1).momentum(0.9));
    steps.emplace(*adam, 2, 0.5);
    plateau.emplace(*adam, optim::ReduceLROnPlateauScheduler::min, 0.9, 2);
    warmup.emplace(*sgd);
  }

  bg::TrainingState state() {
    return {.optimizers = {*adam, *sgd},
            .schedulers = {*steps, *plateau, *warmup},
            .copies = {{"master", masters}, {"average", average}}};
  }

  /// Returns the rates of each step, and then the master weights and the average.
  std::vector<Tensor> train(int count) {
    std::vector<Tensor> history;
    const std::vector<Tensor> parameters = pipeline.parameters();
    for (int step = 0; step < count; ++step) {
      net.origin().module->zero_grad();
      pipeline.step(torch::randn({8, 4}, torch::kBFloat16));
      for (size_t i = 0; i < masters.size(); ++i)
        masters[i].mutable_grad() = parameters[i].grad().to(torch::kFloat);
      adam->step();
      sgd->step();
      steps->step();
      plateau->step(1);
      warmup->step();
      for (size_t i = 0; i < masters.size(); ++i) {
        parameters[i].detach().copy_(masters[i].detach());
        average[i].lerp_(masters[i].detach(), 0.1);
      }
      history.push_back(torch::tensor(
          {adam->param_groups()[0].options().get_lr(), sgd->param_groups()[0].options().get_lr()}));
    }
    history.insert(history.end(), masters.begin(), masters.end());
    history.insert(history.end(), average.begin(), average.end());
    return history;
  }

  bg::Net<nn::SequentialImpl> net;
  Pipeline pipeline;
  std::vector<Tensor> masters, average;
  std::optional<optim::Adam> adam;
  std::optional<optim::SGD> sgd;
  std::optional<optim::StepLR> steps;
  std::optional<optim::ReduceLROnPlateauScheduler> plateau;
  std::optional<Warmup> warmup;
};

void expect_to_resume(const Backend& ranks, int stages, bool sharded, const fs::path& folder) {
  Training first(ranks, stages, sharded);
  first.train(3);
  first.pipeline.save(folder, first.state());
  const std::vector<Tensor> expected = first.train(5);
  Training second(ranks, stages, sharded);
  second.pipeline.load(folder, second.state());
  EXPECT_TRUE(same_bits(expected, second.train(5)));
}

TEST(TrainingState, EverythingResumesWithoutRanks) {
  const support::Scratch scratch;
  expect_to_resume(nullptr, 1, false, scratch / "one");
  expect_to_resume(nullptr, 2, false, scratch / "two");
}

TEST(TrainingState, EverythingResumesOnRanksAndUnderAnotherLayout) {
  support::on_ranks(2, [](const Backend& ranks) {
    const fs::path folder = support::shared_folder() / "run";
    expect_to_resume(ranks, 2, false, folder);
    expect_to_resume(ranks, 1, true, folder);
    Training sharded(ranks, 1, true);
    sharded.pipeline.load(folder, sharded.state());
    Training whole(nullptr, 1, false);
    whole.pipeline.load(folder, whole.state());
    for (size_t i = 0; i < whole.masters.size(); ++i) {
      EXPECT_TRUE(same_bits({sharded.masters[i], sharded.average[i]},
                            {support::rows_of(whole.masters[i], ranks->getRank(), 2),
                             support::rows_of(whole.average[i], ranks->getRank(), 2)}));
    }
  });
}

TEST(TrainingState, EachRankGetsItsOwnValues) {
  support::on_ranks(2, [](const Backend& ranks) {
    const nn::Sequential model = small_model();
    optim::SGD optimizer(model->parameters(), 0.1);
    const auto pipeline = bg::wrap(model).pipeline(square_loss, {.backend = ranks, .replicas = 2});
    const Tensor position = torch::tensor({ranks->getRank(), 7});
    pipeline.save(support::shared_folder(), optimizer, {{"position", position}, {"step", 3}});
    EXPECT_TRUE(same_bits(
        pipeline.load(support::shared_folder(), optimizer).at("position").toTensor(), position));
    EXPECT_THAT(bg::wrap(model).pipeline(square_loss).load(support::shared_folder(), optimizer),
                testing::ElementsAre(testing::Key("position@0"), testing::Key("position@1"),
                                     testing::Pair("step", c10::IValue(3))));
  });
}

TEST(TrainingState, CopiesAreAlikeOnceMadeAfterPrepareAndOtherwiseRefused) {
  support::on_ranks(2, [](const Backend& ranks) {
    torch::manual_seed(ranks->getRank());
    const auto pipeline = bg::wrap(nn::Sequential(nn::Linear(nn::LinearOptions(4, 2).bias(false))))
                              .pipeline(square_loss, {.backend = ranks, .replicas = 2});
    const auto copied = [&] {
      return bg::TrainingState{.copies = {{"master", {pipeline.parameters()[0].detach().clone()}}}};
    };
    const bg::TrainingState too_early = copied();
    pipeline.prepare(torch::ones({2, 4}));
    EXPECT_TRUE(
        refuses([&] { pipeline.save(support::shared_folder(), too_early); }, {"after prepare"}));
    pipeline.save(support::shared_folder(), copied());
  });
}

struct Lookahead : optim::Adam {
  using Adam::Adam;
  std::vector<Tensor> slow_weights;
};

/// Renames a tensor in a safetensors file, to a name of the same length.
void rename_in(const fs::path& file, const std::string& from, const std::string& to) {
  std::string bytes = c10::str(std::ifstream(file, std::ios::binary).rdbuf());
  bytes.replace(bytes.find(from), from.size(), to);
  std::ofstream(file, std::ios::binary) << bytes;
}

TEST(TrainingState, WhatCannotBeKeptOrRestoredIsRefused) {
  const support::Scratch scratch;
  const fs::path& folder = scratch.path();
  const nn::Sequential model = small_model();
  const auto pipeline = bg::wrap(model).pipeline(square_loss);
  optim::Adam adam(model->parameters());
  pipeline.step(torch::randn({8, 4}));
  adam.step();
  Lookahead own_class(model->parameters());
  EXPECT_TRUE(refuses([&] { pipeline.save(folder, own_class); }, {"Lookahead"}));
  EXPECT_TRUE(refuses([&] { pipeline.save(folder, {.copies = {{"average", {torch::ones(3)}}}}); },
                      {"average", "pipeline.parameters()"}));
  pipeline.save(folder, adam);

  optim::Adam amsgrad(model->parameters(), optim::AdamOptions().amsgrad(true));
  EXPECT_TRUE(refuses([&] { pipeline.load(folder, amsgrad); }, {"amsgrad"}));
  optim::StepLR scheduler(adam, 2);
  EXPECT_TRUE(
      refuses([&] { pipeline.save(folder, {.schedulers = {scheduler}}); }, {"optimizer too"}));
  EXPECT_TRUE(
      refuses([&] { pipeline.load(folder, {.optimizers = {adam}, .schedulers = {scheduler}}); },
              {"schedulers", "LRScheduler"}));
  rename_in(folder / "state-save1-rank0.safetensors", "optimizer/0.weight/step",
            "something/0.weight/step");
  EXPECT_TRUE(refuses([&] { pipeline.load(folder, adam); }, {"0.weight", "step"}));
}

TEST(TrainingState, TheSampleOfVersion2Opens) {
  const nn::Sequential model = small_model();
  const std::vector<Tensor> parameters = model->parameters();
  std::vector<Tensor> average;
  for (const Tensor& parameter : parameters) average.push_back(torch::zeros_like(parameter));
  optim::AdamW first({parameters[0], parameters[1]});
  optim::SGD rest(std::vector(parameters.begin() + 2, parameters.end()),
                  optim::SGDOptions(1).momentum(0.5));
  optim::StepLR scheduler(first, 4, 0.5);
  const bg::SavedValues values =
      bg::wrap(model)
          .pipeline(square_loss)
          .load(BLOCKGRAPH_RELEASED "/training_2", {.optimizers = {first, rest},
                                                    .schedulers = {scheduler},
                                                    .copies = {{"average", average}}});
  EXPECT_EQ(values, (bg::SavedValues{{"step", 7}, {"rank@0", 0}, {"rank@1", 1}}));
  for (size_t k = 0; k < parameters.size(); ++k) {
    const Tensor counted =
        (torch::arange(parameters[k].numel()) + k).to(torch::kFloat).view_as(parameters[k]);
    void* key = parameters[k].unsafeGetTensorImpl();
    const Tensor moment =
        k < 2 ? dynamic_cast<optim::AdamWParamState&>(*first.state().at(key)).exp_avg()
              : dynamic_cast<optim::SGDParamState&>(*rest.state().at(key)).momentum_buffer();
    EXPECT_TRUE(
        same_bits({parameters[k], moment, average[k]}, {counted, 2 * counted, 4 * counted}));
  }
  // It has taken seven steps, and so halves the rate at the second from here.
  for (const double rate : {0.25, 0.125}) {
    scheduler.step();
    EXPECT_EQ(first.param_groups()[0].options().get_lr(), rate);
  }
}

TEST(TrainingState, MoreShardsThanAProcessMayOpenStillLoad) {
  const support::Scratch scratch;
  const auto make = [](float value) {
    const auto model = std::make_shared<nn::ParameterListImpl>();
    for (int i = 0; i < 300; ++i) model->append(torch::full(4, value * static_cast<float>(i)));
    return model;
  };
  bg::save_weights(bg::wrap(make(1)), scratch / "model.safetensors", {.max_shard_bytes = 16});
  EXPECT_GT(std::distance(fs::directory_iterator(scratch.path()), {}), 300);
  rlimit usual{};
  getrlimit(RLIMIT_NOFILE, &usual);
  const rlimit low{256, usual.rlim_max};
  setrlimit(RLIMIT_NOFILE, &low);
  const auto model = make(0);
  EXPECT_NO_THROW(bg::load_weights(bg::wrap(model), scratch.path()));
  setrlimit(RLIMIT_NOFILE, &usual);
  EXPECT_TRUE(same_bits(model->parameters(), make(1)->parameters()));
}

// Another host's lock on a folder does not show here, as on NFS, but its lock on a file does.
TEST(TrainingState, ASaveLeavesAnotherHostsUnfinishedFilesAlone) {
  const support::Scratch scratch;
  const fs::path theirs = scratch / ".model.safetensors.partial-abcdef";
  fs::create_directory(theirs);
  const int lock = open((theirs / ".blockgraph.lock").c_str(), O_RDWR | O_CREAT, 0600);
  ASSERT_EQ(flock(lock, LOCK_EX), 0);
  bg::save_weights(bg::wrap(small_model()), scratch / "model.safetensors");
  EXPECT_TRUE(fs::exists(theirs));
  close(lock);
  bg::save_weights(bg::wrap(small_model()), scratch / "model.safetensors");
  EXPECT_FALSE(fs::exists(theirs));
}

}  // namespace training_state_test
