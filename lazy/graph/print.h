#pragma once

#include <string>

#include "blockgraph/lazy/graph/graph_data.h"

namespace blockgraph::detail {

std::string_view role_name(Role role);

/// "stride=[2, 2]" for each attribute that is not at the schema's default.
std::vector<std::string> changed_attributes(const NodeData& node);

}  // namespace blockgraph::detail
