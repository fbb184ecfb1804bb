// Simulates one training step. A tensor is only a number of bytes behind a shared pointer, which is
// held and released where libtorch would hold and release the tensor.

#include <algorithm>
#include <ranges>
#include <unordered_map>
#include <unordered_set>

#include "blockgraph/lazy/graph/cost.h"
#include "blockgraph/lazy/graph/type_checks.h"
#include "blockgraph/lazy/planning/memory.h"

namespace blockgraph::detail {

class MemoryModel::Simulation {
 public:
  Simulation(const MemoryModel& model, std::span<const NodeId> nodes,
             std::span<const BlockCall> regions)
      : model_(model),
        graph_(model.graph_),
        nodes_(nodes),
        regions_(regions),
        frames_(regions.size()),
        steps_(nodes.size()) {
    use_.at_node.resize(nodes.size());
    use_.working_at.resize(2 * nodes.size());
    assign_to_frames();
  }

  MemoryUse run() && {
    forward();
    use_.held = live_ - use_.weights;
    in_backward_ = true;
    backward();
    return std::move(use_);
  }

  /// Runs the step and notes each moment. `peak` must be what `run` has found for the same step, so
  /// that the holdings can be listed when it is reached.
  MemoryHistory history(int64_t peak) && {
    history_.emplace().bytes.resize(2 * nodes_.size());
    known_peak_ = peak;
    std::move(*this).run();
    // A node without a backward leaves the memory as it is.
    for (size_t i = 1; i < history_->bytes.size(); ++i) {
      if (history_->bytes[i] == 0) history_->bytes[i] = history_->bytes[i - 1];
    }
    return std::move(*history_);
  }

 private:
  /// A simulated tensor, which counts towards `live_` until its last holder is gone.
  using Bytes = std::shared_ptr<const MemoryHistory::Holding>;
  using enum MemoryHistory::Use;

  /// What one node leaves for its backward.
  struct Step {
    std::vector<Bytes> saved;
    /// The frames that must be recomputed before this backward runs.
    std::vector<int> frames;
  };
  /// One checkpointed region, which behaves as a `CheckpointFrame` does in a real step.
  struct Frame {
    Recomputation plan;
    std::vector<NodeId> with_inner;
    /// The values that this frame recomputes, each with the position of the node that holds it
    /// until its backward. An inner frame's input is held by that frame's first node. kNoValue
    /// stands for the node's inner tensors.
    std::vector<std::pair<size_t, ValueId>> claims;
    std::vector<ValueId> kept_inputs;
    std::vector<int> outer_frames;
    std::vector<Bytes> inputs;
    bool recomputed = false;
  };

  Bytes allocate(MemoryHistory::Use use, ValueId value, int64_t bytes) {
    live_ += bytes;
    const auto* made = new MemoryHistory::Holding{use, value, bytes};
    if (history_) alive_.insert(made);
    return {made, [this](const MemoryHistory::Holding* holding) {
              live_ -= holding->bytes;
              alive_.erase(holding);
              delete holding;
            }};
  }

  Bytes allocate(ValueId value) {
    return allocate(is_weight(value) ? kWeight : kActivation, value, model_.storage_bytes(value));
  }

  Bytes allocate_gradient(ValueId value) {
    return allocate(kGradient, value, bytes_of(graph_[value].type));
  }

  ValueId result_at(size_t position) const {
    const ValueIds& outputs = graph_[nodes_[position]].outputs;
    return outputs.empty() ? kNoValue : outputs.front();
  }

  /// Allocates what the node at `position` saves besides its operands.
  Bytes allocate_inner(size_t position) {
    return allocate(kActivation, result_at(position),
                    model_.footprints_[index(nodes_[position])].inner_bytes);
  }

  void note_history(size_t position, size_t moment, int64_t extra) {
    history_->bytes[moment] = std::max(history_->bytes[moment], live_ + extra);
    if (live_ + extra != known_peak_ || !history_->at_peak.empty()) return;
    history_->peak = moment;
    history_->at_peak.push_back({kTemporary, result_at(position), extra});
    // NOLINTNEXTLINE(bugprone-nondeterministic-pointer-iteration-order): they are sorted below.
    for (const MemoryHistory::Holding* holding : alive_) history_->at_peak.push_back(*holding);
    std::ranges::sort(history_->at_peak, {}, [](const MemoryHistory::Holding& h) {
      return std::tuple(-h.bytes, h.value, h.use);
    });
  }

  void note_peak(size_t position, int64_t extra = 0) {
    const size_t moment = in_backward_ ? 2 * nodes_.size() - 1 - position : position;
    if (history_) note_history(position, moment, extra);
    use_.at_node[position] = std::max(use_.at_node[position], live_ + extra);
    use_.peak = std::max(use_.peak, live_ + extra);
    int64_t& working = use_.working_at[moment];
    working = std::max(working, live_ + extra - use_.weights - use_.gradients);
  }

