#pragma once

// Random trees of modules that are hard to place, and know the true block of each of their ops.

#include <random>

#include "support/checks.h"

namespace generated {

/// The module that makes each op, in order.
using Truth = std::vector<const nn::Module*>;

struct Made {
  nn::AnyModule module;
  Truth truth;
};

struct Wave : nn::Module {
  Tensor forward(const Tensor& x) { return x.sin(); }
};

/// Only some of these have a tensor.
struct Gain : nn::Module {
  explicit Gain(bool trained) {
    if (trained) gain = register_parameter("gain", torch::ones(2));
  }
  Tensor forward(const Tensor& x) {
    Tensor y = x.cos();
    if (gain.defined()) y = y * gain;
    return y.neg();
  }
  Tensor gain;
};

struct Residual : nn::Module {
  explicit Residual(const nn::Sequential& inner) : body(register_module("body", inner)) {}
  Tensor forward(const Tensor& x) { return x + body->forward(x); }
  nn::Sequential body;
};

/// Calls Sequentials from one line, as the public YOLOv3 does.
struct Loop : nn::Module {
  Tensor forward(Tensor x) {
    for (const size_t i : order) x = parts[i]->forward(x);
    return x;
  }
  std::vector<nn::Sequential> parts;
  std::vector<size_t> order;
};

struct Gains : nn::Module {
  Tensor forward(Tensor x) {
    for (const auto& item : *list) x = item->as<Gain>()->forward(x);
    return x.abs();
  }
  nn::ModuleList list = register_module("list", nn::ModuleList());
};

struct Pair : nn::Module {
  Pair(const char* first, const char* second) {
    register_module(second, laterAct);
    register_module(first, earlyAct);
  }
  Tensor forward(const Tensor& x) {
    const Tensor y = fc(earlyAct(x));
    return laterAct(y.exp());
  }
  // NOLINTBEGIN(readability-identifier-naming): these differ from their registered names.
  nn::ReLU earlyAct, laterAct;
  // NOLINTEND(readability-identifier-naming)
  nn::Linear fc = register_module("fc", nn::Linear(2, 2));
};

class Generator {
 public:
  explicit Generator(unsigned seed) : random_(seed) {}

  Made any(int depth) {
    if (!made_.empty() && pick(12) == 0) return made_[pick(made_.size())];
    return made_.emplace_back(depth == 0 || pick(2) == 0 ? leaf() : nest(depth - 1));
  }

  std::pair<nn::Sequential, Truth> sequence(int depth) {
    std::pair<nn::Sequential, Truth> made;
    for (size_t count = 1 + pick(3); count > 0; --count) {
      const Made child = any(depth);
      made.first->push_back(child.module);
      append(made.second, child.truth);
    }
    return made;
  }

 private:
  size_t pick(size_t count) { return random_() % count; }
  static void append(Truth& truth, const Truth& more) {
    truth.insert(truth.end(), more.begin(), more.end());
  }

  template <class Module>
  static Made with_ops(const std::shared_ptr<Module>& module, size_t ops) {
    return {nn::AnyModule(module), Truth(ops, module.get())};
  }

  Made leaf() {
    switch (pick(7)) {
      case 0:
        return with_ops(nn::ReLU().ptr(), 1);
      case 1:
        return with_ops(nn::Tanh().ptr(), 1);
      case 2:
        return with_ops(nn::Identity().ptr(), 0);
      case 3:
        return with_ops(std::make_shared<Wave>(), 1);
      case 4:
        return gain();
      default:
        return with_ops(nn::Linear(2, 2).ptr(), 2);
    }
  }

  Made gain() {
    const bool trained = pick(3) > 0;
    return with_ops(std::make_shared<Gain>(trained), trained ? 3 : 2);
  }

  Made nest(int depth) {
    switch (pick(5)) {
      case 0: {
        auto [body, truth] = sequence(depth);
        const auto residual = std::make_shared<Residual>(body);
        truth.push_back(residual.get());
        return {nn::AnyModule(residual), truth};
      }
      case 1:
        return gains();
      case 2: {
        const auto pair = pick(2) == 0 ? std::make_shared<Pair>("early_act", "later_act")
                                       : std::make_shared<Pair>("a1", "a2");
        return {nn::AnyModule(pair),
                {pair->earlyAct.get(), pair->fc.get(), pair->fc.get(), pair.get(),
                 pair->laterAct.get()}};
      }
      default:
        return loop(depth);
    }
  }

  Made gains() {
    const auto all = std::make_shared<Gains>();
    Truth truth;
    for (size_t count = 1 + pick(4); count > 0; --count) {
      const Made item = gain();
      all->list->push_back(item.module.ptr());
      append(truth, item.truth);
    }
    truth.push_back(all.get());
    return {nn::AnyModule(all), truth};
  }

  Made loop(int depth) {
    const auto all = std::make_shared<Loop>();
    std::vector<Truth> truths;
    for (size_t count = 2 + pick(4); count > 0; --count) {
      const auto [part, truth] = sequence(depth);
      all->order.push_back(truths.size());
      all->parts.emplace_back(all->register_module("layer_" + std::to_string(truths.size()), part));
      truths.push_back(truth);
    }
    if (pick(4) == 0) std::swap(all->order[0], all->order[pick(truths.size())]);
    if (pick(4) == 0) all->order.push_back(pick(truths.size()));
    Truth truth;
    for (const size_t i : all->order) append(truth, truths[i]);
    return {nn::AnyModule(all), truth};
  }

  std::mt19937 random_;
  std::vector<Made> made_;
};

}  // namespace generated
