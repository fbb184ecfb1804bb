#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "blockgraph/lazy/kernels/training.h"

// Describes tensors to the kernels, for training and for serving.
namespace blockgraph::detail {

/// Whether it is a float32 tensor on the CPU, with some elements and nothing special about it.
bool is_plain_float(const at::Tensor& tensor);

/// Returns how a contiguous tensor of the sizes `own` is broadcast to `sizes`, if a kernel can do
/// that. The result has no data yet.
std::optional<kernels::Operand> broadcast(at::IntArrayRef own, at::IntArrayRef sizes);
/// Returns the matrices of a tensor of up to four dimensions. Those of size 1 are broadcast.
kernels::Matrices matrices_of(const float* data, at::IntArrayRef sizes, at::IntArrayRef strides);

/// Returns the windows over an input of these `sizes`, if they are valid. `slide` gives the window
/// of each dimension after the channels.
std::optional<kernels::Windows> windows_of(at::IntArrayRef sizes,
                                           c10::function_ref<kernels::Slide(size_t)> slide);
/// Returns the sizes of a result with these `channels`, and so many dimensions after them.
at::DimVector sizes_after(const kernels::Windows& windows, int64_t channels, int64_t dims);

/// Whether libtorch has a BLAS that is tuned for this processor, as MKL is for Intel's alone.
bool has_tuned_blas();
/// Whether that BLAS is ahead for a linear layer, which it is once packing both matrices pays.
bool is_for_blas(int64_t rows, int64_t depth, int64_t columns);

}  // namespace blockgraph::detail
