#pragma once

#include "models/gpt2.h"
#include "support/checks.h"

namespace support {

inline models::Gpt2Config small_gpt(double dropout = 0, int64_t layers = 4) {
  return {.vocabulary = 50,
          .context = 32,
          .width = 32,
          .layers = layers,
          .heads = 2,
          .dropout = dropout};
}

inline Tensor next_token_loss(models::Gpt2Impl& model, const Tensor& x, const Tensor& y) {
  return torch::cross_entropy_loss(model.forward(x).flatten(0, 1), y.flatten());
}

inline Tensor tokens(int64_t batch, int64_t length = 8) {
  return torch::randint(50, {batch, length}, torch::kLong);
}

/// Marks the layers at which stages 1 and up begin.
inline void split_evenly(const bg::Block& net, int stages) {
  const std::vector<bg::Block> layers = net["h"].children();
  for (int stage = 1; stage < stages; ++stage)
    layers[stage * layers.size() / stages].config().stage_id(stage);
}

/// Eager gradient accumulation over `count` micro-batches. Returns the mean loss.
template <class Loss, class... Tensors>
Tensor accumulate(int count, Loss loss, const Tensor& first, const Tensors&... rest) {
  Tensor mean;
  for (int m = 0; m < count; ++m) {
    const Tensor part = first.tensor_split(count)[m];
    const double share = static_cast<double>(part.size(0)) / static_cast<double>(first.size(0));
    const Tensor weighted = loss(part, rest.tensor_split(count)[m]...) * share;
    weighted.backward();
    mean = mean.defined() ? mean + weighted.detach() : weighted.detach();
  }
  return mean;
}

/// Up to the order of a sum.
inline testing::AssertionResult close(const std::vector<Tensor>& a, const std::vector<Tensor>& b) {
  if (a.size() != b.size()) return same_bits(a, b);
  for (size_t i = 0; i < a.size(); ++i) {
    if (same_bits(a[i], b[i])) continue;
    if (!a[i].defined() || !b[i].defined() || !torch::allclose(a[i].cpu(), b[i].cpu(), 1e-4, 1e-6))
      return same_bits(a[i], b[i]) << " at tensor " << i;
  }
  return testing::AssertionSuccess();
}

inline std::vector<Tensor> gradients_of(const std::vector<Tensor>& parameters) {
  std::vector<Tensor> gradients;
  for (const Tensor& parameter : parameters) gradients.push_back(parameter.grad());
  return gradients;
}

/// Three stages, with a skip connection, an integer tensor and a mask that cross them.
struct Skipping : nn::Module {
  Tensor forward(const Tensor& x) {
    const Tensor early = a(x);
    const Tensor best = early.argmax(1, true);
    const Tensor mask = early > 0;
    const Tensor column = early.select(1, 1);
    const Tensor spread = early.mean(1, true).expand({-1, 4});
    Tensor middle = b(early.tanh());
    {
      const bg::ScopeGuard last("last", bg::BlockConfig().stage_id(2));
      middle.select(1, 0).mul_(2);
      return (c(middle).masked_fill(mask, 0) + early.gather(1, best) * spread).sum(1).dot(column) /
             x.size(0);
    }
  }
  nn::Linear a = register_module("a", nn::Linear(4, 4));
  nn::Linear b = register_module("b", nn::Linear(4, 4));
  nn::Linear c = register_module("c", nn::Linear(4, 4));
  nn::Linear unused = register_module("unused", nn::Linear(4, 4));
};

inline constexpr auto kForward = [](auto& model, const Tensor& x) { return model.forward(x); };

}  // namespace support
