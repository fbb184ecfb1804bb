#include "blockgraph/lazy/dims/alignment.h"

#include <algorithm>
#include <bit>

#include "blockgraph/lazy/graph/same_graph.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

bool passes_on(const NodeData& node) { return node.is("contiguous") || node.is("alias"); }

/// Attention asks whether its query equals its key only where their sizes agree.
bool is_no_step(const NodeData& node) { return passes_on(node) || node.assumed; }

/// Returns the value of which `id` is an unchanged copy or alias, or else `id` itself.
ValueId original_of(const GraphData& graph, ValueId id) {
  while (graph[id].producer && passes_on(graph[*graph[id].producer]))
    id = graph[*graph[id].producer].inputs[0];
  return id;
}

/// Returns the last node before position `now` that wrote what a read of `id` then sees.
std::optional<NodeId> last_write(const GraphData& graph, ValueId id, size_t now) {
  const std::vector<NodeId>& writers = graph.writers[graph[id].storage];
  const auto later = std::ranges::lower_bound(writers, NodeId(now));
  if (later != writers.begin()) return later[-1];
  const auto producer = graph.base_of(id).producer;
  // What copies at some sizes and is a view at others shows the writes that came before it.
  if (!producer || !(passes_on(graph[*producer]) || graph[*producer].has(Fact::kReshapes)))
    return std::nullopt;
  return last_write(graph, graph[*producer].inputs[0], index(*producer));
}

void for_each_number(const c10::IValue& value, const auto& visit) {
  if (value.isInt() || value.isDouble()) visit(value);
  if (!value.isList()) return;
  for (const c10::IValue& item : value.toListRef()) for_each_number(item, visit);
}

/// Whether two constants are the same but for their numbers.
bool has_same_form(const c10::IValue& a, const c10::IValue& b) {
  if (a.isInt() || a.isDouble()) return a.isInt() ? b.isInt() : b.isDouble();
  if (a.isList() && b.isList())
    return std::ranges::equal(a.toListRef(), b.toListRef(), has_same_form);
  return is_same_constant(a, b);
}

}  // namespace

class Pattern::Aligner {
 public:
  Aligner(const Pattern& pattern, const GraphData& other)
      : pattern_(pattern),
        ours_(pattern.data_),
        theirs_(other),
        counterparts_(ours_.values.size(), kNoValue),
        result_{std::vector<int64_t>(pattern.slots()),
                std::vector<ValueId>(other.values.size(), kNoValue),
                std::vector<std::optional<NodeId>>(other.nodes.size())} {}

  std::variant<Alignment, Departure> run() && {
    if (auto text = walk()) {
      const auto within = [](size_t position, const GraphData& graph) {
        return position < graph.nodes.size() ? std::optional(NodeId(position)) : std::nullopt;
      };
      return Departure{within(their_, theirs_), within(our_, ours_), std::move(*text)};
    }
    for (size_t v = 0; v < theirs_.values.size(); ++v)
      result_.values[v] = result_.values[index(original_of(theirs_, ValueId(v)))];
    return std::move(result_);
  }

 private:
  /// Nothing if all is well, and otherwise the text of the departure.
  using Verdict = std::optional<std::string>;

  Verdict walk() {
    for (size_t i = 0; i < ours_.inputs.size(); ++i) pair(ours_.inputs[i], theirs_.inputs[i]);
    for (;; ++our_) {
      while (our_ < ours_.nodes.size() && is_no_step(ours_.nodes[our_])) ++our_;
      while (their_ < theirs_.nodes.size() && is_no_step(theirs_.nodes[their_])) ++their_;
      if (our_ == ours_.nodes.size()) break;
      const NodeData& node = ours_.nodes[our_];
      if (is_missing_slice(node)) {
        if (Verdict verdict = fill_missing_slice(node)) return verdict;
        continue;
      }
      if (their_ == theirs_.nodes.size()) return fmt::format("does not run {}", node.name());
      if (Verdict verdict = match_node(node, theirs_.nodes[their_])) return verdict;
      result_.nodes[their_++] = NodeId(our_);
    }
    if (their_ < theirs_.nodes.size())
      return fmt::format("also runs {}", theirs_.nodes[their_].name());
    return match_ends();
  }

