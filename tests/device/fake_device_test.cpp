// The fake accelerator has to be strict, or the tests on it would show nothing.

#include <c10/core/Event.h>

#include "device/cards.h"

namespace fake_device_test {

using namespace cards;

TEST(FakeDevice, AMissingSynchronisationGivesAWrongValue) {
  for (const bool waits : {false, true}) {
    const Tensor made = torch::ones(2, card0) * 2;
    c10::Event ready(fake::kCard);
    ready.record(fake::current_stream(card0));
    const c10::StreamGuard other(fake::stream(card0, 7));
    if (waits) ready.block(fake::current_stream(card0));
    EXPECT_EQ(made.sum().item<float>() == 4, waits);
  }
}

TEST(FakeDevice, TheHostCannotReadItsMemory) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_DEATH(std::cout << *torch::ones(1, card0).const_data_ptr<float>(), "");
}

TEST(FakeDevice, OpsRefuseMixedDevices) {
  EXPECT_ANY_THROW(torch::ones(2, card0) + torch::ones(2, card1));
  EXPECT_ANY_THROW(torch::ones(2, card0) + torch::ones(2));
}

TEST(FakeDevice, EachCardHasAGeneratorAndBackwardAThread) {
  fake::seed(0);
  const Tensor first = torch::rand(4, card0);
  EXPECT_FALSE(first.equal(torch::rand(4, card0)));
  EXPECT_TRUE(first.cpu().equal(torch::rand(4, card1).cpu()));

  const Tensor y = torch::ones(2, torch::device(card1).requires_grad(true)) * 2;
  std::thread::id backward_thread;
  y.register_hook(
      [&](const Tensor& /*gradient*/) { backward_thread = std::this_thread::get_id(); });
  y.sum().backward();
  EXPECT_NE(backward_thread, std::this_thread::get_id());
}

TEST(FakeDevice, AModelGivesTheCpusResults) {
  const Tensor x = support::tokens(2);
  const auto outcome_on = [&](at::Device device) {
    const auto model = gpt_on(device);
    return outcome_of(*model, [&] {
      return differentiated(support::next_token_loss(*model, x.to(device), x.to(device)));
    });
  };
  EXPECT_TRUE(support::close(outcome_on(card1), outcome_on(at::kCPU)));
}

}  // namespace fake_device_test
