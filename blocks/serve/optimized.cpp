#include "blockgraph/blocks/optimized.h"

#include <unordered_set>

#include "blockgraph/blocks/ties.h"
#include "blockgraph/blocks/tree.h"
#include "blockgraph/blocks/weights/loading.h"
#include "blockgraph/lazy/defer/recipe.h"
#include "blockgraph/lazy/hooks/precisions.h"
#include "blockgraph/lazy/inference/engine.h"
#include "blockgraph/lazy/live/live_call.h"
#include "blockgraph/scope/logger.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {

struct Server::State {
  Block root;
  Engine engine;

  void run(c10::function_ref<void()> body, ResultTensors results, KernelLog* log);
};

Server::Server(const Block& root, const InferenceOptions& options)
    : state_(std::make_unique<State>(root)) {
  if (options.weights != at::kFloat && options.weights != at::kChar &&
      options.weights != at::kBFloat16) {
    fail(
        "optimize_for_inference: weights cannot be stored as {}. Take torch::kInt8 or "
        "torch::kBFloat16.",
        c10::toString(options.weights));
  }
  const Tree& tree = Tree::of(root);
  tree.require_unchanged("optimize_for_inference");
  const Ties ties(tree);
  std::unordered_set<int> exact;
  for (const std::string& path : options.full_precision) {
    const int top = Tree::index_of(root[path]);
    for (int b = top; b < tree.blocks[top].end; ++b) exact.insert(ties.first(b));
  }
  int64_t elements = 0;
  int64_t in_matrices = 0;
  for (int b = 0; b < std::ssize(tree.blocks); ++b) {
    const BlockData& block = tree.blocks[b];
    const at::Tensor tensor = block.type == BlockType::kParameter ? block.tensor() : at::Tensor();
    if (!tensor.defined()) continue;
    const at::ScalarType dtype = exact.contains(ties.first(b)) ? at::kFloat : options.weights;
    state_->engine.weights.add(tensor, dtype);
    if (dtype == at::kFloat) continue;
    const bool is_recurrent = block.scope->path().find("weight_ih_l") != std::string::npos ||
                              block.scope->path().find("weight_hh_l") != std::string::npos;
    elements += tensor.numel();
    if (tensor.dim() == 2 && !is_recurrent && tensor.is_cpu() && tensor.scalar_type() == at::kFloat)
      in_matrices += tensor.numel();
  }
  if (options.weights == at::kFloat && !options.full_precision.empty())
    log(LogLevel::kWarnings,
        "optimize_for_inference: full_precision does nothing unless the option weights is set.");
  if (2 * in_matrices < elements) {
    log(LogLevel::kWarnings,
        "optimize_for_inference: the option weights applies only to the float32 matrices of linear "
        "layers on the CPU, which hold {}% of this model's parameters. Convolutions and recurrent "
        "layers stay as they are.",
        100 * in_matrices / elements);
  }
}

Server::~Server() = default;

void Server::run(c10::function_ref<void()> body, ResultTensors results) const {
  state_->run(body, results, nullptr);
}

Graph Server::trace(c10::function_ref<Graph()> record) {
  const Precisions::Serving serving;
  return record();
}

Profile Server::profile(const Graph& graph, c10::function_ref<void()> body,
                        ResultTensors results) const {
  KernelLog log;
  state_->run(body, results, &log);
  std::vector<double> seconds;
  std::vector<std::string> kernels;
  for (const KernelLog::Entry* entry : log.entries_of(GraphAccess::data(graph))) {
    seconds.push_back(entry != nullptr ? entry->seconds : 0);
    kernels.push_back(entry != nullptr ? entry->kernel : "not run");
  }
  return {graph, std::move(seconds), std::move(kernels)};
}

void Server::State::run(c10::function_ref<void()> body, ResultTensors results, KernelLog* log) {
  const at::NoGradGuard no_grad;
  const Tree& tree = Tree::of(root);
  if (is_lazy_mode()) return run_in_trace(tree, body);
  const Precisions::Serving serving;
  const Gate::Shared inside(*tree.gate);
  const bool has_builders = tree.builders > 0;
  auto hooks = tree.hooks();
  if (has_builders || hooks) tree.require_unchanged("forward");
  const auto tensors = [&] { return tree.tensors(); };
  Engine::Call call(engine, log);
  run_live({.index = tree.modules,
            .tensors = tensors,
            .has_builders = has_builders,
            .watcher = &call,
            .hooks = std::move(hooks),
            .results = results},
           body);
  call.finish();
}

LoadReport Server::load(const std::filesystem::path& source, const LoadOptions& options) const {
  const Gate::Alone alone(*Tree::of(state_->root).gate, "load_weights");
  WeightStore& store = state_->engine.weights;
  std::vector<std::pair<at::Tensor, SmallMatrix>> rounded;
  LoadReport report =
      Loading(state_->root, source, options, [&](const at::Tensor& target, const at::Tensor& data) {
        const at::ScalarType dtype = store.dtype_of(target);
        if (dtype == at::kFloat || !data.is_cpu() || data.scalar_type() != at::kFloat ||
            data.dim() != 2 || data.numel() == 0 || !data.is_contiguous())
          return false;
        rounded.emplace_back(target, SmallMatrix(data, dtype));
        return true;
      }).apply();
  for (auto& [target, matrix] : rounded) {
    store.hold(target, std::move(matrix));
    note_loaded_elsewhere(target);
  }
  return report;
}

}  // namespace blockgraph::detail