  std::span<const NodeId> nodes_of(int frame) const {
    return nodes_.subspan(regions_[frame].begin, regions_[frame].end - regions_[frame].begin);
  }

  /// Returns the innermost frame, from `frame` outwards, that can recompute `value`, or kNone.
  int maker_of(ValueId value, int frame) const {
    while (frame != kNone && !model_.can_drop(value, nodes_of(frame)))
      frame = regions_[frame].parent;
    return frame;
  }

  /// Decides which frame recomputes each saved tensor, and then each input of a frame. Inner frames
  /// come first, since their inputs become claims on the frames around them.
  void assign_to_frames() {
    innermost_.assign(nodes_.size(), kNone);
    for (int f = 0; f < std::ssize(regions_); ++f)
      std::fill(innermost_.begin() + regions_[f].begin, innermost_.begin() + regions_[f].end, f);
    for (size_t p = 0; p < nodes_.size(); ++p) {
      const Footprint& footprint = model_.footprints_[index(nodes_[p])];
      for (const ValueId value : footprint.saved) {
        const int frame = maker_of(value, innermost_[p]);
        if (frame == kNone) continue;
        frames_[frame].claims.emplace_back(p, value);
        steps_[p].frames.push_back(frame);
      }
      if (innermost_[p] == kNone || footprint.inner_bytes == 0) continue;
      frames_[innermost_[p]].claims.emplace_back(p, kNoValue);
      frames_[innermost_[p]].with_inner.push_back(nodes_[p]);
      steps_[p].frames.push_back(innermost_[p]);
    }
    for (int f = static_cast<int>(frames_.size()); f-- > 0;) {
      Frame& frame = frames_[f];
      for (const auto& [position, value] : frame.claims) {
        if (value != kNoValue) frame.plan.dropped.push_back(value);
      }
      model_.find_work(frame.plan, nodes_of(f), frame.with_inner);
      for (const ValueId input : frame.plan.inputs) {
        const int outer = maker_of(input, regions_[f].parent);
        if (outer == kNone) {
          frame.kept_inputs.push_back(input);
          continue;
        }
        frames_[outer].claims.emplace_back(regions_[f].begin, input);
        frame.outer_frames.push_back(outer);
      }
    }
  }

  bool is_weight(ValueId value) const {
    return !graph_.base_of(value).producer && graph_.base_of(value).role != Role::kInput;
  }

  void forward() {
    std::unordered_map<uint32_t, Bytes> memory;
    std::unordered_map<uint32_t, size_t> last_read;
    for (size_t p = 0; p < nodes_.size(); ++p) {
      for (const ValueId value : graph_[nodes_[p]].inputs) {
        const uint32_t storage = graph_[value].storage;
        const auto maker = graph_.base_of(value).producer;
        if (maker && std::ranges::binary_search(nodes_, *maker)) {
          last_read[storage] = p;
        } else if (!memory.contains(storage)) {
          lasting_.push_back(memory[storage] = allocate(value));
          if (is_weight(value)) use_.weights += model_.storage_bytes(value);
        }
      }
    }
    size_t next_frame = 0;
    for (size_t p = 0; p < nodes_.size(); ++p) {
      const auto memory_of = [&](ValueId value) { return memory[graph_[value].storage]; };
      for (; next_frame < frames_.size() && regions_[next_frame].begin == p; ++next_frame) {
        Frame& frame = frames_[next_frame];
        for (const ValueId input : frame.kept_inputs) frame.inputs.push_back(memory_of(input));
      }
      const NodeData& node = graph_[nodes_[p]];
      const Footprint& footprint = model_.footprints_[index(nodes_[p])];
      for (const ValueId value : node.outputs) {
        if (!graph_[value].view_of) memory[graph_[value].storage] = allocate(value);
        if (leaves(value, last_read)) {
          lasting_.push_back(memory_of(value));
          ends_.push_back(value);
        }
      }
      note_peak(p, footprint.inner_bytes);
      if (innermost_[p] == kNone) steps_[p].saved.push_back(allocate_inner(p));
      for (const ValueId value : footprint.saved) {
        if (maker_of(value, innermost_[p]) == kNone) steps_[p].saved.push_back(memory_of(value));
      }
      for (const ValueIds* values : {&node.inputs, &node.outputs}) {
        for (const ValueId value : *values) {
          const auto last = last_read.find(graph_[value].storage);
          if (graph_.base_of(value).producer && (last == last_read.end() || last->second == p))
            memory.erase(graph_[value].storage);
        }
      }
    }
  }

