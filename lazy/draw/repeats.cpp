#include "blockgraph/lazy/draw/repeats.h"

#include <c10/util/hash.h>

#include <algorithm>
#include <charconv>
#include <map>

#include "blockgraph/lazy/graph/cost.h"

namespace blockgraph::detail {
namespace {

/// Where an input comes from. A result of the stretch before is marked by its position instead.
enum Supply : int8_t { kInside = -1, kShared = -2, kOwnWeight = -3, kSlice = -4, kOwn = -5 };

/// The position of a value among the outputs of its producer.
int64_t output_position(const GraphData& graph, ValueId value) {
  const ValueIds& outputs = graph[*graph[value].producer].outputs;
  return std::ranges::find(outputs, value) - outputs.begin();
}

bool takes_a_list(const NodeData& node) {
  return std::ranges::count(node.arguments, Argument::Kind::kTensorList, &Argument::kind) > 0;
}

/// Returns a digest of which of the blocks around `innermost` have hooks or builders.
size_t attachments_around(const GraphData& graph, const Scope& innermost) {
  size_t digest = 0;
  for (const Scope* scope = &innermost; scope != nullptr && !graph.attachments.empty();
       scope = scope->previous().get()) {
    const auto found = graph.attachments.find(scope->path());
    digest = c10::get_hash(digest, found != graph.attachments.end() ? found->second : "");
  }
  return digest;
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
  const Scope& s = *x.site.scope;
  const Scope& t = *y.site.scope;
  const bool numbers_may_differ = kind == Kind::kSteps && s.path() == t.path();
  const auto same_attribute = [&](const Argument& p, const Argument& q) {
    // An index has to move by the same amount each time. Layers may index a tensor that they share.
    if (p.constant.isInt() && q.constant.isInt() && only_makes_views(graph_, x) &&
        (numbers_may_differ || graph_[x.outputs[0]].storage == graph_[y.outputs[0]].storage)) {
      wiring.push_back(
          static_cast<int64_t>(static_cast<uint64_t>(q.constant.toInt()) - p.constant.toInt()));
      return true;
    }
    return (numbers_may_differ && p.constant.isScalar() && q.constant.isScalar()) ||
           c10::_fastEqualsForContainer(p.constant, q.constant);
  };
  if (kind == Kind::kSteps) {
    if (!recurs(a, b) || (s.path() != t.path() && counted_item(s.path(), t.path()).empty()))
      return false;
    wiring.push_back(int64_t{s.path() == t.path()});
  }
  return x.op == y.op && x.name() == y.name() && s.class_name() == t.class_name() &&
         attachments_around(graph_, s) == attachments_around(graph_, t) &&
         s.activation_checkpointing() == t.activation_checkpointing() &&
         s.fast_kernels() == t.fast_kernels() && s.sharded() == t.sharded() &&
         s.sync_batch_norm() == t.sync_batch_norm() &&
         (x.site.placement == Placement::kGuessed) == (y.site.placement == Placement::kGuessed) &&
         (stages_.empty() || stages_[a] == stages_[b]) &&
         std::ranges::equal(x.inputs, y.inputs, same_type) &&
         std::ranges::equal(x.outputs, y.outputs, same_type) &&
         std::ranges::equal(x.arguments, y.arguments, same_attribute);
}

bool Repeats::recurs(size_t earlier, size_t later) const {
  return earlier < later && later < graph_.nodes.size() &&
         graph_.nodes[earlier].op == graph_.nodes[later].op &&
         graph_.nodes[earlier].site.location.line == graph_.nodes[later].site.location.line;
}

bool Repeats::leave_alike(ValueId first, ValueId second, size_t middle, size_t end,
                          Wiring& wiring) const {
  const auto& readers = readers_[index(first)];
  const auto& others = readers_[index(second)];
  const auto* outside = std::ranges::lower_bound(readers, end);
  // An arrow from what goes on to the next repeat would be taken for the last repeat's alone.
  const bool goes_on = std::ranges::lower_bound(readers, middle) != outside;
  for (const uint32_t reader : std::span(outside, readers.end())) {
    const bool collects = reader == graph_.nodes.size() || takes_a_list(graph_.nodes[reader]);
    const auto is_counterpart = [&](uint32_t other) { return recurs(reader, other); };
    if (collects && std::ranges::binary_search(others, reader)) {
      wiring.push_back(reader);
    } else if (!goes_on && std::ranges::any_of(others, is_counterpart)) {
      wiring.push_back(kOwn);
    } else {
      return false;
    }
  }
  wiring.push_back(kInside);
  return true;
}

std::optional<Repeats::Wiring> Repeats::between(size_t start, size_t begin, size_t length,
                                                Kind kind) const {
  const size_t middle = begin + length;
  const auto is_made_in_first = [&](ValueId id) {
    const std::optional<NodeId> producer = graph_[id].producer;
    return producer && index(*producer) >= begin && index(*producer) < middle;
  };
  const auto is_weight = [&](ValueId id) {
    return !graph_[id].producer && graph_[id].role != Role::kInput;
  };
  const auto are_own = [&](ValueId x, ValueId y) {
    const std::optional<NodeId> p = graph_[x].producer;
    const std::optional<NodeId> q = graph_[y].producer;
    if (!p || !q) return graph_[x].role == Role::kInput && graph_[y].role == Role::kInput;
    return index(*q) < start && recurs(index(*p), index(*q)) &&
           output_position(graph_, x) == output_position(graph_, y);
  };
  Wiring wiring;
  // For each value that the second gets from outside itself, what the first gets in its place.
  std::map<ValueId, ValueId> instead;
  // The values, other than weights and slices, for which the second gets something else.
  std::vector<ValueId> replaced;
  bool feeds = false;
  for (size_t n = begin; n < middle; ++n) {
    if (!looks_alike(n, n + length, kind, wiring)) return std::nullopt;
    const NodeData& first = graph_.nodes[n];
    const NodeData& second = graph_.nodes[n + length];
    for (size_t i = 0; i < first.outputs.size(); ++i) {
      if (!leave_alike(first.outputs[i], second.outputs[i], middle, middle + length, wiring))
        return std::nullopt;
    }
    for (size_t i = 0; i < first.inputs.size(); ++i) {
      const ValueId x = first.inputs[i];
      const ValueId y = second.inputs[i];
      const std::optional<NodeId> producer = graph_[y].producer;
      if (is_made_in_first(x)) {
        if (producer != NodeId(index(*graph_[x].producer) + length) ||
            output_position(graph_, x) != output_position(graph_, y))
          return std::nullopt;
        wiring.push_back(kInside);
        continue;
      }
      if (instead.try_emplace(y, x).first->second != x) return std::nullopt;
      if (is_made_in_first(y)) {
        wiring.push_back(static_cast<int64_t>(index(*producer) - begin));
        wiring.push_back(output_position(graph_, y));
        replaced.push_back(x);
        feeds = true;
      } else if (x == y || (is_weight(x) && is_weight(y))) {
        wiring.push_back(x == y ? kShared : kOwnWeight);
      } else if (producer && producer == graph_[x].producer) {
        wiring.insert(wiring.end(), {kSlice, static_cast<int64_t>(y) - static_cast<int64_t>(x)});
      } else if (are_own(x, y)) {
        wiring.push_back(kOwn);
        replaced.push_back(x);
      } else {
        return std::nullopt;
      }
    }
  }
  // The first alone would not show which uses of such a value change with each repeat.
  const auto is_also_shared = [&](ValueId id) { return instead.contains(id); };
  if (std::ranges::any_of(replaced, is_also_shared) || (kind == Kind::kLayers && !feeds))
    return std::nullopt;
  return wiring;
}

std::string_view counted_item(std::string_view path, std::string_view next) {
  const size_t same = std::ranges::mismatch(path, next).in1 - path.begin();
  const size_t begin = path.substr(0, same).find_last_not_of("0123456789") + 1;
  uint64_t number = 0;
  const auto [end, error] = std::from_chars(path.data() + begin, path.data() + path.size(), number);
  const std::string_view item = path.substr(0, end - path.data());
  const bool follows =
      error == std::errc() &&
      next.substr(begin) == std::to_string(number + 1).append(path.substr(item.size()));
  return follows ? item : std::string_view();
}

}  // namespace blockgraph::detail
