#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <iosfwd>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "blockgraph/scope/scope.h"

namespace blockgraph {

namespace detail {
class Tree;
}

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
  /// Sets a function that replaces this parameter or buffer. `builder` gets the tensor on its first
  /// use in a trace or a call, in the block's scope, and returns what ops get in its place. Its own
  /// ops are part of that trace or call. An empty function restores the default. Throws for a
  /// module.
  void set_lazy_origin_builder(std::function<at::Tensor(const at::Tensor&)> builder) const;

  /// Returns the tree below this block as indented text, `depth` levels down.
  std::string to_string(std::optional<int> depth = std::nullopt) const;

  bool operator==(const Block&) const = default;

 protected:
  /// Mirrors the whole tree of `root`.
  explicit Block(const std::shared_ptr<torch::nn::Module>& root);

 private:
  friend class detail::Tree;
  Block(std::shared_ptr<detail::Tree> tree, int index) : tree_(std::move(tree)), index_(index) {}

  std::shared_ptr<detail::Tree> tree_;
  int index_ = 0;
};

BLOCKGRAPH_API std::ostream& operator<<(std::ostream& stream, const Block& block);

}  // namespace blockgraph
