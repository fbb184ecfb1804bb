#include <torch/library.h>

#include "device/cards.h"
#include "device/fake_nccl.h"
#include "support/logs.h"
#include "support/ranks.h"

namespace device_pipeline_test {

using namespace cards;
using support::Backend;
using support::close;
using support::kForward;
using support::next_token_loss;
using support::refuses;
using support::same_bits;
using Devices = std::vector<at::Device>;

/// Two stages, with `first` at the end of stage 0 and `second` at the start of stage 1.
struct Two : nn::Module {
  using Body = std::function<Tensor(Tensor)>;
  explicit Two(Body in_first, Body in_second = std::identity())
      : first(register_module("first", std::make_shared<support::Lambda>(std::move(in_first)))),
        second(register_module("second", std::make_shared<support::Lambda>(std::move(in_second)))) {
  }
  Tensor forward(const Tensor& x) const {
    const Tensor early = first->forward(x * a);
    const bg::ScopeGuard late("late", bg::BlockConfig().stage_id(1));
    return (second->forward(early) * b).mean();
  }
  Tensor a = register_parameter("a", torch::ones(2));
  Tensor b = register_parameter("b", torch::ones(2));
  std::shared_ptr<support::Lambda> first, second;
};

float loss_on(const Devices& devices, const std::shared_ptr<Two>& model, int steps = 1) {
  const auto pipeline = bg::wrap(model).pipeline(
      kForward, {.micro_batches = 2, .split_dims = {0}, .devices = devices});
  Tensor loss;
  for (int step = 0; step < steps; ++step) loss = pipeline.step(torch::ones({4, 2}));
  return loss.item<float>();
}

Tensor by_device(const Tensor& x) { return x.is_cpu() ? x * 2 : x * 3; }

TEST(DevicePipeline, ForwardTakesTheBranchOfTheDeviceThatRunsIt) {
  EXPECT_EQ(loss_on({card0, card1}, std::make_shared<Two>(by_device, by_device)), 9);
  EXPECT_EQ(loss_on({at::kCPU, card1}, std::make_shared<Two>(std::identity(), by_device)), 3);
  EXPECT_EQ(loss_on({at::kCPU, card1}, std::make_shared<Two>(by_device)), 2);
  EXPECT_EQ(loss_on({card1, at::kCPU}, std::make_shared<Two>(by_device)), 3);
  EXPECT_TRUE(
      refuses([] { loss_on({at::kCPU, card1}, std::make_shared<Two>(by_device, by_device)); },
              {"first (device_pipeline_test.cpp:", "one kind of device"}));
}

TEST(DevicePipeline, AParameterShowsItsDeviceBeforeItHasMoved) {
  std::shared_ptr<Two> model;
  model = std::make_shared<Two>([&](const Tensor& x) { return x * (model->a.is_cpu() ? 2 : 3); });
  EXPECT_EQ(loss_on({card1, card0}, model), 3);
  EXPECT_EQ(model->a.device(), card1);
  EXPECT_EQ(model->b.device(), card0);
}

TEST(DevicePipeline, TensorsThatForwardMakesOnTheCpuFollowTheStage) {
  const auto body = [](const Tensor& x) {
    const Tensor mask = torch::zeros({x.size(0), x.size(0)});
    const Tensor made = torch::ones(2);
    const Tensor moved = made.to(x.device()).mul_(3);
    const Tensor heads = x.unsqueeze(0);
    return torch::scaled_dot_product_attention(heads, heads, heads, mask).squeeze(0) *
           torch::tensor({1.F, 3.F}) * made * moved;
  };
  EXPECT_EQ(loss_on({card0, card1}, std::make_shared<Two>(body, body)), 45);
}

TEST(DevicePipeline, ACustomOpMayHaveOnlyAKernelForTheCard) {
  torch::Library library(torch::Library::DEF, "on_card", std::nullopt, __FILE__, __LINE__);
  library.def("shift(Tensor x) -> Tensor");
  library.impl("shift", c10::DispatchKey::PrivateUse1, [](const Tensor& x) { return x + 4; });
  const auto shifted = [](const Tensor& x) {
    const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("on_card::shift", "");
    return x * op.typed<Tensor(const Tensor&)>().call(x.detach());
  };
  EXPECT_EQ(loss_on({card0, card1}, std::make_shared<Two>(shifted)), 5);
  EXPECT_EQ(loss_on({at::kCPU, card1}, std::make_shared<Two>(std::identity(), shifted)), 5);
}

TEST(DevicePipeline, ForwardMayReadABufferThatHasMoved) {
  const Tensor buffer = torch::full({1}, 16.F);
  const auto body = [&](const Tensor& x) { return x * buffer * buffer.sqrt().item<float>(); };
  const auto model = std::make_shared<Two>(std::identity(), body);
  model->register_buffer("buffer", buffer);
  EXPECT_EQ(loss_on({card0, card1}, model, /*steps=*/2), 64);
  EXPECT_EQ(buffer.device(), card1);
}

TEST(DevicePipeline, StagesRunOnTheCallersCardAndStreams) {
  const c10::StreamGuard stream(fake::stream(card1, 7));
  const auto body = [](const Tensor& x) { return x + torch::ones(2, fake::kCard); };
  const auto model = std::make_shared<Two>(body, body);
  model->to(card1);
  fake::take_streams_used();
  const Tensor x = torch::ones({4, 2}, card1) * 2;
  EXPECT_EQ(
      bg::wrap(model).pipeline(kForward, {.micro_batches = 2, .workers = 2}).step(x).item<float>(),
      4);
  EXPECT_EQ(model->a.grad().sum().item<float>(), 2);
  EXPECT_THAT(fake::take_streams_used(), testing::ElementsAre(std::pair(1, 7)));
}

struct Noisy : torch::autograd::Function<Noisy> {
  static Tensor forward(torch::autograd::AutogradContext* /*context*/, const Tensor& x) {
    return x * 1;
  }
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* /*context*/,
                                                 torch::autograd::variable_list given) {
    return {given[0] * torch::rand_like(given[0])};
  }
};

