#pragma once

#include <mutex>
#include <unordered_map>

#include "blockgraph/lazy/graph/graph_data.h"
#include "blockgraph/lazy/kernels/kernels.h"

namespace blockgraph::detail {

/// A matrix in bfloat16, or in int8 with a scale for each row.
struct SmallMatrix {
  /// Rounds a contiguous float32 `matrix`.
  SmallMatrix(const at::Tensor& matrix, at::ScalarType dtype);

  /// The rows at these `indices` as float32, or all rows if that is undefined.
  at::Tensor rows(const at::Tensor& indices = {}) const;

  /// For int8, `sums` has the sum of each row's integers.
  at::Tensor values, scales, sums;
};

/// Some rows of a SmallMatrix as kernels read them, with what keeps them alive.
struct SmallRows {
  kernels::Matrix matrix;
  SmallMatrix owner;

  /// Has kernels round the activations too. A row must consist of whole words.
  void to_words();
};

/// The matrices that the layers of one optimized model read in a smaller dtype. All other
/// weights are read where the model has them.
class WeightStore {
 public:
  /// Adds a parameter. Linear layers read it and its views as `dtype`, whatever their precision.
  void add(const at::Tensor& tensor, at::ScalarType dtype);
  /// Returns the dtype in which a linear layer with this `precision` reads `tensor`. That is
  /// float32 unless it is a parameter.
  at::ScalarType dtype_of(const at::Tensor& tensor, at::ScalarType precision = at::kFloat) const;

  /// Has `matrix` stand for a `deferred` weight, which never gets data of its own.
  void hold(const at::Tensor& deferred, SmallMatrix matrix);
  bool holds_any() const { return !held_.empty(); }
  /// Returns what stands for the storage of `tensor`, or null.
  const SmallMatrix* held(const at::Tensor& tensor) const;

  /// Returns the smaller form of a `weight` whose memory is a matrix of `rows`, if it has one. That
  /// is made again after a write to the weight. A convolution's weight comes as words.
  std::optional<SmallRows> small(const at::Tensor& weight, int64_t rows, at::ScalarType precision);

 private:
  struct Forms;
  /// Returns the dtype with which `tensor` was added, if it was.
  std::optional<at::ScalarType> find(const at::Tensor& tensor) const;
  /// Returns null if writes to this storage cannot be noticed.
  std::shared_ptr<Forms> forms_of(const at::Storage& storage);

  std::unordered_map<const at::TensorImpl*, std::pair<WeakTensor, at::ScalarType>> weights_;
  bool stores_any_ = false;
  /// The same by their storages, since a view of an inference tensor does not know its base.
  std::unordered_map<const at::StorageImpl*, const at::TensorImpl*> by_storage_;
  std::unordered_map<const at::StorageImpl*, std::pair<at::Storage, SmallMatrix>> held_;
  std::unordered_map<const at::StorageImpl*, std::shared_ptr<Forms>> forms_;
};

}  // namespace blockgraph::detail
