#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "blockgraph/scope/error.h"

namespace blockgraph::detail {

/// Another rank is gone or silent, and the backend is of no further use.
class LinkError : public Error {
 public:
  using Error::Error;
};

/// What all groups of one rank share. Once a transfer has failed, no later one can match the other
/// ranks', so all of them throw.
class Connection {
 public:
  /// `device` is the one on which the backend takes tensors.
  Connection(int rank, at::Device device, std::chrono::milliseconds timeout)
      : rank_(rank), device_(device), timeout_(timeout) {}

  at::Device device() const { return device_; }
  std::chrono::milliseconds timeout() const { return timeout_; }
  /// Runs `action`, which talks to the backend, and turns its failure into a LinkError. `peer` is
  /// the rank that it talks to, if there is just one.
  void attempt(std::optional<int> peer, c10::function_ref<void()> action);

 private:
  int rank_;
  at::Device device_;
  std::chrono::milliseconds timeout_;
  std::optional<std::string> broken_;
};

/// The collectives of one c10d backend. Every rank has to start the same ones in the same order.
/// Tensors are contiguous, and travel through a copy if the backend takes another device's.
class Group {
 public:
  /// A collective that is under way. It holds its tensors until it is finished.
  struct Pending {
    c10::SmallVector<c10::intrusive_ptr<c10d::Work>, 2> works;
    at::Tensor input, output;
    /// The tensor that gets the result, if that is not `output` itself.
    at::Tensor destination;
    /// Whether `output` has a row from each rank, which are still to be added.
    bool has_summands = false;
    at::Device home = at::kCPU;
  };

  Group(c10::intrusive_ptr<c10d::Backend> backend, Connection& connection);

  int rank() const { return backend_->getRank(); }
  int size() const { return backend_->getSize(); }
  c10d::Backend& backend() const { return *backend_; }

  /// Sums `tensor` over the ranks, in place. All get the same bits.
  Pending all_reduce(const at::Tensor& tensor);
  /// Fills row r of `rows`, in place, with the values that rank r has put there.
  Pending all_gather(const at::Tensor& rows);
  /// Sums row r of `rows` over the ranks, as the result on rank r.
  Pending reduce_scatter(const at::Tensor& rows);
  /// Returns the result. With a backend that works on a device's streams, this thread's later work
  /// is ordered after the collective and the host goes on.
  at::Tensor finish(Pending pending);
  /// Returns the result once the host can read it, which is within the timeout.
  at::Tensor finish_on_host(Pending pending);

  /// Gives these tensors, which may have any strides, the values that they have on rank `root`.
  /// Small ones travel together.
  void broadcast(std::span<const at::Tensor> tensors, int root = 0);

 private:
  /// Returns a collective that works in place on `tensor`, or on its copy on the backend's device.
  Pending carry(const at::Tensor& tensor) const;
  void broadcast_bytes(const at::Tensor& bytes, int root);

  c10::intrusive_ptr<c10d::Backend> backend_;
  Connection& connection_;
};

/// Returns the memory of a tensor that has neither gaps nor repeats, as a vector without a history.
at::Tensor as_vector(const at::Tensor& dense);

}  // namespace blockgraph::detail
