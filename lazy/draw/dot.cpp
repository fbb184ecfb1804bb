// The graph as nested frames, with a box for each op, closed block and tensor.

#include "blockgraph/lazy/draw/formats.h"
#include "blockgraph/lazy/draw/picture.h"
#include "blockgraph/lazy/graph/print.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

/// The most boxes that are easy to take in. Tensors are not counted, and about double the number.
constexpr size_t kEasyBoxes = 120;
/// A tensor with more readers has an arrow to the first, and the others name it. Long arrows side
/// by side cannot be followed, and take Graphviz minutes.
constexpr size_t kMostArrows = 12;
/// An arrow costs Graphviz a node in each row of boxes that it crosses. A picture whose arrows
/// cross more rows than this in all is tangled, and gets a quick layout.
constexpr int64_t kTangledRows = 1000;
/// There, the longest arrows give way to names until they cross this many rows for each box.
constexpr int64_t kRowsPerBox = 2;

struct Arrow {
  size_t from = 0, to = 0;
};

/// Estimates the row in which Graphviz puts each box. The boxes are in program order.
std::vector<int64_t> estimate_rows(size_t boxes, std::span<const Arrow> arrows) {
  std::vector<std::vector<size_t>> targets(boxes);
  std::vector<size_t> sources(boxes);
  for (const auto& [from, to] : arrows) {
    targets[from].push_back(to);
    ++sources[to];
  }
  std::vector<int64_t> rows(boxes);
  for (size_t box = 0; box < boxes; ++box) {
    for (const size_t target : targets[box]) rows[target] = std::max(rows[target], rows[box] + 1);
  }
  // A box moves down to its first reader, unless that lengthens more arrows than it shortens.
  const auto row_of = [&](size_t box) { return rows[box]; };
  for (size_t box = boxes; box-- > 0;) {
    if (!targets[box].empty() && targets[box].size() >= sources[box])
      rows[box] = row_of(std::ranges::min(targets[box], {}, row_of)) - 1;
  }
  return rows;
}

class NestedDot {
 public:
  NestedDot(const GraphData& graph, const Figures& figures, const DrawOptions& options)
      : graph_(graph),
        figures_(figures),
        picture_(graph, figures.stages, options.roll),
        depth_(options.depth ? *options.depth : picture_.fitting_depth(kEasyBoxes)),
        parameters_(options.parameters),
        box_of_(graph.nodes.size()),
        tensors_in_(picture_.groups.size()) {
    add_boxes(0);
    for (size_t n = 0; n < graph.nodes.size(); ++n) {
      box_of_[n] = box_of_[picture_.stand_in_of_node[n]];
      costs_[box_of_[n]] += figures.costs[n];
      ++boxes_[box_of_[n]].ops;
    }
    add_tensors();
    name_crowded_arrows();
    tangled_ = name_long_arrows() > kTangledRows;
  }

  DotText write() {
    Coloring coloring(figures_.color, costs_);
    text_ = dot_preamble();
    if (tangled_) text_ += kQuickLayout;
    write_group(0, coloring);
    text_ += edges_;
    std::vector<LegendEntry> legend{
        {"op or block", dot_op_style(coloring.of({}, kNone).box, kGrey.line)}};
    for (const auto& [order, entry] : marks_) legend.push_back(entry);
    std::ranges::move(coloring.legend(), std::back_inserter(legend));
    text_ += dot_legend(title(), legend, graph_.notes) + "}\n";
    return {std::move(text_), boxes_.size() + tensor_count_, std::move(titles_)};
  }

 private:
  using Kind = Picture::Group::Kind;
  /// What the legend may have to explain after the roles, in its order.
  enum Mark : uint8_t {
    kView = 8,
    kRepeats,
    kLoop,
    kCarried,
    kCheckpointed,
    kGuessed,
    kValueDependent,
    kCritical
  };

  struct Box {
    Picture::Item item;
    int home = 0;
    /// The number of ops, including those of the repeats that the box stands for.
    size_t ops = 0;
    /// The tensors that it reads without an arrow.
    std::vector<std::string> named;
  };
  struct Tensor {
    int home = kNone;
    /// Whose times it shows: its own, or those of the repeat from which it leaves the roll.
    ValueId latest{};
    std::set<size_t> readers;
    /// The readers that name it in place of an arrow.
    std::set<size_t> naming_readers;
    std::vector<size_t> outputs;
    /// The boxes to which the critical path leads from it.
    std::set<size_t> critical_readers;
    /// The boxes that read it in the next repeat.
    std::set<size_t> next_readers;
    /// The arguments and results of the graph that it stands for.
    std::set<ValueId> ends;
  };

