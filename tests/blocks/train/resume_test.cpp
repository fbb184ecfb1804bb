#include <fstream>
#include <thread>

#include "support/ranks.h"
#include "support/training.h"

namespace resume_test {

namespace fs = std::filesystem;
namespace optim = torch::optim;
using support::Backend;
using support::close;
using support::refuses;
using support::same_bits;
using support::shared_folder;
using Gpt = models::Gpt2Impl;

/// A deferred GPT under one layout. It draws its batches from the default generator.
struct Training {
  explicit Training(int stages, const Backend& ranks = nullptr, bool sharded = false,
                    double dropout = 0)
      : replicas(ranks ? ranks->getSize() / stages : 1),
        replica(ranks ? ranks->getRank() / stages : 0),
        net(bg::wrap(bg::defer([&] { return support::seeded<Gpt>(support::small_gpt(dropout)); }))),
        pipeline(net.pipeline(&support::summed_loss,
                              {.micro_batches = 2, .backend = ranks, .replicas = replicas})) {
    support::split_evenly(net, stages);
    net.config().sharded(sharded);
    const Tensor x = bg::lazy_tensor({2, 8}, torch::kLong);
    pipeline.prepare(x, x.variable_data());
    optimizer.emplace(pipeline.parameters(), optim::AdamWOptions(1e-2).eps(1e-4));
  }

  Training& start() {
    bg::materialize(pipeline.part());
    torch::manual_seed(1);
    return *this;
  }

  /// The learning rate falls, as under a scheduler.
  std::vector<Tensor> train(int steps) {
    std::vector<Tensor> losses;
    for (int step = 0; step < steps; ++step) {
      const Tensor x = support::tokens(6);
      optimizer->zero_grad();
      losses.push_back(pipeline.step(x.tensor_split(replicas)[replica],
                                     support::padded(x).tensor_split(replicas)[replica]));
      optimizer->step();
      optimizer->param_groups()[0].options().set_lr(
          0.7 * optimizer->param_groups()[0].options().get_lr());
    }
    return losses;
  }

