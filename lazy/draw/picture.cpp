#include "blockgraph/lazy/draw/picture.h"

#include <algorithm>

#include "blockgraph/lazy/graph/block_calls.h"
#include "blockgraph/lazy/graph/print.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

class Grouper {
 public:
  Grouper(const GraphData& graph, std::span<const int> stages, Picture& picture)
      : graph_(graph), groups_(picture.groups), stages_(stages), last_read_(graph.values.size()) {
    for (size_t n = 0; n < graph.nodes.size(); ++n) {
      for (const ValueId id : graph.nodes[n].inputs) last_read_[index(id)] = n;
    }
    for (const ValueId id : graph.outputs) last_read_[index(id)] = graph.nodes.size();
  }

  void add_calls() {
    const std::vector<BlockCall> calls = block_calls(graph_);
    std::unordered_map<const Scope*, int> stretches;
    for (const BlockCall& call : calls) ++stretches[call.scope];
    add_call({0, graph_.nodes.size(), graph_.root.get()});
    std::vector<int> open{0};
    auto next = calls.begin();
    for (size_t n = 0; n < graph_.nodes.size(); ++n) {
      while (groups_[open.back()].end <= n) open.pop_back();
      for (; next != calls.end() && next->begin == n; ++next) {
        // A list whose items take turns with other ops would get a frame around each.
        if (next->parent == kNone ||
            (is_container(next->scope->class_name()) && stretches[next->scope] > 1))
          continue;
        const Picture::Item item = add_call(*next);
        groups_[open.back()].items.push_back(item);
        open.push_back(item.index);
      }
      groups_[open.back()].items.push_back({false, static_cast<int>(n)});
    }
  }

  void roll(size_t group) {
    const std::vector<Picture::Item> items = std::exchange(groups_[group].items, {});
    for (size_t first = 0, end = 1; first < items.size(); first = end++) {
      while (end < items.size() && repeats(items[end - 1], items[end])) ++end;
      Picture::Item item = items[first];
      if (end - first > 1) {
        const Picture::Group& a = groups_[item.index];
        const Picture::Group& z = groups_[items[end - 1].index];
        const std::string& path = z.scope->path();
        item = add({.kind = Picture::Group::Kind::kRepeats,
                    .scope = a.scope,
                    .title = a.scope->path() == path
                                 ? path
                                 : fmt::format("{}–{}", a.title, path.substr(path.rfind('.') + 1)),
                    .begin = a.begin,
                    .end = z.end,
                    .items = {items.begin() + first, items.begin() + end}});
      }
      groups_[group].items.push_back(item);
    }
  }

  void split(size_t group, size_t max_items) {
    while (groups_[group].items.size() > max_items) {
      const std::vector<Picture::Item> items = std::exchange(groups_[group].items, {});
      const size_t parts = (items.size() + max_items - 1) / max_items;
      for (size_t part = 0; part < parts; ++part) {
        const auto first = items.begin() + part * items.size() / parts;
        const auto last = items.begin() + (part + 1) * items.size() / parts;
        const size_t begin = first->is_group ? groups_[first->index].begin : first->index;
        const size_t end = last[-1].is_group ? groups_[last[-1].index].end : last[-1].index + 1;
        const Picture::Item item = add({.kind = Picture::Group::Kind::kPart,
                                        .scope = groups_[group].scope,
                                        .title = fmt::format("ops {}–{}", begin, end - 1),
                                        .begin = begin,
                                        .end = end,
                                        .items = {first, last}});
        groups_[group].items.push_back(item);
      }
    }
  }

 private:
  Picture::Item add(Picture::Group group) {
    groups_.push_back(std::move(group));
    return {true, static_cast<int>(groups_.size()) - 1};
  }

  Picture::Item add_call(const BlockCall& call) {
    return add({.scope = call.scope,
                .title = call_title(*call.scope),
                .begin = call.begin,
                .end = call.end});
  }

