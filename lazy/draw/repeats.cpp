#include "blockgraph/lazy/draw/repeats.h"

#include <algorithm>
#include <map>

#include "blockgraph/lazy/graph/cost.h"

namespace blockgraph::detail {
namespace {

/// Where an input comes from. A result of the stretch before is marked by its position instead.
enum Supply : int8_t { kInside = -1, kShared = -2, kOwnWeight = -3, kSlice = -4 };

bool takes_a_list(const NodeData& node) {
  return std::ranges::count(node.arguments, Argument::Kind::kTensorList, &Argument::kind) > 0;
}

}  // namespace

Repeats::Repeats(const GraphData& graph, std::span<const int> stages)
    : graph_(graph), stages_(stages), readers_(graph.values.size()) {
  for (uint32_t n = 0; n < graph.nodes.size(); ++n) {
    for (const ValueId id : graph.nodes[n].inputs) readers_[index(id)].push_back(n);
  }
  for (const ValueId id : graph.outputs) readers_[index(id)].push_back(graph.nodes.size());
}

bool Repeats::looks_alike(size_t a, size_t b, Kind kind, Wiring& wiring) const {
  const NodeData& x = graph_.nodes[a];
  const NodeData& y = graph_.nodes[b];
  const auto same_type = [&](ValueId p, ValueId q) {
    const TensorType& s = graph_[p].type;
    const TensorType& t = graph_[q].type;
    return s.sizes == t.sizes && s.dtype == t.dtype && s.device == t.device;
  };
  const auto same_attribute = [&](const Argument& p, const Argument& q) {
    if (kind == Kind::kLayers || !p.constant.isScalar() || !q.constant.isScalar())
      return c10::_fastEqualsForContainer(p.constant, q.constant);
    // An index has to move by the same amount at each step.
    if (p.constant.isInt() && q.constant.isInt() && only_makes_views(graph_, x))
      wiring.push_back(
          static_cast<int64_t>(static_cast<uint64_t>(q.constant.toInt()) - p.constant.toInt()));
    return true;
  };
  const Scope& s = *x.site.scope;
  const Scope& t = *y.site.scope;
  return x.op == y.op && x.name() == y.name() &&
         (kind == Kind::kLayers
              ? s.class_name() == t.class_name()
              : s.path() == t.path() && x.site.location.line == y.site.location.line) &&
         s.activation_checkpointing() == t.activation_checkpointing() &&
         s.sharded() == t.sharded() && s.sync_batch_norm() == t.sync_batch_norm() &&
         (x.site.placement == Placement::kGuessed) == (y.site.placement == Placement::kGuessed) &&
         (stages_.empty() || stages_[a] == stages_[b]) &&
         std::ranges::equal(x.inputs, y.inputs, same_type) &&
         std::ranges::equal(x.outputs, y.outputs, same_type) &&
         std::ranges::equal(x.arguments, y.arguments, same_attribute);
}

bool Repeats::may_leave(ValueId value, size_t end, Kind kind, Wiring& wiring) const {
  const auto& readers = readers_[index(value)];
  for (const auto* reader = std::ranges::lower_bound(readers, end); reader != readers.end();
       ++reader) {
    if (kind == Kind::kLayers || *reader == graph_.nodes.size() ||
        !takes_a_list(graph_.nodes[*reader]))
      return false;
    wiring.push_back(*reader);
  }
  wiring.push_back(kInside);
  return true;
}

std::optional<Repeats::Wiring> Repeats::between(size_t begin, size_t length, Kind kind) const {
  const size_t middle = begin + length;
  const auto is_made_in_first = [&](ValueId id) {
    const std::optional<NodeId> producer = graph_[id].producer;
    return producer && index(*producer) >= begin && index(*producer) < middle;
  };
  const auto is_weight = [&](ValueId id) {
    return !graph_[id].producer && graph_[id].role != Role::kInput;
  };
  Wiring wiring;
  // For each value that the second gets from outside itself, what the first gets in its place.
  std::map<ValueId, ValueId> instead;
  std::vector<ValueId> starts;
  for (size_t n = begin; n < middle; ++n) {
    if (!looks_alike(n, n + length, kind, wiring)) return std::nullopt;
    for (const ValueId output : graph_.nodes[n].outputs) {
      if (!may_leave(output, middle + length, kind, wiring)) return std::nullopt;
    }
    for (size_t i = 0; i < graph_.nodes[n].inputs.size(); ++i) {
      const ValueId x = graph_.nodes[n].inputs[i];
      const ValueId y = graph_.nodes[n + length].inputs[i];
      const std::optional<NodeId> producer = graph_[y].producer;
      if (is_made_in_first(x)) {
        if (y != proxy_of(graph_, x, NodeId(index(*graph_[x].producer) + length)))
          return std::nullopt;
        wiring.push_back(kInside);
        continue;
      }
      if (instead.try_emplace(y, x).first->second != x) return std::nullopt;
      if (is_made_in_first(y)) {
        const ValueIds& outputs = graph_[*producer].outputs;
        wiring.push_back(static_cast<int64_t>(index(*producer) - begin));
        wiring.push_back(std::ranges::find(outputs, y) - outputs.begin());
        starts.push_back(x);
      } else if (x == y || (is_weight(x) && is_weight(y))) {
        wiring.push_back(x == y ? kShared : kOwnWeight);
      } else if (kind == Kind::kSteps && producer && producer == graph_[x].producer) {
        wiring.insert(wiring.end(), {kSlice, static_cast<int64_t>(y) - static_cast<int64_t>(x)});
      } else {
        return std::nullopt;
      }
    }
  }
  // The first alone would not show which uses of that value go on to the next, and which stay.
  const auto is_also_shared = [&](ValueId start) { return instead.contains(start); };
  if (std::ranges::any_of(starts, is_also_shared) || (kind == Kind::kLayers && starts.empty()))
    return std::nullopt;
  return wiring;
}

ValueId proxy_of(const GraphData& graph, ValueId value, NodeId node) {
  if (graph[value].producer == node) return value;
  const ValueIds& outputs = graph[*graph[value].producer].outputs;
  return graph[node].outputs[std::ranges::find(outputs, value) - outputs.begin()];
}

}  // namespace blockgraph::detail
