#include "blockgraph/lazy/checkpoint/checkpoint_frame.h"

#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <map>

#include "blockgraph/lazy/checkpoint/saved_tensors.h"
#include "blockgraph/lazy/graph/arguments.h"
#include "blockgraph/lazy/graph/type_checks.h"
#include "blockgraph/lazy/run/plan.h"
#include "blockgraph/lazy/run/random_streams.h"
#include "blockgraph/lazy/tensor/dispatch_keys.h"
#include "blockgraph/lazy/tensor/fast_kernels.h"
#include "blockgraph/lazy/tensor/history.h"
#include "blockgraph/lazy/tensor/storage.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

[[noreturn]] void refuse_other_tensors(const Scope& region) {
  fail(
      "backward: {} made other tensors when it was recomputed than in forward. Turn its activation "
      "checkpointing off.",
      display_path(region));
}

/// Returns a tensor with `layout` over recomputed `memory`, and throws if that is too small.
at::Tensor lay_over(const at::Tensor& layout, const at::Storage& memory, const Scope& region) {
  if (!memory || memory.nbytes() <
                     at::detail::computeStorageNbytes(layout.sizes(), layout.strides(),
                                                      layout.itemsize(), layout.storage_offset()))
    refuse_other_tensors(region);
  return over_storage(layout, memory);
}

}  // namespace

// Each op owns the ops before it. If each destructor called the next, a long region would overflow
// the stack, so the outermost one frees them all in a loop.
TapedOp::~TapedOp() {
  thread_local std::vector<std::vector<Operand>>* pending = nullptr;
  if (pending != nullptr) {
    pending->push_back(std::move(operands));
    return;
  }
  std::vector<std::vector<Operand>> chain;
  pending = &chain;
  operands.clear();
  while (!chain.empty()) {
    const std::vector<Operand> next = std::move(chain.back());
    chain.pop_back();
  }
  pending = nullptr;
}

/// Runs again the ops that some contents need, and drops each tensor after its last use.
class CheckpointFrame::Recomputation {
 public:
  explicit Recomputation(const CheckpointFrame& frame)
      : frame_(frame), region_(display_path(*frame.scope_)) {}

  /// Adds the op that makes `contents`, and all ops of this region that it depends on.
  void want(const Contents& contents) {
    for (std::vector<const Contents*> pending{&contents}; !pending.empty();) {
      const auto& [op, position] = *pending.back();
      pending.pop_back();
      const auto [entry, is_new] = ops_.try_emplace(op->number, op.get());
      std::vector<Slot>& slots = entry->second.slots;
      slots.resize(op->operands.size() + op->results.size() + op->inner_tensors);
      ++slots[position].uses;
      for (size_t i = 0; is_new && i < op->operands.size(); ++i) {
        if (is_made_here(op->operands[i])) pending.push_back(&op->operands[i].made);
      }
    }
  }

  /// Has the enclosing regions recompute the inputs that this one claims from them.
  void fetch_inputs() const {
    for (const auto& [number, entry] : ops_) {
      for (const TapedOp::Operand& operand : entry.op->operands) {
        if (operand.claim && !is_made_here(operand)) operand.claim->take_memory();
      }
    }
  }

  void run() {
    // Autocast caches the casts of leaves, and would keep those of the rebuilt weights alive.
    const auto restore = c10::make_scope_exit([was = at::autocast::is_autocast_cache_enabled()] {
      at::autocast::set_autocast_cache_enabled(was);
    });
    at::autocast::set_autocast_cache_enabled(false);
    std::optional<ModesGuard> modes;
    const Modes* in_force = nullptr;
    for (auto& [number, entry] : ops_) {
      if (const Modes& wanted = entry.op->node->modes; in_force == nullptr || wanted != *in_force) {
        modes.emplace(wanted);
        in_force = &wanted;
      }
      const FastKernels kernels(entry.op->has_fast_kernels);
      run_op(*entry.op, entry.slots);
    }
  }

  const at::Storage& result(const Contents& contents) { return slot_of(contents).memory; }

 private:
  struct Slot {
    int uses = 0;
    at::Storage memory;
  };
  struct Entry {
    const TapedOp* op = nullptr;
    std::vector<Slot> slots;
  };

  bool is_made_here(const TapedOp::Operand& operand) const {
    return operand.made.op && operand.made.op->number >= frame_.begin_;
  }
  Slot& slot_of(const Contents& contents) {
    return ops_.at(contents.op->number).slots[contents.position];
  }

  /// Returns a tensor with the layout and the values that `operand` had in forward.
  at::Tensor rebuild(const TapedOp::Operand& operand) {
    if (operand.kept) return operand.kept->get(operand.layout, operand.written, region_);
    at::Storage memory;
    if (is_made_here(operand)) {
      Slot& slot = slot_of(operand.made);
      memory = --slot.uses == 0 ? std::move(slot.memory) : slot.memory;
    } else {
      memory = operand.claim->take_memory();
    }
    // The op writes to this memory, and its other holders need the values from before the write.
    if (operand.written && memory.use_count() > 1) memory = copy_of(memory);
    return lay_over(operand.layout, memory, *frame_.scope_);
  }