  bool looks_alike(ValueId a, ValueId b) const {
    const TensorType& x = graph_[a].type;
    const TensorType& y = graph_[b].type;
    return x.sizes == y.sizes && x.dtype == y.dtype && x.device == y.device;
  }

  bool looks_alike(size_t a, size_t b) const {
    const NodeData& x = graph_.nodes[a];
    const NodeData& y = graph_.nodes[b];
    const auto alike = [&](ValueId p, ValueId q) { return looks_alike(p, q); };
    return x.name() == y.name() && x.site.scope->class_name() == y.site.scope->class_name() &&
           x.site.scope->activation_checkpointing() == y.site.scope->activation_checkpointing() &&
           (x.site.placement == Placement::kGuessed) == (y.site.placement == Placement::kGuessed) &&
           (stages_.empty() || stages_[a] == stages_[b]) &&
           std::ranges::equal(x.inputs, y.inputs, alike) &&
           std::ranges::equal(x.outputs, y.outputs, alike) &&
           changed_attributes(x) == changed_attributes(y);
  }

  /// Whether the second does what the first does, on weights of its own and on the first's
  /// results, which nothing else gets.
  bool repeats(Picture::Item first, Picture::Item second) const {
    if (!first.is_group || !second.is_group) return false;
    const Picture::Group& a = groups_[first.index];
    const Picture::Group& b = groups_[second.index];
    if (a.ops() != b.ops() || a.scope->class_name() != b.scope->class_name()) return false;
    const auto made_in = [&](ValueId id, const Picture::Group& group) {
      const std::optional<NodeId> producer = graph_[id].producer;
      return producer && index(*producer) >= group.begin && index(*producer) < group.end;
    };
    const auto is_state = [&](ValueId id) {
      return !graph_[id].producer && graph_[id].role != Role::kInput;
    };
    bool chained = false;
    for (size_t n = a.begin; n < a.end; ++n) {
      const auto escapes = [&](ValueId id) { return last_read_[index(id)] >= b.end; };
      if (!looks_alike(n, n + a.ops()) || std::ranges::any_of(graph_.nodes[n].outputs, escapes))
        return false;
      for (size_t i = 0; i < graph_.nodes[n].inputs.size(); ++i) {
        const ValueId x = graph_.nodes[n].inputs[i];
        const ValueId y = graph_.nodes[n + a.ops()].inputs[i];
        if (made_in(x, a)) {
          if (y != proxy_of(graph_, x, NodeId(index(*graph_[x].producer) + a.ops()))) return false;
        } else if (made_in(y, a)) {
          chained = true;
        } else if (x != y && !(is_state(x) && is_state(y))) {
          return false;
        }
      }
    }
    return chained;
  }

  const GraphData& graph_;
  std::vector<Picture::Group>& groups_;
  std::span<const int> stages_;
  /// The position of the last node that reads each value.
  std::vector<size_t> last_read_;
};

}  // namespace

Picture::Picture(const GraphData& graph, std::span<const int> stages, bool roll, size_t max_items)
    : group_of_node(graph.nodes.size()) {
  Grouper grouper(graph, stages, *this);
  grouper.add_calls();
  for (size_t call = 0, calls = groups.size(); roll && call < calls; ++call) grouper.roll(call);
  for (size_t group = 0; group < groups.size(); ++group) grouper.split(group, max_items);
  for (std::vector<int> pending{0}; !pending.empty();) {
    const int outer = pending.back();
    pending.pop_back();
    for (const Item item : groups[outer].items) {
      if (!item.is_group) {
        group_of_node[item.index] = outer;
        continue;
      }
      Group& inner = groups[item.index];
      inner.parent = outer;
      inner.level = groups[outer].level + 1;
      inner.depth = groups[outer].depth + int{groups[outer].kind == Group::Kind::kCall};
      pending.push_back(item.index);
    }
  }
}

bool Picture::is_small(int group) const {
  const std::vector<Item>& items = groups[group].items;
  return group != 0 && items.size() <= 3 && std::ranges::none_of(items, &Item::is_group);
}