TEST(DevicePipeline, ADrawInBackwardComesFromTheStagesStream) {
  const auto gradient = [](uint64_t seed_of_cards) {
    const auto noisy = [](const Tensor& x) { return Noisy::apply(x); };
    const auto model = std::make_shared<Two>(noisy, noisy);
    fake::seed(seed_of_cards);
    at::detail::getDefaultCPUGenerator().unsafeGetGeneratorImpl()->set_current_seed(0);
    loss_on({card0, card0}, model);
    return model->a.grad().cpu();
  };
  EXPECT_TRUE(same_bits(gradient(1), gradient(2)));
}

/// The loss and the gradients of this process's parameters, after two steps.
std::vector<Tensor> two_steps(const std::shared_ptr<Gpt>& model, bg::PipelineOptions options,
                              at::Device inputs_on = at::kCPU, bool checkpointed = false) {
  const auto net = bg::wrap(model);
  support::split_evenly(net, 2);
  net["h"].config().activation_checkpointing(checkpointed);
  const auto pipeline = net.pipeline(next_token_loss, std::move(options));
  fake::seed(5);
  const Tensor x = support::tokens(8).to(inputs_on);
  pipeline.step(x, x);
  std::vector<Tensor> outcome{pipeline.step(x, x).cpu()};
  for (const Tensor& parameter : model->parameters())
    outcome.push_back(parameter.grad().defined() ? parameter.grad().cpu() : Tensor());
  return outcome;
}

TEST(DevicePipeline, ThreadsOnCardsMatchTheCpu) {
  const auto expected = two_steps(gpt_on(at::kCPU), {});
  const c10::StreamGuard stream(fake::stream(card1, 2));
  for (const Devices& devices :
       {Devices{card0, card1}, Devices{at::kCPU, card1}, Devices{card0, at::kCPU}})
    EXPECT_TRUE(close(expected, two_steps(gpt_on(at::kCPU), {.devices = devices})));
}

