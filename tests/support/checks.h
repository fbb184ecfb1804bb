#pragma once

#include <blockgraph/blockgraph.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <torch/torch.h>

#include <functional>
#include <string>
#include <vector>

#include "support/scratch.h"

namespace bg = blockgraph;
namespace nn = torch::nn;
using torch::Tensor;

namespace support {

/// Same definedness, sizes, dtype and bits; NaN equals NaN.
testing::AssertionResult same_bits(const Tensor& a, const Tensor& b);
testing::AssertionResult same_bits(const std::vector<Tensor>& a, const std::vector<Tensor>& b);

/// Passes if `action` throws a blockgraph::Error whose message has every one of `parts`.
testing::AssertionResult refuses(const std::function<void()>& action,
                                 const std::vector<std::string>& parts);

Tensor generator_state();
/// Copies of the parameters, their gradients and the buffers, and the generator's state.
std::vector<Tensor> state_of(nn::Module& model);

/// The result of `forward` and the state of `model` after each of some SGD steps from one seed.
std::vector<Tensor> train(nn::Module& model, const std::function<Tensor()>& forward, int steps = 3);

/// "path op" for each node, with "aten::" left out.
std::vector<std::string> ops_of(const bg::Graph& graph);

/// A module whose forward is `body`, for a test that needs nothing more.
struct Lambda : nn::Module {
  explicit Lambda(std::function<Tensor(Tensor)> function) : body(std::move(function)) {}
  Tensor forward(const Tensor& x) const { return body(x); }
  std::function<Tensor(Tensor)> body;
};

inline bg::Net<Lambda> wrap_lambda(std::function<Tensor(Tensor)> body) {
  return bg::wrap(std::make_shared<Lambda>(std::move(body)));
}

/// Returns a function that runs the trace's graph as a Program, and gives its first output.
inline auto frozen(const bg::TracedGraph& traced) {
  return [program = bg::Program(traced.graph())](const auto&... inputs) {
    return program({inputs...}).at(0);
  };
}

/// Returns the trace after an edit that changes nothing, so that a graph computes each call.
template <class Result>
bg::Traced<Result> edited(const bg::Traced<Result>& traced) {
  return traced.transform([](bg::GraphEditor& /*editor*/) {});
}

/// Traces the call, and runs its graph once.
template <class Net, class... Args>
Tensor replayed(const Net& net, const Args&... args) {
  return frozen(net.trace(args...))(args...);
}

template <class Model, class... Args>
std::shared_ptr<Model> seeded(const Args&... args) {
  torch::manual_seed(0);
  return std::make_shared<Model>(args...);
}

/// Trains one model eagerly on `x`, and its twin through what `call_of` makes of one trace.
template <class Model, class... Args>
testing::AssertionResult trains_like_eager_by(const auto& call_of, const Tensor& x,
                                              const Args&... args) {
  const auto eager = seeded<Model>(args...);
  const auto model = seeded<Model>(args...);
  const std::vector<Tensor> before = state_of(*model);
  const auto call = call_of(bg::wrap(model).trace(x));
  if (auto same = same_bits(before, state_of(*model)); !same) return same << " (after tracing)";
  const std::vector<Tensor> expected = train(*eager, [&] { return eager->forward(x); });
  return same_bits(expected, train(*model, [&] { return call(x); }));
}

/// Trains the twin through the frozen graph.
template <class Model, class... Args>
testing::AssertionResult trains_like_eager(const Tensor& x, const Args&... args) {
  return trains_like_eager_by<Model>(frozen, x, args...);
}

/// Trains a twin through a plain trace and one through an edited trace, as a model with state
/// needs.
template <class Model>
testing::AssertionResult calls_train_like_eager(const Tensor& x) {
  auto same = trains_like_eager_by<Model>([](const auto& traced) { return traced; }, x);
  return same ? trains_like_eager_by<Model>(edited<Tensor>, x) : same << " (plain)";
}

}  // namespace support
