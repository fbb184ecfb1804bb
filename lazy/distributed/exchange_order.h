#pragma once

#include <map>

#include "blockgraph/lazy/distributed/group.h"

namespace blockgraph::detail {

/// One collective that a replica needs in the middle of a forward or a backward.
struct Exchange {
  enum class Kind : uint8_t {
    /// Makes a unit of sharded parameters whole.
    kGather,
    /// Sums the gradients that a unit has so far.
    kReduce,
    /// Sums a vector of statistics.
    kSum
  };
  Kind kind = Kind::kGather;
  /// The unit, or for a sum the norm and the direction that it belongs to.
  uint32_t id = 0;
  /// For a sum, the number of its elements.
  uint32_t length = 0;
  auto operator<=>(const Exchange&) const = default;
};

/// Has replicas start the same collectives in the same order, though each runs its own forward and
/// knows only what it needs next.
///
/// All follow a list, and join the collectives on it that they have no use for. A replica that
/// needs one which is not ahead on the list goes to its end. There the replicas tell each other
/// what they need, round by round, until none needs anything. Their needs are then merged into the
/// list. So any order is served, and one that has been seen before is served without those rounds
/// and with gathers ahead of their use.
class ExchangeOrder {
 public:
  /// Carries out the collectives.
  class Performer {
   public:
    virtual ~Performer() = default;
    virtual int64_t bytes_to_gather(uint32_t unit) const = 0;
    virtual void start_gather(uint32_t unit) = 0;
    /// Finishes the oldest gather, and keeps its unit if that is `wanted`.
    virtual void finish_gather(bool wanted) = 0;
    /// Contributes the gradients that the unit has by now, or zeros.
    virtual void reduce(uint32_t unit) = 0;
    /// Contributes zeros unless the sum is `wanted`. Returns whether every replica wanted it.
    virtual bool sum(const Exchange& exchange, bool wanted) = 0;
  };

  explicit ExchangeOrder(Group& replicas) : group_(replicas) {}

  /// Begins a forward or a backward. Passes of one `kind` share a list for as long as they have the
  /// same digest of their `units`.
  void begin(uint64_t kind, uint64_t units, Performer& performer);
  bool is_under_way() const { return performer_ != nullptr; }
  /// Returns once `exchange` has been carried out. Throws if replicas wait for different sums.
  void reach(const Exchange& exchange);
  /// Serves the other replicas until all have ended the pass. Every replica has to get here, also
  /// after a failure.
  void end();

 private:
  using List = std::vector<Exchange>;

  /// Starts the gathers that are due once the list has been followed up to `next_`.
  void start_gathers();
  /// Carries out the next on the list, and returns whether that has served `wanted`.
  bool advance(const std::optional<Exchange>& wanted);
  /// Returns whether the round has served `wanted`, or without it whether all have ended.
  bool negotiate(const std::optional<Exchange>& wanted);
  void learn();

  Group& group_;
  /// For each kind of pass, the digest of its units and its list.
  std::map<uint64_t, std::pair<uint64_t, List>> lists_;

  Performer* performer_ = nullptr;
  List* list_ = nullptr;
  /// The positions on the list of the next exchange, and of the first gather not yet started.
  size_t next_ = 0, started_ = 0;
  int64_t bytes_ahead_ = 0;
  /// What this replica has needed in this pass.
  List needs_;
  /// Whether any replica has needed something past the end of the list.
  bool has_missed_ = false;
  /// The most needs that a replica has had, as the last round told.
  int64_t longest_ = 0;
};

}  // namespace blockgraph::detail
