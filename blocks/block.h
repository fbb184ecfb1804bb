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

/// What a block mirrors: a module, or else a tensor.
struct Origin {
  std::shared_ptr<torch::nn::Module> module;
  at::Tensor tensor;
};

/// A module, a parameter or a buffer at one path of a wrapped model. It is a handle: copies refer
/// to the same block and keep the model alive. What is registered under several paths has a block
/// at each, and those share their config.
class BLOCKGRAPH_API Block {
 public:
  /// "attn"; empty for the root.
  const std::string& name() const;
  /// "h.0."
  std::string name_prefix() const;
  /// "h.0.attn", as in named_modules() and named_parameters().
  const std::string& path() const;
  /// "Linear": without namespace, template arguments and Impl.
  const std::string& class_name() const;
  BlockType type() const;
  Origin origin() const;
  BlockConfig& config() const;

  /// The block's scope where its parents call it.
  const ScopePtr& scope() const;
  /// Null for the root.
  const ScopePtr& prev_scope() const { return scope()->previous(); }
  /// Enters the block's scope until the result is destroyed. Ops meanwhile are the block's.
  [[nodiscard]] ScopeGuard scope_context() const { return ScopeGuard(scope()); }

  /// The block at `path` below this one. Throws, with the nearest path, if there is none.
  Block operator[](std::string_view path) const;

  // These are in registration order, and throw for a parameter or a buffer.
  /// The sub-modules, one for each name.
  std::vector<Block> children() const;
  /// This module and all below it, a shared one once.
  std::vector<Block> modules() const;
  /// A tied one once.
  std::vector<Block> parameters(bool recurse = true) const;
  std::vector<Block> buffers(bool recurse = true) const;

  // These throw for a module.
  /// The tensor that ops get for the block: a lazy one inside a trace, and a real one inside a call
  /// of the wrapped model. Throws elsewhere.
  at::Tensor lazy_origin() const;
  /// `builder` gets the block's tensor on its first use in a trace or a call, in the block's scope,
  /// and returns what ops get in its place. Its own ops are part of that trace or call. Empty
  /// restores the default.
  void set_lazy_origin_builder(std::function<at::Tensor(const at::Tensor&)> builder) const;

  /// The indented tree, `depth` levels down.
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