  std::vector<at::Tensor> call(const TapedOp& op, std::span<const at::Tensor> inputs) const {
    const NodeData& node = *op.node;
    Stack stack;
    for (const Argument& argument : node.arguments) {
      stack.push_back(argument_value(argument, [&, values = argument.values.begin()]() mutable {
        if (*values++ == kNoValue) return at::Tensor();
        return std::exchange(inputs, inputs.subspan(1)).front();
      }));
    }
    const auto run = [&] { node.op->callBoxed(stack); };
    node.random ? draw_from(op.draws.clone(), node, run) : run();

    std::vector<at::Tensor> outputs;
    for_each_tensor(stack, [&](const at::Tensor& output) { outputs.push_back(output); });
    outputs.resize(op.results.size());
    for (size_t i = 0; i < outputs.size(); ++i) {
      const at::Tensor& layout = op.results[i];
      if (!layout.defined()) continue;
      if (!outputs[i].defined() || outputs[i].sizes() != layout.sizes())
        refuse_other_tensors(*frame_.scope_);
      // A `Plan` gave the result its traced strides, so the recomputed one needs them too.
      if (outputs[i].strides() != layout.strides() &&
          !has_layout(outputs[i], TensorType::of(layout)))
        outputs[i] = with_strides(outputs[i], layout.strides());
    }
    return outputs;
  }

  void run_op(const TapedOp& op, std::vector<Slot>& slots) {
    std::vector<at::Tensor> inputs;
    for (const TapedOp::Operand& operand : op.operands) {
      inputs.push_back(operand.first < inputs.size()
                           ? inputs[operand.first]
                           : with_grad_like(rebuild(operand), operand.flags));
    }
    auto slot = slots.begin();
    const auto fill = [&](const at::Tensor& tensor) {
      if (slot->uses > 0) slot->memory = tensor.storage();
      ++slot;
    };
    std::ranges::for_each(inputs, fill);
    const AutogradMark mark;
    const std::vector<at::Tensor> outputs = call(op, inputs);
    std::ranges::for_each(outputs, fill);

    const std::vector<AutogradNode> made = mark.nodes_since(inputs, outputs);
    if (std::any_of(slot, slots.end(), [](const Slot& inner) { return inner.uses > 0; })) {
      std::vector<SavedTensor> inner = saved_tensors(made, inputs, outputs);
      std::erase_if(inner, [](const SavedTensor& saved) { return saved.operand.has_value(); });
      if (inner.size() != op.inner_tensors) refuse_other_tensors(*frame_.scope_);
      for (const SavedTensor& saved : inner) fill(saved.tensor);
    }
    // Backward never runs through the recomputed nodes, so they need not keep what they saved.
    for (const AutogradNode& node : made) node->release_variables();
  }

  const CheckpointFrame& frame_;
  std::string region_;
  /// The ops, by their numbers on the tape.
  std::map<size_t, Entry> ops_;
};

ClaimPtr CheckpointFrame::claim_input(Contents contents) {
  auto claim = std::make_shared<Claim>();
  claim->frame_ = shared_from_this();
  claim->contents_ = std::move(contents);
  claim->lasts_ = true;
  claims_.push_back(claim);
  return claim;
}

ClaimPtr CheckpointFrame::claim_saved(Contents contents, const at::Tensor& saved) {
  ClaimPtr claim = claim_input(std::move(contents));
  claim->layout_ = layout_of(saved);
  claim->original_ = saved.storage().getWeakStorageImpl();
  claim->lasts_ = false;
  return claim;
}

void CheckpointFrame::recompute() {
  if (const auto setting = settings_.find_change(/*of_this_thread=*/false)) {
    fail(
        "backward: {} cannot be recomputed as forward ran it, since the program has changed {}. "
        "Keep that setting until backward has run.",
        display_path(*scope_), *setting);
  }
  const UnseenOps unseen;  // Backward may be running inside a forward.
  Recomputation recomputation(*this);
  std::vector<ClaimPtr> wanting;
  for (const std::weak_ptr<Claim>& weak : claims_) {
    ClaimPtr claim = weak.lock();
    if (claim && !claim->memory_) claim->memory_ = claim->original_.lock();
    if (!claim || claim->memory_) continue;
    recomputation.want(claim->contents_);
    wanting.push_back(std::move(claim));
  }
  recomputation.fetch_inputs();
  runner_([&] { recomputation.run(); });
  for (const ClaimPtr& claim : wanting) claim->memory_ = recomputation.result(claim->contents_);
}

at::Storage Claim::take_memory() {
  const std::scoped_lock lock(frame_->mutex_);
  if (!memory_) memory_ = original_.lock();
  if (!memory_) frame_->recompute();
  return lasts_ ? memory_ : std::exchange(memory_, {});
}

at::Tensor Claim::take() { return lay_over(layout_, take_memory(), *frame_->scope_); }

void Claim::pin() {
  memory_ = original_.lock();
  lasts_ = true;
  contents_ = {};
}

}  // namespace blockgraph::detail
