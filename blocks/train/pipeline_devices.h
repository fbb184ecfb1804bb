#pragma once

#include "blockgraph/blocks/block.h"
#include "blockgraph/blocks/invocation.h"

namespace blockgraph::detail {

/// Returns one device of each kind among the stages' `devices`, with the CPU last. For the kind of
/// stage `own`, it is that stage's device.
std::vector<at::Device> one_of_each_kind(std::span<const at::Device> devices, size_t own);

/// A lazy forward sees one kind of device throughout. This traces `call` for each of `kinds`, and
/// returns one for which every stage gets the ops that it would get on its own device. Throws if
/// there is none.
at::Device choose_trace_device(const Block& root, const Invocation& call,
                               std::span<const at::Device> devices,
                               std::span<const at::Device> kinds);

}  // namespace blockgraph::detail
