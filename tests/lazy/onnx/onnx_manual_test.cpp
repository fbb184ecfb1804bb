// Holds the manual's list of what does not export against every op that libtorch has.

#include "support/onnx_manual.h"
#include "lazy/onnx/hard_values.h"

namespace onnx_manual_test {

using rule_cases::RuleCase;
using rule_cases::Tensors;

/// One way to guess the arguments of an op from its schema.
struct Guess {
  std::vector<int64_t> sizes;
  at::ScalarType dtype;
  int64_t integer;
};

Tensor guess_tensor(const std::string& name, const Guess& guess) {
  if (name.find("ind") != std::string::npos) return torch::zeros(guess.sizes, torch::kLong);
  if (name == "mask" || name == "condition") return torch::rand(guess.sizes) > 0.5;
  return guess.dtype == at::kLong ? torch::randint(1, 3, guess.sizes)
                                  : torch::rand(guess.sizes, guess.dtype) * 0.8 + 0.1;
}

std::optional<c10::IValue> guess_constant(const c10::Argument& formal, const Guess& guess) {
  if (formal.default_value()) return formal.default_value();
  const std::string type = formal.real_type()->str();
  if (type.ends_with('?')) return c10::IValue();
  const bool is_axis =
      formal.name().find("dim") != std::string::npos || formal.name().starts_with("axis");
  const int64_t integer = is_axis ? int64_t{formal.name().ends_with('2')} : guess.integer;
  if (type == "int" || type == "SymInt" || type == "Scalar") return integer;
  if (type == "float") return 0.5;
  if (type == "bool") return false;
  if (type != "int[]" && type != "SymInt[]") return std::nullopt;
  if (formal.name() == "size" || formal.name() == "shape") return guess.sizes;
  return std::vector<int64_t>(formal.N().value_or(1), integer);
}

/// Returns a call of `op` on guessed arguments, or nothing if it has one of another type.
std::optional<RuleCase> guess_call(const c10::OperatorHandle& op, const Guess& guess) {
  RuleCase test{rule_cases::Kind::kSums, c10::toString(op.operator_name())};
  torch::jit::Stack constants;
  for (const c10::Argument& formal : op.schema().arguments()) {
    const bool is_tensor = formal.type()->str() == "Tensor" || formal.type()->str() == "Tensor[]";
    const auto constant = is_tensor ? std::optional(c10::IValue()) : guess_constant(formal, guess);
    if (!constant || formal.is_out()) return std::nullopt;
    constants.push_back(*constant);
    if (is_tensor)
      test.inputs.emplace_back([name = formal.name(), guess] { return guess_tensor(name, guess); });
  }
  if (test.inputs.size() > 4) return std::nullopt;
  if (test.inputs.empty()) test.inputs.push_back(coverage::real({1}));
  test.call = [op, constants](nn::Module* /*layer*/, const Tensors& inputs) {
    torch::jit::Stack stack = constants;
    auto input = inputs.begin();
    for (size_t i = 0; i < stack.size(); ++i) {
      const std::string type = op.schema().arguments()[i].type()->str();
      if (type == "Tensor") stack[i] = input++->clone();
      if (type == "Tensor[]") stack[i] = Tensors(2, *input++);
    }
    op.callBoxed(stack);
    Tensors results;
    for (const c10::IValue& result : stack) {
      if (result.isTensor()) results.push_back(result.toTensor());
      if (result.isTensorList())
        std::ranges::copy(result.toTensorVector(), std::back_inserter(results));
    }
    return results;
  };
  return test;
}

/// Returns the overloads of libtorch's public ops that give tensors, by their names.
std::map<std::string, std::vector<c10::OperatorHandle>> public_ops() {
  std::map<std::string, std::vector<c10::OperatorHandle>> ops;
  for (const c10::OperatorName& full : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(full);
    if (!op || !full.name.starts_with("aten::") || full.name.starts_with("aten::_") ||
        op->schema().returns().empty() ||
        !op->schema().returns()[0].type()->str().starts_with("Tensor"))
      continue;
    ops[full.name.substr(6, full.name.size() - (full.name.ends_with('_') ? 7 : 6))].push_back(*op);
  }
  return ops;
}

/// Returns whether a guessed call of the op exports, or nothing if eager takes no guess.
std::optional<bool> exports_when_guessed(const std::string& name, const c10::OperatorHandle& op) {
  for (const at::ScalarType dtype : {at::kFloat, at::kLong, at::kComplexFloat}) {
    for (const std::vector<int64_t>& sizes :
         {std::vector<int64_t>{3, 3}, {3}, {2, 2, 2}, {2, 2, 2, 2}, {2, 2, 2, 2, 2}}) {
      for (const int64_t integer : {1, 2}) {
        const std::optional<RuleCase> test = guess_call(op, {sizes, dtype, integer});
        if (!test) return std::nullopt;
        const auto subject = test->subject();
        const auto trial = make_trial(*test, *subject, "ordinary", test->draw(), at::kFloat);
        if (!trial) continue;
        try {
          const support::OnnxFile file(bg::wrap(subject).trace(trial->inputs));
          const bool is_open = file.metadata().contains("blockgraph.random") ||
                               name.find("empty") != std::string::npos ||
                               name.starts_with("resize");
          if (!is_open) {
            EXPECT_TRUE(meets(*trial, file(trial->inputs))) << test->name;
          }
          return true;
        } catch (const bg::Error& error) {
          EXPECT_TRUE(support::is_foretold_by_the_manual(error.msg())) << test->name;
          return false;
        }
      }
    }
  }
  return std::nullopt;
}

/// Returns the ops of the rules' cases that export.
std::set<std::string> ops_of_cases() {
  std::set<std::string> ops;
  for (const RuleCase& test : rule_cases::all()) {
    for (const at::ScalarType dtype : {at::kFloat, at::kComplexFloat}) {
      Tensors inputs = test.draw();
      if (inputs[0].is_floating_point()) inputs[0] = inputs[0].to(dtype);
      try {
        const auto traced = bg::wrap(test.subject()).trace(inputs);
        const support::OnnxFile file(traced);
        for (const std::string& text : support::ops_of(traced.graph()))
          ops.insert(text.substr(text.rfind(' ') + 1));
        break;
      } catch (const c10::Error&) {
        continue;  // The tests of the rules look at that.
      }
    }
  }
  return ops;
}

TEST(OnnxManual, EveryOpOfLibtorchExportsOrIsListed) {
  const torch::NoGradGuard no_grad;
  const std::set<std::string> tested = ops_of_cases();
  std::set<std::string> unused = support::ops_that_never_export();
  std::vector<std::string> unknown;
  int exporting = 0;
  for (const auto& [name, overloads] : public_ops()) {
    const std::string listing = support::listing_of(name);
    unused.erase(listing);
    // The families that a `*` stands for have kernels which crash on guessed arguments.
    if (!listing.empty() && listing != name) continue;
    bool exports = tested.contains(name) || tested.contains(name + '_');
    // Nor do the kernels of these check their arguments, and they have cases of their own.
    const bool is_unchecked = name == "native_batch_norm" || name == "lstm";
    for (const c10::OperatorHandle& op : is_unchecked ? decltype(overloads)() : overloads)
      exports |= exports_when_guessed(name, op).value_or(false);
    exporting += int{exports};
    EXPECT_FALSE(exports && !listing.empty())
        << name << " exports, and is listed as if it never did";
    if (!exports && listing.empty() && !support::has_limits(name)) unknown.push_back(name);
  }
  std::cout << exporting << " ops export\n";
  EXPECT_EQ(c10::Join(" ", unknown), "") << "These are neither seen to export nor listed.";
#if TORCH_VERSION_MINOR == 14  // The manual is for the pinned libtorch.
  EXPECT_THAT(unused, testing::IsEmpty());
#endif
}

}  // namespace onnx_manual_test
