#include "coverage/cases.h"

namespace effects_test {

using Init = void (*)(Tensor);

/// Materialising `after` alone has to skip exactly the words that `before` takes.
struct TwoInits : nn::Module {
  TwoInits(Init init, int64_t count, at::ScalarType dtype) {
    init(register_buffer("before", torch::empty({count}, dtype)));
    after = register_module("after", nn::Linear(3, 3));
  }
  nn::Linear after = nullptr;
};

TEST(Effects, DrawCountsMatchTheKernels) {
  const std::vector<Init> inits{[](Tensor t) { t.uniform_(); }, [](Tensor t) { t.normal_(); },
                                [](Tensor t) { t.slice(0, 0, {}, 2).uniform_(); },
                                [](Tensor t) { t.slice(0, 0, {}, 2).normal_(); },
                                [](Tensor t) { t.bernoulli_(); }};
  for (size_t i = 0; i < inits.size(); ++i) {
    for (const auto dtype : {at::kFloat, at::kDouble, at::kBFloat16, at::kHalf}) {
      for (const int64_t count : {0, 1, 15, 16, 17, 32, 1000, 70001}) {
        SCOPED_TRACE(c10::str("init ", i, ' ', dtype, ' ', count));
        const auto eager = support::seeded<TwoInits>(inits[i], count, dtype);
        const Tensor state = support::generator_state();
        torch::manual_seed(0);
        const auto model =
            bg::defer([&] { return std::make_shared<TwoInits>(inits[i], count, dtype); });
        const Tensor next = torch::rand(4);
        at::globalContext().defaultGenerator(at::kCPU).unsafeGetGeneratorImpl()->set_state(
            *state.unsafeGetTensorImpl());
        EXPECT_TRUE(support::same_bits(torch::rand(4), next));
        bg::materialize(bg::wrap(model)["after"]);
        EXPECT_TRUE(support::same_bits(eager->after->weight, model->after->weight));
      }
    }
  }
}

bool counts_as_random(const std::function<Tensor(Tensor)>& body) {
  const bg::Graph graph = support::wrap_lambda(body).trace(torch::full({1, 2, 4, 4}, 0.5)).graph();
  return std::ranges::any_of(graph.nodes(), &bg::Node::is_random);
}

TEST(Effects, AnOpIsRandomIfItsKernelDraws) {
  const std::vector<std::function<Tensor(Tensor)>> bodies{
      [](Tensor x) { return torch::dropout(x, 0.5, true); },
      [](Tensor x) { return torch::dropout(x, 0.5, false); },
      [](Tensor x) { return torch::dropout(x, 0, true); },
      [](Tensor x) { return std::get<0>(torch::native_dropout(x, 0.5, true)); },
      [](Tensor x) { return std::get<0>(torch::native_dropout(x, 0.5, false)); },
      [](Tensor x) { return torch::rrelu(-x, 0.1, 0.3, true); },
      [](Tensor x) { return torch::rrelu(-x, 0.1, 0.3, false); },
      [](Tensor x) { return torch::scaled_dot_product_attention(x, x, x); },
      [](Tensor x) { return torch::scaled_dot_product_attention(x, x, x, {}, 0.5); },
      [](Tensor x) { return x.flatten().multinomial(2); },
      [](Tensor x) { return torch::poisson(x); },
      [](Tensor x) { return x * torch::randperm(4); },
      [](Tensor x) { return x.softmax(1); }};
  for (size_t i = 0; i < bodies.size(); ++i) {
    const Tensor before = support::generator_state();
    bodies[i](torch::full({1, 2, 4, 4}, 0.5));
    const bool draws = !support::same_bits(before, support::generator_state());
    EXPECT_EQ(counts_as_random(bodies[i]), draws) << "body " << i;
  }
}

TEST(Effects, AReadSeesEveryWriteOfAKernel) {
  namespace F = nn::functional;
  const std::vector<void (*)(Tensor, Tensor)> writes{
      [](Tensor x, Tensor t) { torch::batch_norm(x, {}, {}, t, t + 1, true, 0.1, 1e-5, false); },
      [](Tensor x, Tensor t) { torch::batch_norm(x, {}, {}, t, t + 1, false, 0.1, 1e-5, false); },
      [](Tensor x, Tensor t) { torch::instance_norm(x, {}, {}, t, t + 1, true, 0.1, 1e-5, false); },
      [](Tensor, Tensor t) {
        F::embedding(torch::arange(1), t.view({1, 2}), F::EmbeddingFuncOptions().max_norm(1));
      },
      [](Tensor x, Tensor t) { torch::var_out(t, x, at::IntArrayRef{0, 2}); },
      [](Tensor x, Tensor t) { torch::abs_out(t, x[0].sum(1)); },
      [](Tensor, Tensor t) { torch::_foreach_add_({t}, 1); },
      [](Tensor, Tensor t) { t.index_put_({t > 0}, 3); }};
  const Tensor x = torch::arange(12.0).view({2, 2, 3});
  for (size_t i = 0; i < writes.size(); ++i) {
    const auto body = [&](const Tensor& input) {
      const Tensor target = torch::ones(2);
      writes[i](input, target);
      return input * target.sum().item();
    };
    EXPECT_TRUE(support::same_bits(body(x), support::replayed(support::wrap_lambda(body), x)))
        << "write " << i;
  }
}

}  // namespace effects_test
