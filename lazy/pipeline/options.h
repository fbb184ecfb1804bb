#pragma once

#include <chrono>
#include <limits>
#include <optional>
#include <vector>

#include "blockgraph/lazy/distributed/connect.h"

namespace blockgraph {

/// The order in which a pipeline's stages run the forwards and backwards of the micro-batches.
enum class Schedule : uint8_t {
  /// Runs every forward and then every backward. Each stage holds the activations of all
  /// micro-batches.
  kGPipe,
  /// Alternates one forward and one backward. Stage s of n holds the activations of n - s
  /// micro-batches.
  k1F1B,
  /// Alternates forwards and backwards with several stages on each worker, which divides the idle
  /// time by the number of stages on a worker.
  kInterleaved1F1B,
  /// Is 1F1B with each backward split in two. A stage hands on the gradient of its input first, and
  /// computes those of its weights when it would otherwise be idle.
  kZeroBubble,
};

namespace detail {
constexpr int default_micro_batches(bool has_stages) { return has_stages ? 4 : 1; }
}  // namespace detail

/// In `split_dims`, this splits a std::vector by its items, of which there is one for each sample.
inline constexpr int64_t kListItems = std::numeric_limits<int64_t>::min();

// NOLINTBEGIN(readability-redundant-member-init): with it, a caller may leave a field out unwarned.
struct PipelineOptions {
  /// Into how many parts a batch is split. The default is 1 without stages, and 4 with them.
  std::optional<int> micro_batches = std::nullopt;
  Schedule schedule = Schedule::k1F1B;
  /// The number of threads. Stage s runs on thread s % workers. The default is one for each stage,
  /// and half as many when interleaved. With a backend, a replica's ranks are the workers.
  std::optional<int> workers = std::nullopt;
  /// For each argument, the dimension along which its tensors are split, `kListItems`, or nullopt
  /// to pass it whole. By default every tensor that has a first dimension is split along that.
  std::vector<std::optional<int64_t>> split_dims = {};
  /// For each stage, the device on which all its ops run. The stage's parameters and buffers are
  /// moved there.
  std::vector<at::Device> devices = {};
  /// The process group whose ranks run the stages, as `connect_ranks` returns it. If it is null,
  /// threads of this process run them.
  c10::intrusive_ptr<c10d::Backend> backend = nullptr;
  /// How long a worker waits for another before the call throws.
  std::chrono::milliseconds timeout = std::chrono::minutes(10);
  /// Whether calls are timed for `Pipeline::timeline`. Each stage then waits for its device.
  bool timeline = false;
  /// Into how many copies of the pipeline the backend's ranks are divided. With w workers in each,
  /// rank r is worker r % w of replica r / w. Each replica is given its own share of the batch.
  int replicas = 1;
  /// With both stages and replicas, the backend is split into groups over this store. A backend
  /// from `connect_ranks` needs none.
  c10::intrusive_ptr<c10d::Store> store = nullptr;
};
// NOLINTEND(readability-redundant-member-init)

}  // namespace blockgraph
