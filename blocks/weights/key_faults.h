#pragma once

#include <optional>

#include "blockgraph/blocks/weights/renamings.h"

namespace blockgraph::detail {

/// The ways in which a checkpoint does not fit a model. Most entries are keys, some with a remark.
struct KeyFaults {
  struct Matrix {
    std::string key;
    /// Whether `map_key` transposes it now.
    bool is_transposed = false;
    bool is_embedding = false;
  };

  std::vector<std::string> unreadable;
  /// The stored tensors that have another shape or type than the model's.
  std::vector<std::string> misfits;
  /// The misfits that would fit if they were transposed the other way.
  std::vector<Matrix> flipped;
  /// The square matrices. They are not faults, but they load even in the wrong layout.
  std::vector<Matrix> square;
  /// The 8-bit floats whose scales would be left out.
  std::vector<std::string> unscaled;
  /// The parts of reparametrizations from which no weight can be computed.
  std::vector<std::string> uncomputed;

  /// Whether any key names a tensor of the model, even one outside the part that is loaded.
  bool has_named_any = false;
  /// Where no key fits, this says why the file may have weights that were not found.
  std::string hidden_weights;

  /// `missing` is empty under `allow_missing`, and `unexpected` under `allow_unexpected`.
  std::vector<std::string> missing, unexpected;
  /// The shapes of all that is missing or unexpected, allowed or not, by their paths.
  ShapesByKey missing_shapes, unexpected_shapes;
  /// Whether an unexpected key lies in a module of the model, and so may change its results.
  bool concerns_own_module = false;
  /// The prefix that was taken off the keys. It is set only if suggesting a longer one is safe,
  /// which is when there is no `map_key` and no key fits.
  std::optional<std::string> extensible_prefix;
};

/// Returns a line for each kind of fault, with its remedy, or an empty string if there is no fault.
/// It suggests only remedies that give the right values, and warns where shapes cannot tell.
std::string describe_faults(const KeyFaults& faults);

}  // namespace blockgraph::detail
