#pragma once

#include <deque>

#include "blockgraph/lazy/distributed/exchange_order.h"
#include "blockgraph/lazy/distributed/units.h"
#include "blockgraph/lazy/tensor/shards.h"

namespace blockgraph::detail {

/// While one lives, the storage of each sharded parameter has memory for as long as an op reads it.
/// Views and the tensors that autograd saved share that storage. So they need no hooks, and the
/// same rule serves forward, recomputation and a backward of any order.
class GatheredWeights {
 public:
  /// Moves each of the sharded `parameters` to the device of its shard.
  GatheredWeights(std::span<const at::Tensor> parameters, Group& replicas, ExchangeOrder& order);
  GatheredWeights(const GatheredWeights&) = delete;
  GatheredWeights& operator=(const GatheredWeights&) = delete;
  ~GatheredWeights();

  const Units& units() const { return units_; }
  void start_gather(size_t unit);
  /// Finishes the oldest gather, and keeps its unit if that is `wanted`.
  void finish_gather(bool wanted);
  /// Drops every unit, and says whether the next pass is a backward.
  void reset(bool backward);

 private:
  /// The storage of one parameter, or of several that are tied.
  class Memory final : public OnDemand {
   public:
    Memory(GatheredWeights& owner, size_t position, const at::Tensor& parameter);
    void open() override;
    void close() override;
    /// Gives the storage the memory of `whole`, or none if that is undefined.
    void hold(at::Tensor whole);

    at::Storage storage;
    at::Tensor shard;
    /// The size of a replica's rows as they travel, where those are not cut short by the
    /// parameter's end.
    int64_t part_bytes;
    /// What the storage has between steps, which makes it lazy.
    at::DataPtr resting;

   private:
    GatheredWeights& owner_;
    size_t position_;
    at::Tensor whole_;
    /// How many ops, one inside the other, have it open.
    int readers_ = 0;
  };

  void drop(size_t unit);

  Group& group_;
  ExchangeOrder& order_;
  std::deque<Memory> memories_;
  Units units_;
  std::optional<Residency> residency_;
  std::deque<std::pair<size_t, Group::Pending>> arriving_;
  bool is_backward_ = false;
  /// Is held while an op has a parameter open, since forward may run ops on several threads.
  std::recursive_mutex mutex_;
};

/// Returns the whole of a sharded parameter, as a new tensor on its shard's device. Every replica
/// has to call this. `shard` has this replica's rows of it, or of a tensor with its sizes.
at::Tensor gather_whole(Group& replicas, const at::Tensor& shard, int64_t rows);

}  // namespace blockgraph::detail
