#include "blockgraph/blocks/optimized.h"

#include <unordered_set>

#include "blockgraph/blocks/ties.h"
#include "blockgraph/blocks/tree.h"
#include "blockgraph/blocks/weights/loading.h"
#include "blockgraph/lazy/defer/recipe.h"
#include "blockgraph/lazy/inference/engine.h"
#include "blockgraph/lazy/live/live_call.h"
#include "blockgraph/scope/logger.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {

struct Server::State {
  Block root;
  Engine engine;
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
  for (int b = 0; const BlockData& block : tree.blocks) {
    const bool smaller = block.type == BlockType::kParameter && !exact.contains(ties.first(b));
    ++b;
    if (block.type != BlockType::kModule && block.tensor().defined())
      state_->engine.weights.add(block.tensor(), smaller ? options.weights : at::kFloat);
  }
}

Server::~Server() = default;

void Server::run(c10::function_ref<void()> body) const {
  const at::NoGradGuard no_grad;
  // Inside a trace, the function's ops belong to that.
  if (is_lazy_mode()) return body();
  const Tree& tree = Tree::of(state_->root);
  const Gate::Shared inside(*tree.gate);
  const bool has_builders = tree.builders > 0;
  if (has_builders) tree.require_unchanged("forward");
  const auto tensors = [&] { return tree.tensors(); };
  Engine::Call call(state_->engine);
  run_live(
      {.index = tree.modules, .tensors = tensors, .has_builders = has_builders, .watcher = &call},
      body);
  call.finish();
}

LoadReport Server::load(const std::filesystem::path& source, const LoadOptions& options) const {
  const Gate::Alone alone(*Tree::of(state_->root).gate, "load_weights");
  WeightStore& store = state_->engine.weights;
  std::vector<std::pair<at::Tensor, SmallMatrix>> rounded;
  LoadReport report =
      Loading(state_->root, source, options, [&](const at::Tensor& target, const at::Tensor& data) {
        const at::ScalarType dtype = store.dtype_of(target).value_or(at::kFloat);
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
