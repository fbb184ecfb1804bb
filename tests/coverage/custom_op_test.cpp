#include <torch/library.h>

#include "coverage/cases.h"

namespace custom_op_test {

using testing::HasSubstr;

int kernel_calls = 0;

/// Doubles the first column.
Tensor first_column(const Tensor& x) {
  ++kernel_calls;
  const Tensor input = x.contiguous();
  Tensor result = torch::empty({x.size(0)});
  for (int64_t row = 0; row < x.size(0); ++row) {
    result.data_ptr<float>()[row] = 2 * input.const_data_ptr<float>()[row * x.size(1)];
  }
  return result;
}

void increment(const Tensor& x) {
  for (float& value : std::span(x.data_ptr<float>(), x.numel())) ++value;
}

Tensor inverted(const Tensor& x) { return torch::linalg_inv(x); }

Tensor positives(const Tensor& x) { return x.masked_select(x > 0); }

torch::jit::Stack call(const std::string& name, const Tensor& x) {
  torch::jit::Stack stack{x};
  c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "").callBoxed(stack);
  return stack;
}

struct FirstColumn : torch::autograd::Function<FirstColumn> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& x) {
    context->saved_data["columns"] = x.size(1);
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return call("custom::with_autograd", x)[0].toTensor();
  }
  static std::vector<Tensor> backward(torch::autograd::AutogradContext* context,
                                      std::vector<Tensor> grads) {
    return {torch::constant_pad_nd(2 * grads[0].unsqueeze(1),
                                   {0, context->saved_data["columns"].toInt() - 1})};
  }
};

#pragma GCC diagnostic ignored "-Wpedantic"  // The macro uses __COUNTER__.
TORCH_LIBRARY(custom, library) {
  for (const std::string name :
       {"cpu_only", "with_meta", "with_autograd", "with_rule", "wrong_rule", "large"}) {
    library.def((name + "(Tensor x) -> Tensor").c_str());
    library.impl(name.c_str(), c10::kCPU, first_column);
  }
  library.impl("with_meta", c10::kMeta, [](const Tensor& x) { return x.new_empty({x.size(0)}); });
  library.impl("with_autograd", torch::dispatch(c10::DispatchKey::Autograd, [](const Tensor& x) {
                 return FirstColumn::apply(x);
               }));
  library.def("catch_all", first_column);
  library.def("composed", [](const Tensor& x) { return x.select(1, 0) * 2; });
  library.def("increment_(Tensor(a!) x) -> ()");
  library.impl("increment_", c10::kCPU, increment);
  library.def("inverse(Tensor x) -> Tensor");
  library.impl("inverse", c10::kCPU, inverted);
  library.def("positives(Tensor x) -> Tensor");
  library.impl("positives", c10::kCPU, positives);
}

bg::Net<support::Lambda> calling(const std::string& op) {
  return support::wrap_lambda(
      [op](const Tensor& x) { return call(op, x.sin())[0].toTensor() + 1; });
}

/// Traces on a lazy input, and returns the probes that it took.
std::string check_replay(const std::string& op) {
  coverage::ProbeLog probes;
  const auto traced = calling(op).trace(bg::lazy_tensor({3, 4}));
  const Tensor x = torch::randn({3, 4});
  EXPECT_THAT(support::ops_of(traced.graph()), testing::ElementsAre(" sin", ' ' + op, " add"));
  EXPECT_TRUE(support::same_bits(x.sin().select(1, 0) * 2 + 1, support::frozen(traced)(x))) << op;
  return probes.take();
}

TEST(CustomOp, AKernelThatNeedsDataRunsOnZerosOnce) {
  for (const std::string op : {"custom::cpu_only", "custom::catch_all"}) {
    EXPECT_THAT(check_replay(op), HasSubstr(op + " has no shape rule"));
    EXPECT_THAT(check_replay(op), HasSubstr("its last run"));
  }
}

TEST(CustomOp, AMetaKernelOrAKernelOfOtherOpsNeedsNoProbe) {
  EXPECT_EQ(check_replay("custom::with_meta"), "");
  EXPECT_EQ(check_replay("custom::composed"), "");
}

