#pragma once

#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "blockgraph/lazy/graph/graph.h"

namespace blockgraph {

/// Chooses what `Traced::draw_activations` shows, and at which size.
struct ActivationOptions {
  using Rows = std::vector<std::pair<std::string, at::Tensor>>;

  /// The largest number of pictures to write. They show the first samples of the batch.
  int64_t samples = 4;
  /// The paths of the blocks to show, beside the inputs. By default the whole model is shown.
  // NOLINTNEXTLINE(readability-redundant-member-init): -Wextra wants a default.
  std::vector<std::string> blocks = {};
  /// Blocks that lie this many levels below the chosen ones show only what they return. By default
  /// every op is shown.
  std::optional<int> depth = std::nullopt;
  /// Whether each row is followed by its variance across the batch, in red.
  bool variance = false;
  /// A function that adds rows of your own. It gets the value of each row with a copy of its
  /// tensor, and returns labelled rows to put after it. All these tensors have the whole batch
  /// along their first dimension.
  std::function<Rows(const Value& value, const at::Tensor& batch)> more_rows = nullptr;
  /// The dimension of the arguments that holds the batch.
  int64_t batch_dim = 0;
  /// The width of a picture, in pixels.
  int width = 1400;
  /// The height in pixels to which a row is scaled. By default it is 256, and less if there are
  /// many rows.
  std::optional<int> row_height = std::nullopt;
};

}  // namespace blockgraph
