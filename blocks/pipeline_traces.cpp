#include "blockgraph/blocks/pipeline_traces.h"

#include <c10/util/ScopeExit.h>

#include <unordered_set>

#include "blockgraph/lazy/graph/slice.h"
#include "blockgraph/lazy/trace/lazy_storage.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

[[noreturn]] void refuse_carrying(const std::string& cause) {
  fail(
      "pipeline: {}, so a micro-batch would depend on the one before it. If that happens only "
      "once, call the model once first. Otherwise keep the state in a buffer, change it in place, "
      "and use it in tensor ops alone.",
      cause);
}

void refuse_reads_of_state(const GraphData& graph) {
  for (uint32_t n = 0; n < graph.nodes.size(); ++n) {
    const NodeId id{n};
    for (const ValueId input : graph[id].inputs) {
      if (graph[input].source.member != nullptr)
        refuse_carrying(where(graph[id].site) + " reads a member that forward then replaces");
    }
    if (graph[id].kind != NodeData::Kind::kGuard || graph[id].assumed) continue;
    for (const NodeId needed : slice(graph, {}, {&id, 1})) {
      for (const ValueId input : graph[needed].inputs) {
        const ValueData& base = graph.base_of(input);
        if (!graph.is_written_state(input) || base.source.temporary) continue;
        refuse_carrying(fmt::format("{} {} that follows from {}, which forward changes",
                                    where(graph[id].site), graph[id].read, name_of(base)));
      }
    }
  }
}

/// As zero_grad does, whether it drops them or fills them.
void refuse_use_of_gradients(const Trace& trace, const Block& root) {
  std::unordered_set<const at::Tensor*> used;
  for (const Assignments::Member& member : trace.captured().assignments.tensors)
    used.insert(member.slot);
  for (const ValueData& value : GraphAccess::data(trace.graph()).values)
    used.insert(value.source.member);
  for (const Block& parameter : root.parameters()) {
    const at::Tensor tensor = parameter.origin().tensor;
    if (!tensor.is_leaf() || !used.contains(&tensor.grad())) continue;
    fail(
        "pipeline: the function uses the grad() of {}, to which every micro-batch adds. Call "
        "zero_grad before the step.",
        parameter.path());
  }
}

/// Whether it is the same for every micro-batch, as a cached mask is.
bool follows_from_shapes(const GraphData& graph, ValueId value) {
  return std::ranges::all_of(slice(graph, {&value, 1}),
                             [&](NodeId node) {
                               return !graph[node].random &&
                                      std::ranges::all_of(graph[node].inputs, [&](ValueId input) {
                                        return graph[input].producer || graph[input].source.literal;
                                      });
                             }) &&
         graph[value].producer;
}

}  // namespace

std::vector<size_t> first_assignments(const Trace& trace) {
  const GraphData& graph = GraphAccess::data(trace.graph());
  std::vector<size_t> outputs;
  for (const auto& [slot, owner, output, construct] : trace.captured().assignments.tensors) {
    if (!output) continue;
    const TensorType& type = graph[graph.outputs[*output]].type;
    if (construct || !slot->defined() || !slot->sizes().equals(type.sizes))
      outputs.push_back(*output);
  }
  return outputs;
}

/// The model may be on several devices by now, which forward itself could not run on.
TraceOptions PipelineTraces::trace_options() const {
  if (devices_.empty()) return {{}, /*watch_gradients=*/true};
  const bool cuda_autocast = Modes::current().autocast[1] != at::ScalarType::Undefined;
  return {{.device = cuda_autocast ? devices_.front() : at::kCPU}, /*watch_gradients=*/true};
}

void PipelineTraces::refuse_state(const Trace& trace, const Invocation& call) const {
  const GraphData& graph = GraphAccess::data(trace.graph());
  if (graph.refusal) throw Error(*graph.refusal);
  if (const auto changed = trace.changed_module())
    refuse_carrying("forward changes a member of " + *changed + " that is no tensor");
  if (trace.shape().arguments && trace.is_reusable())
    refuse_carrying("the function assigns to an argument");
  refuse_use_of_gradients(trace, root_);
  refuse_reads_of_state(graph);

  // Forward may take another path once a member has a tensor, which only another trace can tell.
  const std::vector<size_t> firsts = first_assignments(trace);
  const auto varying = std::ranges::find_if(
      firsts, [&](size_t output) { return !follows_from_shapes(graph, graph.outputs[output]); });
  if (varying == firsts.end()) return;
  std::vector<std::pair<at::Tensor*, at::Tensor>> before;
  const auto restore = c10::make_scope_exit([&] {
    for (auto& [slot, tensor] : before) *slot = std::move(tensor);
  });
  for (const auto& [slot, owner, output, construct] : trace.captured().assignments.tensors) {
    if (!output) continue;
    const TensorType& type = graph[graph.outputs[*output]].type;
    before.emplace_back(
        slot, std::exchange(*slot, make_lazy(type.sizes, type.strides, type.dtype, type.device)));
  }
  const Trace next(root_, call, trace_options());
  if (has_same_ops(graph, GraphAccess::data(next.graph())))
    return refuse_reads_of_state(GraphAccess::data(next.graph()));
  refuse_carrying(fmt::format("forward keeps {} in a member, and then takes another path",
                              graph.describe(graph.outputs[*varying])));
}

PipelineTraces::Entry& PipelineTraces::find(const Invocation& call) {
  const auto found = std::ranges::find_if(entries_, [&](const Entry& entry) {
    return entry.types == call.types && !entry.trace->check(call) &&
           entry.trace->passes_guards(call);
  });
  if (found != entries_.end()) {
    entries_.splice(entries_.begin(), entries_, found);
  } else {
    entries_.push_front({call.types, std::make_shared<const Trace>(root_, call, trace_options())});
    if (entries_.size() > TraceCache::kDefaultCapacity) entries_.pop_back();
  }
  return entries_.front();
}

const PipelineTraces::Entry& PipelineTraces::for_micro_batch(const Invocation& call,
                                                             const BatchSplit& split) {
  Entry& entry = find(call);
  split.check_writes(GraphAccess::data(entry.trace->graph()));
  if (!entry.config) refuse_state(*entry.trace, call);
  if (!entry.config || entry.config->has_changed()) {
    entry.staged = std::make_shared<StagedGraph>(entry.trace->graph(), devices_);
    entry.config.emplace(GraphAccess::data(entry.trace->graph()));
  }
  return entry;
}

}  // namespace blockgraph::detail
