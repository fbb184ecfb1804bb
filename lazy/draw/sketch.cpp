#include "blockgraph/lazy/draw/sketch.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <sstream>

#include "blockgraph/lazy/draw/look.h"
#include "blockgraph/lazy/draw/output.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

/// In Graphviz's inches. With boxes of one height, a rank is at a multiple of their sum.
constexpr double kSlotHeight = 0.25, kRankGap = 0.25;
/// An edge costs Graphviz a node on each rank that it crosses, so one to every layer from above all
/// of them would take time by the square of their number.
constexpr size_t kMaxUnforkedRanks = 3;

/// Of more tensors than this with the same two ends, as a loop has one a step, only the first is
/// drawn.
constexpr size_t kMaxParallelWires = 8;

/// Only a tangled group has more slots than this, since a chain has two for each item. It gets a
/// quick layout.
constexpr size_t kMaxTidySlots = 300;

/// Where a value goes within one group, as positions among its slots.
struct Wire {
  std::optional<size_t> producer;
  std::vector<size_t> readers;

  auto operator<=>(const Wire&) const = default;
};

/// Returns for each value whether it is a weight of one block, and moves the homes of those.
std::vector<bool> localize(const GraphData& graph, const Picture& picture,
                           std::vector<int>& homes) {
  std::vector<bool> local;
  for (const ValueData& value : graph.values)
    local.push_back(!value.producer && value.role != Role::kInput);
  for (const ValueId id : graph.outputs) local[index(id)] = false;
  std::unordered_map<ValueId, size_t> readers;
  for (size_t n = 0; n < graph.nodes.size(); ++n) {
    for (const ValueId id : graph.nodes[n].inputs) {
      if (!local[index(id)]) continue;
      const size_t before = std::exchange(readers.try_emplace(id, n).first->second, n);
      local[index(id)] =
          graph.nodes[before].site.scope->path() == graph.nodes[n].site.scope->path();
    }
  }
  for (const auto& [id, last] : readers) {
    if (local[index(id)]) homes[index(id)] = picture.group_of_node[last];
  }
  return local;
}

class Wiring {
 public:
  Wiring(const GraphData& graph, const Picture& picture, std::vector<int>& homes)
      : graph_(graph),
        picture_(picture),
        homes_(homes),
        local_(localize(graph, picture, homes)),
        wires_(picture.groups.size()),
        slot_of_group_(picture.groups.size()),
        slot_of_node_(graph.nodes.size()) {
    for (const Picture::Group& group : picture.groups) {
      for (size_t slot = 0; const Picture::Item item : group.items)
        (item.is_group ? slot_of_group_ : slot_of_node_)[item.index] = slot++;
    }
    for (const ValueId id : graph.inputs) wires_[0][id];
    for (const ValueId id : graph.outputs) wires_[0][id];
    for (size_t n = 0; n < graph.nodes.size(); ++n) {
      for (const ValueId id : graph.nodes[n].inputs) {
        follow(id, n, [](Wire& wire, size_t slot) {
          if (wire.readers.empty() || wire.readers.back() != slot) wire.readers.push_back(slot);
        });
      }
      for (const ValueId id : graph.nodes[n].outputs)
        follow(id, n, [](Wire& wire, size_t slot) { wire.producer = slot; });
    }
  }

  /// Returns the group's DOT text, which has no names in it. Counts in `bundled` the values that
  /// are left to another's box.
  std::string describe(int group, std::vector<Slot>& slots, std::span<size_t> bundled) const {
    const std::vector<size_t> ranks = ranks_of(group);
    for (const Picture::Item item : picture_.groups[group].items)
      slots.push_back({item.is_group ? Slot::Kind::kGroup : Slot::Kind::kOp, size_t(item.index)});
    std::string edges;
    std::map<Wire, size_t> parallel;
    for (const auto& [id, wire] : wires_[group])
      parallel[wire] += size_t{touches_steps(group, wire)};
    // The first value of each bundle, by the wire and, unless that has too many, by the stand-in.
    std::map<std::pair<Wire, ValueId>, ValueId> bundles;
    for (const auto& [id, wire] : wires_[group]) {
      const ValueId kind =
          parallel[wire] > kMaxParallelWires ? kNoValue : picture_.stand_in_of_value[index(id)];
      if (const ValueId first = bundles.try_emplace({wire, kind}, id).first->second; first != id) {
        bundled[index(first)] += size_t{is_home(first, group)};
        continue;
      }
      const auto add_edge = [&](size_t from, size_t to) {
        const bool flows = graph_[id].producer || graph_[id].role == Role::kInput;
        edges += fmt::format("{}->{}[weight={}];", from, to, flows ? 4 : 1);
      };
      std::map<size_t, std::vector<size_t>> readers;
      for (const size_t reader : wire.readers) {
        if (reader != wire.producer) readers[ranks[reader]].push_back(reader);
      }
      const bool own = is_home(id, group);
      size_t source = slots.size();
      slots.push_back({own             ? Slot::Kind::kTensor
                       : wire.producer ? Slot::Kind::kExit
                                       : Slot::Kind::kEntry,
                       index(id)});
      if (wire.producer) add_edge(*wire.producer, source);
      // An exit lies on the frame, below the readers inside.
      if (wire.producer && !own) source = *wire.producer;
      for (const auto& [rank, here] : readers) {
        if (readers.size() > kMaxUnforkedRanks) {
          add_edge(source, slots.size());
          source = slots.size();
          slots.push_back({Slot::Kind::kFork, index(id)});
        }
        for (const size_t reader : here) add_edge(source, reader);
      }
    }
    return fmt::format(
        "digraph{{{}splines=polyline;nodesep=0.2;ranksep={};node[shape=box,fixedsize=true,label="
        "\"\","
        "height={}];edge[arrowhead=none];{}{}}}\n",
        slots.size() > kMaxTidySlots ? kQuickLayout : "", kRankGap, kSlotHeight, boxes_text(slots),
        edges);
  }