bool Picture::is_closed(int group, int depth) const {
  const Group& g = groups[group];
  return g.depth >= depth || is_small(g.kind == Group::Kind::kRepeats ? g.items[0].index : group);
}

int Picture::fitting_depth(size_t boxes) const {
  // By depth: the calls there, and the boxes that those have of their own once they are open.
  std::vector<std::pair<size_t, size_t>> levels;
  for (std::vector<int> pending{0}; !pending.empty();) {
    const int number = pending.back();
    const Group& group = groups[number];
    pending.pop_back();
    const bool call = group.kind == Group::Kind::kCall;
    const size_t depth = call ? group.depth : group.depth - 1;
    levels.resize(std::max(levels.size(), depth + 2));
    levels[depth].first += size_t{call};
    levels[depth].second +=
        is_small(number) ? 1 : std::ranges::count(group.items, false, &Item::is_group);
    for (const Item item : group.items) {
      if (item.is_group) pending.push_back(item.index);
      if (group.kind == Group::Kind::kRepeats) break;
    }
  }
  size_t open = levels[0].second;
  int depth = 1;
  for (; depth + 1 < std::ssize(levels); ++depth) {
    open += levels[depth].second;
    if (open + levels[depth + 1].first > boxes) break;
  }
  return depth;
}

int Picture::around(int a, int b) const {
  if (a == kNone || b == kNone) return std::max(a, b);
  while (a != b) {
    int& deeper = groups[a].level > groups[b].level ? a : b;
    deeper = groups[deeper].parent;
  }
  return a;
}

std::vector<int> Picture::homes(const GraphData& graph) const {
  std::vector<int> homes(graph.values.size(), kNone);
  const auto add = [&](std::span<const ValueId> ids, int group) {
    for (const ValueId id : ids) homes[index(id)] = around(homes[index(id)], group);
  };
  for (size_t n = 0; n < graph.nodes.size(); ++n) {
    add(graph.nodes[n].inputs, group_of_node[n]);
    add(graph.nodes[n].outputs, group_of_node[n]);
  }
  add(graph.inputs, 0);
  add(graph.outputs, 0);
  return homes;
}

bool Picture::is_checkpointed(int group) const {
  const Group& g = groups[group];
  if (g.kind == Group::Kind::kPart || !g.scope->activation_checkpointing()) return false;
  return g.scope->config().activation_checkpointing() || g.parent == kNone ||
         !groups[g.parent].scope->activation_checkpointing();
}

std::string Picture::kind_text(int group) const {
  const Group& g = groups[group];
  if (g.kind == Group::Kind::kPart) return "part of " + display_path(*g.scope);
  const std::string& name = g.scope->class_name();
  if (is_checkpointed(group)) return name + ", checkpointed";
  return g.scope->config().activation_checkpointing() ? name + ", not checkpointed" : name;
}

ValueId proxy_of(const GraphData& graph, ValueId value, NodeId node) {
  const ValueIds& outputs = graph[*graph[value].producer].outputs;
  return graph[node].outputs[std::ranges::find(outputs, value) - outputs.begin()];
}

std::vector<std::vector<size_t>> output_positions(const GraphData& graph) {
  std::vector<std::vector<size_t>> positions(graph.values.size());
  for (size_t i = 0; i < graph.outputs.size(); ++i) positions[index(graph.outputs[i])].push_back(i);
  return positions;
}

std::string output_title(const GraphData& graph, size_t position) {
  const bool named = position < graph.output_names.size() && !graph.output_names[position].empty();
  return named ? graph.output_names[position] : fmt::format("output {}", position);
}

std::string tensor_title(const GraphData& graph, const ValueData& value,
                         std::span<const size_t> output_positions) {
  std::string title = value.name;
  if (title.empty() && !value.producer) title = role_name(value.role);
  for (const size_t position : output_positions)
    title += (title.empty() ? "" : ", ") + output_title(graph, position);
  return title;
}

}  // namespace blockgraph::detail
