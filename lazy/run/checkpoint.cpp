#include "blockgraph/lazy/run/checkpoint_frame.h"
#include "blockgraph/lazy/run/random_streams.h"
#include "blockgraph/lazy/run/saved_tensors.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

using ClaimPtr = CheckpointFrame::ClaimPtr;

/// Takes the place of a saved tensor in one of autograd's nodes.
class Recomputed : public torch::autograd::SavedVariableHooks {
 public:
  /// The claim keeps `node` alive.
  Recomputed(ClaimPtr claim, const NodeData& node) : claim_(std::move(claim)), node_(node) {}

  void call_pack_hook(const at::Tensor& tensor) override { version_ = VersionCheck(tensor); }

  at::Tensor call_unpack_hook() override {
    // With hooks, autograd leaves this check to them.
    if (version_.is_stale()) {
      fail(
          "backward: a tensor that {} in {} needs for its gradient has been modified by an inplace "
          "operation. Use the op that returns a new tensor.",
          node_.name(), where(node_.site));
    }
    return claim_->take();
  }

 private:
  ClaimPtr claim_;
  const NodeData& node_;
  VersionCheck version_;
};

/// The frames of one forward.
class CheckpointRun {
 public:
  CheckpointRun(std::shared_ptr<const Checkpointing::Layout> layout,
                Checkpointing::Recompute recompute)
      : recompute_(std::move(recompute)), layout_(std::move(layout)), graph_(*layout_->graph) {}

  void operator()(NodeId id, std::span<const at::Tensor> inputs, RunNode run) {
    const std::vector<BlockCall>& regions = layout_->regions;
    while (next_region_ < regions.size() && regions[next_region_].begin == position_)
      open_.push_back(
          std::make_shared<CheckpointFrame>(layout_, regions[next_region_++], draws_, recompute_));
    if (open_.empty()) {
      run();
    } else {
      keep_inputs(id, inputs);
      run_and_drop(id, inputs, run);
    }
    ++position_;
    for (; !open_.empty() && open_.back()->region().end == position_; open_.pop_back())
      open_.back()->close();
  }

 private:
  /// A claim on the frame that made the memory of `value`, if one of the first `depth` did and no
  /// node from `from` on writes to it. By default that is from the frame's end.
  ClaimPtr claim(ValueId value, const at::Tensor& tensor, size_t depth,
                 std::optional<NodeId> from = std::nullopt) const {
    const auto maker = graph_.base_of(value).producer;
    if (!maker || !tensor.has_storage()) return nullptr;
    const std::vector<NodeId>& writers = graph_.writers[graph_[value].storage];
    while (depth-- > 0) {
      CheckpointFrame& frame = *open_[depth];
      if (!frame.has(*maker)) continue;
      if (writers.empty() || (from ? writers.back() < *from : frame.has(writers.back())))
        return frame.claim_value(value, tensor);
    }
    return nullptr;
  }

  void keep_inputs(NodeId id, std::span<const at::Tensor> inputs) const {
    for (size_t depth = 0; depth < open_.size(); ++depth) {
      for (size_t i = 0; i < inputs.size(); ++i) {
        const ValueId value = graph_[id].inputs[i];
        if (open_[depth]->needs_input(value))
          open_[depth]->keep_input(id, value, inputs[i], claim(value, inputs[i], depth, id));
      }
    }
  }

  void run_and_drop(NodeId id, std::span<const at::Tensor> inputs, RunNode run) {
    const NodeData& node = graph_[id];
    const AutogradMark mark;
    std::span<const at::Tensor> outputs;
    const auto call = [&] { outputs = run(); };
    if (node.random) {
      (*draws_)[id] = record_draws(graph_, node, call);
    } else {
      call();
    }
    size_t ordinal = 0;
    const std::vector<AutogradNode> made = mark.nodes_since(inputs, outputs);
    for (const auto& [variable, tensor, operand] : saved_tensors(made, inputs, outputs)) {
      ClaimPtr later = operand ? claim(node.operand(*operand), tensor, open_.size())
                               : open_.back()->claim_inner(id, ordinal++, tensor);
      if (later) variable->register_hooks(std::make_unique<Recomputed>(std::move(later), node));
    }
  }

  Checkpointing::Recompute recompute_;
  std::shared_ptr<const Checkpointing::Layout> layout_;
  const GraphData& graph_;
  std::shared_ptr<DrawStarts> draws_ = std::make_shared<DrawStarts>();
  /// The outermost first.
  std::vector<std::shared_ptr<CheckpointFrame>> open_;
  size_t position_ = 0;
  size_t next_region_ = 0;
};

}  // namespace

Checkpointing::Checkpointing(std::shared_ptr<const GraphData> graph, std::vector<NodeId> nodes) {
  if (!graph->modes.grad) return;
  std::vector<BlockCall> regions = checkpoint_regions(*graph, nodes);
  if (regions.empty()) return;
  layout_ = std::make_shared<Layout>(std::move(graph), std::move(nodes), std::move(regions));
}

Around Checkpointing::start(Recompute recompute) const {
  return layout_ ? Around(CheckpointRun(layout_, std::move(recompute))) : Around();
}

}  // namespace blockgraph::detail
