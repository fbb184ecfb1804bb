#include "blockgraph/blocks/builders.h"

#include "blockgraph/blocks/tree.h"
#include "blockgraph/lazy/live/live_call.h"
#include "blockgraph/lazy/tensor/lazy_tensor.h"
#include "blockgraph/lazy/tensor/storage.h"
#include "blockgraph/scope/text.h"

namespace blockgraph {
namespace detail {

bool has_builder(const Block& block) {
  return Tree::of(block).blocks[Tree::index_of(block)].identity->builder != nullptr;
}

Built run_builders(std::string_view operation, std::span<const Block> blocks) {
  struct Reads : LiveWatcher {
    void on_op(const c10::OperatorHandle& op, Stack& stack, int /*number*/, Run run) override {
      for_each_tensor(stack,
                      [&](const at::Tensor& tensor) { all.insert(tensor.unsafeGetTensorImpl()); });
      run(op);
    }
    std::unordered_set<const at::TensorImpl*> all;
  } reads;
  const Tree& tree = Tree::of(blocks.front());
  tree.require_unchanged(operation);
  for (const Block& block : blocks) {
    if (is_lazy(block.origin().tensor)) {
      fail(
          "{}: {} has no data here. Load the model, or keep the result of its pipeline's gather().",
          operation, block.path());
    }
  }
  Built built;
  const at::NoGradGuard no_grad;
  const auto tensors = [&] { return tree.tensors(); };
  run_live({.index = tree.modules, .tensors = tensors, .has_builders = true, .watcher = &reads},
           [&] {
             for (const Block& block : blocks) built.tensors.push_back(block.lazy_origin().clone());
           });
  for (size_t i = 0; i < blocks.size(); ++i) {
    const at::Tensor original = blocks[i].origin().tensor;
    const at::Tensor& result = built.tensors[i];
    if (result.sizes() == original.sizes() && result.dtype() == original.dtype()) continue;
    fail("{}: the builder of {} gives {}, which does not fit in {}.", operation, blocks[i].path(),
         TensorType::of(result).to_string(), TensorType::of(original).to_string());
  }
  for (const BlockData& block : tree.blocks) {
    if (block.identity->was_added && reads.all.contains(block.tensor().unsafeGetTensorImpl()))
      built.parameters.insert(block.tensor().unsafeGetTensorImpl());
  }
  return built;
}

}  // namespace detail

void Block::bake_builders() const {
  using detail::Tree;
  constexpr std::string_view kOperation = "bake_builders";
  const detail::Gate::Alone alone(*tree_->gate, kOperation);
  const int top = Tree::index_of(*this);
  std::vector<Block> baked;
  std::vector<Block> others;
  std::unordered_set<const detail::Identity*> seen;
  const auto collect = [&](int begin, int end, std::vector<Block>& found) {
    for (int b = begin; b < end; ++b) {
      const detail::Identity* identity = tree_->blocks[b].identity.get();
      if (identity->builder && seen.insert(identity).second)
        found.push_back(Tree::sibling(*this, b));
    }
  };
  collect(top, tree_->blocks[top].end, baked);
  collect(0, tree_->blocks[0].end, others);
  if (baked.empty()) return;
  tree_->require_no_pipeline(kOperation);
  detail::Built built = detail::run_builders(kOperation, baked);
  if (!others.empty() && !built.parameters.empty()) {
    const detail::Built rest = detail::run_builders(kOperation, others);
    std::erase_if(built.parameters,
                  [&](const auto* each) { return rest.parameters.contains(each); });
  }
  const at::NoGradGuard no_grad;
  for (size_t i = 0; i < baked.size(); ++i) {
    baked[i].origin().tensor.copy_(built.tensors[i]);
    baked[i].set_lazy_origin_builder(nullptr);
  }
  for (int b = 0; b < std::ssize(tree_->blocks);) {
    const detail::BlockData& block = tree_->blocks[b];
    if (block.identity->was_added &&
        built.parameters.contains(block.tensor().unsafeGetTensorImpl())) {
      tree_->remove_parameter(b);
    } else {
      ++b;
    }
  }
}

}  // namespace blockgraph
