#pragma once

#include "blockgraph/blocks/block.h"
#include "blockgraph/lazy/graph/block_calls.h"

// How two calls differ. Each function adds what it can put into words to `notes`.
namespace blockgraph::detail {

inline constexpr std::string_view kOtherOrder = "its tensors come in another order";

/// Returns the largest difference between tensors of `a` and their counterparts in `b`, or nothing
/// if either has none. With `in_order` the counterpart is the tensor at the same position.
/// Otherwise it is the closest one of the same shape, and a tensor without one is passed over.
std::optional<double> difference_of_tensors(std::span<const at::Tensor> a,
                                            std::span<const at::Tensor> b, bool in_order,
                                            std::vector<std::string>& notes);

/// Compares the two modules' own parameters and buffers by name.
void note_other_weights(const Block& a, const Block& b, double tolerance,
                        std::vector<std::string>& notes);

/// Compares settings such as `eps` and `padding`, for each op that both calls run equally often.
void note_other_settings(const Graph& graph_a, const BlockCall& a, const Graph& graph_b,
                         const BlockCall& b, std::vector<std::string>& notes);

}  // namespace blockgraph::detail