  void add_box(Picture::Item item, int home, size_t begin, size_t end) {
    std::fill(box_of_.begin() + begin, box_of_.begin() + end, boxes_.size());
    boxes_.push_back({item, home});
    costs_.emplace_back();
  }

  void add_boxes(int number) {
    const Picture::Group& group = picture_.groups[number];
    if (picture_.is_closed(number, depth_))
      return add_box({true, number}, std::max(group.parent, 0), group.begin, group.end);
    if (group.repeats > 0) open_rolls_.push_back(&group);
    for (const Picture::Item item : group.items) {
      item.is_group ? add_boxes(item.index) : add_box(item, number, item.index, item.index + 1);
      if (group.repeats > 0) break;
    }
  }

  ValueId stand_in(ValueId id) const { return picture_.stand_in_of_value[index(id)]; }

  /// Whether an input of a node gives its box an arrow. Those of the first repeat do. Those of a
  /// later one do if they are made before the roll, and what the first reads does not stand for
  /// them.
  bool has_arrow(size_t node, size_t input) const {
    const ValueId id = graph_.nodes[node].inputs[input];
    const std::optional<NodeId> producer = graph_[id].producer;
    if (producer && box_of_[index(*producer)] == box_of_[node]) return false;
    const size_t first = picture_.stand_in_of_node[node];
    if (first == node) return true;
    const ValueId usual = graph_.nodes[first].inputs[input];
    if (!producer || stand_in(id) == stand_in(usual)) return false;
    int roll = picture_.around(picture_.group_of_node[first], picture_.group_of_node[node]);
    while (picture_.groups[roll].repeats == 0) roll = picture_.groups[roll].parent;
    return index(*producer) < picture_.groups[roll].begin;
  }

  /// Notes what each repeat hands to the next, unless that is plainly a layer's one result.
  void add_carried(const Picture::Group& roll) {
    const size_t period = roll.ops() / roll.repeats;
    std::map<ValueId, std::set<size_t>> readers;
    for (size_t n = roll.begin + period; n < roll.begin + 2 * period; ++n) {
      for (const ValueId id : graph_.nodes[n].inputs) {
        const std::optional<NodeId> producer = graph_[id].producer;
        if (producer && index(*producer) >= roll.begin && index(*producer) < roll.begin + period)
          readers[id].insert(box_of_[n]);
      }
    }
    if (roll.kind == Kind::kRepeats && readers.size() == 1 &&
        graph_[readers.begin()->first].producer == NodeId(roll.begin + period - 1))
      return;
    for (auto& [id, boxes] : readers) tensors_[index(stand_in(id))].next_readers.merge(boxes);
  }

  void add_tensors() {
    for (uint32_t v = 0; v < graph_.values.size(); ++v) tensors_.push_back({.latest = ValueId{v}});
    for (const Picture::Group* roll : open_rolls_) add_carried(*roll);
    for (size_t n = 0; n < graph_.nodes.size(); ++n) {
      for (size_t i = 0; i < graph_.nodes[n].inputs.size(); ++i) {
        if (!has_arrow(n, i)) continue;
        const ValueId id = graph_.nodes[n].inputs[i];
        const std::optional<NodeId> producer = graph_[id].producer;
        Tensor& tensor = tensors_[index(stand_in(id))];
        tensor.readers.insert(box_of_[n]);
        tensor.latest = std::max(tensor.latest, id);
        tensor.home = picture_.around(tensor.home, boxes_[box_of_[n]].home);
        if (figures_.is_timed() && producer && figures_.ready[index(*producer)].next == NodeId(n))
          tensor.critical_readers.insert(box_of_[n]);
      }
    }
    for (const ValueId id : graph_.inputs) tensors_[index(stand_in(id))].ends.insert(id);
    for (size_t i = 0; i < graph_.outputs.size(); ++i) {
      Tensor& tensor = tensors_[index(stand_in(graph_.outputs[i]))];
      if (tensor.outputs.empty() || graph_.outputs[tensor.outputs[0]] == graph_.outputs[i])
        tensor.outputs.push_back(i);
      tensor.ends.insert(graph_.outputs[i]);
      tensor.latest = std::max(tensor.latest, graph_.outputs[i]);
    }
    for (uint32_t v = 0; v < tensors_.size(); ++v) {
      if (!is_shown(ValueId{v})) continue;
      const ValueData& value = graph_.values[v];
      int home = tensors_[v].home;
      // Graphviz leads a dashed arrow that leaves its frame around whatever lies beside that.
      if (!tensors_[v].next_readers.empty()) home = kNone;
      for (const size_t box : tensors_[v].next_readers)
        home = picture_.around(home, boxes_[box].home);
      if (value.producer)
        home = picture_.around(home, boxes_[box_of_[index(*value.producer)]].home);
      tensors_in_[tensors_[v].ends.empty() ? home : 0].push_back(ValueId{v});
      ++tensor_count_;
    }
  }

