#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

namespace blockgraph::detail::safetensors {

/// Parses untrusted text, the `role` ("header" or "index") of `file`, as a JSON object.
/// Duplicate keys, deep nesting and a flood of values are refused before any tree is built.
nlohmann::json parse_object(std::string_view text, const std::filesystem::path& file,
                            std::string_view role);

/// Whether JSON can hold `text` as a string.
bool is_utf8(const std::string& text);

}  // namespace blockgraph::detail::safetensors
