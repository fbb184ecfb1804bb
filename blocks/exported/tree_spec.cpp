#include "blockgraph/blocks/exported/tree_spec.h"

#include <nlohmann/json.hpp>

#include "blockgraph/scope/text.h"

namespace blockgraph::detail::inline exported {
namespace {

using nlohmann::json;

constexpr size_t kMaxSpecDepth = 64, kMaxSpecBytes = 10'000'000, kMaxLeaves = 100'000;
constexpr size_t kMaxNameBytes = 1000;

/// Returns the names of a container's parts, or an empty list if it has only positions.
json part_names(const json& node, const json& named_tuples) {
  const json& context = node.at("context");
  if (node.at("type") == "collections.namedtuple") {
    const auto fields = named_tuples.find(context.get<std::string>());
    if (fields == named_tuples.end()) return json::array();
    return fields->at("field_names").get<std::vector<std::string>>();
  }
  if (!context.is_string()) return json::array();
  json names = json::parse(context.get<std::string>(), nullptr, /*allow_exceptions=*/false);
  // A dataclass lists its fields, and then those that are None.
  if (names.is_array() && !names.empty() && names[0].is_array()) return std::move(names[0]);
  return names.is_array() ? std::move(names) : json::array();
}

void add_leaves(const json& node, const json& named_tuples, TreePath& path,
                std::vector<TreePath>& leaves) {
  if (leaves.size() == kMaxLeaves)
    fail("it has more than {} inputs or results.", with_commas(kMaxLeaves));
  if (node.at("type").is_null()) return leaves.push_back(path);
  if (path.size() == kMaxSpecDepth)
    fail("its arguments or results are nested more than {} deep.", kMaxSpecDepth);
  const std::string type = node.at("type");
  const json names = part_names(node, named_tuples);
  const json& parts = node.at("children_spec");
  const bool is_dict = type.ends_with("dict") || type.ends_with("Dict");
  for (size_t index = 0; const json& part : parts) {
    const std::string position = std::to_string(index);
    const json* name = names.size() == parts.size() ? &names[index] : nullptr;
    ++index;
    if (name != nullptr && name->is_string()) {
      const std::string text = *name;
      path.push_back({text, is_dict ? fmt::format("['{}']", text) : "." + text,
                      type == "collections.namedtuple" ? position : text});
    } else {
      const std::string key = name != nullptr && name->is_number() ? name->dump() : position;
      path.push_back({key, fmt::format("[{}]", key), position});
    }
    size_t letters = 0;
    for (const TreeKey& key : path) letters += key.name.size();
    if (letters > kMaxNameBytes)
      fail("the name of an input or a result has more than {} bytes.", kMaxNameBytes);
    add_leaves(part, named_tuples, path, leaves);
    path.pop_back();
  }
}

}  // namespace

std::vector<TreePath> leaves_of_spec(const std::string& spec, const json& named_tuples) {
  if (spec.size() > kMaxSpecBytes)
    fail("the layout of its arguments or results takes over {}.", byte_size(kMaxSpecBytes));
  const json parsed = json::parse(spec);
  TreePath path;
  std::vector<TreePath> leaves;
  add_leaves(parsed.at(1), named_tuples, path, leaves);
  return leaves;
}

}  // namespace blockgraph::detail::inline exported
