#pragma once

#include <c10/core/StreamGuard.h>

#include "device/fake_device.h"
#include "support/training.h"

namespace cards {

using fake::card0;
using fake::card1;
using Gpt = models::Gpt2Impl;

struct Installation : testing::Environment {
  void SetUp() override { fake::install(); }
};
inline const testing::Environment* const installation =
    testing::AddGlobalTestEnvironment(new Installation);

inline std::shared_ptr<Gpt> gpt_on(at::Device device, double dropout = 0) {
  auto model = support::seeded<Gpt>(support::small_gpt(dropout, 2));
  model->to(device);
  return model;
}

/// The result of `step`, the gradients that it leaves and the next draw on `device`, from one seed.
inline std::vector<Tensor> outcome_of(nn::Module& model, const std::function<Tensor()>& step,
                                      at::Device device = card0) {
  fake::seed(1);
  model.zero_grad();
  std::vector<Tensor> outcome{step().detach().cpu()};
  for (const Tensor& parameter : model.parameters())
    outcome.push_back(parameter.grad().defined() ? parameter.grad().cpu() : Tensor());
  outcome.push_back(torch::rand(2, device).cpu());
  return outcome;
}

inline Tensor differentiated(const Tensor& loss) {
  loss.backward();
  return loss;
}

}  // namespace cards
