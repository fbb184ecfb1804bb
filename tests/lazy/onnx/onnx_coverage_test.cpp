#include "coverage/random_program.h"
#include "support/onnx_files.h"
#include "support/onnx_manual.h"

namespace onnx_coverage_test {

using coverage::Case;
using coverage::Tensors;
using support::close_to;
using support::OnnxFile;

/// One case in eval mode, with all its results or one of them.
struct Subject : nn::Module {
  Subject(const Case& test, std::optional<size_t> result) : call(test.call), only(result) {
    torch::manual_seed(1);
    if (test.make != nullptr) layer = register_module("layer", test.make());
    // Fresh statistics and scales are zeros and ones, which would hide a mistake.
    for (const Tensors& tensors : {parameters(), buffers()}) {
      for (const Tensor& tensor : tensors) {
        if (tensor.is_floating_point()) tensor.detach().add_(torch::rand_like(tensor) / 4);
      }
    }
    eval();
  }
  Tensors forward(Tensors inputs) {
    inputs.resize(4);
    Tensors results = call(layer.get(), inputs[0], inputs[1], inputs[2], inputs[3]);
    std::erase_if(results, [](const Tensor& result) { return !result.defined(); });
    return only ? Tensors{results.at(*only)} : results;
  }
  decltype(Case::call) call;
  std::optional<size_t> only;
  std::shared_ptr<nn::Module> layer;
};

std::vector<Case> all_cases() {
  std::vector<Case> all;
  for (const auto& cases :
       {coverage::module_cases(), coverage::functional_cases(), coverage::tensor_cases()})
    all.insert(all.end(), cases.begin(), cases.end());
  return all;
}

Tensors draw(const Case& test) {
  torch::manual_seed(2);
  Tensors inputs;
  for (const coverage::Input& input : test.inputs) inputs.push_back(input());
  return inputs;
}

/// Traces without the ops that the chosen result does not need.
auto trace(const std::shared_ptr<Subject>& subject, const Tensors& inputs) {
  const auto traced = bg::wrap(subject).trace(inputs);
  return subject->only ? traced.transform(bg::eliminate_dead_code) : traced;
}

/// Runs the file and then the case itself. A weight that the case changes is an input and an
/// output.
testing::AssertionResult agree(Subject& subject, const OnnxFile& file, const Tensors& inputs) {
  const Tensors state = file.inputs().size() > inputs.size() ? subject.parameters() : Tensors();
  const auto with_state = [&](Tensors tensors) {
    tensors.insert(tensors.end(), state.begin(), state.end());
    return tensors;
  };
  const Tensors actual = file(with_state(inputs));
  return close_to(with_state(subject.forward(inputs)), actual);
}

/// Calls `check` with the whole case and, if that says false, with each of its results.
void whole_or_each(const Case& test, const std::function<bool(std::shared_ptr<Subject>)>& check) {
  const auto whole = std::make_shared<Subject>(test, std::nullopt);
  const size_t results = Subject(test, std::nullopt).forward(draw(test)).size();
  if (check(whole) || results == 1) return;
  for (size_t i = 0; i < results; ++i) {
    SCOPED_TRACE(i);
    check(std::make_shared<Subject>(test, i));
  }
}

/// The rules' own tests have a tolerance for 16 bits, and those of draws one for random numbers.
bool is_comparable(const Case& test, const OnnxFile& file) {
  return std::string_view(test.name).find("kBFloat16") == std::string::npos &&
         !file.metadata().contains("blockgraph.random");
}

TEST(OnnxCoverage, EachCaseEqualsEagerOrIsListedInTheManual) {
  const torch::NoGradGuard no_grad;
  int whole = 0;
  const std::vector<Case> cases = all_cases();
  for (const Case& test : cases) {
    SCOPED_TRACE(test.name);
    whole_or_each(test, [&](const std::shared_ptr<Subject>& subject) {
      const Tensors inputs = draw(test);
      try {
        const OnnxFile file(trace(subject, inputs));
        EXPECT_TRUE(!is_comparable(test, file) || agree(*subject, file, inputs));
        whole += int{!subject->only};
      } catch (const bg::Error& error) {
        EXPECT_TRUE(support::is_foretold_by_the_manual(error.msg()));
        return false;
      } catch (const std::exception& error) {
        ADD_FAILURE() << error.what();
      }
      return true;
    });
  }
  std::cout << whole << " of " << cases.size() << " cases export whole\n";
  EXPECT_GT(whole, cases.size() * 0.9);
}

/// Names one axis of each input that has the same size there as the first input.
class Stretched {
 public:
  Stretched(const Case& test, int64_t axis)
      : drawn_(draw(test)), axis_(axis), size_(drawn_[0].size(axis)) {}

  bg::Dim dim() const { return {"n", axis_ == 0 ? 1 : std::max<int64_t>(size_ - 1, 1), size_ + 4}; }

  Tensors lazy() const {
    Tensors inputs;
    for (const Tensor& x : drawn_) {
      std::vector<bg::Size> sizes(x.sizes().begin(), x.sizes().end());
      if (stretches(x)) sizes[c10::maybe_wrap_dim(axis_, x.dim())] = dim();
      inputs.push_back(bg::lazy_tensor(sizes, x.options()));
    }
    return inputs;
  }

  Tensors at(int64_t size) const {
    Tensors inputs = drawn_;
    for (Tensor& x : inputs) {
      if (!stretches(x)) continue;
      x = x.index_select(axis_, torch::arange(size) % size_);
      if (x.is_floating_point()) x += torch::rand_like(x) / 20;
    }
    return inputs;
  }

 private:
  /// A short list of integers holds positions, which must stay different from each other.
  bool stretches(const Tensor& x) const {
    return x.size(axis_) == size_ && (x.is_floating_point() || x.numel() > 2);
  }