  void name_crowded_arrows() {
    for (Tensor& tensor : tensors_) {
      if (tensor.readers.size() <= kMostArrows) continue;
      std::set_difference(std::next(tensor.readers.begin()), tensor.readers.end(),
                          tensor.critical_readers.begin(), tensor.critical_readers.end(),
                          std::inserter(tensor.naming_readers, tensor.naming_readers.end()));
    }
  }

  /// Replaces the longest arrows of a tangled picture by names. Returns how many rows all arrows
  /// crossed before that.
  int64_t name_long_arrows() {
    std::vector<Arrow> arrows;
    for (uint32_t v = 0; v < tensors_.size(); ++v) {
      const std::optional<NodeId> producer = graph_.values[v].producer;
      for (const size_t reader : tensors_[v].readers) {
        if (producer && !tensors_[v].naming_readers.contains(reader))
          arrows.push_back({box_of_[index(*producer)], reader});
      }
    }
    const std::vector<int64_t> rows = estimate_rows(boxes_.size(), arrows);
    // The length of each arrow that may go, with its tensor and its reader.
    std::vector<std::tuple<int64_t, uint32_t, size_t>> lengths;
    int64_t crossed = 0;
    for (uint32_t v = 0; v < tensors_.size(); ++v) {
      const Tensor& tensor = tensors_[v];
      if (tensor.readers.empty() || !is_shown(ValueId{v})) continue;
      // A tensor that no op makes lies just above its first reader.
      const std::optional<NodeId> producer = graph_.values[v].producer;
      const int64_t top =
          producer ? rows[box_of_[index(*producer)]] + 1 : rows[*tensor.readers.begin()];
      for (const size_t reader : tensor.readers) {
        if (tensor.naming_readers.contains(reader)) continue;
        const int64_t length = std::abs(rows[reader] - top);
        crossed += length;
        if (length > 0 && !tensor.critical_readers.contains(reader))
          lengths.emplace_back(length, v, reader);
      }
    }
    std::ranges::sort(lengths, std::greater());
    int64_t excess = crossed - std::max(kTangledRows, kRowsPerBox * std::ssize(boxes_));
    for (const auto& [length, v, reader] : lengths) {
      if (excess <= 0) break;
      tensors_[v].naming_readers.insert(reader);
      excess -= length;
    }
    return crossed;
  }

  bool is_shown(ValueId id) const {
    const ValueData& value = graph_[id];
    const Tensor& tensor = tensors_[index(id)];
    if (stand_in(id) != id) return false;
    if (!tensor.ends.empty()) return true;
    if (value.producer) {
      const bool is_of_op = !boxes_[box_of_[index(*value.producer)]].item.is_group;
      return is_of_op || !tensor.readers.empty() || !tensor.next_readers.empty();
    }
    if (!parameters_ || tensor.readers.empty()) return false;
    // A large closed block hides the weights that are its alone.
    const Picture::Item reader = boxes_[*tensor.readers.begin()].item;
    return tensor.readers.size() > 1 || !reader.is_group || picture_.is_small(reader.index);
  }

  std::string title() const {
    std::string text = picture_.groups[0].title;
    if (picture_.is_checkpointed(0)) text += ", checkpointed";
    if (!figures_.is_timed()) return text;
    return fmt::format(
        "{}: {}, critical path {}", text, duration_text(figures_.ready.back().in_sequence),
        duration_text(std::ranges::max(figures_.ready, {}, &Ready::in_parallel).in_parallel));
  }

  int stage_of(size_t begin, size_t end) const {
    if (figures_.stages.empty() || begin == end) return kNone;
    const auto [low, high] =
        std::ranges::minmax(std::span(figures_.stages).first(end).subspan(begin));
    return low == high ? low : kNone;
  }

  /// The stage, where it is not that of the frame around.
  std::string stage_text(int stage, int home) const {
    const Picture::Group& frame = picture_.groups[home];
    const bool known = home != 0 && stage_of(frame.begin, frame.end) == stage;
    return stage == kNone || known ? "" : fmt::format(", stage {}", stage);
  }