  int replicas, replica;
  bg::Net<Gpt> net;
  bg::Pipeline<Gpt, decltype(&support::summed_loss)> pipeline;
  std::optional<optim::AdamW> optimizer;
};

/// Makes two more steps of the run in the shared folder, and compares them with an uninterrupted
/// run.
support::Job go_on(int stages, int replicas, bool sharded) {
  return {stages * replicas, [=](const Backend& ranks) {
            const std::vector<Tensor> expected = Training(1).start().train(12);
            Training training(stages, ranks, sharded);
            const fs::path folder = shared_folder() / "run";
            const int64_t done =
                bg::has_checkpoint(folder)
                    ? training.pipeline.load(folder, *training.optimizer).at("step").toInt()
                    : 0;
            if (done == 0) training.start();
            EXPECT_TRUE(close(training.train(2), {expected[done], expected[done + 1]})) << done;
            training.pipeline.save(folder, *training.optimizer, {{"step", done + 2}});
            EXPECT_EQ(std::distance(fs::directory_iterator(folder), {}), 1 + 2 * ranks->getSize());
            // The others must not remove these files before all have counted them.
            ranks->barrier()->wait();
          }};
}

TEST(Resume, ARunGoesOnUnderAnyStagesReplicasAndSharding) {
  support::in_turn({go_on(2, 1, false), go_on(3, 1, false), go_on(2, 2, true), go_on(1, 3, true),
                    go_on(1, 2, false), go_on(1, 1, false)});
}

TEST(Resume, UnderTheSameLayoutEvenDropoutRepeatsExactly) {
  support::on_ranks(2, [](const Backend& ranks) {
    Training first(1, ranks, true, 0.3);
    first.start();
    torch::manual_seed(ranks->getRank());
    first.train(2);
    first.pipeline.save(shared_folder(), *first.optimizer);
    const std::vector<Tensor> expected = first.train(2);
    first.pipeline.load(shared_folder(), *first.optimizer);
    EXPECT_TRUE(same_bits(expected, first.train(2)));
    Training second(1, ranks, true, 0.3);
    second.pipeline.load(shared_folder(), *second.optimizer);
    EXPECT_TRUE(same_bits(expected, second.train(2)));

    const auto whole = support::seeded<Gpt>(support::small_gpt());
    bg::load_weights(bg::wrap(whole), shared_folder());
    second.pipeline.load(shared_folder(), *second.optimizer);
    second.optimizer->zero_grad();
    EXPECT_TRUE(support::holds_part_of(*whole, second.pipeline, ranks->getRank(), 2));
  });
}

/// Checks what the job before has left, and saves until the victim is killed. Save n has n
/// everywhere.
support::Job save_until_killed(int number) {
  const int victim = number % 2;
  return {2,
          [=](const Backend& ranks) {
            Training training(number % 3 == 0 ? 2 : 1, ranks, /*sharded=*/true);
            const auto everything = [&] {
              std::vector<Tensor> tensors = training.pipeline.parameters();
              for (const auto& [key, state] : training.optimizer->state())
                tensors.push_back(dynamic_cast<optim::AdamWParamState&>(*state).exp_avg());
              return tensors;
            };
            int64_t saves = 0;
            if (number == 0) {
              training.start().train(1);
            } else {
              saves =
                  training.pipeline.load(shared_folder(), *training.optimizer).at("saves").toInt();
              EXPECT_GE(saves, number);
              for (const Tensor& tensor : everything())
                EXPECT_TRUE(tensor.eq(saves).all().item<bool>());
            }
            const auto save = [&] {
              ++saves;
              for (const Tensor& tensor : everything()) tensor.detach().fill_(saves);
              training.pipeline.save(shared_folder(), *training.optimizer, {{"saves", saves}});
            };
            const auto start = std::chrono::steady_clock::now();
            save();
            const auto delay = (std::chrono::steady_clock::now() - start) * (number + 1) / 7;
            if (ranks->getRank() == victim && !testing::Test::HasFailure()) {
              std::thread([delay] {
                std::this_thread::sleep_for(delay);
                raise(SIGKILL);
              }).detach();
            }
            EXPECT_TRUE(refuses(
                [&] {
                  while (saves < 10'000 && !testing::Test::HasFailure()) save();
                },
                {"lost"}));
          },
          victim};
}

TEST(Resume, AKillAtAnyMomentOfASaveLeavesOneCheckpointWhole) {
  std::vector<support::Job> jobs;
  for (int number = 0; number < 8; ++number) jobs.push_back(save_until_killed(number));
  support::in_turn(jobs);
}

nn::Sequential small_model() {
  torch::manual_seed(0);
  return nn::Sequential(nn::Linear(4, 8), nn::BatchNorm1d(8), nn::ReLU(), nn::Linear(8, 2));
}

constexpr auto kSquare = [](nn::SequentialImpl& model, const Tensor& x) {
  return model.forward(x).square().mean();
};

template <class Optimizer, class Options>
void expect_to_resume(const Options& options) {
  const support::Scratch scratch;
  std::vector<Tensor> expected;
  for (const bool resumes : {false, true}) {
    const nn::Sequential model = small_model();
    const auto pipeline = bg::wrap(model).pipeline(kSquare, {.micro_batches = 2});
    std::vector<Tensor> parameters = model->parameters();
    // The state goes by path, and not by the order in the optimizer.
    if (resumes) std::ranges::reverse(parameters);
    Optimizer optimizer(parameters, options);
    if (resumes) pipeline.load(scratch.path(), optimizer);
    for (int step = resumes ? 2 : 0; step < 4; ++step) {
      if (step == 2 && !resumes) pipeline.save(scratch.path(), optimizer);
      optimizer.zero_grad();
      pipeline.step(torch::randn({8, 4}));
      optimizer.step();
    }
    if (!resumes) expected = support::state_of(*model.ptr());
    EXPECT_TRUE(same_bits(expected, support::state_of(*model.ptr()))) << typeid(Optimizer).name();
  }
}

TEST(Resume, EachOfLibtorchsOptimizersGoesOnWithTheSameBits) {
  expect_to_resume<optim::SGD>(optim::SGDOptions(0.1));
  expect_to_resume<optim::SGD>(optim::SGDOptions(0.1).momentum(0.9));
  expect_to_resume<optim::Adam>(optim::AdamOptions().amsgrad(true));
  expect_to_resume<optim::RMSprop>(optim::RMSpropOptions().momentum(0.5).centered(true));
  expect_to_resume<optim::Adagrad>(optim::AdagradOptions().lr_decay(0.1));
}

TEST(Resume, ValuesComeBackWithTheirTypes) {
  const support::Scratch scratch;
  const nn::Sequential model = small_model();
  const auto pipeline = bg::wrap(model).pipeline(kSquare);
  optim::Adam optimizer(model->parameters());
  const bg::SavedValues values{{"step", int64_t{1} << 60},
                               {"best/loss", 0.1},
                               {"warm", true},
                               {"name \"é\"", "a\n\"b\""},
                               {"", ""}};
  bg::SavedValues with_tensor = values;
  with_tensor["order"] = torch::randperm(5);
  pipeline.save(scratch / "new/folder/", optimizer, with_tensor);
  bg::SavedValues loaded = pipeline.load(scratch / "new/folder", optimizer);
  EXPECT_TRUE(
      same_bits(loaded.extract("order").mapped().toTensor(), with_tensor["order"].toTensor()));
  EXPECT_EQ(loaded, values);
}

TEST(Resume, WhatDoesNotFitIsRefusedWithNothingChanged) {
  const support::Scratch scratch;
  const fs::path folder = scratch / "run";
  const nn::Sequential model = small_model();
  const auto net = bg::wrap(model);
  const auto pipeline = net.pipeline(kSquare);
  optim::Adam optimizer(model->parameters());
  EXPECT_FALSE(bg::has_checkpoint(folder));
  EXPECT_TRUE(refuses([&] { pipeline.load(folder, optimizer); }, {"holds no checkpoint"}));
  pipeline.save(folder, optimizer);
  pipeline.step(torch::randn({8, 4}));
  optimizer.step();
  const std::vector<Tensor> before = support::state_of(*model.ptr());

  EXPECT_TRUE(
      refuses([&] { pipeline.save(folder, optimizer, {{"list", std::vector<int64_t>{1}}}); },
              {"\"list\"", "can be saved"}));
  optim::SGD other(model->parameters(), 0.1);
  EXPECT_TRUE(refuses([&] { pipeline.load(folder, other); }, {"Adam", "SGD"}));
  optim::Adam fewer(model->ptr(0)->parameters());
  EXPECT_TRUE(refuses([&] { pipeline.load(folder, fewer); }, {"the optimizer lacks 1."}));
  bg::save_weights(net, scratch / "model.safetensors");
  EXPECT_TRUE(
      refuses([&] { pipeline.save(scratch.path(), optimizer); }, {"no training checkpoint"}));
  fs::resize_file(folder / "state-save1-rank0.safetensors", 100);
  EXPECT_TRUE(refuses([&] { pipeline.load(folder, optimizer); }, {"state-save1-rank0"}));
  std::ofstream(folder / "model.safetensors.index.json")
      << R"({"weight_map": {}, "blockgraph": {"version": 3}})";
  EXPECT_TRUE(refuses([&] { pipeline.load(folder, optimizer); }, {"version 3"}));
  EXPECT_TRUE(same_bits(before, support::state_of(*model.ptr())));
  EXPECT_EQ(optimizer.state().size(), 6);
}

TEST(Resume, TheSampleOfVersion1Opens) {
  const nn::Sequential model = small_model();
  optim::AdamW optimizer(model->parameters());
  const bg::SavedValues values =
      bg::wrap(model).pipeline(kSquare).load(BLOCKGRAPH_RELEASED "/training", optimizer);
  EXPECT_EQ(values,
            (bg::SavedValues{{"step", 7}, {"best", 0.5}, {"warm", true}, {"name", "sample"}}));
  EXPECT_EQ(optimizer.param_groups()[0].options().get_lr(), 0.25);
  for (int64_t k = 0; const Tensor& parameter : model->parameters()) {
    const Tensor counted =
        (torch::arange(parameter.numel()) + k++).to(torch::kFloat).view_as(parameter);
    const auto& state = dynamic_cast<optim::AdamWParamState&>(
        *optimizer.state().at(parameter.unsafeGetTensorImpl()));
    EXPECT_TRUE(same_bits({parameter, state.exp_avg(), state.exp_avg_sq()},
                          {counted, 2 * counted, 3 * counted}));
    EXPECT_EQ(state.step(), 7);
  }
  const Tensor drawn = torch::rand(3);
  torch::manual_seed(5);
  EXPECT_TRUE(same_bits(drawn, torch::rand(3)));
}

}  // namespace resume_test
