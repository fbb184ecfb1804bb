#pragma once

#include "blockgraph/lazy/distributed/ranks.h"

// Has all ranks go on together, or throw together.
namespace blockgraph::detail {

/// A number that a rank tells the others, and the ranks that must have the same.
struct Statement {
  enum class Among : uint8_t {
    kNobody,
    kAll,
    /// The workers of one replica.
    kReplica,
    /// The ranks that are the same worker of each replica.
    kWorker
  };
  uint64_t value = 0;
  Among among = Among::kNobody;
  /// What ranks with different values disagree on.
  std::string_view topic;
};
using Statements = std::vector<Statement>;

/// Runs `work` and returns the values of every rank's statements, by rank. Throws on every rank if
/// it has thrown on any, if they are in different `call`s, or if statements differ. Without `ranks`
/// it just runs.
std::vector<std::vector<uint64_t>> agree(Ranks* ranks, std::string_view call,
                                         c10::function_ref<Statements()> work);

/// Does the same for `work` that has nothing to state.
void on_all_ranks(Ranks* ranks, std::string_view call, c10::function_ref<void()> work);

}  // namespace blockgraph::detail
