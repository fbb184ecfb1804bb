#include "blockgraph/blocks/warmup.h"

#include <algorithm>

#include "blockgraph/lazy/graph/slice.h"
#include "blockgraph/lazy/run/sandbox.h"
#include "blockgraph/lazy/tensor/lazy_tensor.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

/// Returns a node through which `value` follows from the values of the graph's inputs or from
/// random numbers, if there is one.
std::optional<NodeId> find_uncertain(const GraphData& graph, ValueId value) {
  const auto is_input = [&](ValueId id) { return graph[id].role == Role::kInput; };
  for (const NodeId id : slice(graph, {&value, 1})) {
    if (graph[id].draws() || std::ranges::any_of(graph[id].inputs, is_input)) return id;
  }
  return std::nullopt;
}

bool is_uncertain(const GraphData& graph, ValueId value) {
  return graph[value].role == Role::kInput || find_uncertain(graph, value);
}

[[noreturn]] void refuse_uncertain(const GraphData& graph, ValueId value, const Site& site) {
  const std::optional<NodeId> cause = find_uncertain(graph, value);
  fail(
      "the first call keeps a tensor that later calls read, and that follows from {} in {}. Call "
      "the model once with real tensors, and then trace and export it.",
      cause && graph[*cause].draws() ? "random numbers" : "its arguments",
      where(cause ? graph[*cause].site : site));
}

at::Tensor final_contents(const GraphData& graph, ValueId value) {
  const Plan plan(graph, slice(graph, {&value, 1}), {&value, 1});
  std::vector<at::Tensor> sources;
  for (const ValueId id : plan.sources()) sources.push_back(graph[id].source.get());
  return run_in_sandbox(graph, plan, std::move(sources))[0].detach();
}

}  // namespace

Graph Warmup::with_contents(const Graph& graph) const {
  const Capture& capture = trace_->recording().capture;
  const GraphData& first = trace_->recording().data();
  // These are the call's values by their tensors: those that it kept, and those that it wrote to.
  std::unordered_map<const at::TensorImpl*, ValueId> kept, written;
  for (const Survivor& survivor : capture.survivors)
    kept.emplace(survivor.tensor._unsafe_get_target(), first.outputs[survivor.output]);
  for (size_t v = 0; v < first.values.size(); ++v) {
    const ValueData& value = first.values[v];
    if (!value.producer && !value.source.temporary && first.is_written_state(ValueId(v)))
      written.emplace(value.source.get().unsafeGetTensorImpl(), ValueId(v));
  }
  GraphData data = GraphAccess::data(graph);
  const bool reads_values = std::ranges::any_of(
      data.nodes, [](const NodeData& node) { return node.can_miss() && !node.assumed; });
  for (ValueData& value : data.values) {
    // State is an input of the file, so its contents do not matter.
    if (value.producer || value.role == Role::kInput || value.source.member != nullptr) continue;
    const at::Tensor tensor = value.source.get();
    if (const auto made = kept.find(tensor.unsafeGetTensorImpl()); made != kept.end()) {
      const bool is_state = !data.writers[value.storage].empty();
      if (!is_state && is_uncertain(first, made->second))
        refuse_uncertain(first, made->second, {first.root});
    }
    const auto write = written.find(tensor.unsafeGetTensorImpl());
    if (write == written.end() || !data.writers[value.storage].empty()) continue;
    const Site& site = first[first.writers[first[write->second].storage].back()].site;
    if (find_uncertain(first, write->second)) refuse_uncertain(first, write->second, site);
    if (reads_values) {
      fail(
          "only the first call writes to {}, in {}, and forward reads values in C++. Call the "
          "model once, and then trace and export it.",
          name_of(value), where(site));
    }
    at::Tensor& contents = (*contents_)[write->second];
    if (!contents.defined()) contents = final_contents(first, write->second);
    value.source = {.kept = contents};
  }
  return GraphAccess::make(std::move(data));
}

Warm::Warm(std::span<const Warmup> warmups) {
  for (const Warmup& warmup : warmups) {
    if (!Members::redo(warmup.changes())) {
      undo();
      fail("the model was changed during the export.");
    }
    made_.push_back(&warmup);
  }
}

void Warm::undo() {
  for (; !made_.empty(); made_.pop_back()) Members::undo(made_.back()->changes());
}

bool keeps_only_tables(const Recording& recording) {
  const GraphData& graph = recording.data();
  const auto kept = std::span(graph.outputs).subspan(recording.results);
  return !kept.empty() &&
         std::ranges::none_of(kept, [&](ValueId id) { return is_uncertain(graph, id); });
}

}  // namespace blockgraph::detail
