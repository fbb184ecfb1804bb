#include <random>

#include "coverage/cases.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>
#endif

namespace program_test {

using coverage::Tensors;

/// A random program of views, writes and pure ops. It follows from the seed and from shapes alone,
/// so it is the same when run and when traced. Odd seeds checkpoint some nested regions of it.
class Program {
 public:
  /// Writes to the last two of `sources`, and to their views, are made without grad.
  Program(uint32_t seed, Tensors sources)
      : engine_(seed / 2),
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
        return x.uniform_();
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
        return torch::dropout(x, 0.5, true);
      default:
        return torch::stack({x, -x}).sum(-1);
    }
  }

  std::mt19937 engine_;
  bool checkpointed_;
  Tensors values_;
  std::vector<bool> of_model_;
};

struct Model : nn::Module {
  explicit Model(uint32_t program) : seed(program) {}
  Tensors forward(const Tensor& data, const Tensor& activation) {
    return Program(seed, {data, activation, weight, state}).run();
  }
  uint32_t seed;
  Tensor weight = register_parameter("weight", torch::randn({4, 6}));
  Tensor state = register_buffer("state", torch::randn({4, 6}));
};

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
      return support::replayed(net, a, b);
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