TEST(DevicePipeline, ZeroBubbleOnCardsMatchesTheCpu) {
  EXPECT_TRUE(close(two_steps(gpt_on(at::kCPU), {}),
                    two_steps(gpt_on(at::kCPU),
                              {.schedule = bg::Schedule::kZeroBubble, .devices = {card0, card1}})));
}

TEST(DevicePipeline, DropoutRepeatsUnderCheckpointingAndAnySchedule) {
  EXPECT_TRUE(close(two_steps(gpt_on(at::kCPU, 0.3), {.devices = {card0, card0}}),
                    two_steps(gpt_on(at::kCPU, 0.3),
                              {.schedule = bg::Schedule::kGPipe, .devices = {card0, card0}},
                              at::kCPU, /*checkpointed=*/true)));
}

at::Device card_of(const Backend& backend) { return backend->getRank() == 0 ? card0 : card1; }

void expect_own_part(std::vector<Tensor> expected, const std::vector<Tensor>& outcome) {
  for (size_t i = 0; i < expected.size(); ++i) {
    if (!outcome[i].defined()) expected[i].reset();
  }
  EXPECT_GT(std::ranges::count_if(outcome, &Tensor::defined), 10);
  EXPECT_TRUE(close(expected, outcome));
}

TEST(DeviceRanks, ReceivedTensorsMoveToWhereTheirStageRuns) {
  support::on_ranks(2, [](const Backend& gloo) {
    const auto expected = two_steps(gpt_on(at::kCPU), {});
    const at::Device own = card_of(gloo);
    const Backend nccl = c10::make_intrusive<fake::Nccl>(gloo, own);
    for (const Backend& backend : {gloo, nccl}) {
      fake::take_streams_used();
      expect_own_part(expected, two_steps(gpt_on(own), {.backend = backend}, own));
      expect_own_part(expected,
                      two_steps(gpt_on(at::kCPU), {.devices = {card0, card1}, .backend = backend}));
      EXPECT_THAT(fake::take_streams_used(), testing::ElementsAre(std::pair(own.index(), 0)));
    }
  });
}

TEST(DeviceRanks, ReplicasShardsAndCheckpointsWorkOnCards) {
  support::on_ranks(4, [](const Backend& gloo) {
    const int replica = gloo->getRank() / 2;
    const at::Device own = gloo->getRank() % 2 == 0 ? card0 : card1;
    const Backend nccl = c10::make_intrusive<fake::Nccl>(gloo, own);
    for (const auto& [backend, sharded, schedule] :
         {std::tuple(nccl, false, bg::Schedule::k1F1B),
          std::tuple(nccl, true, bg::Schedule::kZeroBubble),
          std::tuple(gloo, true, bg::Schedule::k1F1B)}) {
      const auto eager = gpt_on(at::kCPU);
      torch::optim::SGD eager_optimizer(eager->parameters(),
                                        torch::optim::SGDOptions(0.1).momentum(0.9));
      const Tensor x = support::tokens(6);
      const Tensor y = support::padded(x);
      const auto folder = support::shared_folder() / c10::str(backend->getBackendName(), sharded);
      // Each step is made by a new model, which resumes from the one before.
      for (int step = 0; step < 2; ++step) {
        const auto net = bg::wrap(gpt_on(at::kCPU));
        support::split_evenly(net, 2);
        net["h"].config().activation_checkpointing(true);
        net.config().sharded(sharded);
        const auto pipeline =
            net.pipeline(support::summed_loss, {.micro_batches = 2,
                                                .schedule = schedule,
                                                .devices = {card0, card1},
                                                .backend = backend,
                                                .replicas = 2,
                                                .store = support::shared_store()});
        pipeline.prepare(x.chunk(2)[replica], y.chunk(2)[replica]);
        torch::optim::SGD optimizer(pipeline.parameters(),
                                    torch::optim::SGDOptions(0.1).momentum(0.9));
        if (step > 0) pipeline.load(folder, optimizer);
        eager->zero_grad();
        EXPECT_TRUE(close({pipeline.step(x.chunk(2)[replica], y.chunk(2)[replica]).cpu()},
                          {differentiated(next_token_loss(*eager, x, y))}));
        EXPECT_TRUE(pipeline.has_finite_gradients());
        EXPECT_NEAR(pipeline.clip_grad_norm(0.1),
                    nn::utils::clip_grad_norm_(eager->parameters(), 0.1), 1e-4);
        optimizer.step();
        eager_optimizer.step();
        EXPECT_EQ(pipeline.parameters()[0].device(), own);
        EXPECT_TRUE(support::holds_part_of(*eager, pipeline, replica, 2));
        pipeline.save(folder, optimizer);
      }
    }
  });
}