  std::string group_title(int number) {
    const Picture::Group& group = picture_.groups[number];
    if (picture_.is_checkpointed(number))
      marks_[kCheckpointed] = {"checkpointed", dot_op_style("white", kGrey.line) + " penwidth=2.5"};
    if (group.repeats == 0) return group.title;
    const bool is_loop = group.kind == Kind::kLoop;
    marks_[is_loop ? kLoop : kRepeats] = {is_loop ? "loop ×n: its n steps" : "×n: n equal layers",
                                          dot_op_style("white", kGrey.line)};
    return fmt::format("{} ×{}", group.title, group.repeats);
  }

  std::string contents_of(int number) const {
    const Picture::Group& group = picture_.groups[number];
    if (group.repeats > 0) return contents_of(group.items[0].index) + " each";
    if (!picture_.is_small(number))
      return fmt::format("{} op{}", with_commas(group.ops()), group.ops() == 1 ? "" : "s");
    std::vector<std::string_view> ops;
    for (size_t n = group.begin; n < group.end; ++n)
      ops.push_back(short_op(graph_.nodes[n].name()));
    return fmt::to_string(fmt::join(ops, ", "));
  }

  void write_box(size_t box, Coloring& coloring) {
    const auto& [item, home, ops, named] = boxes_[box];
    const size_t begin = item.is_group ? picture_.groups[item.index].begin : item.index;
    const size_t end = item.is_group ? picture_.groups[item.index].end : begin + 1;
    const int stage = stage_of(begin, end);
    std::string title;
    std::string note = stage_text(stage, home);
    std::string tooltip;
    if (item.is_group) {
      title = group_title(item.index);
      note = fmt::format("{}{}: {}", picture_.kind_text(item.index), note, contents_of(item.index));
      tooltip = fmt::format("{}, {}", title, note);
    } else {
      tooltip = graph_.nodes[begin].name();
      title = short_op(tooltip);
      note.erase(0, 2);
      for (const auto& [name, value] : facts_of(graph_, NodeId(begin), figures_))
        tooltip += fmt::format(", {}: {}", name, value);
    }
    const auto is_guess = [](const NodeData& n) { return n.site.placement == Placement::kGuessed; };
    const bool guessed =
        begin < end &&
        std::ranges::all_of(std::span(graph_.nodes).first(end).subspan(begin), is_guess);
    if (guessed) marks_[kGuessed] = {"block guessed", dot_op_style("white", kGrey.line, true)};
    const Tints tints = coloring.of(costs_[box], stage);
    std::string cost = figures_.text(costs_[box]);
    if (!cost.empty() && ops > end - begin) cost += fmt::format(" for all {}", ops / (end - begin));
    const std::string reads =
        named.empty() ? "" : fmt::format("also reads {}", fmt::join(named, ", "));
    text_ +=
        fmt::format("b{} [{} {} {} penwidth={}];\n", box,
                    dot_label(title, std::array{shorten(note, 60), reads, cost}, item.is_group),
                    dot_tooltip(tooltip), dot_op_style(tints.box, tints.line, guessed),
                    item.is_group && picture_.is_checkpointed(item.index) ? 2.5 : 1);
  }

