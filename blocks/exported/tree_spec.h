#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

namespace blockgraph::detail::inline exported {

/// One step from a container to a part of it.
struct TreeKey {
  /// The key or the field, or for a sequence the index.
  std::string name;
  /// The step as Python writes it, such as "['mask']", ".mask" or "[0]".
  std::string source;
  /// The part's position in a named tuple, which can be given by either. Otherwise it is `name`.
  std::string position;
};

using TreePath = std::vector<TreeKey>;

/// Returns the way to each leaf of nested arguments or results. `spec` is as PyTorch's
/// `treespec_dumps` writes it, and `named_tuples` gives the fields of each class.
std::vector<TreePath> leaves_of_spec(const std::string& spec, const nlohmann::json& named_tuples);

}  // namespace blockgraph::detail::inline exported