  Verdict match_ends() {
    if (ours_.outputs.size() != theirs_.outputs.size()) return "gives another number of tensors";
    for (size_t i = 0; i < ours_.outputs.size(); ++i) {
      if (match_operand(ours_.outputs[i], theirs_.outputs[i])) return "gives other tensors";
    }
    for (size_t v = 0; v < ours_.values.size(); ++v) {
      if (ours_.values[v].producer || counterparts_[v] == kNoValue) continue;
      if (Verdict verdict = match_writes(ValueId(v), counterparts_[v])) return verdict;
    }
    return std::nullopt;
  }

  Verdict match_node(const NodeData& ours, const NodeData& theirs) {
    if (ours.kind != theirs.kind || ours.op != theirs.op ||
        ours.function_name != theirs.function_name)
      return fmt::format("runs {} in place of {}", theirs.name(), ours.name());
    if (ours.modes != theirs.modes || ours.draws() != theirs.draws() ||
        ours.reads_values != theirs.reads_values || ours.writes.size() != theirs.writes.size())
      return fmt::format("runs {} in another mode", ours.name());
    for (size_t a = 0; a < ours.arguments.size(); ++a) {
      if (Verdict verdict = match_argument(a, ours.arguments[a], theirs.arguments[a]))
        return fmt::format("gives {} {}", ours.name(), *verdict);
    }
    if (ours.results.size() != theirs.results.size()) {
      return fmt::format("gets {} tensors from {} in place of {}", theirs.results.size(),
                         ours.name(), ours.results.size());
    }
    for (size_t r = 0; r < ours.results.size(); ++r) {
      const ValueId a = ours.results[r];
      const ValueId b = theirs.results[r];
      if (a == kNoValue && b == kNoValue) continue;
      if (a == kNoValue || b == kNoValue) return "gets other results from " + ours.name();
      const TensorType& wanted = ours_[a].type;
      const TensorType& type = theirs_[b].type;
      if (type.sizes.size() != wanted.sizes.size() || type.dtype != wanted.dtype) {
        return fmt::format("gets {} from {} in place of {}", type.to_string(), ours.name(),
                           wanted.to_string());
      }
      pair(a, b);
    }
    return std::nullopt;
  }

  Verdict match_argument(size_t position, const Argument& ours, const Argument& theirs) {
    if (ours.kind != theirs.kind) return "other arguments";
    if (ours.values.size() != theirs.values.size())
      return fmt::format("{} tensors in place of {}", theirs.values.size(), ours.values.size());
    if (!has_same_form(ours.constant, theirs.constant))
      return fmt::format("{} in place of {}", c10::str(theirs.constant), c10::str(ours.constant));
    for (size_t i = 0; i < ours.values.size(); ++i) {
      if (Verdict verdict = match_operand(ours.values[i], theirs.values[i])) return verdict;
    }
    size_t slot = pattern_.argument_slots_[our_][position];
    for_each_number(theirs.constant, [&](const c10::IValue& number) {
      result_.numbers[slot++] =
          number.isInt() ? number.toInt() : std::bit_cast<int64_t>(number.toDouble());
    });
    return std::nullopt;
  }

  Verdict match_operand(ValueId ours, ValueId theirs) {
    if (ours == kNoValue || theirs == kNoValue)
      return ours == theirs ? Verdict() : "another tensor";
    const ValueId a = original_of(ours_, ours);
    const ValueId b = original_of(theirs_, theirs);
    if (counterparts_[index(a)] == kNoValue && result_.values[index(b)] == kNoValue) {
      const ValueData& x = ours_[a];
      const ValueData& y = theirs_[b];
      if (x.producer || y.producer || !is_same_source(x.source, y.source) ||
          x.type.sizes != y.type.sizes || x.type.strides != y.type.strides ||
          x.type.dtype != y.type.dtype || x.storage_offset != y.storage_offset)
        return x.source.literal && y.source.literal ? "a tensor made from other C++ values"
                                                    : "another tensor";
      pair(a, b);
    }
    if (counterparts_[index(a)] != b) return "another tensor";
    return match_writes(ours, theirs);
  }

  /// At some sizes `reshape` and `contiguous` copy, and then a write reaches other tensors.
  Verdict match_writes(ValueId ours, ValueId theirs) const {
    const auto write = last_write(theirs_, theirs, their_);
    if (last_write(ours_, ours, our_) == (write ? result_.nodes[index(*write)] : std::nullopt))
      return std::nullopt;
    return "a tensor that other writes have reached, since a reshape or contiguous copies at some "
           "sizes only";
  }

