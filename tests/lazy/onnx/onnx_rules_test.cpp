// Compares every ONNX rule with eager in ONNX Runtime.

#include <regex>

#include "lazy/onnx/hard_values.h"
#include "support/onnx_manual.h"

namespace onnx_rules_test {

using rule_cases::Kind;
using rule_cases::RuleCase;
using rule_cases::Subject;
using rule_cases::Tensors;
using rule_cases::Trial;
using support::OnnxFile;

/// Exports a case and runs the trials that `make_trials` gives. Returns whether it did, and not if
/// the export names an op that it refuses.
bool compare(const std::string& title, const std::shared_ptr<Subject>& subject,
             const Tensors& example,
             const std::function<std::vector<Trial>(const OnnxFile&)>& make_trials,
             int64_t opset = 20) {
  try {
    const OnnxFile file(bg::wrap(subject).trace(example), {.opset = opset});
    // What draws, or changes its weights, has tests of its own.
    if (file.metadata().contains("blockgraph.random") || file.inputs().size() > example.size())
      return false;
    const std::vector<Trial> trials = make_trials(file);
    keep_for_other_engines(title, file, trials);
    for (const Trial& trial : trials) EXPECT_TRUE(meets(trial, file(trial.inputs))) << title;
    return true;
  } catch (const bg::Error& error) {
    if (error.msg().find("no one graph holds") == std::string::npos) {
      EXPECT_TRUE(support::is_foretold_by_the_manual(error.msg())) << title;
    }
  } catch (const std::exception& error) {
    ADD_FAILURE() << title << ": " << error.what();
  }
  return false;
}

class OnnxRules : public testing::TestWithParam<at::ScalarType> {};

TEST_P(OnnxRules, EqualEagerOnHardValuesOrAreRefused) {
  const torch::NoGradGuard no_grad;
  const at::ScalarType dtype = GetParam();
  int accepted = 0;
  int exported = 0;
  for (const RuleCase& test : rule_cases::all()) {
    const auto subject = test.subject();
    if (at::isFloatingType(dtype)) subject->to(dtype);
    if (dtype != at::kFloat && std::ranges::none_of(test.draw(), &Tensor::is_floating_point) &&
        subject->parameters().empty())
      continue;
    const std::vector<Trial> trials = hard_trials(test, *subject, dtype, /*in_float=*/false);
    if (trials.empty()) continue;
    ++accepted;
    exported += int{compare(
        c10::str(dtype, " ", test.name), subject, trials[0].inputs, [&](const OnnxFile& file) {
          const bool in_float =
              dtype == at::kDouble && std::ranges::count(file.operators(), "Cast to=1") > 0;
          return in_float ? hard_trials(test, *subject, dtype, in_float) : trials;
        })};
  }
  std::cout << exported << " of " << accepted << " cases export\n";
  EXPECT_GT(exported, accepted * (at::isComplexType(dtype) ? 0.6 : 0.9));
}

INSTANTIATE_TEST_SUITE_P(Each, OnnxRules,
                         testing::Values(at::kFloat, at::kDouble, at::kHalf, at::kBFloat16,
                                         at::kLong, at::kInt, at::kShort, at::kChar, at::kByte,
                                         at::kBool, at::kComplexFloat),
                         [](const auto& dtype) { return c10::toString(dtype.param); });

/// Returns the inputs with `size` along `axis`, for each that has there what the first input has.
Tensors resized(Tensors inputs, int64_t axis, const std::function<Tensor(const Tensor&)>& resize) {
  const int64_t size = inputs[0].size(axis);
  for (Tensor& x : inputs) {
    if (axis < x.dim() && x.size(axis) == size) x = resize(x);
  }
  return inputs;
}

TEST(OnnxRules, EqualEagerOnEmptyAxesWhetherFixedOrNamed) {
  const torch::NoGradGuard no_grad;
  // On empty tensors, libtorch's own kernels for these give wrong sizes or uninitialised memory, or
  // crash.
  const std::regex broken(
      "[uU]nshuffle|Multi(Label)?Margin|multi(label)?_margin|_weight_norm|flash_attention");
  int exported = 0;
  for (const RuleCase& test : rule_cases::all()) {
    if (std::regex_search(test.name, broken)) continue;
    const Tensors tame = test.draw();
    const auto subject = test.subject();
    for (int64_t axis = 0; axis < tame[0].dim() && tame[0].numel() > 0 && tame[0].numel() < 1000;
         ++axis) {
      const Tensors inputs =
          resized(tame, axis, [&](const Tensor& x) { return x.narrow(axis, 0, 0).clone(); });
      const auto empty = make_trial(test, *subject, "empty", inputs, at::kFloat);
      const auto full = make_trial(test, *subject, "ordinary", tame, at::kFloat);
      if (!empty || !full || empty->expected.empty()) continue;
      const std::string title = c10::str("Float ", test.name, ", empty along ", axis);
      exported += int{
          compare(title, subject, inputs, [&](const OnnxFile&) { return std::vector{*empty}; })};
      // Some kernels pass over their checks for an empty tensor, and take no other size than one.
      if (!make_trial(
              test, *subject, "twice",
              resized(tame, axis, [&](const Tensor& x) { return torch::cat({x, x}, axis); }),
              at::kFloat))
        continue;
      const Tensors named = resized(tame, axis, [&](const Tensor& x) {
        std::vector<bg::Size> sizes(x.sizes().begin(), x.sizes().end());
        sizes[axis] = bg::Dim("n", 0, x.size(axis), x.size(axis));
        return bg::lazy_tensor(sizes, x.options());
      });
      exported += int{compare(title + ", named", subject, named,
                              [&](const OnnxFile&) { return std::vector{*full, *empty}; })};
    }
  }
  std::cout << exported << " cases and axes export\n";
  EXPECT_GT(exported, 1500);
}

TEST(OnnxRules, EqualEagerInEveryOpset) {
  const torch::NoGradGuard no_grad;
  std::map<int64_t, int> exported;
  for (const RuleCase& test : rule_cases::all()) {
    const auto subject = test.subject();
    const auto trial = make_trial(test, *subject, "ordinary", test.draw(), at::kFloat);
    for (const int64_t opset : {17, 18, 19, 21, 22, 23, 24}) {
      if (!trial) break;
      exported[opset] += int{compare(
          c10::str("Float ", test.name, " in opset ", opset), subject, trial->inputs,
          [&](const OnnxFile&) { return std::vector{*trial}; }, opset)};
    }
  }
  EXPECT_GT(exported[17], exported[24] - 10);
  EXPECT_GT(exported[17], 500);
}

}  // namespace onnx_rules_test
