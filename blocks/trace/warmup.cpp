#include "blockgraph/blocks/trace/warmup.h"

#include <algorithm>

#include "blockgraph/lazy/graph/slice.h"
#include "blockgraph/lazy/run/sandbox.h"
#include "blockgraph/lazy/tensor/lazy_tensor.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

/// Returns the graph with a literal for each operand of which an op takes only the type, as
/// new_ones and type_as do. A table that is made with those follows from no argument's values.
GraphData without_type_operands(GraphData graph) {
  for (NodeData& node : graph.nodes) {
    const bool takes_other =
        node.name() == "aten::type_as" ||
        (node.name() == "aten::to" && node.op->operator_name().overload_name == "other");
    if (!takes_other && !node.has(Fact::kTakesOptions)) continue;
    const size_t position = takes_other ? 1 : 0;
    TensorType type = graph[node.inputs[position]].type;
    type.requires_grad = false;
    std::ranges::fill(type.strides, 0);
    const at::Tensor blank =
        at::zeros({}, at::dtype(type.dtype).device(type.device)).expand(type.sizes);
    node.inputs[position] = node.arguments[position].values[0] = ValueId(graph.values.size());
    graph.values.push_back({.type = type,
                            .role = Role::kConstant,
                            .storage = static_cast<uint32_t>(graph.writers.size()),
                            .source = {.kept = blank, .literal = true}});
    graph.writers.emplace_back();
  }
  return graph;
}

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
  return Sandbox().run(graph, plan, std::move(sources))[0].detach();
}

/// Makes changes again that were undone, until `take_back`. If a member has changed since, this
/// does nothing and returns false. A vector and its `after` are swapped, so that no item moves in
/// memory.
bool redo(MemberChanges& changes) {
  const auto is_same = [](const at::Tensor& a, const at::Tensor& b) { return a.is_same(b); };
  const auto has_list = [&](const MemberChanges::ListWrite& list) {
    return std::ranges::equal(*list.slot, list.before, is_same);
  };
  const auto has_word = [](const MemberChanges::PlainWrite& write) {
    return *write.slot == write.before;
  };
  for (MemberChanges::Write& write : changes.writes) {
    if (write.list != nullptr && write.position >= write.list->size()) return false;
    if (write.list != nullptr) write.slot = &(*write.list)[write.position];
    if (!write.stale && !write.slot->is_same(write.before)) return false;
  }
  if (!std::ranges::all_of(changes.lists, has_list) ||
      !std::ranges::all_of(changes.plain, has_word))
    return false;
  for (MemberChanges::ListWrite& list : changes.lists) list.slot->swap(list.after);
  for (const MemberChanges::PlainWrite& write : changes.plain) *write.slot = write.after;
  for (const MemberChanges::Write& write : changes.writes) {
    if (write.stale) std::construct_at(write.slot);
    *write.slot = write.after;
  }
  return true;
}

void take_back(MemberChanges& changes) {
  for (MemberChanges::Write& write : changes.writes) {
    if (write.list != nullptr) write.slot = &write.list->at(write.position);
  }
  for (MemberChanges::ListWrite& list : changes.lists) list.slot->swap(list.after);
  MemberChanges{.writes = changes.writes, .plain = changes.plain}.undo();
}

}  // namespace

Warmup::Warmup(std::shared_ptr<const Trace> trace)
    : trace_(std::move(trace)),
      changes_(std::make_shared<MemberChanges>(trace_->recording().capture.changes)),
      first_(std::make_shared<GraphData>(without_type_operands(trace_->recording().data()))) {}

Graph Warmup::with_contents(const Graph& graph) const {
  const Capture& capture = trace_->recording().capture;
  const GraphData& first = *first_;
  const auto contents_of = [&](ValueId value) {
    at::Tensor& contents = (*contents_)[value];
    if (!contents.defined()) contents = final_contents(first, value);
    return contents;
  };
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
  const bool reads_values = rests_on_values(data);
  for (ValueData& value : data.values) {
    // State is an input of the file, so its contents do not matter.
    if (value.producer || value.role == Role::kInput || value.source.member != nullptr) continue;
    const at::Tensor tensor = value.source.get();
    if (const auto made = kept.find(tensor.unsafeGetTensorImpl()); made != kept.end()) {
      const bool is_state = !data.writers[value.storage].empty();
      if (!is_state && is_uncertain(first, made->second))
        refuse_uncertain(first, made->second, {first.root});
      if (!is_state && is_lazy(tensor)) value.source = {.kept = contents_of(made->second)};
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
    value.source = {.kept = contents_of(write->second)};
  }
  return GraphAccess::make(std::move(data));
}

Warm::Warm(std::span<const Warmup> warmups) {
  for (const Warmup& warmup : warmups) {
    if (!redo(warmup.changes())) {
      undo();
      fail("the model was changed during the export.");
    }
    made_.push_back(&warmup);
  }
}

void Warm::undo() {
  for (; !made_.empty(); made_.pop_back()) take_back(made_.back()->changes());
}

bool keeps_only_tables(const Recording& recording) {
  const GraphData& graph = recording.data();
  const auto kept = std::span(graph.outputs).subspan(recording.results);
  return !kept.empty() &&
         std::ranges::none_of(kept, [&](ValueId id) { return is_uncertain(graph, id); });
}

}  // namespace blockgraph::detail
