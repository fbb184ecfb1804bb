#pragma once

#include <mutex>
#include <unordered_map>

#include "blockgraph/lazy/graph/graph_data.h"
#include "blockgraph/lazy/inference/pending.h"

namespace blockgraph::detail {

/// A matrix in bfloat16, or in int8 with a scale for each row.
struct SmallMatrix {
  /// Rounds a contiguous float32 `matrix`.
  SmallMatrix(const at::Tensor& matrix, at::ScalarType dtype);

  /// The rows at these `indices` as float32, or all rows if that is undefined.
  at::Tensor rows(const at::Tensor& indices = {}) const;

  at::Tensor values, scales;
};

/// The weights that all calls of one optimized model share. The kernels read them where the model
/// has them. The store adds only the forms that they cannot read there, and makes each again after
/// a write to its weight.
class WeightStore {
 public:
  /// `before_write` is called on a thread that is about to write to a weight which is in use.
  explicit WeightStore(void (*before_write)(at::StorageImpl*)) : before_write_(before_write) {}

  /// Makes `tensor` and its views weights. Linear layers read it as `dtype`.
  void add(const at::Tensor& tensor, at::ScalarType dtype);
  /// The dtype that `add` was given, if `tensor` is a weight.
  std::optional<at::ScalarType> dtype_of(const at::Tensor& tensor) const;

  /// Has `matrix` stand for a `deferred` weight, which never gets data of its own.
  void hold(const at::Tensor& deferred, SmallMatrix matrix);
  bool holds_any() const { return !held_.empty(); }
  /// What stands for the storage of `tensor`, or null.
  const SmallMatrix* held(const at::Tensor& tensor) const;

  /// Sets the weights of a product, from a `weight` that is a contiguous matrix of `rows`. Returns
  /// whether `before_write` will tell of a change to them.
  bool give(PendingValue& product, const at::Tensor& weight, int64_t rows);

 private:
  struct Forms;
  /// Null if writes to this storage cannot be noticed.
  std::shared_ptr<Forms> forms_of(const at::Storage& storage);

  void (*before_write_)(at::StorageImpl*);
  std::unordered_map<const at::TensorImpl*, std::pair<WeakTensor, at::ScalarType>> weights_;
  std::unordered_map<const at::StorageImpl*, std::pair<at::Storage, SmallMatrix>> held_;
  std::unordered_map<const at::StorageImpl*, std::shared_ptr<Forms>> forms_;
};

}  // namespace blockgraph::detail