  /// Whether the caller or a later stage gets the memory of `value`.
  bool leaves(ValueId value, const std::unordered_map<uint32_t, size_t>& last_read) const {
    const auto last = last_read.find(graph_[value].storage);
    return !is_weight(value) &&
           model_.is_used_after(value, last == last_read.end() ? *graph_[value].producer
                                                               : std::max(nodes_[last->second],
                                                                          *graph_[value].producer));
  }

  void recompute(int f, size_t position) {
    Frame& frame = frames_[f];
    if (std::exchange(frame.recomputed, true)) return;
    for (const int outer : frame.outer_frames) recompute(outer, position);
    std::unordered_map<uint32_t, Bytes> memory;
    for (const auto& [p, value] : frame.claims) {
      if (value == kNoValue) {
        steps_[p].saved.push_back(allocate_inner(p));
        continue;
      }
      Bytes& bytes = memory[graph_[value].storage];
      if (!bytes) bytes = allocate(value);
      steps_[p].saved.push_back(bytes);
    }
    note_peak(position);
  }

  /// Whether the gradient of the node's output serves as that of `input` too.
  bool passes_gradient(const NodeData& node, ValueId input) const {
    return node.outputs.size() == 1 &&
           bytes_of(graph_[input].type) == bytes_of(graph_[node.outputs[0]].type) &&
           (only_makes_views(graph_, node) || node.has(Fact::kPassesGradient));
  }

  void backward() {
    std::unordered_map<ValueId, Bytes> gradients;
    std::unordered_map<uint32_t, ValueId> latest;
    for (const ValueId value : ends_) latest[graph_[value].storage] = value;
    for (const auto& [storage, value] : latest) {
      if (graph_[value].type.requires_grad) gradients[value] = allocate_gradient(value);
    }
    size_t next_frame = frames_.size();
    for (size_t p = nodes_.size(); p-- > 0;) {
      step_back(p, gradients);
      steps_[p] = {};
      while (next_frame > 0 && regions_[next_frame - 1].begin == p) frames_[--next_frame] = {};
    }
  }

  void step_back(size_t p, std::unordered_map<ValueId, Bytes>& gradients) {
    const NodeData& node = graph_[nodes_[p]];
    std::vector<Bytes> incoming;
    for (const ValueId value : node.outputs) {
      if (auto entry = gradients.extract(value)) incoming.push_back(std::move(entry.mapped()));
    }
    if (incoming.empty()) return;
    for (const int frame : steps_[p].frames) recompute(frame, p);
    const std::span<const ValueId> inputs =
        node.kind == NodeData::Kind::kFunction ? node.arguments[0].values : node.inputs;
    std::vector<std::pair<ValueId, Bytes>> made;
    for (const ValueId input : inputs) {
      if (!graph_[input].type.requires_grad) continue;
      made.emplace_back(input,
                        passes_gradient(node, input) ? incoming[0] : allocate_gradient(input));
      if (!graph_[input].producer && is_weight(input) && !gradients.contains(input))
        use_.gradients += bytes_of(graph_[input].type);
    }
    note_peak(p, model_.footprints_[index(nodes_[p])].scratch_bytes);
    incoming.clear();
    steps_[p].saved.clear();
    for (auto& [input, bytes] : made) {
      Bytes& sum = gradients[input];
      // The engine adds in place only to a gradient that nothing else holds.
      if (sum && (sum.use_count() > 1 || !graph_[input].producer)) {
        note_peak(p, bytes->bytes);
        bytes = allocate(kGradient, input, bytes->bytes);
        sum.reset();
      }
      if (!sum) sum = std::move(bytes);
    }
  }

  const MemoryModel& model_;
  const GraphData& graph_;
  std::span<const NodeId> nodes_;
  std::span<const BlockCall> regions_;
  int64_t live_ = 0;
  MemoryUse use_;
  bool in_backward_ = false;
  /// `history_`, `known_peak_` and `alive_` are used only by `history`.
  std::optional<MemoryHistory> history_;
  int64_t known_peak_ = 0;
  std::unordered_set<const MemoryHistory::Holding*> alive_;
  /// For each node, the innermost frame around it, or kNone.
  std::vector<int> innermost_;
  std::vector<Frame> frames_;
  std::vector<Step> steps_;
  /// The sources and the results, which stay for the whole step.
  std::vector<Bytes> lasting_;
  /// The values that go to the caller or to a later stage. Backward starts from them.
  std::vector<ValueId> ends_;
};

MemoryUse MemoryModel::simulate(std::span<const NodeId> nodes,
                                std::span<const BlockCall> regions) const {
  return Simulation(*this, nodes, regions).run();
}

MemoryHistory MemoryModel::history(std::span<const NodeId> nodes,
                                   std::span<const BlockCall> regions) const {
  return Simulation(*this, nodes, regions).history(simulate(nodes, regions).peak);
}

}  // namespace blockgraph::detail
