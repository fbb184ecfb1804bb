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
  /// These have another shape or type than the model's tensors.
  std::vector<std::string> misfits;
  /// These are the misfits that would fit the other way round.
  std::vector<Matrix> flipped;
  /// These are no faults, but would hide a wrong layout.
  std::vector<Matrix> square;
  /// These are 8-bit floats whose scales would be left out.
  std::vector<std::string> unscaled;
  /// These are the parts of a reparametrization that cannot be computed.
  std::vector<std::string> uncomputed;

  /// Whether any key names a tensor of the model, be it outside the part that is loaded.
  bool has_named_any = false;
  /// Where no key fits, this says why the file may have weights that were not found.
  std::string hidden_weights;

  /// These two are empty where the options allow them.
  std::vector<std::string> missing, unexpected;
  /// The shapes of all that is missing or unexpected, allowed or not, by their paths.
  ShapesByKey missing_shapes, unexpected_shapes;
  /// Whether an unexpected key lies in a module of the model, and so may change its results.
  bool concerns_own_module = false;
  /// The prefix that was taken off, if a longer one would leave out no key that fits now.
  std::optional<std::string> extensible_prefix;
};

/// Returns a line for each kind of fault, with what would mend it, or nothing if there is none.
/// It suggests only what gives the right values, and says where shapes cannot tell.
std::string describe_faults(const KeyFaults& faults);

}  // namespace blockgraph::detail
