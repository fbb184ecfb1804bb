// What blockgraph asks of accelerators, through libtorch's interfaces for any kind of them.

#pragma once

#include <c10/core/Device.h>
#include <c10/core/Stream.h>

#include <vector>

namespace blockgraph::detail {

/// The kind of accelerator that this libtorch is built or extended for, and otherwise CUDA.
c10::DeviceType accelerator();

/// Whether `device` is a CUDA device on a machine without one. Only lazy tensors can be there.
bool is_absent(c10::Device device);

/// `device` with the index of the thread's current one if it has none. For an absent device, this
/// also lets libtorch's shape checks and autograd ask about it.
c10::Device resolved(c10::Device device);

/// The thread's current stream on each device of the kind of `device`. The CPU has none.
std::vector<c10::Stream> current_streams(c10::Device device);

/// Waits until `device` has done the work on the thread's current stream.
void synchronize(c10::Device device);

}  // namespace blockgraph::detail
