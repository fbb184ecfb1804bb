#include <ATen/autocast_mode.h>
#include <ATen/record_function.h>
#include <spdlog/sinks/ostream_sink.h>
#include <spdlog/spdlog.h>

#include <set>
#include <sstream>

#include "coverage/cases.h"

namespace coverage {

struct ProbeLog::State {
  std::ostringstream text;
  std::vector<spdlog::sink_ptr> usual;
};

ProbeLog::ProbeLog() : state_(std::make_unique<State>()) {
  bg::set_log_level(bg::LogLevel::kPhases);
  state_->usual = std::exchange(spdlog::get("blockgraph")->sinks(),
                                {std::make_shared<spdlog::sinks::ostream_sink_mt>(state_->text)});
}

ProbeLog::~ProbeLog() {
  bg::set_log_level(bg::LogLevel::kWarnings);
  spdlog::get("blockgraph")->sinks() = state_->usual;
}

std::string ProbeLog::take() {
  std::istringstream lines(state_->text.str());
  state_->text.str("");
  std::string probes;
  for (std::string line; std::getline(lines, line);) {
    if (line.find("has no shape rule") != line.npos) probes += line + '\n';
  }
  return probes;
}

namespace {

struct Setting {
  bool train, grad, channels_last;
  at::ScalarType dtype = at::kFloat;
  bool autocast = false, inference = false;
  at::DeviceType device = at::kCPU;

  std::string name() const {
    return c10::str(dtype, train ? " train" : " eval", grad ? " grad" : "",
                    channels_last ? " channels-last" : "", autocast ? " autocast" : "",
                    inference ? " inference" : "");
  }
};

std::vector<Setting> settings_for(const Case& test, at::DeviceType device) {
  std::vector<Setting> settings;
  for (const bool train : {false, true}) {
    if (train && test.make == nullptr) continue;  // A function has no mode.
    for (const bool grad : {true, false}) {
      for (const bool channels_last : {false, true}) {
        for (const auto dtype : {at::kFloat, at::kDouble, at::kBFloat16}) {
          settings.push_back({train, grad, channels_last, dtype});
        }
      }
      settings.push_back({train, grad, false, at::kFloat, /*autocast=*/true});
    }
  }
  settings.push_back({.inference = true});
  for (Setting& setting : settings) setting.device = device;
  return settings;
}

class ModesOf {
 public:
  explicit ModesOf(const Setting& setting)
      : device_(setting.device), inference_(setting.inference), grad_(setting.grad) {
    at::autocast::set_autocast_enabled(device_, setting.autocast);
  }
  ~ModesOf() {
    at::autocast::set_autocast_enabled(device_, false);
    at::autocast::clear_cache();
  }

 private:
  at::DeviceType device_;
  c10::InferenceMode inference_;
  at::AutoGradMode grad_;
};

struct Subject : nn::Module {
  Subject(const Case& test, const Setting& setting) : call(test.call) {
    torch::manual_seed(1);
    if (test.make != nullptr) layer = register_module("layer", test.make());
    to(setting.device);
    // Module::to would convert the integer buffers too.
    for (const Tensors& tensors : {parameters(), buffers()}) {
      for (const Tensor& tensor : tensors) {
        if (tensor.is_floating_point()) tensor.set_data(tensor.detach().to(setting.dtype));
      }
    }
    train(setting.train);
  }
  Tensors forward(Tensors inputs) {
    inputs.resize(4);
    return call(layer.get(), inputs[0], inputs[1], inputs[2], inputs[3]);
  }
  decltype(Case::call) call;
  std::shared_ptr<nn::Module> layer;
};

Tensors draw_inputs(const Case& test, const Setting& setting) {
  torch::manual_seed(2);
  Tensors inputs;
  for (const Input& draw : test.inputs) {
    Tensor input = draw().to(setting.device);
    if (input.is_floating_point()) input = input.to(setting.dtype);
    if (setting.channels_last && input.dim() > 1) {
      const int64_t channels = input.dim() == 2 ? 0 : 1;
      input = input.movedim(channels, -1).contiguous().movedim(-1, channels);
    }
    inputs.push_back(input.set_requires_grad(setting.grad && input.is_floating_point()));
  }
  return inputs;
}

/// Leaves out the strides that place no element.
std::string describe(const bg::TensorType& type) {
  std::string text = type.to_string() + " strides";
  for (size_t d = 0; d < type.strides.size(); ++d) {
    text += type.sizes[d] == 1 || type.numel() == 0 ? " _" : ' ' + std::to_string(type.strides[d]);
  }
  return text + (type.requires_grad ? " grad; " : "; ");
}

struct Call {
  std::string op, results;
};

/// The oracle: what libtorch's profiler hooks see of the outermost ops of an eager run.
class EagerCalls {
 public:
  EagerCalls()
      : handle_(at::addThreadLocalCallback(at::RecordFunctionCallback(enter, leave)
                                               .needsOutputs(true)
                                               .scopes({at::RecordScope::FUNCTION}))) {
    calls.clear();
    depth_ = 0;
  }
  ~EagerCalls() { at::removeCallback(handle_); }

