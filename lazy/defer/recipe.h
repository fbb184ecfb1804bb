#pragma once

#include <c10/util/FunctionRef.h>

#include "blockgraph/lazy/defer/draws.h"
#include "blockgraph/lazy/graph/graph_data.h"

namespace blockgraph::detail {

inline constexpr std::string_view kDeferred =
    "this tensor was deferred: it has a shape and no data. Call blockgraph::materialize or "
    "blockgraph::load_weights on the wrapped model first, or do this inside defer.";

/// How to compute the tensors of one deferred construction. Their lazy storages own it.
class Recipe {
 public:
  struct Conversion {
    at::ScalarType from, to;
    at::Device device;
  };
  struct Entry {
    /// A value over the storage.
    ValueId value = kNoValue;
    /// The tensors over it that were alive when the construction ended, or have been noted.
    std::vector<WeakTensor> tensors;
    /// What `to` has done to that storage since the construction.
    std::vector<Conversion> conversions;
    /// Whether loaded values for it are kept elsewhere, so that its init must not replace them.
    bool loaded_elsewhere = false;
  };

  GraphData graph;
  DrawLog draws;
  std::unordered_map<uint32_t, Entry> storages;
  /// The module that the construction returned; only ever compared.
  const void* root = nullptr;
  /// If this is set, it gives the one tensor of the recipe, in place of the graph's nodes.
  std::function<at::Tensor()> read;
};

/// Runs `nodes` of a construction with each random one at its place in the stream, and leaves the
/// generators where the last of those ends.
std::vector<at::Tensor> run_construction(const GraphData& graph, const DrawLog& draws,
                                         std::span<const NodeId> nodes,
                                         std::span<const ValueId> outputs);

/// Lets a deferred tensor be filled along with the others over its storage, also if set_data put it
/// there after the construction.
void note_alias(const at::Tensor& tensor);

/// Computes those of `tensors` that are deferred, all or none. If `whole` is the root of their
/// construction, all else that it made is computed too.
void fill_deferred(std::span<const at::Tensor> tensors, const void* whole,
                   std::optional<at::Device> device);

/// Returns the values that a deferred tensor would get, and leaves it deferred.
at::Tensor values_of_deferred(const at::Tensor& lazy);

/// Returns a deferred tensor of this type, whose values `read` gives when they are asked for.
at::Tensor defer_reading(const TensorType& type, std::function<at::Tensor()> read);

/// Makes a real tensor deferred, with its present values as the recipe, since a call that has half
/// happened was to give it others. `name` is for the message that it throws when it is used.
void withhold(const at::Tensor& tensor, std::string_view name);

/// Drops the values of tensors over one memory, since another rank has newer ones. They can be
/// loaded again, but not materialized.
void leave_to_other_rank(std::span<const at::Tensor> tied);

/// Keeps `fill_deferred` from computing a deferred tensor, since an optimized model has its values.
void note_loaded_elsewhere(const at::Tensor& lazy);

/// Whether `lazy` is deferred and covers its storage, so that `adopt_data` can skip its init.
bool can_adopt_data(const at::Tensor& lazy);
/// Makes `lazy` and its aliases real over `data`, a tensor of its type, strides and offset.
void adopt_data(const at::Tensor& lazy, const at::Tensor& data);

}  // namespace blockgraph::detail
