#pragma once

#include <filesystem>

#include "blockgraph/lazy/draw/backward/backward_graph.h"

namespace blockgraph::detail {

struct BackwardPicture {
  NamedTensors outputs, names;
  /// The model's parameters. The picture lists any that the gradient does not reach.
  NamedTensors parameters;
  bool saved = false;
  bool attributes = false;
  size_t max_text = 0;
};

void write_backward_picture(const BackwardPicture& picture, const std::filesystem::path& file);

}  // namespace blockgraph::detail
