// Adding parameters to a wrapped model, and taking them out again.

#include "blockgraph/blocks/tree.h"
#include "blockgraph/lazy/tensor/registries.h"
#include "blockgraph/scope/text.h"

namespace blockgraph {
namespace detail {

int Tree::index_of(const Block& block) {
  const int position = block.tree_->positions_[block.id_];
  if (position == kNone) fail("This block is a parameter that bake_builders has removed.");
  return position;
}

void Tree::require_no_pipeline(std::string_view operation) const {
  if (pipelines.use_count() == 1) return;
  fail(
      "{}: the model has a pipeline, which would not follow a change of its parameters. Do this "
      "before making the pipeline, or after destroying it.",
      operation);
}

void Tree::renumber() {
  std::vector<int> old_ids(positions_.size());
  for (int id = 0; id < std::ssize(positions_); ++id) {
    if (positions_[id] != kNone) old_ids[std::exchange(positions_[id], kNone)] = id;
  }
  by_path.clear();
  for (int b = static_cast<int>(blocks.size()); b-- > 0;) {
    BlockData& block = blocks[b];
    by_path[block.scope->path()] = positions_[block.id] = block.identity->first = b;
    for (block.end = b + 1;
         block.end < std::ssize(blocks) && blocks[block.end].depth > block.depth;)
      block.end = blocks[block.end].end;
  }
  for (BufferMember& member : buffer_members) member.block = positions_[old_ids[member.block]];
}

void Tree::add_parameter(int block, const std::string& name, const at::Tensor& tensor) {
  const std::shared_ptr<torch::nn::Module> module = blocks[block].module;
  module->register_parameter(name, tensor, tensor.requires_grad());
  const auto identity = std::make_shared<Identity>(
      Identity{.config = std::make_shared<BlockConfig>(), .was_added = true});
  for (int b = static_cast<int>(blocks.size()); b-- > 0;) {
    const BlockData& owner = blocks[b];
    if (owner.type != BlockType::kModule || owner.module != module) continue;
    auto label =
        std::make_shared<const BlockLabel>(join_path(owner.scope->path(), name), "Tensor",
                                           identity->config, modules.labels[owner.outline]);
    BlockData added{name,
                    BlockType::kParameter,
                    module,
                    owner.outline,
                    owner.depth + 1,
                    0,
                    identity,
                    std::make_shared<Scope>(owner.scope, std::move(label)),
                    static_cast<int>(positions_.size())};
    positions_.push_back(kNone);
    const auto is_parameter = [](const BlockData& each) {
      return each.type == BlockType::kParameter;
    };
    blocks.insert(std::find_if_not(blocks.begin() + b + 1, blocks.end(), is_parameter),
                  std::move(added));
  }
  renumber();
}

void Tree::remove_parameter(int block) {
  const BlockData removed = blocks[block];
  parameters_of(*removed.module).erase(removed.name);
  if (removed.identity->builder) --builders;
  std::erase_if(blocks, [&](const BlockData& each) { return each.identity == removed.identity; });
  renumber();
}

}  // namespace detail

at::Tensor Block::register_parameter(const std::string& name, const at::Tensor& tensor) const {
  constexpr std::string_view kOperation = "register_parameter";
  const std::string owner = detail::display_path(*scope());
  if (type() != BlockType::kModule)
    detail::fail("{}: {} is a tensor. Register the parameter with its module.", kOperation, owner);
  if (name.empty() || name.find('.') != name.npos)
    detail::fail("{}: the name \"{}\" is empty or has a dot.", kOperation, name);
  if (tree_->by_path.contains(detail::join_path(path(), name)) ||
      detail::parameters_of(*origin().module).contains(name))
    detail::fail("{}: {} already has something named {}.", kOperation, owner, name);
  if (!tensor.defined() || !tensor.is_leaf() ||
      !(tensor.is_floating_point() || tensor.is_complex()))
    detail::fail("{}: {} must be a floating-point tensor without a history.", kOperation, name);
  const detail::Gate::Alone alone(*tree_->gate, kOperation);
  tree_->require_unchanged(kOperation);
  tree_->require_no_pipeline(kOperation);
  if (tree_->tensors().contains(tensor.unsafeGetTensorImpl()))
    detail::fail("{}: the tensor for {} is in the model already.", kOperation, name);
  tree_->add_parameter(detail::Tree::index_of(*this), name, tensor.set_requires_grad(true));
  return tensor;
}

}  // namespace blockgraph
