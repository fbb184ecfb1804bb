#include "blockgraph/blocks/train/synced_norms.h"

#include <c10/util/hash.h>

#include <set>

#include "blockgraph/lazy/distributed/synced_norm.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

// These are positions among the arguments of aten::batch_norm.
constexpr size_t kWeight = 1;
constexpr size_t kRunningMean = 3;
constexpr size_t kTraining = 5;

}  // namespace

SyncedNorms::SyncedNorms(const Tree& tree) {
  const auto sets_it = [](const BlockData& block) {
    return block.identity->config->sync_batch_norm() == true;
  };
  if (std::ranges::none_of(tree.blocks, sets_it)) return;
  std::set<bool> of_tensorless;
  for (const BlockData& block : tree.blocks) {
    const bool is_on = block.scope->sync_batch_norm();
    digest_ = c10::get_hash(digest_, is_on) | 1;
    if (block.type != BlockType::kModule) {
      ids_.try_emplace(block.tensor().unsafeGetTensorImpl(),
                       is_on ? std::optional<int64_t>(block.outline + 1) : std::nullopt);
    } else if (block.scope->class_name().starts_with("BatchNorm") &&
               !tree.modules.outline.blocks[block.outline].has_tensors) {
      of_tensorless.insert(is_on);
    }
  }
  if (of_tensorless.empty()) of_tensorless.insert(tree.blocks.front().scope->sync_batch_norm());
  tensorless_ = of_tensorless.size() == 1 ? std::optional(*of_tensorless.begin()) : std::nullopt;
}

std::optional<int64_t> SyncedNorms::id_of(const at::Tensor& weight,
                                          const at::Tensor& running_mean) const {
  for (const at::Tensor* tensor : {&running_mean, &weight}) {
    const auto found = ids_.find(tensor->unsafeGetTensorImpl());
    if (found != ids_.end()) return found->second;
  }
  if (tensorless_) return *tensorless_ ? std::optional<int64_t>(0) : std::nullopt;
  fail(
      "pipeline: batch norms with neither a weight nor running statistics cannot be told apart, "
      "and only some of them set sync_batch_norm. Set it alike on all of those.");
}

std::optional<int64_t> SyncedNorms::id_of(const c10::OperatorHandle& op,
                                          const Stack& arguments) const {
  if (digest_ == 0 || !facts_of(op).is("batch_norm") || !arguments[kTraining].toBool())
    return std::nullopt;
  const auto tensor_at = [&](size_t position) {
    return arguments[position].isTensor() ? arguments[position].toTensor() : at::Tensor();
  };
  return id_of(tensor_at(kWeight), tensor_at(kRunningMean));
}

Graph SyncedNorms::applied_to(const Graph& graph) const {
  if (digest_ == 0) return graph;
  GraphData data = GraphAccess::data(graph);
  for (NodeData& node : data.nodes) {
    if (!node.is("batch_norm") || !node.arguments[kTraining].constant.toBool()) continue;
    const auto tensor_at = [&](size_t position) {
      const ValueIds& values = node.arguments[position].values;
      return values.empty() ? at::Tensor() : data[values[0]].source.get();
    };
    const std::optional<int64_t> id = id_of(tensor_at(kWeight), tensor_at(kRunningMean));
    if (!id) continue;
    node.op = synced_batch_norm();
    node.arguments.push_back({.constant = *id});
  }
  return GraphAccess::make(std::move(data));
}

}  // namespace blockgraph::detail
