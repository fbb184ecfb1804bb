#pragma once

#include "blockgraph/lazy/draw/profile.h"
#include "blockgraph/lazy/graph/graph_data.h"

namespace blockgraph::detail {

/// What a node's time depends on: "aten::relu(float32[2, 3])". Saved profiles hold these, so the
/// form is part of their format.
std::vector<std::string> timed_signatures(const GraphData& graph);

/// Throws, naming the first difference, unless `graph` has these signatures.
void require_signatures(std::string_view operation, const GraphData& graph,
                        std::span<const std::string> signatures);
void require_profile_of(std::string_view operation, const GraphData& graph, const Profile& profile);

}  // namespace blockgraph::detail
