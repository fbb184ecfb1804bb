#pragma once

#include <mutex>

#include "blockgraph/lazy/inference/pending_value.h"

namespace blockgraph::detail {

class PendingImpl;

/// The pending tensors of one call. Each has the sizes and strides of eager's result, and stands
/// for a value. Any access to its data, by any thread, makes it an ordinary tensor.
class PendingTensors : public std::enable_shared_from_this<PendingTensors> {
 public:
  PendingTensors(std::shared_ptr<Arena> arena, KernelLog* log);
  PendingTensors(const PendingTensors&) = delete;
  PendingTensors& operator=(const PendingTensors&) = delete;
  ~PendingTensors();

  /// Hold this while using the values.
  std::recursive_mutex mutex;
  ValueComputer computer;

  /// Returns null unless `tensor` is one of these and has not been accessed.
  PendingValue::Ptr value_of(const at::Tensor& tensor) const;
  /// Returns the value of any float32 tensor on the CPU, which borrows it if it is contiguous.
  PendingValue::Ptr read(const at::Tensor& tensor);
  /// Returns a tensor for `value` with these dense `strides`, or by default contiguous ones.
  at::Tensor add(PendingValue::Ptr value, at::IntArrayRef strides = {});
  /// Has a pending tensor stand for another value, as after an op in place.
  static void replace(const at::Tensor& tensor, PendingValue::Ptr value);

  /// Makes `tensor` an ordinary one, if it is pending.
  static void expose(const at::Tensor& tensor);
  void expose_all();

 private:
  /// These are all that may still be pending, oldest first.
  std::vector<c10::weak_intrusive_ptr<PendingImpl>> tensors_;
};

}  // namespace blockgraph::detail
