#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <iosfwd>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "blockgraph/scope/scope.h"

namespace blockgraph {

namespace detail {
class Tree;
struct HookFacts;
}  // namespace detail

class HookCall;

/// Gets an input or an output of a block's call, and returns it or a tensor to use in its place. A
/// replacement must have the same sizes, dtype and device.
using ForwardHook = std::function<at::Tensor(const HookCall& call, at::Tensor tensor)>;

/// Removes a hook. As in PyTorch, dropping the handle keeps the hook.
class BLOCKGRAPH_API HookHandle {
 public:
  HookHandle() = default;
  /// Removes the hook from all later calls. It does nothing the second time.
  void remove() const {
    if (remove_) remove_();
  }

 private:
  friend class Block;
  explicit HookHandle(std::function<void()> remove) : remove_(std::move(remove)) {}

  std::function<void()> remove_;
};

enum class BlockType : uint8_t { kModule, kParameter, kBuffer };

/// The module or the tensor that a block mirrors. Exactly one of the two is set.
struct Origin {
  std::shared_ptr<torch::nn::Module> module;
  at::Tensor tensor;
};

/// A module, a parameter or a buffer at one path of a wrapped model. It is a handle: copies refer
/// to the same block and keep the model alive. What is registered under several paths has a block
/// at each, and those share their config.
class BLOCKGRAPH_API Block {
 public:
  /// Returns the name under which the parent registered this block, such as "attn". The root's is
  /// empty.
  const std::string& name() const;
  /// Returns the path up to the block's name, such as "h.0." for "h.0.attn".
  std::string name_prefix() const;
  /// Returns the path from the root, such as "h.0.attn", as named_modules() and named_parameters()
  /// give it.
  const std::string& path() const;
  /// Returns the name of the class without its namespace, template arguments and Impl, such as
  /// "Linear".
  const std::string& class_name() const;
  BlockType type() const;
  Origin origin() const;
  BlockConfig& config() const;

  /// Returns the scope that the block has when its parents call it.
  const ScopePtr& scope() const;
  /// Returns the scope of the block's parent, or null for the root.
  const ScopePtr& prev_scope() const { return scope()->previous(); }
  /// Enters the block's scope until the result is destroyed. Ops that run meanwhile belong to this
  /// block.
  [[nodiscard]] ScopeGuard scope_context() const { return ScopeGuard(scope()); }

  /// Returns the block at `path` below this one. If there is none, it throws and names the nearest
  /// path.
  Block operator[](std::string_view path) const;

  /// Returns the sub-modules in the order of registration, one for each name. Throws unless this
  /// block is a module.
  std::vector<Block> children() const;
  /// Returns this module and all below it in the order of registration, a shared one once. Throws
  /// unless this block is a module.
  std::vector<Block> modules() const;
  /// Returns the parameters in the order of registration, a tied one once. Throws unless this block
  /// is a module.
  std::vector<Block> parameters(bool recurse = true) const;
  /// Returns the buffers in the order of registration, a tied one once. Throws unless this block is
  /// a module.
  std::vector<Block> buffers(bool recurse = true) const;

  /// Returns the tensor that ops get for this parameter or buffer: a lazy one inside a trace, and a
  /// real one inside a call of the wrapped model. Throws elsewhere, and for a module.
  at::Tensor lazy_origin() const;
  /// Sets a function that replaces this parameter or buffer, which PyTorch calls a parametrization.
  /// `builder` gets the tensor on its first use in a trace or a call, in the block's scope, and
  /// returns what ops get in its place. Its own ops are part of that trace or call. An empty
  /// function restores the default. Throws for a module.
  void set_lazy_origin_builder(std::function<at::Tensor(const at::Tensor&)> builder) const;

  /// Writes the result of each builder in and below this block into its tensor, and removes those
  /// builders and the parameters from `register_parameter` that they read. If it throws, nothing
  /// has changed.
  void bake_builders() const;
  /// Registers a tensor that a builder or a hook trains as a parameter of this module, and returns
  /// it. The module's `parameters()`, pipelines and `save_weights` then include it. Throws if the
  /// name is taken, or while the model has a pipeline.
  at::Tensor register_parameter(const std::string& name, const at::Tensor& tensor) const;

  /// Has `hook` get each output of each call of this module, after the hooks that it has already.
  /// An output is a tensor that the call makes, and that a later op reads or the function returns.
  /// A call of the model throws if it is a guess where this block's calls begin and end.
  HookHandle register_forward_hook(ForwardHook hook) const;
  /// Has `hook` get each input of each call of this module, after the pre-hooks that it has
  /// already. An input is a tensor that an op of the call reads, and that is neither made in the
  /// call nor held by the model.
  HookHandle register_forward_pre_hook(ForwardHook hook) const;

  /// Returns the tree below this block as indented text, `depth` levels down.
  std::string to_string(std::optional<int> depth = std::nullopt) const;

  bool operator==(const Block&) const = default;

 protected:
  /// Mirrors the whole tree of `root`.
  explicit Block(const std::shared_ptr<torch::nn::Module>& root);

 private:
  friend class detail::Tree;
  Block(std::shared_ptr<detail::Tree> tree, int id) : tree_(std::move(tree)), id_(id) {}
  HookHandle add_hook(ForwardHook hook, bool is_before) const;

  std::shared_ptr<detail::Tree> tree_;
  int id_ = 0;
};

/// The call of a block at whose border a hook runs. It is valid until the hook returns.
class BLOCKGRAPH_API HookCall {
 public:
  /// Returns the block on which the hook was registered.
  const Block& block() const { return block_; }
  /// Returns how often the block has been called before, within this call of the model.
  int number() const;
  /// Returns which of the call's outputs or inputs the hook has got, counted from 0 in the order in
  /// which ops first read them.
  size_t index() const;
  /// Returns the inputs in that order, as the pre-hooks left them. A pre-hook gets those before its
  /// own. For a second or later output, this throws if an op has overwritten an input meanwhile.
  std::span<const at::Tensor> inputs() const;

 private:
  friend class Block;
  HookCall(Block block, const detail::HookFacts& facts) : block_(std::move(block)), facts_(facts) {}

  Block block_;
  const detail::HookFacts& facts_;
};

BLOCKGRAPH_API std::ostream& operator<<(std::ostream& stream, const Block& block);

}  // namespace blockgraph