TEST(DeviceRanks, TheHostDoesNotWaitForEachMessage) {
  support::on_ranks(2, [](const Backend& gloo) {
    const auto nccl = c10::make_intrusive<fake::Nccl>(gloo, card_of(gloo));
    const auto waits_with = [&](int micro_batches) {
      const auto model = std::make_shared<Two>(std::identity());
      model->to(card_of(gloo));
      const auto pipeline = bg::wrap(model).pipeline(
          kForward,
          {.micro_batches = micro_batches, .backend = nccl, .timeout = std::chrono::seconds(77)});
      const Tensor x = torch::ones({16, 2}, card_of(gloo));
      pipeline.step(x);
      const int64_t before = fake::host_waits();
      EXPECT_EQ(pipeline.step(x).item<float>(), 1);
      return fake::host_waits() - before;
    };
    const int64_t with_few = waits_with(2);
    EXPECT_EQ(waits_with(16), with_few);
    EXPECT_EQ(nccl->watchdog_timeout, std::chrono::seconds(77));
  });
}

TEST(DeviceRanks, RunningOutOfMemoryAnywhereIsReportedAsThat) {
  support::on_ranks(2, [](const Backend& gloo) {
    const auto model = std::make_shared<Two>(std::identity());
    model->to(card_of(gloo));
    const auto pipeline = bg::wrap(model).pipeline(
        kForward,
        {.micro_batches = 2, .backend = c10::make_intrusive<fake::Nccl>(gloo, card_of(gloo))});
    const Tensor x = torch::ones({4, 2}, card_of(gloo));
    pipeline.step(x);
    for (const int failing : {0, 1}) {
      // These cover the ranks' agreement, the stages' ops and the buffers of their messages.
      for (int allocation = 0; allocation < 14; ++allocation) {
        model->zero_grad();
        if (gloo->getRank() == failing) fake::fail_allocation_after(allocation);
        try {
          EXPECT_EQ(pipeline.step(x).item<float>(), 1);
        } catch (const c10::Error& error) {
          EXPECT_THAT(error.what(), testing::HasSubstr("out of memory")) << allocation;
          EXPECT_THAT(error.what(), testing::Not(testing::HasSubstr("lost"))) << allocation;
          EXPECT_EQ(dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr,
                    gloo->getRank() == failing);
          EXPECT_FALSE(model->a.grad().defined() || model->b.grad().defined());
        }
        fake::fail_allocation_after(-1);
      }
    }
    EXPECT_EQ(pipeline.step(x).item<float>(), 1);
  });
}

TEST(DeviceRanks, EachTakesTheCardOfItsLocalRankAndHearsOfGloo) {
  support::on_ranks(2, [](const Backend& gloo) {
    setenv("LOCAL_RANK", std::getenv("RANK"), 1);
    EXPECT_THAT(support::logged_by([] { bg::connect_ranks({.device = fake::kCard}); }),
                testing::HasSubstr("Gloo"));
    EXPECT_EQ(torch::empty(1, fake::kCard).device(), card_of(gloo));
    setenv("LOCAL_RANK", "2", 1);
    setenv("WORLD_SIZE", "3", 1);
    EXPECT_TRUE(refuses([] { bg::connect_ranks({.device = fake::kCard}); },
                        {"local rank is 2", "2 devices"}));
    unsetenv("LOCAL_RANK");
    EXPECT_TRUE(
        refuses([] { bg::connect_ranks({.device = fake::kCard}); }, {"LOCAL_RANK is not set"}));
  });
}

}  // namespace device_pipeline_test
