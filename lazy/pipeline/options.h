#pragma once

#include <chrono>
#include <optional>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <vector>

#include "blockgraph/scope/api.h"

namespace blockgraph {

enum class Schedule : uint8_t {
  /// Every forward, then every backward. Holds the activations of all micro-batches.
  kGPipe,
  /// A backward for each forward. Stage s of n holds those of n - s.
  k1F1B,
  /// The same with several stages on each worker, which shrinks the bubble by that factor.
  kInterleaved1F1B,
};

// NOLINTBEGIN(readability-redundant-member-init): with it, a caller may leave a field out unwarned.
struct PipelineOptions {
  int micro_batches = 4;
  Schedule schedule = Schedule::k1F1B;
  /// The threads, of which stage s runs on s % workers. By default one a stage, and half as many
  /// when interleaved. With a backend, its ranks are the workers.
  std::optional<int> workers = std::nullopt;
  /// For each argument, the dimension along which its tensors are split, or nullopt to pass it
  /// whole. By default every tensor that has a first dimension is split along that.
  std::vector<std::optional<int64_t>> split_dims = {};
  /// For each stage, where all its ops run. Its parameters and buffers are moved there.
  std::vector<at::Device> devices = {};
  /// Null for threads of this process.
  c10::intrusive_ptr<c10d::Backend> backend = nullptr;
  /// The longest wait for another worker.
  std::chrono::milliseconds timeout = std::chrono::minutes(10);
  /// Whether calls are timed for `Pipeline::timeline`. Each stage then waits for its device.
  bool timeline = false;
};
// NOLINTEND(readability-redundant-member-init)

struct ConnectOptions {
  /// This rank's device. A CUDA one selects NCCL where libtorch has it; else it is Gloo.
  at::Device device = at::kCPU;
  std::chrono::milliseconds timeout = std::chrono::minutes(5);
};

/// Joins the processes that RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT describe, as
/// `torchrun --no-python` sets them.
BLOCKGRAPH_API c10::intrusive_ptr<c10d::Backend> connect_ranks(const ConnectOptions& options = {});

}  // namespace blockgraph
