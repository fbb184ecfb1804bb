#pragma once

#include <deque>

#include "blockgraph/lazy/distributed/exchange_order.h"
#include "blockgraph/lazy/distributed/units.h"

namespace blockgraph::detail {

/// A parameter whose gradient is summed over the replicas.
struct SummedParameter {
  /// The parameter, which lends its sizes, strides, dtype and device.
  at::Tensor tensor;
  /// The leaves in whose grad() this replica's backward leaves its part.
  std::vector<at::Tensor> leaves;
  /// Whether this replica gets only its own rows of the sum.
  bool is_sharded = false;
};

/// Sums the gradients of one step over the replicas. They travel in units, each as soon as backward
/// has completed it: sharded ones in every backward, and whole ones in the last. A unit may travel
/// any number of times, since each time it takes what has come since, and the sums are added.
class GradientSums {
 public:
  GradientSums(std::vector<SummedParameter> parameters, Group& replicas, ExchangeOrder& order);
  GradientSums(const GradientSums&) = delete;
  GradientSums& operator=(const GradientSums&) = delete;
  ~GradientSums() = default;

  /// Returns a digest of the units.
  uint64_t digest() const;
  /// Has units leave during the backward that follows. The whole ones do if it `is_last`.
  void begin_backward(bool is_last);
  /// Sends the units that the backward has left incomplete. If it `failed`, they stay.
  void end_backward(bool failed);
  /// Starts to sum the gradients that the unit has, and takes them from its leaves.
  void reduce(size_t unit);
  /// Returns each parameter for which any replica had a gradient, with the sum. Every replica has
  /// to call this.
  std::vector<std::pair<at::Tensor, at::Tensor>> finish();

 private:
  struct Unit {
    std::vector<size_t> members;
    bool is_sharded = false;
    /// For each member, where its part begins in a row. A last entry has the row's length.
    std::vector<int64_t> offsets;
    /// How many leaves it has, and how many of those have had a gradient since it last travelled.
    size_t leaves = 0, ready = 0;
    at::Tensor sum;
  };

  void add_units(bool sharded);
  /// Returns the number of elements that a replica gets of the parameter.
  int64_t part_of(const SummedParameter& parameter) const;
  void on_gradient(size_t unit);
  void send(size_t unit);
  at::Tensor take_gradient(size_t parameter);
  at::Tensor pack(const Unit& unit);
  void finish_oldest();

  std::vector<SummedParameter> parameters_;
  Group& group_;
  ExchangeOrder& order_;
  std::vector<Unit> units_;
  /// For each parameter, whether this replica has had a gradient.
  std::vector<int32_t> present_;
  /// The units that travel in the present backward.
  std::vector<size_t> travelling_;
  /// The sharded units that have some of their gradients, the one that got the latest last.
  std::vector<size_t> incomplete_;
  std::deque<std::pair<size_t, Group::Pending>> under_way_;
  int64_t sharded_bytes_under_way_ = 0;
};

}  // namespace blockgraph::detail
