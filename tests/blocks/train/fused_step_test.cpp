#include <sstream>

#include "support/training.h"

namespace fused_step_test {

namespace optim = torch::optim;
using support::close;
using Tensors = std::vector<Tensor>;
using Make = std::function<std::unique_ptr<optim::Optimizer>(const Tensors&)>;

template <class Optimizer, class Options>
Make maker(const Options& options) {
  return [=](const Tensors& parameters) {
    auto own = std::make_unique<Options>(options);
    own->weight_decay(0).lr(options.lr() / 2);
    std::vector<optim::OptimizerParamGroup> groups;
    groups.emplace_back(Tensors(parameters.begin() + 1, parameters.end()));
    groups.emplace_back(Tensors{parameters[0]}, std::move(own));
    return std::make_unique<Optimizer>(std::move(groups), options);
  };
}

const std::vector<Make> kOptimizers{
    maker<optim::Adam>(optim::AdamOptions(0.01).weight_decay(0.1)),
    maker<optim::Adam>(optim::AdamOptions(0.01).amsgrad(true).betas({0.3, 0.5})),
    maker<optim::AdamW>(optim::AdamWOptions(0.01).weight_decay(0.3).eps(0.01)),
    maker<optim::SGD>(optim::SGDOptions(0.1).weight_decay(0.1)),
    maker<optim::SGD>(optim::SGDOptions(0.1).momentum(0.9).dampening(0.3).weight_decay(0.1)),
    maker<optim::SGD>(optim::SGDOptions(0.1).momentum(0.9).nesterov(true)),
    maker<optim::Adagrad>(
        optim::AdagradOptions(0.1).lr_decay(0.1).initial_accumulator_value(0.5).weight_decay(0.1)),
    maker<optim::RMSprop>(optim::RMSpropOptions(0.01).momentum(0.5))};

Tensors some_parameters() {
  torch::manual_seed(0);
  Tensors all{torch::randn(37), torch::randn({}), torch::randn({5, 33}, torch::kDouble),
              torch::empty({0, 3}),
              torch::randn({4, 6, 3, 3}).contiguous(torch::MemoryFormat::ChannelsLast)};
  for (Tensor& each : all) each.requires_grad_();
  return all;
}

/// Takes six steps under a scheduler, in which some parameters miss some. `how` has an f for each
/// fused one. Halfway, the state goes through a file into a new optimizer.
Tensors train(const Make& make, const Tensors& parameters, std::string_view how,
              bool has_other_strides = false) {
  auto optimizer = make(parameters);
  for (size_t step = 0; step < how.size(); ++step) {
    optimizer->zero_grad();
    for (size_t i = 0; i < parameters.size(); ++i) {
      if ((i + step) % 4 == 0) continue;
      (parameters[i] * (1.0 + static_cast<double>(step))).sin().sum().backward();
      if (has_other_strides) parameters[i].mutable_grad() = parameters[i].grad().contiguous();
    }
    const Tensors gradients = support::gradients_of(parameters);
    Tensors before;
    for (const Tensor& gradient : gradients)
      before.push_back(gradient.defined() ? gradient.clone() : gradient);
    how[step] == 'f' ? bg::fused_step(*optimizer) : void(optimizer->step());
    EXPECT_TRUE(support::same_bits(gradients, before));
    optim::StepLR(*optimizer, 1, 0.9).step();
    if (step != 2) continue;
    std::stringstream file;
    torch::save(*optimizer, file);
    optimizer = make(parameters);
    torch::load(*optimizer, file);
  }
  return parameters;
}

TEST(FusedStep, EqualsTheOptimizersOwnStepAndSharesItsState) {
  for (const Make& make : kOptimizers) {
    SCOPED_TRACE(&make - kOptimizers.data());
    const Tensors expected = train(make, some_parameters(), "pppppp");
    EXPECT_TRUE(close(train(make, some_parameters(), "ffffff"), expected));
    EXPECT_TRUE(close(train(make, some_parameters(), "fpfppf"), expected));
    EXPECT_TRUE(
        close(train(make, some_parameters(), "ffffff", /*has_other_strides=*/true), expected));
  }
}

TEST(FusedStep, RunsOneFusedOpAndMovesTheVersions) {
  const Tensor weight = torch::ones(3, torch::requires_grad());
  optim::AdamW optimizer({weight});
  const Tensor loss = weight.square().sum();
  loss.backward({}, /*retain_graph=*/true);
  static int fused = 0;
  const auto handle = at::addThreadLocalCallback(at::RecordFunctionCallback(
      [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
        fused += int{std::string_view(call.name()) == "aten::_fused_adamw_"};
        return nullptr;
      }));
  bg::fused_step(optimizer);
  at::removeCallback(handle);
  EXPECT_EQ(fused, 1);
  EXPECT_THROW(loss.backward(), c10::Error);
}

TEST(FusedStep, LeavesToTheOptimizerWhatTheFusedOpsDoNotTake) {
  struct Counting : optim::SGD {
    using SGD::SGD;
    Tensor step(LossClosure closure) override { return ++steps, SGD::step(closure); }
    int steps = 0;
  };
  Counting own(Tensors{torch::ones(1)}, 0.1);
  bg::fused_step(own);
  EXPECT_EQ(own.steps, 1);

  for (const auto& make :
       std::vector<std::function<Tensor()>>{[] { return torch::ones(70, torch::kBFloat16); },
                                            [] { return torch::ones(70, torch::kComplexFloat); },
                                            [] { return torch::ones({70, 2}).select(1, 0); }}) {
    const Tensor weight = make().requires_grad_();
    weight.mutable_grad() = torch::ones_like(weight);
    optim::SGD optimizer({weight}, 0.5);
    bg::fused_step(optimizer);
    EXPECT_TRUE(weight.equal(make() / 2));
  }
  nn::Embedding table(nn::EmbeddingOptions(4, 2).sparse(true));
  const Tensor before = table->weight.detach().clone();
  optim::SGD optimizer(table->parameters(), 1);
  table(torch::tensor({1})).sum().backward();
  bg::fused_step(optimizer);
  EXPECT_TRUE(close({table->weight[1], table->weight[0]}, {before[1] - 1, before[0]}));
}

}  // namespace fused_step_test
