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

inline constexpr int64_t kPadding = -100;

/// Returns targets for `x` of which every row but the first ends in more padding than the one
/// before.
inline Tensor padded(const Tensor& x) {
  const Tensor lengths = x.size(1) - 2 * torch::arange(x.size(0)).unsqueeze(1);
  return x.roll(1, 1).masked_fill(torch::arange(x.size(1)) >= lengths, kPadding);
}

inline bg::Loss summed_loss(models::Gpt2Impl& model, const Tensor& x, const Tensor& y) {
  const Tensor logits = model.forward(x).flatten(0, 1);
  return {.sum = torch::cross_entropy_loss(logits, y.flatten(), {}, at::Reduction::Sum),
          .count = (y != kPadding).sum(),
          .metrics = {{"right", (logits.argmax(1) == y.flatten()).sum()}}};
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

/// Returns the rows of `whole` that a replica holds of a sharded parameter.
inline Tensor rows_of(const Tensor& whole, int replica, int replicas) {
  const int64_t each = (whole.size(0) + replicas - 1) / replicas;
  return whole.slice(0, each * replica, each * (replica + 1));
}

/// Compares the parameters that a rank trains, and their gradients, with those of an eager model.
template <class Pipeline>
testing::AssertionResult holds_part_of(const nn::Module& eager, const Pipeline& pipeline,
                                       int replica = 0, int replicas = 1) {
  const std::vector<Tensor> own = pipeline.parameters();
  auto next = own.begin();
  for (const bg::Block& block : pipeline.part().tensors()) {
    if (block.type() != bg::BlockType::kParameter) continue;
    const Tensor whole = eager.named_parameters()[block.path()];
    const bool is_shard = bg::is_lazy(block.origin().tensor);
    const auto part = [&](const Tensor& t) {
      return !t.defined() ? t : is_shard ? rows_of(t.to_dense(), replica, replicas) : t.to_dense();
    };
    const Tensor& held = *next++;
    if (auto same = close({part(whole), part(whole.grad())}, {held, held.grad()}); !same)
      return same << " of " << block.path();
  }
  return own.empty() ? testing::AssertionFailure() << "it has no parameters"
                     : testing::AssertionSuccess();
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
