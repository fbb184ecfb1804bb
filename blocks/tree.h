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
  static int index_of(const Block& block) { return block.index_; }
  static Block sibling(const Block& any, int index) { return {any.tree_, index}; }

  /// Throws, naming the `operation`, if a module or a tensor below block `root` has been
  /// registered, replaced or removed since the model was wrapped.
  void require_unchanged(std::string_view operation, int root = 0) const;
  /// The parameters and buffers below block `root`, as they are now.
  ModelTensors tensors(int root = 0) const;
  /// Returns the tensors and the modules below block `root`. Throws as `require_unchanged` does.
  ModelView view(std::string_view operation, int root = 0) const;
  /// Whether any block sets activation checkpointing, to true or to false.
  bool has_checkpoint_flags() const;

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

 private:
  struct Builder;
  void find_buffer_members();

  /// The configs of all blocks lie side by side, since each call of the model looks through them.
  std::shared_ptr<std::vector<BlockConfig>> configs_ = std::make_shared<std::vector<BlockConfig>>();
};

}  // namespace blockgraph::detail
