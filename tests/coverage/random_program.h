#pragma once

#include <random>

#include "coverage/cases.h"

namespace program_test {

using coverage::Tensors;

/// A random program of views, writes and pure ops. It follows from the seed and from shapes alone,
/// so it is the same when run and when traced. Odd seeds checkpoint some nested regions of it.
class Program {
 public:
  /// Writes to the last two of `sources`, and to their views, are made without grad.
  Program(uint32_t seed, Tensors sources, bool draws)
      : engine_(seed / 2),
        draws_(draws),
        checkpointed_(seed % 2 == 1),
        values_(std::move(sources)),
        of_model_{false, false, true, true} {}

  Tensors run() {
    std::optional<bg::ScopeGuard> outer;
    std::optional<bg::ScopeGuard> inner;
    for (int step = 0; step < 12; ++step) {
      if (step % 2 == 0) inner.reset();
      if (step % 6 == 0) outer.emplace("outer", draw_config());
      if (step % 2 == 0) inner.emplace("inner", draw_config());
      const size_t chosen = below(values_.size());
      const Tensor x = values_[chosen];
      const size_t kind = below(3);
      values_.push_back(kind == 0 ? view(x) : kind == 1 ? write(x, of_model_[chosen]) : compute(x));
      of_model_.push_back(kind != 2 && of_model_[chosen]);
    }
    return {any(), any(), values_.back()};
  }

 private:
  size_t below(size_t limit) { return engine_() % limit; }
  bg::BlockConfig draw_config() {
    const size_t kind = below(4);
    bg::BlockConfig config;
    if (checkpointed_ && kind > 0) config.activation_checkpointing(kind > 1);
    return config;
  }
  Tensor any() { return values_[below(values_.size())]; }
  int64_t dim_of(const Tensor& x) { return static_cast<int64_t>(below(x.dim())); }

  /// Broadcasts to `x`, and shares no memory with it.
  Tensor operand_for(const Tensor& x) {
    const Tensor other = any();
    return other.sizes() == x.sizes() ? other.cos() : other.mean();
  }

  Tensor view(const Tensor& x) {
    if (x.dim() == 0) return x.unsqueeze(0);
    const int64_t dim = dim_of(x);
    switch (below(8)) {
      case 0:
        return x.transpose(dim, -1);
      case 1:
        return x.select(dim, x.size(dim) / 2);
      case 2:
        return x.slice(dim, x.size(dim) / 3, {}, 2);
      case 3:
        return x.unsqueeze(dim);
      case 4:
        return x.reshape(-1);
      case 5:
        return x.contiguous();
      case 6:
        return x.narrow(dim, 0, (x.size(dim) + 1) / 2);
      default:
        return x.detach();
    }
  }

  Tensor write(const Tensor& x, bool of_model) {
    const at::AutoGradMode grad(below(4) != 0 && !of_model);
    switch (below(7)) {
      case 0:
        return x.add_(operand_for(x));
      case 1:
        return x.mul_(0.5);
      case 2:
        return x.copy_(operand_for(x));
      case 3:
        return x.fill_(0.25);
      case 4:
        return x.masked_fill_(x > 0.5, -1);
      case 5:
        return draws_ ? x.uniform_() : x.zero_();
      default:
        return x.neg_();
    }
  }

  Tensor compute(const Tensor& x) {
    switch (below(8)) {
      case 6:
        return x.tanh() * x.tanh();
      case 7:
        return x * (torch::ones(x.sizes()) * 3).sqrt();
      case 0:
        return x + operand_for(x);
      case 1:
        return x * operand_for(x);
      case 2:
        return (x * 2).sin();
      case 3:
        return x.clone();
      case 4:
        return torch::dropout(x, 0.5, draws_);
      default:
        return torch::stack({x, -x}).sum(-1);
    }
  }

  std::mt19937 engine_;
  /// Whether the program may draw random numbers.
  bool draws_;
  bool checkpointed_;
  Tensors values_;
  std::vector<bool> of_model_;
};

struct Model : nn::Module {
  explicit Model(uint32_t program, bool may_draw = true) : seed(program), draws(may_draw) {}
  Tensors forward(const Tensor& data, const Tensor& activation) {
    return Program(seed, {data, activation, weight, state}, draws).run();
  }
  uint32_t seed;
  bool draws;
  Tensor weight = register_parameter("weight", torch::randn({4, 6}));
  Tensor state = register_buffer("state", torch::randn({4, 6}));
};

}  // namespace program_test
