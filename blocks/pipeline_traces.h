#pragma once

#include <list>

#include "blockgraph/blocks/micro_batches.h"
#include "blockgraph/blocks/trace.h"
#include "blockgraph/lazy/pipeline/staged_graph.h"

namespace blockgraph::detail {

/// The traces of a pipeline's function, each cut under the present config.
class PipelineTraces {
 public:
  struct Entry {
    std::type_index types;
    std::shared_ptr<const Trace> trace;
    std::optional<ConfigWatch> config;
    std::shared_ptr<const StagedGraph> staged;
  };

  PipelineTraces(Block root, std::vector<at::Device> devices)
      : root_(std::move(root)), devices_(std::move(devices)) {}

  /// Throws if one micro-batch would depend on what another leaves in the model's members, or
  /// writes to an argument in a way that `split` cannot pass on.
  const Entry& for_micro_batch(const Invocation& call, const BatchSplit& split);
  /// Only to be looked at.
  std::shared_ptr<const Trace> for_whole_batch(const Invocation& call) { return find(call).trace; }

 private:
  Entry& find(const Invocation& call);
  TraceOptions trace_options() const;
  void refuse_state(const Trace& trace, const Invocation& call) const;

  Block root_;
  std::vector<at::Device> devices_;
  /// The most recently used first.
  std::list<Entry> entries_;
};

/// The outputs that a trace assigns to members which hold no tensor of that type yet.
std::vector<size_t> first_assignments(const Trace& trace);

}  // namespace blockgraph::detail
