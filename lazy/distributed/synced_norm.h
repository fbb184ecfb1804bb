#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace blockgraph::detail {

/// Returns an op that takes the arguments of aten::batch_norm and then an integer, by which the
/// replicas know the norm. It normalises with the statistics of all replicas' samples, and has to
/// run in a pass of a `ReplicaExchange`.
const c10::OperatorHandle& synced_batch_norm();

}  // namespace blockgraph::detail
