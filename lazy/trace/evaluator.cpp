#include "blockgraph/lazy/trace/evaluator.h"

#include <algorithm>

#include "blockgraph/lazy/graph/arguments.h"
#include "blockgraph/lazy/run/generators.h"
#include "blockgraph/lazy/run/plan.h"
#include "blockgraph/lazy/shapes/dispatch.h"
#include "blockgraph/lazy/tensor/dispatch_keys.h"
#include "blockgraph/lazy/tensor/history.h"
#include "blockgraph/lazy/tensor/lazy_storage.h"
#include "blockgraph/lazy/tensor/storage.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {

at::Tensor Evaluator::evaluate(ValueId value) {
  catch_up();
  if (const ValueId lazy = lack_of(value); lazy != kNoValue) {
    const std::string& name = graph_[lazy].name;
    const LazyState* state = lazy_state(graph_[lazy].source.get());
    throw NeedsData(
        fmt::format("a value computed from {}, which {}", name.empty() ? "a lazy tensor" : name,
                    state != nullptr && !state->absence.empty() ? state->absence
                                                                : "has no data while tracing"));
  }
  const RealOps real;
  run(take_nodes_for(value));
  at::Tensor result = fetch(value).detach();
  forget_unneeded();
  return result;
}

void Evaluator::catch_up() {
  lacks_.resize(graph_.values.size(), kNoValue);
  memories_.resize(graph_.writers.size());
  while (nodes_.size() < graph_.nodes.size()) add_node(NodeId(nodes_.size()));
}

ValueId Evaluator::lack_of(ValueId value) const {
  if (!graph_[value].producer && !examples_(value).defined()) return value;
  const ValueId of_writes = memories_[graph_[value].storage].lacks;
  return of_writes != kNoValue ? of_writes : lacks_[index(value)];
}

void Evaluator::add_node(NodeId id) {
  const NodeData& node = graph_[id];
  NodeState& state = nodes_.emplace_back();
  if (node.outputs.empty() && node.writes.empty()) return;  // Nothing can need a guard.
  for (const ValueId input : node.inputs) {
    const ValueId lazy = lack_of(input);
    if (lazy == kNoValue) continue;
    for (const ValueId output : node.outputs) lacks_[index(output)] = lazy;
    for (const ValueId written : node.writes) memories_[graph_[written].storage].lacks = lazy;
    return;
  }
  for (const ValueId input : node.inputs) {
    MemoryState& memory = memories_[graph_[input].storage];
    if (const auto producer = graph_[input].producer) state.after.push_back(*producer);
    if (memory.writer) state.after.push_back(*memory.writer);
    memory.readers.push_back(id);
    ++memory.waiting;
  }
  // There is one real tensor for each memory, so whatever read it has to run before a write.
  for (const ValueId written : node.writes) {
    MemoryState& memory = memories_[graph_[written].storage];
    state.after.append(memory.readers.begin(), memory.readers.end());
    memory.readers.clear();
    memory.writer = id;
  }
  if (!node.random || keeps_draws) return;
  if (const auto earlier = std::exchange(last_draw_, id)) state.after.push_back(*earlier);
}

void Evaluator::provide(ValueId value, const at::Tensor& tensor) {
  catch_up();
  if (std::exchange(lacks_[index(value)], kNoValue) == kNoValue) return;
  nodes_[index(*graph_[value].producer)].done = true;
  remember(value, tensor);
}

void Evaluator::remember(ValueId value, const at::Tensor& tensor) {
  std::vector<ValueId>& values = memories_[graph_[value].storage].values;
  if (values.empty()) held_.push_back(graph_[value].storage);
  values.push_back(value);
  known_[value] = {has_lazy_form(tensor) ? over_storage(tensor, tensor.storage()) : tensor,
                   GradFlags::of(tensor)};
}

std::vector<NodeId> Evaluator::take_nodes_for(ValueId value) {
  std::vector<NodeId> taken;
  const auto take = [&](std::optional<NodeId> id) {
    if (id && !std::exchange(nodes_[index(*id)].done, true)) taken.push_back(*id);
  };
  take(graph_[value].producer);
  take(memories_[graph_[value].storage].writer);
  for (size_t next = 0; next < taken.size();) {
    for (const NodeId earlier : nodes_[index(taken[next++])].after) take(earlier);
  }
  std::ranges::sort(taken);
  return taken;
}

