#include "lazy/onnx/hard_values.h"

#include <fstream>

namespace rule_cases {
namespace {

constexpr double kInfinite = std::numeric_limits<double>::infinity();

struct Limits {
  explicit Limits(at::ScalarType dtype) {
    AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, dtype, "limits", [&] {
      epsilon = std::numeric_limits<scalar_t>::epsilon();
      least = std::numeric_limits<scalar_t>::min();
      most = std::numeric_limits<scalar_t>::max();
    });
  }
  double epsilon = 0, least = 0, most = 0;
};

bool is_inexact(at::ScalarType dtype) {
  return at::isFloatingType(dtype) || at::isComplexType(dtype);
}

/// Returns the ends of a dtype's range, its special values, and the places at which functions turn.
Tensor special_values(at::ScalarType dtype) {
  if (dtype == at::kBool) return torch::tensor({false, true});
  if (!at::isFloatingType(dtype)) {
    int64_t most = 0;
    AT_DISPATCH_INTEGRAL_TYPES(dtype, "most", [&] { most = std::numeric_limits<scalar_t>::max(); });
    const Tensor sizes = torch::tensor(
        std::vector<int64_t>{1, 2, 3, 7, 8, 31, 32, 63, 64, 100, (1 << 24) + 1, 3'000'000'000,
                             (int64_t{1} << 53) + 1, most / 2 + 1, most - 1, most});
    return torch::cat({sizes, -sizes, torch::tensor({int64_t{0}, -most - 1})}).to(dtype);
  }
  const Limits limits(dtype);
  const Tensor sizes = torch::tensor({0.0,
                                      limits.least,
                                      std::sqrt(limits.least) / 8,
                                      1e-8,
                                      1e-4,
                                      0.1,
                                      0.5,
                                      1 - limits.epsilon,
                                      1.0,
                                      1.5,
                                      2.0,
                                      2.5,
                                      3.0,
                                      4.0,
                                      9.0,
                                      17.0,
                                      30.0,
                                      80.0,
                                      100.0,
                                      1e4,
                                      1e9,
                                      std::sqrt(limits.most) * 8,
                                      limits.most,
                                      kInfinite},
                                     at::kDouble);
  return torch::cat({sizes, -sizes, torch::full({1}, std::nan(""), at::kDouble)}).to(dtype);
}

Tensor pick(const Tensor& values, at::IntArrayRef sizes) {
  return values.take(torch::randint(values.numel(), sizes));
}

/// Returns numbers of all magnitudes from 1e-6 to 1e3.
Tensor ordinary_values(at::IntArrayRef sizes, at::ScalarType dtype) {
  if (!is_inexact(dtype))
    return torch::randint(dtype == at::kBool ? 0 : -9, dtype == at::kBool ? 2 : 10, sizes)
        .to(dtype);
  return (torch::randn(sizes, at::isComplexType(dtype) ? dtype : at::kFloat) *
          torch::pow(10, torch::rand(sizes) * 8 - 6))
      .to(dtype);
}

struct Regime {
  std::string name;
  /// Gets a tame input of floats and its position, and returns one of the dtype under test.
  std::function<Tensor(const Tensor&, size_t)> make;
};

std::vector<Regime> elementwise_regimes(at::ScalarType dtype) {
  constexpr int64_t kCount = 2500;
  const Regime ordinary{"ordinary", [=](auto&&...) { return ordinary_values({kCount}, dtype); }};
  if (at::isComplexType(dtype)) return {ordinary};
  // The first two inputs have every pair of the special values.
  const auto pairs = [](const Tensor& values, size_t position) {
    const Tensor places = torch::arange(kCount);
    return position > 1
               ? pick(values, {kCount})
               : values.take((position == 0 ? places : places.floor_divide(values.numel())) %
                             values.numel());
  };
  const Tensor all = special_values(dtype);
  const Tensor moderate = all.masked_select(all.to(at::kDouble).abs() <= 1e4);
  std::vector<Regime> regimes{ordinary};
  const auto add = [&](const std::string& name, const Tensor& values) {
    regimes.push_back({name, [=](const Tensor&, size_t i) { return pairs(values, i); }});
    // Eager refuses to divide an integer by 0, and may crash on dividing the lowest by -1.
    if (at::isFloatingType(dtype) || dtype == at::kBool) return;
    regimes.back().make = [=](const Tensor&, size_t i) {
      const Tensor x = pairs(values, i);
      return i == 1 ? x.masked_fill((x == -1) & (pairs(values, 0) == values.min()), 1) : x;
    };
    regimes.push_back({name + " but 0", [make = regimes.back().make](const Tensor& tame, size_t i) {
                         const Tensor x = make(tame, i);
                         return x.masked_fill(x == 0, 1);
                       }});
  };
  add("moderate", moderate);
  if (at::isFloatingType(dtype)) {
    add("ends", all.masked_select(all.isfinite()));
    add("infinite", torch::cat({moderate, all.masked_select(all.isinf())}));
    add("NaN", torch::cat({moderate, all.masked_select(all.isnan())}));
  } else {
    add("ends", all);
  }
  return regimes;
}

std::vector<Regime> regimes_of(Kind kind, at::ScalarType dtype) {
  if (kind == Kind::kElementwise) return elementwise_regimes(dtype);
  const auto from = [dtype](std::string name, const auto& change) {
    return Regime{std::move(name),
                  [=](const Tensor& x, size_t i) { return Tensor(change(x, i)).to(dtype); }};
  };
  if (at::isComplexType(dtype))
    return {from("ordinary",
                 [](const Tensor& x, size_t) { return torch::complex(x, torch::randn_like(x)); })};
  const Tensor special = special_values(dtype);
  const auto ends = from("ends", [=](const Tensor& x, size_t) {
    return pick(special.masked_select(special.isfinite()), x.sizes());
  });
  if (!at::isFloatingType(dtype))
    return {from("ordinary",
                 [=](const Tensor& x, size_t) { return ordinary_values(x.sizes(), dtype); }),
            ends};
  const double scale = dtype == at::kHalf ? 100 : 1e12;
  const auto planted = [&](std::string name, double value) {
    return from(std::move(name), [=](const Tensor& x, size_t i) {
      return i == 0 && x.numel() > 0 ? x.put(torch::randint(x.numel(), {1 + x.numel() / 60}),
                                             x.new_full({1 + x.numel() / 60}, value))
                                     : x;
    });
  };
  std::vector<Regime> regimes{
      from("ordinary", [](const Tensor& x, size_t) { return x; }),
      from("tiny", [=](const Tensor& x, size_t) { return x / scale; }),
      from("huge", [=](const Tensor& x, size_t) { return x * scale; }),
      from("spread", [](const Tensor& x, size_t) { return x * 25; }),
      from("negative", [](const Tensor& x, size_t) { return -1 - x.abs(); }),
      from("offset",
           [=](const Tensor& x, size_t) { return x + (c10::elementSize(dtype) == 2 ? 10 : 1000); }),
      from("equal", [](const Tensor& x, size_t) { return torch::full_like(x, 0.1); }),
      from("zeros", [](const Tensor& x, size_t) { return x.trunc(); }),
      planted("infinite", kInfinite),
      planted("infinite, negative", -kInfinite),
      planted("NaN", std::nan("")),
      from("infinite, all negative",
           [](const Tensor& x, size_t i) { return i == 0 ? torch::full_like(x, -kInfinite) : x; })};
  if (kind != Kind::kSums) {
    regimes.push_back(ends);
    regimes.push_back(from("infinite and ends", [=](const Tensor& x, size_t) {
      return pick(special.masked_select(~special.isnan()), x.sizes());
    }));
    regimes.push_back(from("NaN and infinite", [=](const Tensor& x, size_t) {
      return pick(torch::tensor({0.0, 1.0, kInfinite, -kInfinite, std::nan("")}), x.sizes());
    }));
  }
  return regimes;
}

std::optional<Tensors> run_eager(Subject& subject, const Tensors& inputs) {
  try {
    Tensors results = subject.forward(inputs);
    for (Tensor& result : results) result = support::as_reals(result).clone();
    return results;
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

/// Returns how far eager's results move when the inputs and the weights move by a rounding error.
/// That is all that a sum can be asked for, since its order is open.
Tensors sensitivity(Subject& subject, const Trial& trial, double epsilon) {
  const auto nudged = [&](const Tensor& x) {
    if (!is_inexact(x.scalar_type())) return x;
    return x * (1 + epsilon * torch::randint(-2, 3, x.sizes(), at::kDouble)).to(x.scalar_type());
  };
  Tensors moves;
  for (const Tensor& result : trial.expected)
    moves.push_back(torch::zeros(result.sizes(), at::kDouble));
  for (int round = 0; round < 6; ++round) {
    const Tensors weights = subject.parameters();
    Tensors kept;
    for (const Tensor& weight : weights) {
      kept.push_back(weight.clone());
      weight.copy_(nudged(weight));
    }
    Tensors inputs;
    for (const Tensor& input : trial.inputs) inputs.push_back(nudged(input));
    const std::optional<Tensors> results = run_eager(subject, inputs);
    for (size_t i = 0; i < weights.size(); ++i) weights[i].copy_(kept[i]);
    for (size_t i = 0; results && i < moves.size(); ++i)
      moves[i] = moves[i].maximum(
          ((*results)[i].to(at::kDouble) - trial.expected[i].to(at::kDouble)).abs().nan_to_num(0));
  }
  return moves;
}

/// Returns how far eager's results are from those in double.
Tensors own_errors(const RuleCase& test, Subject& subject, const Trial& trial) {
  const auto precise = test.subject();
  precise->to(at::kDouble);
  for (const auto& weight : precise->named_parameters())
    weight.value().copy_(subject.named_parameters()[weight.key()]);
  Tensors inputs = trial.inputs;
  for (Tensor& x : inputs) {
    if (is_inexact(x.scalar_type())) x = x.to(x.is_complex() ? at::kComplexDouble : at::kDouble);
  }
  Tensors errors = run_eager(*precise, inputs).value_or(trial.expected);
  for (size_t i = 0; i < errors.size(); ++i) {
    const Tensor& result = trial.expected[i];
    if (errors[i].sizes() != result.sizes()) errors[i] = result;
    const Tensor exact = errors[i].to(result.scalar_type()).to(at::kDouble);
    errors[i] = (exact - result.to(at::kDouble))
                    .abs()
                    .nan_to_num(0, kInfinite)
                    .masked_fill(exact.isnan() != result.isnan(), kInfinite);
  }
  return errors;
}

}  // namespace

std::optional<Trial> make_trial(const RuleCase& test, Subject& subject, std::string values,
                                Tensors inputs, at::ScalarType precision) {
  std::optional<Tensors> expected = run_eager(subject, inputs);
  if (!expected) return std::nullopt;
  Trial trial{std::move(values), std::move(inputs), std::move(*expected), {}};
  const bool sums = test.kind == Kind::kSums;
  const double rounding = Limits(at::isFloatingType(precision) ? precision : at::kFloat).epsilon;
  const Tensors moves = sums ? sensitivity(subject, trial, rounding) : Tensors();
  const Tensors errors = own_errors(test, subject, trial);
  for (size_t i = 0; i < trial.expected.size(); ++i) {
    const Tensor& result = trial.expected[i];
    Tensor& allowed = trial.allowed.emplace_back(torch::zeros(result.sizes(), at::kDouble));
    if (!result.is_floating_point()) {
      const bool has_ties =
          std::get<0>(at::_unique(trial.inputs[0].to(at::kDouble).nan_to_num())).numel() <
          trial.inputs[0].numel();
      if (test.kind == Kind::kPicksAmongEquals && i > 0 && has_ties) allowed.fill_(kInfinite);
      continue;
    }
    const Limits limits(result.scalar_type() == at::kDouble && precision == at::kFloat
                            ? at::kFloat
                            : result.scalar_type());
    // A double is allowed what an attribute such as epsilon costs, which ONNX stores as a float.
    const double relative = std::max(limits.epsilon * (result.itemsize() == 2 ? 2 : 128), 3e-8);
    allowed +=
        result.to(at::kDouble).abs().nan_to_num(0, 0) * relative + 4 * limits.least + 2 * errors[i];
    if (test.cancels() && result.numel() > 0 && trial.inputs[0].numel() > 0) {
      const auto largest = [](const Tensor& x) {
        return support::as_reals(x).to(at::kDouble).nan_to_num(0, 0, 0).abs().max();
      };
      allowed += largest(result).maximum(largest(trial.inputs[0]).clamp_max(8)) *
                 std::max(limits.epsilon * (result.itemsize() == 2 ? 1 : 16), 1e-11);
    }
    // libtorch's vectorized remainder is NaN where the quotient overflows, and its scalar one is
    // not.
    if (test.name == "remainder.Tensor" || test.name == "fmod.Tensor")
      allowed.masked_fill_((trial.inputs[0] / trial.inputs[1]).isinf() & (trial.inputs[1] != 0),
                           kInfinite);
    if (!sums) continue;
    if (test.spreads() && !trial.inputs[0].isfinite().all().item<bool>())
      allowed.masked_fill_(~result.isnan(), kInfinite);
    allowed += moves[i] * (rounding > 1e-4 ? 4 : 16);
    // Whether infinities meet zeros or each other on the way depends on the kernel.
    if (trial.values != "NaN") allowed.masked_fill_(result.isnan(), kInfinite);
  }
  return trial;
}

std::vector<Trial> hard_trials(const RuleCase& test, Subject& subject, at::ScalarType dtype,
                               bool in_float) {
  const at::ScalarType precision = in_float ? at::kFloat : c10::toRealValueType(dtype);
  const Tensors tame = test.draw();
  std::vector<Trial> trials;
  for (const Regime& regime : regimes_of(test.kind, in_float ? at::kFloat : dtype)) {
    Tensors inputs = tame;
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i].is_floating_point()) inputs[i] = regime.make(inputs[i], i).to(dtype);
    }
    if (auto trial = make_trial(test, subject, regime.name, inputs, precision))
      trials.push_back(std::move(*trial));
  }
  return trials;
}

