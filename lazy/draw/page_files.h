#pragma once

#include <string_view>

// The files under page/, which the build embeds.
namespace blockgraph::detail {

std::string_view page_markup();
std::string_view page_styles();
std::string_view page_script();

}  // namespace blockgraph::detail
