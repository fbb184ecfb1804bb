#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "blockgraph/lazy/distributed/group.h"

namespace blockgraph::detail {

/// Where one process is among the ranks of a pipeline, and the groups that it talks to. With w
/// workers in each replica, rank r is worker r % w of replica r / w.
class Ranks {
 public:
  /// `store` is needed only to split the backend, and may be null. `device` is the one of this
  /// rank's first stage, if the options name it.
  Ranks(const c10::intrusive_ptr<c10d::Backend>& backend, c10::intrusive_ptr<c10d::Store> store,
        std::chrono::milliseconds timeout, std::optional<at::Device> device, int replicas);
  Ranks(const Ranks&) = delete;
  Ranks& operator=(const Ranks&) = delete;
  ~Ranks() = default;

  int rank() const { return world_.rank(); }
  int size() const { return world_.size(); }
  int worker() const { return rank() % workers(); }
  int workers() const { return size() / replicas_; }
  int replica() const { return rank() / workers(); }
  int replicas() const { return replicas_; }
  /// Returns the rank of a worker of this replica.
  int rank_of(int worker) const { return replica() * workers() + worker; }

  Connection& connection() { return connection_; }
  Group& world() { return world_; }
  /// Returns the group of this worker of every replica. All ranks have to make their first call of
  /// this at the same point, since it may split the backend.
  Group& peers();

  /// Returns the text of every rank, cut to `bytes`, on which all must agree.
  std::vector<std::string> gather(const std::string& text, int64_t bytes = 2000);

 private:
  int replicas_;
  Connection connection_;
  Group world_;
  c10::intrusive_ptr<c10d::Store> store_;
  std::optional<Group> peers_;
  /// The rows of `gather`, which are kept so that a rank that has run out of memory can say so.
  at::Tensor rows_;
};

}  // namespace blockgraph::detail
