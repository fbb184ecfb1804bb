#pragma once

#include <algorithm>
#include <span>
#include <unordered_map>

#include "blockgraph/lazy/tensor/lazy_storage.h"

// A sharded parameter is lazy in the model, so that forward still sees its whole shape. Its storage
// holds this replica's rows of it.
namespace blockgraph::detail {

inline constexpr std::string_view kSharded =
    "this parameter is sharded over the replicas, so here it has a shape and no data. Give the "
    "optimizer pipeline.parameters(). To use the whole model, keep the result of pipeline.gather() "
    "while you do. To call it from another pipeline, set sharded(false), or wrap both models as "
    "one.";

/// Which of the equal parts of a tensor's rows a replica holds. The last parts may be shorter or
/// empty.
struct ShardLayout {
  int replica = 0, replicas = 1;

  /// Returns the first of a replica's rows, among `rows`. For `replicas` it returns their end.
  int64_t first_row(int64_t rows, int of) const {
    return std::min(rows, (rows + replicas - 1) / replicas * of);
  }
  /// Returns how many of `rows` this replica holds.
  int64_t own_rows(int64_t rows) const {
    return first_row(rows, replica + 1) - first_row(rows, replica);
  }
  at::Tensor rows_of(const at::Tensor& whole, int of) const {
    return whole.slice(0, first_row(whole.size(0), of), first_row(whole.size(0), of + 1));
  }
  bool operator==(const ShardLayout&) const = default;
};

/// Belongs to the lazy gradient that a sharded parameter has while its shard has a real one. When
/// `zero_grad` on the model drops the lazy one, this drops the shard's.
class GradientMark {
 public:
  explicit GradientMark(at::Tensor of_shard) : shard(std::move(of_shard)) {}
  GradientMark(const GradientMark&) = delete;
  GradientMark& operator=(const GradientMark&) = delete;
  ~GradientMark() {
    if (shard.defined()) shard.mutable_grad().reset();
  }

  /// It is undefined once the parameter has another gradient.
  at::Tensor shard;
};

struct Shards {
  struct Leaf {
    /// What an optimizer trains. It is lazy while the parameter is deferred.
    at::Tensor tensor;
    /// The `requires_grad` that it and the parameter last had in common.
    bool trained = false;
    std::weak_ptr<GradientMark> mark;
  };

  ShardLayout layout;
  /// If it is set, the rows are rounded to this dtype for their way to the other replicas.
  std::optional<at::ScalarType> travels_as;
  /// One for each parameter over the storage. Tied ones share their memory.
  std::unordered_map<const at::TensorImpl*, Leaf> leaves;
};

/// Returns null unless the parameter is sharded, or is to be once it has data.
inline Shards* shards_of(const at::Tensor& parameter) {
  const LazyState* state = lazy_state(parameter);
  return state != nullptr ? state->shards.get() : nullptr;
}

/// Returns this replica's shard of a parameter that has one, and otherwise the parameter.
inline at::Tensor held_part_of(const at::Tensor& parameter) {
  const Shards* shards = shards_of(parameter);
  if (shards == nullptr) return parameter;
  const auto leaf = shards->leaves.find(parameter.unsafeGetTensorImpl());
  return leaf != shards->leaves.end() ? leaf->second.tensor : parameter;
}

/// Returns a copy of this replica's rows of `whole`, which has the values of a sharded `parameter`.
at::Tensor own_rows(const at::Tensor& parameter, const at::Tensor& whole,
                    std::optional<at::Device> device);
/// Returns a copy of `rows` in the layout of the parameter's shard, and by default on its device
/// and in its dtype.
at::Tensor as_shard(const at::Tensor& parameter, const at::Tensor& rows,
                    std::optional<at::Device> device,
                    std::optional<at::ScalarType> dtype = std::nullopt);
/// Has the shards of `parameter`, and of those that are tied to it, hold `rows`.
void give_rows(const at::Tensor& parameter, const at::Tensor& rows);
/// Has sharded parameters over one storage report the device to which their shards have moved.
void follow_shard_device(std::span<const at::Tensor> tied);

/// During a step, a sharded parameter's storage belongs to one of these and is not lazy. Tensors
/// over it carry the upper dispatch key, whose kernel opens it for each op that reads them.
class OnDemand {
 public:
  virtual ~OnDemand() = default;
  /// Returns null for any other storage.
  static OnDemand* of(const at::Storage& storage);
  static OnDemand* of(const at::Tensor& tensor) {
    return tensor.has_storage() ? of(tensor.storage()) : nullptr;
  }

  /// Gives the storage its data, until `close`. Other threads wait here meanwhile.
  virtual void open() = 0;
  virtual void close() = 0;

  /// See `Shards::travels_as`.
  std::optional<at::ScalarType> rounded_to;

 protected:
  /// Returns what makes a storage belong to this.
  at::DataPtr data_ptr(void* data, at::Device device);
};

}  // namespace blockgraph::detail
