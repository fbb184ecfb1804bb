#include "coverage/random_program.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>
#endif

namespace program_test {

class RandomProgram : public testing::Test {
#ifdef __SANITIZE_ADDRESS__
  // Some programs leave a cycle in autograd's graph, in eager libtorch as well.
  __lsan::ScopedDisabler leaks_unchecked_;
#endif
};

/// All that two calls leave behind. Counts those whose backward pass ran.
Tensors observe(Model& model, const std::function<Tensors(Tensor, Tensor)>& forward,
                int& backward_passes) {
  Tensors seen;
  torch::manual_seed(3);
  for (int call = 0; call < 2; ++call) {
    const Tensor data = torch::randn({4, 6});
    const Tensor leaf = torch::randn({4, 6}, torch::requires_grad());
    const Tensor activation = leaf * 2;
    Tensor loss = leaf.sum();
    for (const Tensor& result : forward(data, activation)) {
      seen.insert(seen.end(), {result.detach().clone(), torch::tensor(result.requires_grad())});
      loss = loss + result.square().sum();
    }
    seen.insert(seen.end(), {data, activation});
    try {
      loss.backward();
      ++backward_passes;
    } catch (const c10::Error&) {
      seen.emplace_back();  // The program overwrote a tensor that backward needs.
    }
    seen.push_back(leaf.grad());
    for (const Tensor& tensor : support::state_of(model)) seen.push_back(tensor);
  }
  return seen;
}

TEST_F(RandomProgram, RunsAndReplaysEqualToEager) {
  constexpr int kPrograms = 800;
  int eager_passes = 0, replay_passes = 0, rejected = 0;
  for (uint32_t seed = 0; seed < kPrograms; ++seed) {
    SCOPED_TRACE(seed);
    const auto eager = support::seeded<Model>(seed);
    Tensors expected;
    try {
      expected =
          observe(*eager, [&](Tensor a, Tensor b) { return eager->forward(a, b); }, eager_passes);
    } catch (const c10::Error&) {
      ++rejected;  // Autograd forbids some writes to views.
      continue;
    }
    const auto model = support::seeded<Model>(seed);
    const auto net = bg::wrap(model);
    const auto replay = [&](const Tensor& a, const Tensor& b) {
      return bg::Program(net.trace(a, b).graph())({a, b});
    };
    EXPECT_NO_THROW(
        EXPECT_TRUE(support::same_bits(expected, observe(*model, replay, replay_passes))));
    const auto twin = support::seeded<Model>(seed);
    EXPECT_NO_THROW(
        EXPECT_TRUE(support::same_bits(expected, observe(*twin, bg::wrap(twin), eager_passes))));
  }
  EXPECT_LT(rejected, kPrograms / 10);
  EXPECT_GT(replay_passes, kPrograms);
}

/// Gradients may be summed in another order.
testing::AssertionResult agree(const Tensors& a, const Tensors& b) {
  if (a.size() != b.size()) return support::same_bits(a, b);
  for (size_t i = 0; i < a.size(); ++i) {
    const bool close = a[i].defined() && b[i].defined() && torch::allclose(a[i], b[i], 1e-4, 1e-4);
    if (!close && !support::same_bits(a[i], b[i]))
      return support::same_bits(a[i], b[i]) << " at " << i;
  }
  return testing::AssertionSuccess();
}

TEST_F(RandomProgram, EveryPassKeepsResultsAndGradients) {
  using Pass = bg::PassReport (*)(bg::GraphEditor&);
  const std::vector<Pass> all{bg::eliminate_dead_code, bg::eliminate_common_subexpressions,
                              bg::fold_constants, bg::rewrite_in_place};
  std::map<std::string, int64_t> changes;
  for (uint32_t seed = 0; seed < 400; ++seed) {
    SCOPED_TRACE(seed);
    const auto eager = support::seeded<Model>(seed);
    int passes = 0;
    Tensors expected;
    try {
      expected = observe(*eager, [&](Tensor a, Tensor b) { return eager->forward(a, b); }, passes);
    } catch (const c10::Error&) {
      continue;
    }
    for (size_t chosen = 0; passes == 2 && chosen <= all.size(); ++chosen) {
      const auto edit = [&](bg::GraphEditor& editor) {
        for (const Pass pass : chosen < all.size() ? std::vector{all[chosen]} : all) {
          const bg::PassReport report = pass(editor);
          changes[report.pass] += report.total();
          EXPECT_EQ(report.reverted, 0);
        }
      };
      const auto model = support::seeded<Model>(seed);
      const Tensor leaf = torch::zeros({4, 6}, torch::requires_grad());
      const auto edited = bg::wrap(model).trace(torch::zeros({4, 6}), leaf * 2).transform(edit);
      int unused = 0;
      EXPECT_NO_THROW(EXPECT_TRUE(agree(expected, observe(*model, edited, unused))) << chosen);
    }
  }
  for (const auto& [pass, count] : changes) EXPECT_GT(count, 100) << pass;
}

TEST_F(RandomProgram, OptimizedForInferenceItEqualsEager) {
  const torch::NoGradGuard no_grad;
  int compared = 0;
  for (uint32_t seed = 0; seed < 600; seed += 2) {
    SCOPED_TRACE(seed);
    const auto eager = support::seeded<Model>(seed);
    const auto model = support::seeded<Model>(seed);
    eager->eval();
    model->eval();
    const auto calls = [](const auto& forward, Model& state) {
      Tensors seen;
      torch::manual_seed(3);
      for (int call = 0; call < 2; ++call) {
        const Tensors inputs{torch::randn({4, 6}), torch::randn({4, 6})};
        for (const Tensor& result : forward(inputs[0], inputs[1])) seen.push_back(result.clone());
        seen.insert(seen.end(), {inputs[0], inputs[1], state.state.clone()});
      }
      return seen;
    };
    Tensors expected;
    try {
      expected =
          calls([&](const Tensor& a, const Tensor& b) { return eager->forward(a, b); }, *eager);
    } catch (const c10::Error&) {
      continue;
    }
    const auto traced = bg::wrap(model).trace(torch::zeros({4, 6}), torch::zeros({4, 6}));
    EXPECT_TRUE(agree(expected, calls(bg::optimize_for_inference(traced), *model)));
    ++compared;
  }
  EXPECT_GT(compared, 100);
}

}  // namespace program_test
