#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

#include "blockgraph/lazy/inference/arena.h"
#include "blockgraph/lazy/inference/kernel_log.h"
#include "blockgraph/lazy/kernels/kernels.h"

// A value is computed only when something needs it. By then it is known which results forward has
// dropped, and those are never stored: their ops run in one kernel.
namespace blockgraph::detail {

/// A contiguous float32 value on the CPU, or how to compute it. Once the op that made it has
/// returned, it reads only memory to which no one else has a pointer, so no write can reach it.
struct PendingValue {
  using Ptr = std::shared_ptr<PendingValue>;
  using Inputs = c10::SmallVector<Ptr, 2>;
  /// Computes `value` from its inputs, which are done, and applies the steps.
  using Kernel = std::function<void(const PendingValue& value, kernels::Steps steps, float* y)>;
  enum class Kind : uint8_t {
    kDone,
    /// An elementwise `step` on the first input, whose operand is the second.
    kStep,
    kKernel,
    /// These two are kernels as well, and may be parts of attention.
    kProducts,
    kSoftmax,
    /// The inputs side by side, in each of `rows` rows.
    kJoin,
  };

  PendingValue(Kind kind, at::IntArrayRef sizes, Inputs inputs = {});
  /// Returns a value that lies in the memory of a dense `tensor`.
  static Ptr borrow(const at::Tensor& tensor);

  bool is_done() const { return kind == Kind::kDone; }
  const float* data() const;
  /// Returns the memory that the value owns, which is null for one that borrows.
  float* mutable_data() const { return static_cast<float*>(memory.get()); }
  const float* input(size_t position) const { return inputs[position]->data(); }

  Kind kind;
  at::DimVector sizes;
  int64_t numel;
  Inputs inputs;
  kernels::Step step;
  Kernel kernel;
  int64_t rows = 1;
  /// These are for a profile: the kernel's name, and the number of the op that made the value.
  const char* name = "elementwise";
  size_t op = 0;

  /// The length of the longest chain of values that wait to be computed, up to this one.
  int depth = 0;
  /// How many operands of its own size the steps up to this one keep alive.
  int operands = 0;
  /// How many elements of ordinary tensors it reads, itself or through its inputs.
  int64_t borrowed_elements = 0;

  /// Once it is done, it lies in one of these.
  at::DataPtr memory;
  at::Tensor borrowed;
};

/// Computes the values of one call.
class ValueComputer {
 public:
  ValueComputer(std::shared_ptr<Arena> arena, KernelLog* log)
      : log(log), arena_(std::move(arena)) {}

  /// Returns a value that is done, and whose memory the caller fills.
  PendingValue::Ptr empty(at::IntArrayRef sizes);
  void compute(PendingValue& value);
  /// Ends a new value's reading of ordinary tensors. It copies them if they have at most `limit`
  /// elements, and otherwise computes the value.
  void settle(PendingValue& value, int64_t limit);

  struct Chain {
    /// The values of the steps, last one first, and the value that they start from.
    c10::SmallVector<PendingValue*, 8> links;
    PendingValue* base = nullptr;

    c10::SmallVector<kernels::Step, 8> steps() const;
  };
  /// Returns all the steps that end in `value`, and computes their operands.
  Chain chain_of(PendingValue& value);

  /// This is null unless the call is profiled.
  KernelLog* log;

 private:
  void copy_borrowed(PendingValue& value);
  /// Writes `value` to `y`, or if that is null returns it in memory of its own.
  at::DataPtr evaluate(PendingValue& value, float* y);
  void join(const PendingValue& value, float* y);

  std::shared_ptr<Arena> arena_;
};

}  // namespace blockgraph::detail