  static inline std::vector<Call> calls;

 private:
  static std::unique_ptr<at::ObserverContext> enter(const at::RecordFunction&) {
    ++depth_;
    return nullptr;
  }
  static void leave(const at::RecordFunction& function, at::ObserverContext*) {
    if (--depth_ > 0) return;
    Call call{function.name(), ""};
    for (const c10::IValue& result : function.outputs()) {
      if (!result.isTensor() && !result.isTensorList()) continue;
      for (const Tensor& tensor :
           result.isTensor() ? flat(result.toTensor()) : result.toTensorVector()) {
        if (tensor.defined()) call.results += describe(bg::TensorType::of(tensor));
      }
    }
    if (!call.results.empty()) calls.push_back(std::move(call));
  }

  static inline int depth_ = 0;
  at::CallbackHandle handle_;
};

/// Empty if the graph's nodes are `calls`, apart from those that stand for work done without an op.
std::string compare_nodes(const bg::Graph& graph, const std::vector<Call>& calls) {
  auto call = calls.begin();
  for (const bg::Node& node : graph.nodes()) {
    const std::string& op = node.op_name();
    if (node.outputs().empty()) continue;
    if (call == calls.end() || call->op != op) {
      if (op == "aten::zero_" || op == "aten::copy_" || op == "aten::data") continue;
      return op + " is a node where eager calls " + (call == calls.end() ? "nothing" : call->op);
    }
    std::string results;
    for (const bg::ValueId value : node.outputs()) results += describe(graph.value(value).type());
    if (results != call->results) return c10::str(op, " gives ", results, "eager ", call->results);
    ++call;
  }
  return call == calls.end() ? "" : call->op + " is no node";
}

/// The results, then the gradients, inputs, parameters, buffers and generator state.
Tensors aftermath(Subject& subject, const Tensors& inputs, const Tensors& results) {
  Tensors roots, seeds, all = results;
  for (const Tensor& result : results) {
    if (!result.defined() || !result.requires_grad()) continue;
    roots.push_back(result);
    seeds.push_back(torch::randn(result.sizes(), result.options()));
  }
  try {
    if (!roots.empty()) torch::autograd::backward(roots, seeds);
  } catch (const std::exception&) {
    all.emplace_back();  // Some ops have no derivative, and then neither run may have one.
  }
  for (const Tensor& input : inputs) all.insert(all.end(), {input, input.grad()});
  for (const Tensor& tensor : support::state_of(subject)) all.push_back(tensor);
  for (Tensor& tensor : all) {
    if (tensor.defined() && tensor.is_sparse()) tensor = tensor.to_dense();
  }
  return all;
}

struct Tally {
  int64_t runs = 0, skipped = 0, nodes = 0;
  std::string eager_error;
  std::set<std::string> probed;
};

/// What went wrong; empty if nothing did, or if eager itself throws.
std::string check(const Case& test, const Setting& setting, ProbeLog& probes, Tally& tally) {
  Subject eager(test, setting);
  const Tensors eager_inputs = draw_inputs(test, setting);
  Tensors results;
  try {
    const ModesOf modes(setting);
    const EagerCalls record;
    results = eager.forward(eager_inputs);
  } catch (const std::exception& error) {
    tally.eager_error = error.what();
    ++tally.skipped;
    return "";
  }
  ++tally.runs;
  const Tensors expected = aftermath(eager, eager_inputs, results);

  const std::vector<Call> calls = EagerCalls::calls;
  tally.nodes += std::ssize(calls);

  for (const bool checkpointed : {false, true}) {
    if (checkpointed && !setting.grad) break;
    const auto subject = std::make_shared<Subject>(test, setting);
    const Tensors inputs = draw_inputs(test, setting);
    try {
      const ModesOf modes(setting);
      probes.take();
      const auto net = bg::wrap(subject);
      net.config().activation_checkpointing(checkpointed);
      const auto traced = net.trace(inputs);
      if (std::string probed = probes.take(); !probed.empty()) {
        if (setting.device == at::kCPU) return probed;
        tally.probed.insert(probed.substr(0, probed.find(" has no")).substr(probed.find("aten::")));
      }
      if (auto wrong = compare_nodes(traced.graph(), calls); !wrong.empty()) return wrong;
      const Tensors defined = bg::Program(traced.graph())(inputs);
      // The graph's outputs leave out the undefined results.
      for (auto next = defined.begin(); Tensor& result : results) {
        if (result.defined()) result = *next++;
      }
    } catch (const c10::Error& error) {
      return error.msg();
    }
    const auto same = support::same_bits(expected, aftermath(*subject, inputs, results));
    if (!same) return c10::str(checkpointed ? "checkpointed " : "", "replay: ", same.message());
  }
  if (!setting.grad) return "";
  const auto subject = std::make_shared<Subject>(test, setting);
  const Tensors inputs = draw_inputs(test, setting);
  try {
    const ModesOf modes(setting);
    const auto net = bg::wrap(subject);
    net.config().activation_checkpointing(true);
    results = net(inputs);
  } catch (const c10::Error& error) {
    return error.msg();
  }
  const auto same = support::same_bits(expected, aftermath(*subject, inputs, results));
  return same ? "" : c10::str("checkpointed, run for real: ", same.message());
}

void check_table(const std::vector<Case>& cases, at::DeviceType device = at::kCPU) {
  ProbeLog probes;
  Tally tally;
  int never_ran = 0;
  for (const Case& test : cases) {
    const int64_t before = tally.runs;
    for (const Setting& setting : settings_for(test, device)) {
      const std::string problem = check(test, setting, probes, tally);
      if (problem.empty()) continue;
      ADD_FAILURE() << test.name << " [" << setting.name() << "]: " << problem;
      break;
    }
    // Some cases make a tensor on the CPU, or have no deterministic kernel on CUDA.
    never_ran += int{tally.runs == before};
    EXPECT_TRUE(tally.runs > before || device != at::kCPU)
        << test.name << " never ran: " << tally.eager_error;
  }
  EXPECT_LT(never_ran, std::ssize(cases) / 4);
  std::cout << std::ssize(cases) - never_ran << " of " << cases.size() << " cases, " << tally.runs
            << " runs, " << tally.nodes << " nodes, " << tally.skipped
            << " settings that eager rejects\n";
  for (const std::string& op : tally.probed) std::cout << op << " takes the probe\n";
}

TEST(Coverage, Modules) { check_table(module_cases()); }
TEST(Coverage, Functionals) { check_table(functional_cases()); }
TEST(Coverage, TensorOps) { check_table(tensor_cases()); }

TEST(Coverage, OnCuda) {
  if (!torch::cuda::is_available()) GTEST_SKIP() << "no CUDA device";
  at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/false);
  for (const auto& cases : {module_cases(), functional_cases(), tensor_cases()})
    check_table(cases, at::kCUDA);
  at::globalContext().setDeterministicAlgorithms(false, /*warn_only=*/false);
}

}  // namespace
}  // namespace coverage
