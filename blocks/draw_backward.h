#pragma once

#include <filesystem>

#include "blockgraph/blocks/block.h"
#include "blockgraph/blocks/leaves.h"

namespace blockgraph {

struct BackwardOptions {
  /// The wrapped model whose paths name the parameters and buffers in the picture. Its parameters
  /// that get no gradient are listed.
  std::optional<Block> model = std::nullopt;
  /// Names for any tensors, leaves or not, such as `module->named_parameters().pairs()`. They take
  /// precedence over the model's names.
  // NOLINTNEXTLINE(readability-redundant-member-init): -Wextra wants a default.
  std::vector<std::pair<std::string, at::Tensor>> names = {};
  /// Whether each node lists the tensors that it saved.
  bool saved = false;
  /// Whether each node lists the values that it keeps besides tensors, such as a stride or a dim.
  bool attributes = false;
  /// Longer names and values are cut to this many characters.
  int max_text = 50;
};

namespace detail {
BLOCKGRAPH_API void draw_backward_of(const Leaves& outputs, const std::filesystem::path& file,
                                     const BackwardOptions& options);
}

/// Draws autograd's graph behind a tensor, or behind all those in a nest that `Flatten` takes
/// apart. It needs no trace and changes nothing. The extension picks the format: .dot or .gv, or
/// through Graphviz .svg, .png, .pdf and the rest.
template <class Nest = std::vector<at::Tensor>>
void draw_backward(Nest outputs, const std::filesystem::path& file,
                   const BackwardOptions& options = {}) {
  static_assert(std::same_as<Nest, at::Tensor> || detail::HasParts<Nest>,
                "draw_backward takes a tensor, or a type for which Flatten is specialised");
  detail::Leaves leaves;
  leaves.add("output", outputs);
  detail::draw_backward_of(leaves, file, options);
}

}  // namespace blockgraph
