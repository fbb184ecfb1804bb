#include "blockgraph/lazy/draw/picture.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "blockgraph/lazy/draw/repeats.h"
#include "blockgraph/lazy/graph/block_calls.h"
#include "blockgraph/lazy/graph/print.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

/// "h.0–5" for "h.0" and "h.5". The levels that the two paths share are given once.
std::string range_title(std::string_view first, std::string_view last) {
  const size_t same = std::ranges::mismatch(first, last).in1 - first.begin();
  return fmt::format("{}–{}", first, last.substr(first.substr(0, same).rfind('.') + 1));
}

std::string without_digits(std::string path) {
  std::erase_if(path, [](char c) { return c >= '0' && c <= '9'; });
  return path;
}

/// Fills in the picture's stand-ins, once its groups are complete.
void find_stand_ins(const GraphData& graph, Picture& picture) {
  std::vector<size_t>& nodes = picture.stand_in_of_node;
  std::vector<ValueId>& values = picture.stand_in_of_value;
  nodes.resize(graph.nodes.size());
  std::iota(nodes.begin(), nodes.end(), 0);
  for (const Picture::Group& roll : picture.groups) {
    if (roll.repeats == 0) continue;
    const size_t period = roll.ops() / roll.repeats;
    for (size_t n = roll.begin; n < roll.end; ++n)
      nodes[n] = std::min(nodes[n], roll.begin + (n - roll.begin) % period);
  }
  for (uint32_t v = 0; v < graph.values.size(); ++v) values.push_back(ValueId{v});
  const auto root_of = [&](ValueId id) {
    while (values[index(id)] != id) id = values[index(id)];
    return id;
  };
  const auto join = [&](ValueId a, ValueId b) {
    const auto [low, high] = std::minmax({root_of(a), root_of(b)});
    values[index(high)] = low;
  };
  for (size_t n = 0; n < nodes.size(); ++n) {
    if (nodes[n] == n) continue;
    nodes[n] = nodes[nodes[n]];
    const NodeData& node = graph.nodes[n];
    const NodeData& first = graph.nodes[nodes[n]];
    for (size_t i = 0; i < node.outputs.size(); ++i) join(node.outputs[i], first.outputs[i]);
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const ValueData& own = graph[node.inputs[i]];
      if (own.producer == graph[first.inputs[i]].producer &&
          (own.producer || own.role == Role::kInput))
        join(node.inputs[i], first.inputs[i]);
    }
  }
  for (ValueId& id : values) id = root_of(id);
}

