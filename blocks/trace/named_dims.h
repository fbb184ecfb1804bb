#pragma once

#include "blockgraph/blocks/erased_call.h"
#include "blockgraph/lazy/dims/points.h"
#include "blockgraph/lazy/trace/capture.h"

namespace blockgraph::detail {

/// The named dimensions of a traced call: where they stand among its arguments, and how to make the
/// same call with other values for them.
class NamedDims {
 public:
  /// One place at which a dimension stands.
  struct Use {
    /// The position of the dimension in `dims()`.
    size_t dim = 0;
    /// The position of a tensor among the arguments' tensors, and an axis of it.
    size_t tensor = 0, axis = 0;
  };

  /// Throws if two dimensions differ and share a name, or if a bound cannot hold.
  static std::shared_ptr<const NamedDims> of(const Example& example);
  /// Lets go of the histories of the example's tensors and, unless it `keeps_data`, of their
  /// memory.
  void release_tensors(bool keeps_data) const;
  /// Returns the call at `point` as one without named dimensions.
  std::shared_ptr<const NamedDims> fixed_at(const Point& point) const;

  /// Returns the dimensions in the order in which the arguments' tensors and then the integers use
  /// them.
  const std::vector<Dim>& dims() const { return dims_; }
  /// Returns the uses for the sizes of tensors, in the order of the arguments.
  const std::vector<Use>& sizes() const { return sizes_; }
  /// See `Example::captures`.
  bool captures() const { return example_.captures; }
  /// Returns the options for a trace at some point, where sizes that depend on values are assumed.
  CaptureOptions capture_options() const {
    return {.counts = dims_.empty() ? std::nullopt : std::optional(std::vector<int64_t>())};
  }
  /// Whether a dimension stands for the constant of this name.
  bool is_named(std::string_view constant) const;

  /// Returns the point of a call that is otherwise like the traced one. Throws, by the dimension's
  /// name, if a value is outside its range or two of its uses disagree.
  Point point_of(const Leaves& arguments) const;
  /// Returns the point with these values, where each other dimension in turn is as large as it can
  /// be.
  Point point_of(const DimValues& values, std::string_view operation) const;
  /// Returns the position of the dimension with this name, or throws with the names there are.
  size_t position_of(std::string_view name, std::string_view operation) const;

  /// Returns the call at `point`. Tensors with named sizes are lazy, and with `all_lazy` so are the
  /// others.
  Invocation call_at(const Point& point, bool all_lazy = false) const;

 private:
  size_t add(const Dim& dim);
  void check_bounds() const;

  Example example_;
  std::vector<Dim> dims_;
  std::vector<Use> sizes_;
};

}  // namespace blockgraph::detail
