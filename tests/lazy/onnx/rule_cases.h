#pragma once

#include "coverage/cases.h"

// The cases on which each ONNX rule is compared with eager. Each is one op, so that it is tried in
// every dtype that this op takes.
namespace rule_cases {

using coverage::Tensors;

enum class Kind : uint8_t {
  /// Each result follows from one element of each input. The inputs are lists of hard values.
  kElementwise,
  /// It moves, compares or picks elements, and so takes any values.
  kPicks,
  /// The same, but libtorch leaves open the positions that it gives for equal elements.
  kPicksAmongEquals,
  /// It sums many numbers, in an order that is left open.
  kSums,
};

/// A function with the module that it calls, if any.
struct Subject : nn::Module {
  Tensors forward(Tensors inputs) const {
    inputs.resize(4);
    Tensors results = call(layer.get(), inputs);
    std::erase_if(results, [](const Tensor& result) { return !result.defined(); });
    return results;
  }
  std::function<Tensors(nn::Module*, const Tensors&)> call;
  std::shared_ptr<nn::Module> layer;
};

struct RuleCase {
  /// Returns it in eval mode, with the same weights each time.
  std::shared_ptr<Subject> subject() const;
  /// Returns the same tame inputs each time. A test replaces those of floating point.
  Tensors draw() const;
  /// Whether its small results are differences of larger numbers, and so have their rounding
  /// errors.
  bool cancels() const;
  /// Whether it is up to the kernel which of its results an infinity or a NaN reaches.
  bool spreads() const;

  Kind kind;
  std::string name;
  coverage::Inputs inputs;
  std::function<Tensors(nn::Module*, const Tensors&)> call;
  std::shared_ptr<nn::Module> (*make)() = nullptr;
};

const std::vector<RuleCase>& all();

}  // namespace rule_cases