  void write_tensor(ValueId id) {
    const ValueData& value = graph_[id];
    const Tensor& tensor = tensors_[index(id)];
    const Role role = value.producer && !tensor.outputs.empty() ? Role::kOutput : value.role;
    // What a closed block makes and then changes in place is no view to those outside.
    const std::optional<NodeId> maker = graph_.base_of(id).producer;
    const bool own =
        maker && value.producer && box_of_[index(*maker)] == box_of_[index(*value.producer)];
    const bool view = value.view_of && !own;
    if (view)
      marks_[kView] = {"view, or changed in place", dot_tensor_style(Role::kActivation, true)};
    if (value.type.value_dependent != 0)
      marks_[kValueDependent] = {"~n: a size that depends on values", "shape=plain"};
    marks_[static_cast<int>(role)] = {
        role == Role::kActivation ? "tensor" : std::string(role_name(role)),
        dot_tensor_style(role)};
    const std::string title = tensor_title(graph_, value, tensor.outputs);
    std::array<std::string, 4> notes{type_text(value.type)};
    if (tensor.ends.size() > 1) notes[3] = fmt::format("and {} more", tensor.ends.size() - 1);
    const std::string name = title.empty() ? fmt::format("%{}", index(id)) : title;
    if (!tensor.naming_readers.empty()) {
      const size_t count = tensor.readers.size();
      notes[2] = fmt::format("{}: {} {} it", name, count, count == 1 ? "box reads" : "boxes read");
    }
    if (value.producer && figures_.is_timed())
      notes[1] = figures_.ready[index(*graph_[tensor.latest].producer)].text();
    text_ +=
        fmt::format("v{} [{} {} {}];\n", index(id),
                    dot_label(title, notes, role == Role::kInput || role == Role::kOutput),
                    dot_tooltip(fmt::format(
                        "{} {}", title.empty() ? graph_.describe(tensor.latest) : title, notes[0])),
                    dot_tensor_style(role, view));

    const auto add_edge = [&](const std::string& ends, bool critical) {
      edges_ +=
          fmt::format("{} [weight={}{}];\n", ends, value.producer || role == Role::kInput ? 4 : 1,
                      critical ? fmt::format(R"( color="{}" penwidth=2.2)", kInk) : "");
      if (critical) marks_[kCritical] = {"thick arrows: critical path", "shape=plain"};
    };
    if (value.producer) {
      const Ready* ready =
          figures_.is_timed() ? &figures_.ready[index(*graph_[tensor.latest].producer)] : nullptr;
      add_edge(fmt::format("b{} -> v{}", box_of_[index(*value.producer)], index(id)),
               !tensor.critical_readers.empty() ||
                   (ready != nullptr && ready->critical && !ready->next));
    }
    for (const size_t reader : tensor.readers) {
      if (tensor.naming_readers.contains(reader)) {
        boxes_[reader].named.push_back(name);
      } else {
        add_edge(fmt::format("v{} -> b{}", index(id), reader),
                 tensor.critical_readers.contains(reader));
      }
    }
    for (const size_t reader : tensor.next_readers) {
      edges_ +=
          fmt::format("b{} -> v{} [dir=back style=dashed constraint=false];\n", reader, index(id));
      marks_[kCarried] = {"dashed arrows: to the next repeat", "shape=plain"};
    }
  }

  void write_group(int number, Coloring& coloring) {
    const Picture::Group& group = picture_.groups[number];
    // The root's frame would only push the inputs aside, and the first repeat has that of them all.
    const bool closed = picture_.is_closed(number, depth_);
    const bool framed = !closed && number != 0 && picture_.groups[group.parent].repeats == 0;
    if (framed) {
      const int stage = stage_of(group.begin, group.end);
      const Tints tints = stage_tints(figures_.color == ColorBy::kStage ? stage : kNone);
      const std::string title = group_title(number);
      const std::string note = picture_.kind_text(number) + stage_text(stage, group.parent);
      const FrameTitle& frame = titles_.emplace_back(
          number, dot_label(title, std::array{shorten(note, 60)}, true, "LEFT"),
          group.depth % 2 == 0 ? "#FFFFFF" : tints.ground);
      text_ += fmt::format(
          "subgraph cluster_{} {{\n{}; {}; style=\"filled,rounded\"; fillcolor=\"{}\"; "
          "color=\"{}\"; penwidth={};\n",
          number, frame.label, dot_tooltip(title), frame.ground, tints.line,
          picture_.is_checkpointed(number) ? 2.5 : 0.7);
    }
    for (const ValueId id : tensors_in_[number]) write_tensor(id);
    if (closed) return write_box(next_box_++, coloring);
    for (const Picture::Item item : group.items) {
      item.is_group ? write_group(item.index, coloring) : write_box(next_box_++, coloring);
      if (group.repeats > 0) break;
    }
    if (framed) text_ += "}\n";
  }

  const GraphData& graph_;
  const Figures& figures_;
  Picture picture_;
  int depth_;
  bool parameters_;
  bool tangled_ = false;
  std::vector<size_t> box_of_;
  /// The boxes, in the order in which they are written.
  std::vector<Box> boxes_;
  std::vector<Cost> costs_;
  std::vector<Tensor> tensors_;
  std::vector<std::vector<ValueId>> tensors_in_;
  size_t tensor_count_ = 0, next_box_ = 0;
  std::vector<const Picture::Group*> open_rolls_;
  std::vector<FrameTitle> titles_;
  std::map<int, LegendEntry> marks_;
  std::string text_, edges_;
};

}  // namespace

DotText nested_dot(const GraphData& graph, const Figures& figures, const DrawOptions& options) {
  return NestedDot(graph, figures, options).write();
}

}  // namespace blockgraph::detail