class Grouper {
 public:
  Grouper(const GraphData& graph, std::span<const int> stages, Picture& picture)
      : graph_(graph), groups_(picture.groups), repeats_(graph, stages) {}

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
        // A block that is reached through has no frame if that would pass for one more call, or if
        // its parts take turns with other ops, which would put a frame around each.
        if (next->parent == kNone || next->scope->call_number() == kNone ||
            stretches[next->scope] > 1)
          continue;
        const Picture::Item item = add_call(*next);
        groups_[open.back()].items.push_back(item);
        open.push_back(item.index);
      }
      groups_[open.back()].items.push_back({false, static_cast<int>(n)});
    }
  }

  void roll_layers(size_t group) {
    const Items items = std::exchange(groups_[group].items, {});
    for (size_t first = 0, count = 1; first < items.size(); first += count) {
      count = items[first].is_group ? count_repeats(items, first, 1, Repeats::Kind::kLayers) : 1;
      Picture::Item item = items[first];
      if (count > 1) {
        const Picture::Group& a = groups_[item.index];
        const std::string& path = a.scope->path();
        const std::string& last = groups_[items[first + count - 1].index].scope->path();
        std::string title = path;
        if (path != last) title = range_title(path, last) + a.title.substr(path.size());
        item = enclose(Kind::kRepeats, a.scope, std::move(title),
                       std::span(items).subspan(first, count));
      }
      groups_[group].items.push_back(item);
    }
  }

  /// A loop's period is the distance to one of the next few items that look like its first.
  void roll_steps(size_t group) {
    constexpr int kMostPeriods = 8;
    const Items items = std::exchange(groups_[group].items, {});
    std::vector<size_t> next_alike(items.size(), items.size());
    std::map<std::tuple<std::string_view, uint32_t, std::string>, size_t> later;
    for (size_t i = items.size(); i-- > 0;) {
      if (begin_of(items[i]) == end_of(items[i])) continue;
      const NodeData& node = graph_.nodes[begin_of(items[i])];
      const auto entry = later.try_emplace(
          {node.name(), node.site.location.line, without_digits(node.site.scope->path())},
          items.size());
      next_alike[i] = std::exchange(entry.first->second, i);
    }
    for (size_t first = 0; first < items.size();) {
      std::optional<Picture::Item> loop;
      size_t taken = 1;
      size_t next = next_alike[first];
      for (int tries = 0; tries < kMostPeriods && next < items.size() && !loop; ++tries) {
        const size_t period = std::exchange(next, next_alike[next]) - first;
        const size_t count = count_repeats(items, first, period, Repeats::Kind::kSteps);
        if (count == 1) continue;
        const auto steps = std::span(items).subspan(first, period * count);
        const std::string layers = layers_visited(steps, count);
        if (layers.empty() && count < kFewestSteps) continue;
        loop = add_loop(groups_[group].scope, layers.empty() ? "loop" : "loop over " + layers,
                        steps, period);
        taken = steps.size();
      }
      groups_[group].items.push_back(loop.value_or(items[first]));
      first += taken;
    }
  }

  void split(size_t group, size_t max_items) {
    // Each step may have arrows that pass all the others.
    constexpr size_t kMostSteps = 16;
    const bool is_loop = groups_[group].kind == Kind::kLoop;
    if (is_loop && max_items != std::numeric_limits<size_t>::max()) max_items = kMostSteps;
    while (groups_[group].items.size() > max_items) {
      const std::vector<Picture::Item> items = std::exchange(groups_[group].items, {});
      const size_t parts = (items.size() + max_items - 1) / max_items;
      for (size_t part = 0; part < parts; ++part) {
        const size_t first = part * items.size() / parts;
        const auto some =
            std::span(items).subspan(first, (part + 1) * items.size() / parts - first);
        const size_t begin = begin_of(some.front());
        const size_t end = end_of(some.back());
        const size_t start = groups_[group].begin;
        const size_t period = is_loop ? groups_[group].ops() / groups_[group].repeats : 1;
        std::string title = is_loop ? fmt::format("steps {}–{}", (begin - start) / period,
                                                  (end - start) / period - 1)
                                    : fmt::format("ops {}–{}", begin, end - 1);
        const Picture::Item item =
            enclose(Kind::kPart, groups_[group].scope, std::move(title), some);
        groups_[group].items.push_back(item);
      }
    }
  }

 private:
  using Items = std::vector<Picture::Item>;
  using Kind = Picture::Group::Kind;
  static constexpr size_t kFewestSteps = 4;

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

  size_t begin_of(Picture::Item item) const {
    return item.is_group ? groups_[item.index].begin : item.index;
  }
  size_t end_of(Picture::Item item) const {
    return item.is_group ? groups_[item.index].end : item.index + 1;
  }

  Picture::Item enclose(Kind kind, const Scope* scope, std::string title,
                        std::span<const Picture::Item> items) {
    return add({.kind = kind,
                .scope = scope,
                .title = std::move(title),
                .begin = begin_of(items.front()),
                .end = end_of(items.back()),
                .items = {items.begin(), items.end()},
                .repeats = kind == Kind::kRepeats || kind == Kind::kLoop ? items.size() : 0});
  }

  /// "h.0–5" if the `count` steps in `items` go through those items of a list, and else nothing.
  std::string layers_visited(std::span<const Picture::Item> items, size_t count) const {
    const size_t begin = begin_of(items.front());
    const size_t length = (end_of(items.back()) - begin) / count;
    for (size_t n = begin; n < begin + length; ++n) {
      const auto path_in = [&](size_t step) -> std::string_view {
        return graph_.nodes[n + step * length].site.scope->path();
      };
      const std::string_view first = counted_item(path_in(0), path_in(1));
      if (first.empty()) continue;
      std::string_view last = path_in(count - 1);
      last.remove_suffix(std::min(last.size(), path_in(0).size() - first.size()));
      return range_title(first, last);
    }
    return {};
  }

  Picture::Item add_loop(const Scope* scope, std::string title,
                         std::span<const Picture::Item> items, size_t period) {
    Items steps;
    for (; !items.empty(); items = items.subspan(period))
      steps.push_back(
          enclose(Kind::kStep, scope, fmt::format("step {}", steps.size()), items.first(period)));
    return enclose(Kind::kLoop, scope, std::move(title), steps);
  }

  /// How often the `period` items from `first` on occur in a row, wired alike.
  size_t count_repeats(const Items& items, size_t first, size_t period, Repeats::Kind kind) const {
    const auto same_shape = [&](Picture::Item a, Picture::Item b) {
      return a.is_group == b.is_group && end_of(a) - begin_of(a) == end_of(b) - begin_of(b) &&
             (!a.is_group ||
              groups_[a.index].scope->class_name() == groups_[b.index].scope->class_name());
    };
    const size_t length = end_of(items[first + period - 1]) - begin_of(items[first]);
    std::optional<Repeats::Wiring> usual;
    size_t count = 1;
    for (size_t at = first; at + 2 * period <= items.size(); at += period, ++count) {
      const auto both = std::span(items).subspan(at, 2 * period);
      if (!std::ranges::equal(both.first(period), both.last(period), same_shape)) break;
      auto wiring = repeats_.between(begin_of(items[first]), begin_of(items[at]), length, kind);
      if (!wiring || (usual && wiring != usual)) break;
      usual = std::move(wiring);
    }
    return count;
  }

  const GraphData& graph_;
  std::vector<Picture::Group>& groups_;
  Repeats repeats_;
};

}  // namespace

