#pragma once

#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "blockgraph/lazy/graph/graph.h"

namespace blockgraph {

struct ActivationOptions {
  using Rows = std::vector<std::pair<std::string, at::Tensor>>;

  /// The most pictures to write, of the first samples.
  int64_t samples = 4;
  /// The paths of the blocks to show, beside the inputs. By default, the whole model.
  // NOLINTNEXTLINE(readability-redundant-member-init): -Wextra wants a default.
  std::vector<std::string> blocks = {};
  /// Blocks this many levels below those show only what they return. By default, every op shows.
  std::optional<int> depth = std::nullopt;
  /// Whether each row is followed by its variance across the batch, in red.
  bool variance = false;
  /// Gets the value of each row with a copy of its tensor, and returns labelled rows to add after
  /// it. All these tensors have the whole batch along their first dimension.
  std::function<Rows(const Value& value, const at::Tensor& batch)> more_rows = nullptr;
  /// Of the arguments.
  int64_t batch_dim = 0;
  /// In pixels.
  int width = 1400;
  /// The pixels to which a row is scaled. By default 256, and fewer if there are many rows.
  std::optional<int> row_height = std::nullopt;
};

}  // namespace blockgraph
