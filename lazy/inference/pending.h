#pragma once

#include <ATen/core/Tensor.h>

#include <mutex>

#include "blockgraph/lazy/inference/arena.h"
#include "blockgraph/lazy/kernels/kernels.h"

// Forward gets tensors whose values are computed only when something needs them. By then it is
// known which results forward has dropped, and those are never stored: their ops run in one kernel.
namespace blockgraph::detail {

/// A contiguous float32 value on the CPU, or how to compute it. No one else can write to its
/// memory.
struct PendingValue {
  enum class Kind : uint8_t { kDone, kLinear, kConvolution, kMaxPool, kStep };
  using Ptr = std::shared_ptr<PendingValue>;

  Kind kind = Kind::kDone;
  at::DimVector sizes;
  /// The dimension of the channels.
  int64_t channel_dim = 0;
  Ptr input;

  /// What a kLinear or a kConvolution multiplies by, and what keeps that alive.
  kernels::Matrix weights;
  at::Storage weights_memory;
  at::Tensor weights_scales;
  std::shared_ptr<const std::vector<float>> winograd;
  kernels::Windows windows;

  /// A kStep's operand is `operand`, whose place `input` can take, or else `constants`.
  kernels::Step step;
  Ptr operand;
  std::vector<float> constants;

  /// Once it is kDone, it lies in one of these.
  at::DataPtr memory;
  at::Tensor borrowed;

  int64_t numel() const { return c10::multiply_integers(sizes); }
  const float* data() const;
};

class PendingImpl;

/// The pending tensors of one call. Any access to the data of one, by any thread, computes them all
/// and makes that one an ordinary tensor.
class PendingTensors : public std::enable_shared_from_this<PendingTensors> {
 public:
  explicit PendingTensors(std::shared_ptr<Arena> arena);
  PendingTensors(const PendingTensors&) = delete;
  PendingTensors& operator=(const PendingTensors&) = delete;
  ~PendingTensors();

  /// Hold this while using the values.
  std::recursive_mutex mutex;

  /// Null unless `tensor` is one of these and has not been accessed.
  PendingValue::Ptr value_of(const at::Tensor& tensor) const;
  /// The value of any float32 tensor on the CPU. Of an ordinary one that is a copy, unless the
  /// caller will compute its readers `at_once`.
  PendingValue::Ptr read(const at::Tensor& tensor, bool at_once);
  at::Tensor add(PendingValue::Ptr value);
  /// An ordinary tensor in the arena.
  at::Tensor empty(at::IntArrayRef sizes);
  /// Has a pending tensor stand for another value, as after an op in place.
  void replace(const at::Tensor& tensor, PendingValue::Ptr value);

  void compute(PendingValue& value);
  void compute_all();
  /// Makes `tensor` an ordinary one, if it is pending.
  static void expose(const at::Tensor& tensor);
  void expose_all();

 private:
  using Weak = c10::weak_intrusive_ptr<PendingImpl>;

  void note(const c10::intrusive_ptr<PendingImpl>& tensor);
  void run_kernel(const PendingValue& head, const kernels::Epilogue& epilogue, float* result);

  std::shared_ptr<Arena> arena_;
  /// Those that are not yet computed, and the others that may not be exposed yet.
  std::vector<Weak> waiting_, computed_;
  size_t copied_bytes_ = 0;
};

}  // namespace blockgraph::detail