void Evaluator::protect_sources(std::span<const NodeId> nodes, const Plan& plan) {
  for (const NodeId id : nodes) {
    for (const ValueId written : graph_[id].writes) {
      const ValueId base = graph_[written].view_of.value_or(written);
      if (!graph_[base].producer) sandbox_.protect(examples_(base), graph_[base].type.device);
    }
  }
  for (const ValueId source : plan.sources()) {
    if (graph_[source].producer) continue;
    const at::Tensor example = examples_(source);
    if (has_lazy_form(example) && example.storage().device() != graph_[source].type.device)
      sandbox_.protect(example, graph_[source].type.device);
  }
}

at::Tensor Evaluator::fetch(ValueId value) const {
  const auto known = known_.find(value);
  const at::Tensor held = known != known_.end() ? known->second.tensor : examples_(value);
  at::Tensor tensor = sandbox_.stand_in(held);
  if (!has_lazy_form(tensor)) return tensor;
  return with_grad_like(over_storage(tensor, tensor.storage()),
                        known != known_.end() ? known->second.flags : GradFlags::of(held));
}

void Evaluator::run(std::span<const NodeId> nodes) {
  // Should a node throw and forward go on, nothing that it or a later one was to give is there.
  const auto spoil = [&] {
    for (const NodeId id : nodes) {
      for (const ValueId value : graph_[id].outputs) memories_[graph_[value].storage].lacks = value;
      for (const ValueId value : graph_[id].writes) memories_[graph_[value].storage].lacks = value;
    }
  };
  std::vector<ValueId> outputs;
  for (const NodeId id : nodes) {
    for (const ValueId input : graph_[id].inputs) --memories_[graph_[input].storage].waiting;
    if (!graph_[id].random || keeps_draws) continue;
    const at::Generator usual = generator_of(graph_, graph_[id]);
    if (std::ranges::count(graph_.traced_draws, usual, &GeneratorCopies::value_type::first) == 0)
      graph_.traced_draws.emplace_back(usual, clone_of(usual));
  }
  for (const NodeId id : nodes) {
    std::ranges::copy_if(graph_[id].outputs, std::back_inserter(outputs),
                         [&](ValueId output) { return is_needed(graph_[output].storage); });
  }
  const ModesGuard modes(graph_.modes);
  const Plan plan(graph_, nodes, outputs);
  std::vector<std::pair<NodeId, at::Tensor>> drawn;
  const Around keeping = [&](NodeId id, std::span<const at::Tensor> /*inputs*/, RunNode run_node) {
    const NodeData& node = graph_[id];
    const bool draws = node.draws();
    if (draws && (node.outputs.size() != 1 || graph_[node.outputs[0]].type.requires_grad))
      throw NeedsData(fmt::format("a value that {} draws at random", node.name()));
    const std::span<const at::Tensor> results = run_node();
    if (draws) drawn.emplace_back(id, results[0].clone());
  };
  std::vector<at::Tensor> results;
  try {
    protect_sources(nodes, plan);
    std::vector<at::Tensor> sources;
    for (const ValueId source : plan.sources()) sources.push_back(fetch(source));
    results = plan.run(std::move(sources), keeps_draws ? keeping : draws_.around(graph_));
  } catch (...) {
    spoil();
    throw;
  }
  for (size_t i = 0; i < outputs.size(); ++i) remember(outputs[i], results[i]);
  for (const auto& [id, numbers] : drawn) keep_draw(id, numbers);
}

void Evaluator::keep_draw(NodeId id, const at::Tensor& drawn) {
  const ValueId literal{static_cast<uint32_t>(graph_.values.size())};
  graph_.values.push_back({.type = TensorType::of(drawn),
                           .role = Role::kConstant,
                           .storage = static_cast<uint32_t>(graph_.writers.size()),
                           .source = {.kept = drawn, .literal = true}});
  graph_.writers.emplace_back();
  NodeData& node = graph_.nodes[index(id)];
  const NodeData copy = node.writes.empty()
                            ? aten_node("clone", "", {literal}, {std::nullopt})
                            : aten_node("copy_", "", {node.writes[0], literal}, {false});
  node.op = copy.op;
  node.arguments = copy.arguments;
  node.inputs = node.writes;
  node.inputs.push_back(literal);
  node.random = false;
}

bool Evaluator::is_needed(uint32_t storage) const {
  return memories_[storage].waiting > 0 || bindings_.is_alive(storage);
}

void Evaluator::forget_unneeded() {
  // Looking through them only when they have grown by a part keeps the time linear.
  constexpr size_t kAlways = 64;
  if (held_.size() > kAlways && held_.size() < held_at_last_look_ * 5 / 4) return;
  std::erase_if(held_, [&](uint32_t storage) {
    if (is_needed(storage)) return false;
    for (const ValueId value : std::exchange(memories_[storage].values, {})) known_.erase(value);
    return true;
  });
  held_at_last_look_ = held_.size();
}

}  // namespace blockgraph::detail
