#pragma once

#include <atomic>
#include <unordered_map>

#include "blockgraph/blocks/block.h"
#include "blockgraph/blocks/gate.h"
#include "blockgraph/lazy/trace/capture.h"

namespace blockgraph::detail {

/// What all the paths of one module or tensor share.
struct Identity {
  std::shared_ptr<BlockConfig> config;
  std::function<at::Tensor(const at::Tensor&)> builder;
  BlockHooks hooks;
  /// Whether it is a parameter from `Block::register_parameter`.
  bool was_added = false;
  /// The first of its blocks.
  int first = 0;
};

struct BlockData {
  std::string name;
  BlockType type = BlockType::kModule;
  /// The module, or the one that registered the tensor.
  std::shared_ptr<torch::nn::Module> module;
  /// The index in the outline of the module that this block mirrors or belongs to.
  int outline = 0;
  int depth = 0;
  /// One past the last block below this one.
  int end = 0;
  std::shared_ptr<Identity> identity;
  ScopePtr scope;
  /// The number by which handles know it, which stays the same when blocks are added or removed.
  int id = 0;

  /// What is registered under the name now; undefined if nothing is.
  at::Tensor tensor() const;
};

/// The member of a user's module that held a buffer when the model was wrapped.
struct BufferMember {
  int block = 0;
  const Word* word = nullptr;
  WeakTensor original;
};

/// The blocks of a model in pre-order: a module, its parameters, its buffers, its children.
class Tree {
 public:
  static constexpr int kMaxDepth = 1000;
  static constexpr int64_t kMaxBlocks = 1'000'000;

  explicit Tree(const std::shared_ptr<torch::nn::Module>& root);

  static Tree& of(const Block& block) { return *block.tree_; }
  static const std::shared_ptr<Tree>& share(const Block& block) { return block.tree_; }
  static Block root_of(std::shared_ptr<Tree> tree) { return {std::move(tree), 0}; }
  static int index_of(const Block& block);
  static Block sibling(const Block& any, int index) {
    return {any.tree_, any.tree_->blocks[index].id};
  }

  /// Throws, naming the `operation`, if a module or a tensor below block `root` has been
  /// registered, replaced or removed since the model was wrapped.
  void require_unchanged(std::string_view operation, int root = 0) const;
  /// The parameters and buffers below block `root`, as they are now.
  ModelTensors tensors(int root = 0) const;
  /// Returns the tensors and the modules below block `root`. Throws as `require_unchanged` does.
  ModelView view(std::string_view operation, int root = 0) const;
  /// Whether any block sets activation checkpointing, to true or to false.
  bool has_checkpoint_flags() const;
  /// Whether any block sets `fast_kernels` otherwise than the root does.
  bool mixes_kernels() const;
  /// Returns the hooks and precisions as they are now, or null if none needs a block's borders.
  std::shared_ptr<const HookTable> hooks() const;
  /// Has `change` alter the hooks of the module of `block`. Calls under way keep the old ones.
  void change_hooks(int block, c10::function_ref<void(BlockHooks&)> change);
  /// Returns what `GraphData::attachments` should have.
  std::map<std::string, std::string> attachments() const;

  /// Throws if a pipeline of the model exists, since that has taken stock of its tensors.
  void require_no_pipeline(std::string_view operation) const;
  /// Registers `tensor` with the module of `block`, and gives it a block at each of that one's
  /// paths.
  void add_parameter(int block, const std::string& name, const at::Tensor& tensor);
  /// Undoes `add_parameter` for the parameter of `block`.
  void remove_parameter(int block);

  std::vector<BlockData> blocks;
  std::unordered_map<std::string_view, int> by_path;
  ModuleIndex modules;
  /// How many tensors have a builder.
  std::atomic<int> builders = 0;
  std::shared_ptr<Gate> gate;
  /// They are found at once, since nothing tells them apart after forward has assigned to them.
  std::vector<BufferMember> buffer_members;
  /// It is alive while a pipeline has gathered the model.
  std::weak_ptr<void> gathered;
  /// Each pipeline of the model has a copy of this.
  std::shared_ptr<const bool> pipelines = std::make_shared<bool>();

 private:
  struct Builder;
  void find_buffer_members();
  /// Returns what `HookTable::precisions` should have.
  std::vector<std::optional<at::ScalarType>> mixed_precisions() const;
  /// Works out all positions anew, after `blocks` has gained or lost some.
  void renumber();

  /// The position of each block by its id, or kNone for one that has been removed.
  std::vector<int> positions_;
  mutable std::mutex hooks_mutex_;
  std::atomic<int> hooked_modules_ = 0;
  /// This is null if the hooks have changed since it was last asked for.
  mutable std::shared_ptr<const HookTable> hook_table_;

  /// The configs of all blocks lie side by side, since each call of the model looks through them.
  std::shared_ptr<std::vector<BlockConfig>> configs_;
};

}  // namespace blockgraph::detail