  Tensors drawn_;
  int64_t axis_, size_;
};

TEST(OnnxCoverage, WithANamedAxisEachCaseEqualsEagerAtEverySizeOrIsRefused) {
  const torch::NoGradGuard no_grad;
  int exported = 0;
  for (const Case& test : all_cases()) {
    for (const int64_t axis : {0, -1}) {
      const Stretched stretched(test, axis);
      if (draw(test)[0].numel() == 0) continue;
      SCOPED_TRACE(c10::str(test.name, " along ", axis));
      whole_or_each(test, [&](const std::shared_ptr<Subject>& subject) {
        std::optional<OnnxFile> file;
        std::vector<Tensors> calls;
        try {
          for (int64_t size = stretched.dim().min(); size <= stretched.dim().max(); ++size) {
            subject->forward(calls.emplace_back(stretched.at(size)));
          }
        } catch (const std::exception&) {
          return true;  // Eager takes only the size that was drawn.
        }
        try {
          file.emplace(trace(subject, stretched.lazy()));
          for (const Tensors& inputs : calls)
            EXPECT_TRUE(!is_comparable(test, *file) || agree(*subject, *file, inputs))
                << inputs[0].sizes();
          exported += int{!subject->only};
        } catch (const bg::Error& error) {
          EXPECT_THAT(error.msg(), testing::Not(testing::HasSubstr("ONNX rejects")));
          return false;
        } catch (const std::exception& error) {
          ADD_FAILURE() << error.what();
        }
        return true;
      });
    }
  }
  std::cout << exported << " cases and axes export whole\n";
  EXPECT_GT(exported, 540);
}

/// Runs a random program and its file on inputs of these sizes.
testing::AssertionResult agree(uint32_t seed, const OnnxFile& file) {
  const auto model = support::seeded<program_test::Model>(seed, false);
  std::map<std::string, Tensor> tensors{{"input0", torch::randn({4, 6})},
                                        {"input1", torch::randn({4, 6})},
                                        {"weight", model->weight},
                                        {"state", model->state}};
  const auto tensor_of = [&](const std::string& port) {
    return tensors.at(port.substr(0, port.find_first_of(".[")));
  };
  Tensors inputs;
  for (const std::string& port : file.inputs()) inputs.push_back(tensor_of(port));
  const Tensors actual = file(inputs);
  std::map<std::string, Tensor> unchanged;
  for (const auto& [name, tensor] : tensors) unchanged[name] = tensor.clone();

  Tensors expected = model->forward(tensors["input0"], tensors["input1"]);
  for (const std::string& port : file.outputs()) {
    if (port.starts_with("output")) continue;
    expected.push_back(tensor_of(port));
    unchanged.erase(port.substr(0, port.find('.')));
  }
  if (auto same = close_to(expected, actual); !same) return same;
  // What is no output may change in the first call alone, as a weight that forward masks does.
  for (const std::string name : {"weight", "state"}) {
    if (unchanged.contains(name)) unchanged[name] = tensors[name].clone();
  }
  model->forward(tensors["input0"], tensors["input1"]);
  for (const auto& [name, tensor] : unchanged) {
    if (!torch::allclose(tensor, tensors[name], 0, 0, /*equal_nan=*/true))
      return testing::AssertionFailure() << name << " changes, and is no output";
  }
  return testing::AssertionSuccess();
}

TEST(OnnxCoverage, RandomProgramsOfViewsAndWritesEqualEager) {
  const torch::NoGradGuard no_grad;
  int compared = 0;
  for (uint32_t seed = 0; seed < 1000; seed += 2) {
    SCOPED_TRACE(seed);
    const auto model = support::seeded<program_test::Model>(seed, false);
    model->eval();
    try {
      support::seeded<program_test::Model>(seed, false)
          ->forward(torch::zeros({4, 6}), torch::zeros({4, 6}));
    } catch (const c10::Error&) {
      continue;  // Autograd forbids some writes to views.
    }
    ++compared;
    const OnnxFile file(bg::wrap(model).trace(bg::lazy_tensor({4, 6}), bg::lazy_tensor({4, 6})));
    EXPECT_TRUE(agree(seed, file));
  }
  EXPECT_GT(compared, 400);
}

TEST(OnnxCoverage, RandomProgramsWithNamedDimensionsEqualEagerOrAreRefused) {
  const torch::NoGradGuard no_grad;
  int exported = 0;
  for (uint32_t seed = 0; seed < 400; seed += 2) {
    SCOPED_TRACE(seed);
    const auto program = [seed](const Tensors& sources) {
      return program_test::Program(seed, sources, false).run();
    };
    const auto forward = [&](nn::Module&, const Tensor& x) {
      return program({x + 1, x.t() * 2, x.sin(), x.cos()});
    };
    const auto model = std::make_shared<nn::Module>();
    model->eval();
    const bg::Dim rows("rows", seed % 4 == 0 ? 1 : 7, 12);
    std::optional<OnnxFile> file;
    try {
      file.emplace(bg::wrap(model).trace_with(forward, bg::lazy_tensor({rows, 6})));
    } catch (const bg::Error& error) {
      EXPECT_THAT(error.msg(), testing::HasSubstr("no one graph holds for all sizes"));
      continue;
    }
    ++exported;
    for (int64_t size = rows.min(); size <= rows.max(); ++size) {
      const Tensor x = torch::randn({size, 6});
      EXPECT_TRUE(close_to(forward(*model, x), (*file)({x}))) << size;
    }
  }
  std::cout << exported << " programs export\n";
  EXPECT_GT(exported, 140);
}

}  // namespace onnx_coverage_test
