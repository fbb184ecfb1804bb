#pragma once

#include <chrono>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

#include "blockgraph/scope/api.h"

namespace blockgraph {

struct ConnectOptions {
  /// This rank's device, which becomes the thread's current one. Without an index it is the one of
  /// the local rank. A CUDA device selects NCCL. Otherwise the backend is Gloo, with a warning for
  /// any device but the CPU.
  at::Device device = at::kCPU;
  /// How long the ranks wait to meet.
  std::chrono::milliseconds timeout = std::chrono::minutes(5);
};

/// Joins the processes that `torchrun --no-python`, `mpirun` or `srun` has started, or that RANK,
/// WORLD_SIZE, MASTER_ADDR and MASTER_PORT describe.
BLOCKGRAPH_API c10::intrusive_ptr<c10d::Backend> connect_ranks(const ConnectOptions& options = {});

namespace detail {

/// Returns the store over which `connect_ranks` made `backend`, or null if it did not make it.
c10::intrusive_ptr<c10d::Store> store_of(const c10::intrusive_ptr<c10d::Backend>& backend);

/// Returns a backend for `ranks`, among which this process is. Every rank of `backend` has to call
/// this at once, each with its own group and a `store` that no other group uses.
c10::intrusive_ptr<c10d::Backend> split_backend(c10d::Backend& backend,
                                                const c10::intrusive_ptr<c10d::Store>& store,
                                                const std::vector<int>& ranks);

}  // namespace detail
}  // namespace blockgraph
