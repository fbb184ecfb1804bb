// libtorch's global settings, changed inside forward or a constructor, or between calls.

#include <c10/util/ScopeExit.h>

#include "support/checks.h"

namespace settings_test {

using support::frozen;
using support::refuses;
using support::same_bits;

[[nodiscard]] auto default_dtype(at::ScalarType dtype) {
  const caffe2::TypeMeta outer = torch::get_default_dtype();
  torch::set_default_dtype(c10::scalarTypeToTypeMeta(dtype));
  return c10::make_scope_exit([outer] { torch::set_default_dtype(outer); });
}

TEST(Settings, TheDefaultDtypeIsFollowedInAndAroundForward) {
  const auto body = [](const Tensor& x) {
    const Tensor outside = torch::arange(3) / 7;
    const auto wide = default_dtype(at::kDouble);
    return torch::cat({x, (torch::arange(3) / 7 - outside).mul(1e9).to(at::kFloat)});
  };
  const Tensor x = torch::ones(1);
  const auto traced = support::wrap_lambda(body).trace(x);
  EXPECT_TRUE(same_bits(frozen(traced)(x), body(x)));
  EXPECT_EQ(torch::get_default_dtype(), at::kFloat);
  const auto half = default_dtype(at::kBFloat16);
  EXPECT_TRUE(same_bits(support::edited(traced)(x), body(x)));
}

TEST(Settings, ADeferredModelKeepsTheDefaultDtypeOfItsConstruction) {
  const auto construct = [] {
    torch::manual_seed(0);
    nn::Linear model(32, 4);
    model->register_buffer("frequencies", torch::arange(4) / 3);
    return model;
  };
  const auto in_bfloat16 = [](const auto& make) {
    const auto half = default_dtype(at::kBFloat16);
    return make();
  };
  const nn::Linear eager = in_bfloat16(construct);
  for (const nn::Linear& model : {bg::defer([&] { return in_bfloat16(construct); }),
                                  in_bfloat16([&] { return bg::defer(construct); })}) {
    bg::materialize(bg::wrap(model));
    EXPECT_TRUE(same_bits(model->parameters(), eager->parameters()));
    EXPECT_TRUE(same_bits(model->buffers(), eager->buffers()));
    EXPECT_EQ(torch::get_default_dtype(), at::kFloat);
  }
}

TEST(Settings, AChoiceOfKernelsInsideForwardIsRefused) {
  at::Context& context = at::globalContext();
  const int threads = at::get_num_threads();
  const std::vector<std::pair<std::string, std::function<void(bool)>>> settings{
      {"oneDNN", [&](bool on) { context.setUserEnabledMkldnn(!on); }},
      {"attention", [&](bool on) { context.setSDPUseFlash(!on); }},
      {"deterministic", [&](bool on) { context.setDeterministicAlgorithms(on, false); }},
      {"precision", [&](bool on) { context.setAllowTF32CuBLAS(on); }},
      {"threads", [&](bool on) { at::set_num_threads(threads + int{on}); }},
      {"denormals", [&](bool on) { at::Context::setFlushDenormal(on); }}};
  const Tensor x = torch::ones(2);
  for (const auto& [name, set] : settings) {
    bool around = false;
    const auto net = support::wrap_lambda([&set, &around](const Tensor& input) {
      set(true);
      Tensor result = input.exp();
      set(around);
      return result;
    });
    EXPECT_TRUE(refuses([&] { support::replayed(net, x); },
                        {"settings_test.cpp:", name, "around the call"}));
    around = true;
    set(true);
    EXPECT_TRUE(same_bits(support::replayed(net, x), x.exp())) << name;
    set(false);
  }
}

}  // namespace settings_test