Picture::Picture(const GraphData& graph, std::span<const int> stages, bool roll, size_t max_items)
    : group_of_node(graph.nodes.size()), attachments_(graph.attachments) {
  Grouper grouper(graph, stages, *this);
  grouper.add_calls();
  for (size_t call = 0, calls = groups.size(); roll && call < calls; ++call) {
    grouper.roll_layers(call);
    grouper.roll_steps(call);
  }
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
  find_stand_ins(graph, *this);
}

bool Picture::is_small(int group) const {
  const std::vector<Item>& items = groups[group].items;
  return group != 0 && items.size() <= 3 && std::ranges::none_of(items, &Item::is_group);
}

bool Picture::is_closed(int group, int depth) const {
  const Group& g = groups[group];
  return g.depth >= depth || is_small(g.repeats > 0 ? g.items[0].index : group);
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
      if (group.repeats > 0) break;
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
  if (g.kind > Group::Kind::kRepeats || !g.scope->activation_checkpointing()) return false;
  return g.scope->config().activation_checkpointing() || g.parent == kNone ||
         !groups[g.parent].scope->activation_checkpointing();
}

std::string Picture::kind_text(int group) const {
  const Group& g = groups[group];
  if (g.kind > Group::Kind::kRepeats)
    return (g.kind == Group::Kind::kPart ? "part of " : "in ") + display_path(*g.scope);
  std::string name = g.scope->class_name();
  if (const auto found = attachments_.find(g.scope->path()); found != attachments_.end())
    name += ", " + found->second;
  const bool was_sharded = g.parent != kNone && groups[g.parent].scope->sharded();
  if (g.scope->sharded() != was_sharded) name += was_sharded ? ", not sharded" : ", sharded";
  const bool was_synced = g.parent != kNone && groups[g.parent].scope->sync_batch_norm();
  if (g.scope->sync_batch_norm() != was_synced)
    name += was_synced ? ", norms not synced" : ", synced norms";
  const bool was_fast = g.parent != kNone && groups[g.parent].scope->fast_kernels();
  if (g.scope->fast_kernels() != was_fast)
    name += was_fast ? ", no fast kernels" : ", fast kernels";
  if (is_checkpointed(group)) return name + ", checkpointed";
  return g.scope->config().activation_checkpointing() ? name + ", not checkpointed" : name;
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