testing::AssertionResult meets(const Trial& trial, const Tensors& actual) {
  if (actual.size() != trial.expected.size())
    return testing::AssertionFailure() << actual.size() << " results";
  for (size_t i = 0; i < actual.size(); ++i) {
    const Tensor& expected = trial.expected[i];
    if (actual[i].sizes() != expected.sizes() || actual[i].scalar_type() != expected.scalar_type())
      return testing::AssertionFailure()
             << "result " << i << " is " << bg::TensorType::of(actual[i]).to_string();
    Tensor is_right =
        (actual[i] == expected) | (actual[i].isnan() & expected.isnan()) | trial.allowed[i].isinf();
    if (expected.is_floating_point())
      is_right |= (actual[i].to(at::kDouble) - expected.to(at::kDouble)).abs() <= trial.allowed[i];
    const Tensor wrong = (~is_right).flatten().nonzero();
    if (wrong.numel() == 0) continue;
    const auto place = wrong[0].item<int64_t>();
    const auto at_place = [&](const Tensor& x) { return c10::str(x.flatten()[place].item()); };
    testing::AssertionResult failure = testing::AssertionFailure();
    failure << "on " << trial.values << " values, " << wrong.numel() << " elements of result " << i
            << " differ, such as " << at_place(actual[i]) << " for " << at_place(expected) << " at "
            << place;
    for (const Tensor& input : trial.inputs) {
      if (input.sizes() == expected.sizes()) failure << ", from " << at_place(input);
    }
    return failure;
  }
  return testing::AssertionSuccess();
}

void keep_for_other_engines(const std::string& title, const support::OnnxFile& file,
                            const std::vector<Trial>& trials) {
  static const char* const folder =
      std::getenv("BLOCKGRAPH_ONNX_CASES");  // NOLINT(concurrency-mt-unsafe)
  static int count = 0;
  if (folder == nullptr) return;
  const std::string path = std::filesystem::path(folder) / std::to_string(count++);
  std::filesystem::copy_file(file.path(), path + ".onnx");
  const auto tuple = [](const Tensors& tensors) {
    std::vector<c10::IValue> items;
    for (const Tensor& tensor : tensors) items.emplace_back(support::as_reals(tensor).contiguous());
    return c10::ivalue::Tuple::create(std::move(items));
  };
  std::vector<c10::IValue> items{title};
  for (const Trial& trial : trials)
    items.emplace_back(c10::ivalue::Tuple::create(
        {trial.values, tuple(trial.inputs), tuple(trial.expected), tuple(trial.allowed)}));
  const std::vector<char> bytes = torch::pickle_save(c10::ivalue::Tuple::create(std::move(items)));
  std::ofstream(path + ".pt", std::ios::binary).write(bytes.data(), std::ssize(bytes));
}

}  // namespace rule_cases