 private:
  bool touches_steps(int group, const Wire& wire) const {
    const auto has_steps = [&](size_t slot) {
      const Picture::Item item = picture_.groups[group].items[slot];
      return item.is_group && picture_.groups[item.index].kind >= Picture::Group::Kind::kLoop;
    };
    return (wire.producer && has_steps(*wire.producer)) ||
           std::ranges::any_of(wire.readers, has_steps);
  }

  bool is_home(ValueId id, int group) const {
    return local_[index(id)] || homes_[index(id)] == group;
  }

  /// Calls `note` for each group from that of the node out to the value's home.
  void follow(ValueId id, size_t node, c10::function_ref<void(Wire&, size_t)> note) {
    int group = picture_.group_of_node[node];
    for (size_t slot = slot_of_node_[node];; group = picture_.groups[group].parent) {
      note(wires_[group][id], slot);
      if (is_home(id, group)) return;
      slot = slot_of_group_[group];
    }
  }

  /// For each item, the longest chain of items before it.
  std::vector<size_t> ranks_of(int group) const {
    std::vector<std::pair<size_t, size_t>> links;
    for (const auto& [id, wire] : wires_[group]) {
      for (const size_t reader : wire.readers) {
        if (wire.producer && reader != *wire.producer) links.emplace_back(*wire.producer, reader);
      }
    }
    std::ranges::sort(links);
    std::vector<size_t> ranks(picture_.groups[group].items.size());
    for (const auto& [from, to] : links) ranks[to] = std::max(ranks[to], ranks[from] + 1);
    return ranks;
  }

  static std::string boxes_text(std::span<const Slot> slots) {
    std::string text;
    std::string entries;
    std::string exits;
    for (size_t s = 0; s < slots.size(); ++s) {
      text += fmt::format("{}[width={}];", s, slots[s].kind <= Slot::Kind::kTensor ? 1.4 : 0.1);
      if (slots[s].kind == Slot::Kind::kEntry) entries += fmt::format("{};", s);
      if (slots[s].kind == Slot::Kind::kExit) exits += fmt::format("{};", s);
    }
    return fmt::format("{}{{rank=source;{}}}{{rank=sink;{}}}", text, entries, exits);
  }

  const GraphData& graph_;
  const Picture& picture_;
  std::span<const int> homes_;
  std::vector<bool> local_;
  /// The wires inside each group, by the value that they carry.
  std::vector<std::map<ValueId, Wire>> wires_;
  /// Within the group around it.
  std::vector<size_t> slot_of_group_, slot_of_node_;
};

/// Reads one graph of Graphviz's "plain" format.
Sketch read_sketch(std::istream& plain) {
  constexpr double kPointsPerInch = 72;
  constexpr double kPitch = kSlotHeight + kRankGap;
  Sketch sketch;
  double top = 0;
  for (std::string word, rest; plain >> word && word != "stop"; std::getline(plain, rest)) {
    if (word == "graph") {
      plain >> top >> top >> top;  // Scale, width, height.
      top -= kSlotHeight / 2;
    } else if (word == "node") {
      size_t slot = 0;
      double x = 0;
      double y = 0;
      plain >> slot >> x >> y;
      sketch.places.resize(std::max(sketch.places.size(), slot + 1));
      sketch.places[slot] = {static_cast<int>(std::lround(x * kPointsPerInch)),
                             static_cast<int>(std::lround((top - y) / kPitch))};
    } else if (word == "edge") {
      Sketch::Edge& edge = sketch.edges.emplace_back();
      size_t count = 0;
      plain >> edge.from >> edge.to >> count;
      std::vector<std::array<double, 2>> points(count);
      for (auto& [x, y] : points) plain >> x >> y;
      size_t next = 1;
      for (int rank = sketch.places.at(edge.from).rank + 1; rank < sketch.places.at(edge.to).rank;
           ++rank) {
        const double y = top - rank * kPitch;
        while (next + 1 < count && points[next][1] >= y) ++next;
        const auto [x0, y0] = points.at(next - 1);
        const auto [x1, y1] = points.at(next);
        const double x = y0 == y1 ? x0 : std::lerp(x0, x1, (y0 - y) / (y0 - y1));
        edge.crossings.push_back(static_cast<int>(std::lround(x * kPointsPerInch)));
      }
    }
  }
  if (!plain) fail("draw: Graphviz's layout ends early.");
  return sketch;
}

}  // namespace

Sketches::Sketches(const GraphData& graph, const Picture& picture)
    : homes(picture.homes(graph)), bundled(graph.values.size()), slots(picture.groups.size()) {
  const Wiring wiring(graph, picture, homes);
  std::unordered_map<std::string, size_t> known;
  std::string source;
  for (int group = 0; group < std::ssize(slots); ++group) {
    const auto [entry, added] =
        known.try_emplace(wiring.describe(group, slots[group], bundled), known.size());
    if (added) source += entry->first;
    sketch_of.push_back(entry->second);
  }
  std::istringstream plain(run_dot("draw", "plain", source));
  plain.imbue(std::locale::classic());
  while (distinct.size() < known.size()) distinct.push_back(read_sketch(plain));
}

}  // namespace blockgraph::detail