  bool is_missing_slice(const NodeData& node) const {
    if (!node.is("slice") || node.arguments[4].constant.toInt() != 1) return false;
    const ValueId input = counterparts_[index(original_of(ours_, node.inputs[0]))];
    if (their_ == theirs_.nodes.size()) return true;
    const NodeData& next = theirs_.nodes[their_];
    return next.op != node.op || next.arguments[1].constant != node.arguments[1].constant ||
           (input != kNoValue && original_of(theirs_, next.inputs[0]) != input);
  }

  /// Fills the slots as a slice from 0 to the end would.
  Verdict fill_missing_slice(const NodeData& node) {
    const ValueId input = original_of(ours_, node.inputs[0]);
    if (counterparts_[index(input)] == kNoValue) {
      const auto same = std::ranges::find_if(theirs_.values, [&](const ValueData& value) {
        return !value.producer && value.role != Role::kInput &&
               is_same_source(ours_[input].source, value.source);
      });
      if (same == theirs_.values.end() ||
          match_operand(input, ValueId(same - theirs_.values.begin())))
        return "does not run " + node.name();
    }
    const ValueId whole = counterparts_[index(input)];
    const at::DimVector& sizes = theirs_[whole].type.sizes;
    const int64_t axis = node.arguments[1].constant.toInt();
    const std::array<int64_t, 4> numbers{axis, 0,
                                         sizes[c10::maybe_wrap_dim(axis, std::ssize(sizes))], 1};
    for (size_t a = 1; a <= numbers.size(); ++a) {
      const c10::IValue& traced = node.arguments[a].constant;
      if (!traced.isInt()) continue;
      const bool is_open_end = traced.toInt() == std::numeric_limits<int64_t>::max();
      result_.numbers[pattern_.argument_slots_[our_][a]] =
          is_open_end ? traced.toInt() : numbers[a - 1];
    }
    take(node.results[0], whole);
    return std::nullopt;
  }

  void take(ValueId ours, ValueId theirs) {
    counterparts_[index(ours)] = theirs;
    std::ranges::copy(theirs_[theirs].type.sizes,
                      result_.numbers.data() + pattern_.first_slot(ours));
  }

  void pair(ValueId ours, ValueId theirs) {
    take(ours, theirs);
    result_.values[index(theirs)] = ours;
  }

  const Pattern& pattern_;
  const GraphData& ours_;
  const GraphData& theirs_;
  /// The positions that the walk has reached among the nodes of each graph.
  size_t our_ = 0, their_ = 0;
  /// For each value of the pattern, that of the other graph.
  std::vector<ValueId> counterparts_;
  Alignment result_;
};

Pattern::Pattern(Graph graph)
    : graph_(std::move(graph)),
      data_(GraphAccess::data(graph_)),
      value_slots_(data_.values.size()),
      argument_slots_(data_.nodes.size()) {
  const auto add_sizes = [&](ValueId id) {
    value_slots_[index(id)] = slots();
    is_real_.resize(slots() + data_[id].type.sizes.size());
  };
  for (size_t v = 0; v < data_.values.size(); ++v) {
    if (!data_.values[v].producer) add_sizes(ValueId(v));
  }
  // Slots are in program order, so that the search for a formula knows those of earlier sizes.
  for (size_t n = 0; n < data_.nodes.size(); ++n) {
    const NodeData& node = data_.nodes[n];
    if (is_no_step(node)) {
      if (passes_on(node)) value_slots_[index(node.results[0])] = first_slot(node.inputs[0]);
      argument_slots_[n].resize(node.arguments.size() + 1);
      continue;
    }
    ++steps_;
    for (const ValueId id : node.outputs) add_sizes(id);
    for (const Argument& argument : node.arguments) {
      argument_slots_[n].push_back(slots());
      for_each_number(argument.constant,
                      [&](const c10::IValue& number) { is_real_.push_back(number.isDouble()); });
    }
    argument_slots_[n].push_back(slots());
  }
}

std::pair<size_t, size_t> Pattern::slots_of(NodeId node, size_t argument) const {
  const std::vector<size_t>& starts = argument_slots_[index(node)];
  return {starts[argument], starts[argument + 1]};
}

std::variant<Alignment, Departure> Pattern::align(const GraphData& other) const {
  return Aligner(*this, other).run();
}

}  // namespace blockgraph::detail
