#include "blockgraph/lazy/passes/draft.h"

#include <c10/util/ScopeExit.h>

#include <range/v3/action/sort.hpp>
#include <range/v3/action/unique.hpp>

#include "blockgraph/lazy/graph/slice.h"

namespace blockgraph::detail {
namespace {

/// Stands for the end of a key: what extends it with less goes before its node, and with more
/// after.
constexpr uint32_t kHere = 1U << 31;

}  // namespace

std::vector<std::optional<uint32_t>> aliases_of(const GraphData& graph, const NodeData& node) {
  std::vector<std::optional<uint32_t>> aliases;
  for (const ValueId result : node.results) {
    aliases.emplace_back();
    if (result == kNoValue || !graph[result].view_of) continue;
    // If several inputs share the memory, this picks the one that an op in place returns.
    const auto shares = [&](ValueId input) {
      return graph[input].storage == graph[result].storage;
    };
    const auto written = std::ranges::find_if(node.writes, shares);
    const auto input = written != node.writes.end() ? std::ranges::find(node.inputs, *written)
                                                    : std::ranges::find_if(node.inputs, shares);
    if (input != node.inputs.end()) aliases.back() = input - node.inputs.begin();
  }
  return aliases;
}

Draft::Draft(const Graph& original)
    : original_(original),
      graph_(GraphAccess::data(original)),
      nodes_(graph_.nodes.size()),
      values_(graph_.values.size()),
      storages_(graph_.writers.size()) {
  graph_.drop_expressions();  // An edit holds for one shape.
  for (size_t v = 0; v < values_.size(); ++v) values_[v].storage = graph_.values[v].storage;
  for (uint32_t n = 0; n < nodes_.size(); ++n) {
    const NodeData& node = graph_.nodes[n];
    nodes_[n] = {.key = {n}, .erased = true, .rank = n};
    set_erased(NodeId{n}, false);
    for (size_t r = 0; const auto alias : aliases_of(graph_, node)) {
      if (alias) values_[index(node.results[r])].alias = alias;
      ++r;
    }
  }
  for (const ValueId output : graph_.outputs) {
    ++values_[index(output)].uses;
    ++values_[index(output)].outputs;
  }
}

bool Draft::is_before(NodeId a, NodeId b) const {
  const Key& x = nodes_[index(a)].key;
  const Key& y = nodes_[index(b)].key;
  const auto [i, j] = std::ranges::mismatch(x, y);
  return (i == x.end() ? kHere : *i) < (j == y.end() ? kHere : *j);
}

std::vector<NodeId> Draft::readers(ValueId value) const {
  std::vector<NodeId> found;
  for (const NodeId node : values_[index(value)].readers) {
    if (!is_erased(node) && std::ranges::count(graph_[node].inputs, value) > 0)
      found.push_back(node);
  }
  return std::move(found) | ranges::actions::sort | ranges::actions::unique;
}

std::optional<ValueId> Draft::alias_of(ValueId value) const {
  const auto alias = values_[index(value)].alias;
  return alias ? std::optional(graph_[*graph_[value].producer].inputs[*alias]) : std::nullopt;
}

bool Draft::is_pure(NodeId id) const {
  const NodeData& node = graph_[id];
  // What has no output is there for its effect, as a guard is. A custom Function may give a history
  // to memory that others read.
  return node.kind == NodeData::Kind::kOp && node.writes.empty() && !node.random &&
         !node.reads_values && !node.outputs.empty();
}

std::vector<NodeId> Draft::by_key() const {
  std::vector<NodeId> order;
  for (uint32_t n = 0; n < nodes_.size(); ++n) {
    if (!nodes_[n].erased) order.push_back(NodeId{n});
  }
  if (batches_ > 0) std::ranges::sort(order, [&](NodeId a, NodeId b) { return is_before(a, b); });
  return order;
}

std::vector<NodeId> Draft::refresh(std::span<const Ordering> extra) {
  // A view may now come before its base, so each value's base is looked for on its own.
  std::vector<std::optional<ValueId>> bases(values_.size());
  std::vector<std::optional<ValueId>> first(storages_);
  for (uint32_t v = 0; v < values_.size(); ++v) {
    std::vector<ValueId> chain;
    ValueId at{v};
    for (; !bases[index(at)] && alias_of(at); at = *alias_of(at)) {
      bases[index(at)] = at;  // Ends the walk round a cycle, which sorting then reports.
      chain.push_back(at);
    }
    if (!bases[index(at)]) {
      auto& base = first[values_[index(at)].storage];
      bases[index(at)] = base = base.value_or(at);
    }
    for (const ValueId view : chain) bases[index(view)] = bases[index(at)];
    ValueData& value = graph_.values[v];
    value.view_of = bases[v] == ValueId{v} ? std::nullopt : bases[v];
    value.storage = values_[index(*bases[v])].storage;
  }
  const std::vector<NodeId> order = sort_nodes(graph_, by_key(), extra);
  graph_.writers.assign(storages_, {});
  for (size_t rank = 0; const NodeId node : order) {
    nodes_[index(node)].rank = rank++;
    for (const ValueId value : graph_[node].writes)
      graph_.writers[graph_[value].storage].push_back(node);
  }
  return order;
}

template <class Item>
void Draft::grow(std::vector<Item>& items) {
  if (items.size() < items.capacity()) return;
  std::vector<Item> larger;
  larger.reserve(2 * items.size() + 16);
  larger.assign(items.begin(), items.end());
  outgrown_.push_back(std::make_shared<std::vector<Item>>(std::exchange(items, std::move(larger))));
}

Draft::Batch Draft::begin_batch(NodeId place, std::span<const ValueId> inputs) {
  std::optional<NodeId> latest;
  for (const ValueId input : inputs) {
    const auto producer = graph_[input].producer;
    if (producer && !is_before(*producer, latest.value_or(place))) latest = producer;
  }
  Batch batch{nodes_[index(latest.value_or(place))].key, ++batches_, graph_[place].site};
  batch.key.append({(latest ? kHere : 0) + batch.number, 0});
  return batch;
}

ValueId Draft::add_value(ValueData value, std::optional<uint32_t> storage) {
  value.storage = storage ? *storage : new_storage();
  graph_.writers.resize(storages_);
  values_.push_back({.storage = value.storage});
  grow(graph_.values);
  graph_.values.push_back(std::move(value));
  return ValueId(values_.size() - 1);
}

ValueId Draft::add_constant(at::Tensor tensor, std::string name, Role role) {
  return add_value({.type = TensorType::of(tensor),
                    .storage_offset = tensor.has_storage() ? tensor.storage_offset() : 0,
                    .role = role,
                    .name = std::move(name),
                    .source = {.kept = std::move(tensor), .literal = true}});
}

NodeId Draft::insert(Batch& batch, NodeData node,
                     std::span<const std::optional<uint32_t>> aliases) {
  node.site = batch.site;
  node.inputs.clear();
  node.outputs.clear();
  grow(graph_.nodes);
  const NodeId id = graph_.append(std::move(node));
  nodes_.push_back({batch.key, batch.number, /*erased=*/true});
  ++batch.key.back();
  for (size_t r = 0; r < aliases.size(); ++r) {
    if (!aliases[r]) continue;
    const ValueId result = graph_[id].results[r];
    values_[index(result)].alias = aliases[r];
    graph_[result].view_of = graph_[*alias_of(result)].view_of.value_or(*alias_of(result));
    graph_[result].storage = graph_[*alias_of(result)].storage;
  }
  undo_.emplace_back([this, id] { set_erased(id, true); });
  set_erased(id, false);
  return id;
}

ValueId Draft::emit(Batch& batch, NodeData node, const TensorType& type,
                    std::optional<uint32_t> alias) {
  const ValueId result = add_value({.type = TensorType(type)});
  node.results = {result};
  insert(batch, std::move(node), {&alias, 1});
  return result;
}

void Draft::set_erased(NodeId node, bool erased) {
  nodes_[index(node)].erased = erased;
  for (const ValueId input : graph_[node].inputs) {
    ValueState& value = values_[index(input)];
    value.uses += erased ? -1 : 1;
    if (!erased) value.readers.push_back(node);
  }
  const Node handle = GraphAccess::handle(graph_, node);
  notify([&](GraphObserver& o) { erased ? o.on_prune(handle) : o.on_import(handle); });
}

void Draft::erase(NodeId node) {
  if (is_erased(node)) return;
  undo_.emplace_back([this, node] { set_erased(node, false); });
  set_erased(node, true);
}

void Draft::prune(ValueId value) {
  for (std::vector<ValueId> unsure{value}; !unsure.empty();) {
    const auto node = graph_[unsure.back()].producer;
    unsure.pop_back();
    if (!node || is_erased(*node) || !is_pure(*node) ||
        std::ranges::any_of(graph_[*node].outputs, [&](ValueId id) { return uses(id) > 0; })) {
      continue;
    }
    erase(*node);
    unsure.insert(unsure.end(), graph_[*node].inputs.begin(), graph_[*node].inputs.end());
  }
}

void Draft::swap_input(NodeId id, std::span<const uint32_t> positions, ValueId to) {
  NodeData& node = graph_.nodes[index(id)];
  const ValueId from = node.inputs[positions[0]];
  uint32_t position = 0;
  for (Argument& argument : node.arguments) {
    for (ValueId& value : argument.values) {
      if (value != kNoValue && std::ranges::binary_search(positions, position++)) value = to;
    }
  }
  for (const uint32_t each : positions) node.inputs[each] = to;
  values_[index(from)].uses -= std::ssize(positions);
  values_[index(to)].uses += std::ssize(positions);
  values_[index(to)].readers.push_back(id);
  notify([&](GraphObserver& o) {
    o.on_change(GraphAccess::handle(graph_, id), GraphAccess::handle(graph_, from),
                GraphAccess::handle(graph_, to));
  });
}

void Draft::swap_outputs(std::span<const uint32_t> positions, ValueId to) {
  const ValueId from = graph_.outputs[positions[0]];
  for (const uint32_t position : positions) graph_.outputs[position] = to;
  for (const auto& [value, change] :
       {std::pair(from, -std::ssize(positions)), std::pair(to, std::ssize(positions))}) {
    values_[index(value)].uses += change;
    values_[index(value)].outputs += change;
  }
  notify([&](GraphObserver& o) {
    o.on_change(std::nullopt, GraphAccess::handle(graph_, from), GraphAccess::handle(graph_, to));
  });
}

void Draft::rewire(ValueId from, ValueId to, uint32_t except_batch) {
  graph_.rewired = true;
  const auto positions_in = [&](std::span<const ValueId> values) {
    std::vector<uint32_t> positions;
    for (uint32_t i = 0; i < values.size(); ++i) {
      if (values[i] == from) positions.push_back(i);
    }
    return positions;
  };
  // Until the next refresh, a new value counts as written if the one that it replaces is.
  std::vector<NodeId>& writers = graph_.writers[graph_[to].storage];
  if (writers.empty() && !graph_[to].view_of && graph_[to].producer &&
      batch_of(*graph_[to].producer) > 0 && !graph_.writers[graph_[from].storage].empty()) {
    writers = {graph_.writers[graph_[from].storage].back()};
  }
  if (graph_[to].producer && !graph_[from].hooks.empty()) {
    undo_.emplace_back([this, to, hooks = graph_[to].hooks] { graph_[to].hooks = hooks; });
    std::ranges::copy(graph_[from].hooks, std::back_inserter(graph_[to].hooks));
  }
  for (const NodeId node : readers(from)) {
    if (batch_of(node) == except_batch) continue;
    const std::vector<uint32_t> positions = positions_in(graph_[node].inputs);
    undo_.emplace_back([=, this, writes = graph_[node].writes] {
      graph_.nodes[index(node)].writes = writes;
      swap_input(node, positions, from);
    });
    std::ranges::replace(graph_.nodes[index(node)].writes, from, to);
    swap_input(node, positions, to);
  }
  if (!is_output(from)) return;
  const std::vector<uint32_t> positions = positions_in(graph_.outputs);
  undo_.emplace_back([=, this] { swap_outputs(positions, from); });
  swap_outputs(positions, to);
}

void Draft::add_output(ValueId value) {
  const auto count = [this, value](int change) {
    values_[index(value)].uses += change;
    values_[index(value)].outputs += change;
  };
  graph_.outputs.push_back(value);
  count(1);
  undo_.emplace_back([this, count] {
    graph_.outputs.pop_back();
    count(-1);
  });
}

void Draft::notify(c10::function_ref<void(GraphObserver&)> event) {
  // All are told of every edit, so that all can follow its revert, which none may veto.
  std::exception_ptr veto;
  for (const auto& observer : std::vector(observers)) {
    try {
      event(*observer);
    } catch (const std::exception&) {
      if (!veto) veto = std::current_exception();
    }
  }
  if (veto && !reverting_) std::rethrow_exception(veto);
}

void Draft::revert(size_t mark) {
  reverting_ = true;
  const auto done = c10::make_scope_exit([&] { reverting_ = false; });
  for (; undo_.size() > mark; undo_.pop_back()) undo_.back()();
}

void Draft::atomically(c10::function_ref<void()> edits) {
  const size_t start = mark();
  try {
    edits();
  } catch (...) {
    revert(start);
    throw;
  }
}

}  // namespace blockgraph::detail
