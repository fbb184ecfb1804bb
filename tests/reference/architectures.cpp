// Tries blockgraph on one exported file, for architectures.py and tests/bench/exported_peers.py.
//
//   architectures check FILE.pt2 CALLS FOLDER   prints JSON with "ok" or the fault of each check
//   architectures time FILE.pt2 SECONDS         prints JSON with the costs of loading and of a call
//
// CALLS is a list that torch.save wrote. It has the inputs, outputs and gradients of each call.

#include <blockgraph/blockgraph.h>
#include <blockgraph/onnx.h>
#include <torch/serialize.h>
#include <torch/utils.h>

#include <chrono>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>

namespace {

namespace bg = blockgraph;
using nlohmann::json;
using Tensors = std::vector<torch::Tensor>;

struct Call {
  Tensors inputs, outputs;
  std::map<std::string, torch::Tensor> gradients;
};

std::vector<Call> read_calls(const std::string& path) {
  std::ifstream stream(path, std::ios::binary);
  const c10::IValue saved = torch::pickle_load({std::istreambuf_iterator<char>(stream), {}});
  std::vector<Call> calls;
  for (const c10::IValue& item : saved.toListRef()) {
    const auto& parts = item.toTupleRef().elements();
    Call& call = calls.emplace_back();
    for (const c10::IValue& input : parts[0].toListRef()) call.inputs.push_back(input.toTensor());
    for (const c10::IValue& output : parts[1].toListRef())
      call.outputs.push_back(output.toTensor());
    for (const auto& entry : parts[2].toGenericDict())
      call.gradients[entry.key().toStringRef()] = entry.value().toTensor();
  }
  return calls;
}

void require_same_bits(const bg::Net<bg::ExportedModule>& net, std::span<const Call> calls) {
  torch::nn::Module& model = *net.origin().module;
  for (const Call& call : calls) {
    model.zero_grad();
    const Tensors outputs = net(call.inputs);
    TORCH_CHECK(std::ranges::equal(outputs, call.outputs, torch::equal), "the outputs differ");
    outputs[0].square().mean().backward();
    const auto parameters = model.named_parameters();
    for (const auto& [path, gradient] : call.gradients)
      TORCH_CHECK(parameters[path].grad().equal(gradient), "the gradient of ", path, " differs");
  }
}

json check(const std::string& file, const std::vector<Call>& calls,
           const std::filesystem::path& folder) {
  json results;
  const auto attempt = [&](const char* name, const std::function<void()>& action) {
    try {
      action();
      results[name] = "ok";
    } catch (const c10::Error& error) {
      results[name] = error.what_without_backtrace();
    }
  };
  std::shared_ptr<bg::ExportedModule> model;
  attempt("load", [&] { model = bg::load_exported(file); });
  if (!model) return results;
  TORCH_CHECK(!calls.empty(), "Python could not load ", file);
  const auto net = bg::wrap(model);
  attempt("bits", [&] { require_same_bits(net, calls); });
  attempt("save", [&] { bg::save_weights(net, folder / "model.safetensors"); });
  attempt("checkpoint", [&] {
    const auto other = bg::wrap(model);
    for (const bg::Block& block : other.modules()) {
      if (std::ranges::count(block.path(), '.') == 1 || block.children().empty())
        block.config().activation_checkpointing(true);
    }
    require_same_bits(other, calls);
  });
  const torch::NoGradGuard no_grad;
  attempt("draw", [&] {
    const bg::Graph graph = net.trace(calls[0].inputs).graph();
    for (const bg::Node& node : graph.nodes())
      TORCH_CHECK(node.placement() == bg::Placement::kExact, node.op_name(),
                  " is not placed exactly");
    bg::draw(graph, folder / "model.html");
  });
  attempt("serve", [&] {
    const auto fast = bg::optimize_for_inference(net);
    for (const Call& call : calls) {
      const torch::Tensor& wanted = call.outputs[0];
      const auto error =
          ((fast(call.inputs)[0] - wanted).abs().max() / wanted.abs().max()).item<double>();
      TORCH_CHECK(error <= 1e-4, "the output is off by ", error);
    }
  });
  attempt("onnx", [&] {
    bg::export_onnx(net.trace(model->lazy_inputs()), folder / "model.onnx", {.samples = 4});
  });
  return results;
}

/// Returns a line of /proc/self/status, such as "VmHWM:", in bytes.
int64_t memory(const std::string& field) {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word && word != field;) continue;
  int64_t kibibytes = 0;
  status >> kibibytes;
  return kibibytes << 10;
}

double seconds_of(const std::function<void()>& action) {
  const auto start = std::chrono::steady_clock::now();
  action();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

json measure(const std::string& file, double duration) {
  std::shared_ptr<bg::ExportedModule> model;
  const int64_t before = memory("VmRSS:");
  const double loading = seconds_of([&] { model = bg::load_exported(file); });
  const int64_t peak = memory("VmHWM:") - before;
  const Tensors inputs = model->sample_inputs();
  const torch::NoGradGuard no_grad;
  std::vector<double> calls;
  double spent = 0;
  while (spent < duration || calls.size() < 5)
    spent += calls.emplace_back(seconds_of([&] { model->forward(inputs); }));
  std::ranges::sort(calls);
  return {{"load", loading}, {"peak", peak}, {"call", calls[calls.size() / 2]}};
}

}  // namespace

int main(int count, char** words) try {
  const std::vector<std::string> arguments(words + 1, words + count);
  torch::set_num_threads(1);
  std::cout << (arguments.at(0) == "check"
                    ? check(arguments.at(1), read_calls(arguments.at(2)), arguments.at(3))
                    : measure(arguments.at(1), std::stod(arguments.at(2))))
            << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