TEST(CustomOp, KeepsItsAutogradKernel) {
  const Tensor x = torch::randn({3, 4}, torch::requires_grad());
  const auto traced = calling("custom::with_autograd").trace(x);
  EXPECT_TRUE(traced.graph().value(traced.graph().outputs()[0]).type().requires_grad);
  EXPECT_TRUE(support::same_bits(torch::autograd::grad({(x.sin().select(1, 0) * 2).sum()}, {x}),
                                 torch::autograd::grad({support::frozen(traced)(x).sum()}, {x})));
}

TEST(CustomOp, WritesOncePerReplayAndNeverWhenTraced) {
  const Tensor x = torch::zeros(3);
  const auto traced = support::wrap_lambda([](const Tensor& input) {
                        call("custom::increment_", input);
                        return input * 2;
                      }).trace(x);
  EXPECT_TRUE(support::same_bits(x, torch::zeros(3)));
  EXPECT_TRUE(support::same_bits(support::frozen(traced)(x), torch::full({3}, 2.0)));
  EXPECT_TRUE(support::same_bits(x, torch::ones(3)));
}

TEST(CustomOp, MayBeRegisteredAfterTheFirstTrace) {
  check_replay("custom::with_meta");
  static const auto* const late = [] {
    auto* library =
        new torch::Library(torch::Library::DEF, "late", std::nullopt, __FILE__, __LINE__);
    library->def("op(Tensor x) -> Tensor");
    library->impl("op", torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, first_column));
    return library;
  }();
  ASSERT_NE(late, nullptr);
  check_replay("late::op");
}

std::vector<Tensor> one_per_row(at::ArrayRef<c10::IValue> arguments) {
  const Tensor& x = arguments[0].toTensor();
  return {x.new_empty({x.size(0)})};
}

TEST(CustomOp, ARuleSparesTheProbe) {
  bg::set_shape_rule("custom::with_rule", one_per_row);
  kernel_calls = 0;
  calling("custom::with_rule").trace(bg::lazy_tensor({1 << 20, 1 << 20}));
  EXPECT_EQ(kernel_calls, 0);
  EXPECT_EQ(check_replay("custom::with_rule"), "");
  EXPECT_TRUE(support::refuses([] { bg::set_shape_rule("custom::missing", one_per_row); },
                               {"no op named custom::missing"}));
}

TEST(CustomOp, AWrongRuleIsRefused) {
  const Tensor x = torch::ones({3, 4});
  bg::set_shape_rule("custom::wrong_rule",
                     [](auto a) { return std::vector{torch::empty_like(a[0].toTensor())}; });
  const auto traced = calling("custom::wrong_rule").trace(x);
  EXPECT_TRUE(support::refuses(
      [&] { support::frozen(traced)(x); },
      {"graph: custom::wrong_rule", "float32[3], but float32[3, 4]", "set_shape_rule"}));
  bg::set_shape_rule("custom::wrong_rule", [](auto) { return std::vector<Tensor>(); });
  EXPECT_TRUE(
      support::refuses([&] { calling("custom::wrong_rule").trace(x); }, {"gave 0 tensors"}));
}

TEST(CustomOp, AShapeThatDependsOnValuesIsRefusedAtReplay) {
  const Tensor x = torch::ones({3, 4});
  const auto traced = calling("custom::positives").trace(x);
  EXPECT_TRUE(support::refuses([&] { support::frozen(traced)(x); },
                               {"graph: custom::positives", "must not depend on values"}));
}

TEST(CustomOp, OneThatFailsOnZerosRunsOnRealInputs) {
  const Tensor x = torch::eye(3) * 2;
  EXPECT_TRUE(
      support::same_bits(support::replayed(calling("custom::inverse"), x), inverted(x.sin()) + 1));
  EXPECT_TRUE(support::refuses([] { calling("custom::inverse").trace(bg::lazy_tensor({3, 3})); },
                               {"ran on zeros", "set_shape_rule"}));
}

TEST(CustomOp, TheProbeHasALimit) {
  kernel_calls = 0;
  EXPECT_TRUE(support::refuses(
      [] { calling("custom::large").trace(bg::lazy_tensor({1 << 13, (1 << 13) + 1})); },
      {"custom::large has no shape rule", "past the limit", "set_shape_rule"}));
  EXPECT_EQ(kernel_calls, 0);
}

}  // namespace custom_op_test
