#pragma once

#include "blockgraph/blocks/train/synced_norms.h"
#include "blockgraph/blocks/tree.h"
#include "blockgraph/lazy/graph/config_use.h"
#include "blockgraph/lazy/pipeline/staged_graph.h"
#include "blockgraph/scope/recent.h"

namespace blockgraph::detail {

/// The graphs that a pipeline has run lately, each cut under the present config.
class PipelinePlans {
 public:
  PipelinePlans(const Tree& tree, std::vector<at::Device> devices)
      : tree_(tree), devices_(std::move(devices)) {}

  /// Has the next plans share the statistics of these norms, and forgets any that did otherwise.
  void sync(const SyncedNorms& norms);
  /// An earlier plan if its graph does the same as `graph`, and otherwise a new one.
  std::shared_ptr<const StagedGraph> plan(const Graph& traced);
  /// `staged` with more outputs: each is one that it has already, on a given stage.
  std::shared_ptr<const StagedGraph> with_deliveries(const StagedGraph& staged,
                                                     std::span<const Delivery> deliveries) const;

 private:
  struct Entry {
    Graph graph;
    ConfigWatch config;
    std::shared_ptr<const StagedGraph> staged;
  };

  /// `graph`, with a floor for each stage whose first block did not run, as under layer drop.
  Graph with_skipped_stages(const Graph& graph) const;

  const Tree& tree_;
  std::vector<at::Device> devices_;
  SyncedNorms norms_;
  Recent<Entry> entries_;
};

}  // namespace blockgraph::detail
