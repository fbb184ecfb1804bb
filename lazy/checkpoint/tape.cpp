#include "blockgraph/lazy/checkpoint/tape.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>

#include "blockgraph/lazy/checkpoint/saved_tensors.h"
#include "blockgraph/lazy/run/random_streams.h"
#include "blockgraph/lazy/tensor/fast_kernels.h"
#include "blockgraph/lazy/tensor/history.h"
#include "blockgraph/lazy/tensor/lazy_tensor.h"
#include "blockgraph/lazy/tensor/pointer_watch.h"
#include "blockgraph/lazy/tensor/storage.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

/// Up to this size, an input that may change unnoticed is copied. A larger one gets a checksum.
constexpr size_t kMaxCopiedBytes = size_t{64} << 10;

/// Takes the place of a saved tensor in one of autograd's nodes.
class Recomputed : public torch::autograd::SavedVariableHooks {
 public:
  Recomputed(ClaimPtr claim, std::shared_ptr<const NodeData> node)
      : claim_(std::move(claim)), node_(std::move(node)) {}

  void call_pack_hook(const at::Tensor& tensor) override { version_ = VersionCheck(tensor); }

  at::Tensor call_unpack_hook() override {
    // Autograd does not check the version of a saved tensor that has hooks.
    if (version_.is_stale()) {
      fail(
          "backward: a tensor that {} in {} needs for its gradient has been modified by an inplace "
          "operation. Use the op that returns a new tensor.",
          node_->name(), where(node_->site));
    }
    return claim_->take();
  }

 private:
  ClaimPtr claim_;
  std::shared_ptr<const NodeData> node_;
  VersionCheck version_;
};

/// Whether the tensor can be rebuilt from its bytes and its layout alone.
bool is_plain(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kSpecial(
      {c10::DispatchKey::Quantized, c10::DispatchKey::ZeroTensor, c10::DispatchKey::Python});
  const at::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  if (typeid(impl) != typeid(at::TensorImpl) || !impl.has_storage() || impl.is_meta() ||
      impl.key_set().has_any(kSpecial) || is_lazy(tensor))
    return false;
  const auto* meta = torch::autograd::impl::get_autograd_meta(tensor);
  return meta == nullptr || !meta->fw_grad_ || meta->fw_grad_->empty();
}

bool is_written(const NodeData& node, size_t input) {
  return std::ranges::count(node.writes, node.inputs[input]) > 0;
}

template <class T>
void for_each_alive(const std::vector<std::weak_ptr<T>>& items, void (T::*action)()) {
  for (const std::weak_ptr<T>& weak : items) {
    if (const std::shared_ptr<T> item = weak.lock()) (*item.*action)();
  }
}

}  // namespace

Tape::Tape(Pointers pointers, CheckpointFrame::Recompute recompute)
    : pointers_(pointers), recompute_(std::move(recompute)) {}

Tape::~Tape() {
  // NOLINTNEXTLINE(bugprone-nondeterministic-pointer-iteration-order): each is handled by itself.
  for (auto& [address, memory] : memories_) {
    const at::Storage storage(memory.watched ? memory.storage.lock() : nullptr);
    if (!storage) continue;
    notice_pointers(memory, storage);
    if (!memory.watched) continue;
    stop_watching(storage);
    for_each_alive(memory.keepers, &KeptInput::trust);
  }
}

void Tape::enter(std::span<const ScopePtr> regions) {
  size_t same = 0;
  while (same < std::min(frames_.size(), regions.size()) &&
         frames_[same].first == regions[same].get())
    ++same;
  if (same < frames_.size()) {
    drop_saved_of_functions();
    frames_.resize(same);
  }
  if (frames_.empty()) {
    for (Memory* memory : std::exchange(recomputable_, {})) memory->contents = {};
  }
  for (const ScopePtr& region : regions.subspan(same))
    frames_.emplace_back(region.get(), std::make_shared<CheckpointFrame>(region, ops_, recompute_));
}

void Tape::run(const std::shared_ptr<const NodeData>& node, std::span<const at::Tensor> inputs,
               const at::Generator& generator, Origins origins, RunNode run) {
  release_unheld();
  if (node->modes.grad) drop_saved_of_functions();
  // The op's own kernel takes pointers to its inputs, so the watch on those pauses while it runs.
  c10::SmallVector<at::Storage, 4> paused;
  for (const at::Tensor& input : inputs) {
    Memory* memory = find(input);
    if (memory == nullptr) continue;
    notice_pointers(*memory, input.storage());
    if (memory->watched) paused.push_back(input.storage());
  }
  for (const at::Storage& storage : paused) stop_watching(storage);

  std::shared_ptr<TapedOp> op;
  if (!frames_.empty() && can_repeat(*node, inputs)) {
    op = std::make_shared<TapedOp>();
    op->node = node;
    op->number = ops_;
    op->has_fast_kernels = FastKernels::are_on();
    op->operands.resize(inputs.size());
  }
  ++ops_;
  const auto describe_operands = [&] {
    for (size_t i = 0; op && i < inputs.size(); ++i) {
      const auto same = [&](const at::Tensor& other) { return other.is_same(inputs[i]); };
      op->operands[i].first = std::ranges::find_if(inputs, same) - inputs.begin();
      if (op->operands[i].first == i) describe_operand(*op, i, inputs[i], origins);
    }
  };
  if (!node->writes.empty()) describe_operands();
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!is_written(*node, i) || !inputs[i].has_storage()) continue;
    Memory& memory = memory_of(inputs[i].storage());
    pin_claims(memory);
    for_each_alive(std::exchange(memory.keepers, {}), &KeptInput::detach);
    memory.state = !memory.fresh;
    // If the op writes to two views of one storage, each would be rebuilt over a copy of its own
    // and neither would get both writes. Such memory is therefore not recomputed.
    const bool again =
        op && memory.contents.op == op && memory.contents.position != op->operands[i].first;
    memory.contents =
        op && memory.contents.op && !again ? Contents{op, op->operands[i].first} : Contents();
  }

  const AutogradMark mark;
  std::span<const at::Tensor> outputs;
  const auto call = [&] { outputs = run(); };
  if (op && node->random) {
    op->draws = record_draws(generator, *node, call);
  } else {
    call();
  }
  std::vector<SavedTensor> saved;
  if (!frames_.empty()) saved = saved_tensors(mark.nodes_since(inputs, outputs), inputs, outputs);

  if (node->writes.empty()) {
    // A view, or a read of a value, leaves nothing to recompute.
    const auto is_view = [&](const at::Tensor& output) {
      return std::ranges::any_of(inputs, [&](auto& input) { return same_storage(input, output); });
    };
    if (std::ranges::all_of(outputs, is_view)) op.reset();
    describe_operands();
  }
  for (const at::Tensor& input : inputs) {
    if (input.has_storage()) memory_of(input.storage());
  }
  note_results(op, outputs);
  for (const at::Storage& storage : paused) {
    if (!is_watched(storage)) watch_pointers(storage);
  }
  drop_saved(node, op, saved);
  if (pointers_ == Pointers::kWatched && op && !node->modes.grad) {
    for (const at::Tensor& output : outputs)
      without_history_.emplace_back(output.getIntrusivePtr(), node);
  }
}

Tape::Memory& Tape::memory_of(const at::Storage& storage) {
  return memories_.try_emplace(storage.unsafeGetStorageImpl(), storage.getWeakStorageImpl())
      .first->second;
}

Tape::Memory* Tape::find(const at::Tensor& tensor) {
  const auto found = memories_.find(storage_of(tensor));
  return found == memories_.end() ? nullptr : &found->second;
}

void Tape::notice_pointers(Memory& memory, const at::Storage& storage) {
  if (!memory.watched || is_watched(storage)) return;
  memory.watched = false;
  memory.contents = {};
  pin_claims(memory);
}

void Tape::pin_claims(Memory& memory) {
  for_each_alive(std::exchange(memory.claims, {}), &Claim::pin);
}

void Tape::release_unheld() {
  // Most tensors are dropped soon after they are made, so the newest are checked at every op. Of
  // the older ones only one is, which keeps the cost of an op constant.
  constexpr size_t kYoung = 32;
  const size_t old = held_.size() - std::min(held_.size(), kYoung);
  const auto release = [&](size_t i) {
    if (held_[i].use_count() > 1) return;
    notice_pointers(memory_of(held_[i]), held_[i]);
    held_.erase(held_.begin() + static_cast<ptrdiff_t>(i));
  };
  for (size_t i = held_.size(); i-- > old;) release(i);
  if (old > 0) release(ops_ % old);
}

bool Tape::can_repeat(const NodeData& node, std::span<const at::Tensor> inputs) const {
  if (node.kind != NodeData::Kind::kOp || node.has(Fact::kCommunicates) ||
      !std::ranges::all_of(inputs, is_plain))
    return false;
  const auto is_opaque = [](const Argument& argument) {
    return argument.constant.isStorage() || argument.constant.isObject();
  };
  // cuDNN's recurrent layers draw their dropout from a state of their own.
  const bool hides_draws =
      node.random && !inputs.empty() && !inputs[0].is_cpu() && node.has(Fact::kRecurrentLayer);
  return !hides_draws && std::ranges::none_of(node.arguments, is_opaque) &&
         (pointers_ == Pointers::kNone || !frames_.front().second->settings().find_change());
}

void Tape::describe_operand(TapedOp& op, size_t position, const at::Tensor& tensor,
                            Origins origins) {
  TapedOp::Operand& operand = op.operands[position];
  operand.layout = layout_of(tensor);
  operand.flags = GradFlags::of(tensor);
  operand.written = is_written(*op.node, position);
  Memory& memory = memory_of(tensor.storage());
  operand.made = memory.contents;
  if (!operand.made.op) {
    operand.kept = keep(memory, tensor, origins(position));
  } else if (operand.made.op->number < frames_.back().second->begin()) {
    operand.claim = innermost_frame_with(*operand.made.op).claim_input(operand.made);
  }
}

std::shared_ptr<KeptInput> Tape::keep(Memory& memory, const at::Tensor& tensor,
                                      const Origin& origin) {
  std::shared_ptr<KeptInput> kept = memory.keepers.empty() ? nullptr : memory.keepers.back().lock();
  if (kept && (origin.steady || memory.watched) && kept->covers(tensor)) return kept;
  const bool small = tensor.storage().nbytes() <= kMaxCopiedBytes && !origin.argument;
  const bool borrowed = tensor.storage().allocator() == nullptr;
  // An inference tensor has no version, and what from_blob borrowed may be gone by backward.
  const bool copied =
      memory.state || tensor.is_inference() || (!origin.steady && (small || borrowed));
  using Way = KeptInput::Way;
  const Way way = copied ? Way::kCopy : origin.steady ? Way::kReference : Way::kChecksum;
  kept = std::make_shared<KeptInput>(tensor, way, origin.name);
  memory.keepers.push_back(kept);
  return kept;
}

void Tape::note_results(const std::shared_ptr<TapedOp>& op, std::span<const at::Tensor> outputs) {
  if (op) op->results.resize(outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!is_plain(outputs[i]) || find(outputs[i]) != nullptr) continue;
    Memory& memory = memory_of(outputs[i].storage());
    memory.fresh = true;
    memory.watched = pointers_ == Pointers::kWatched && watch_pointers(outputs[i].storage());
    if (!op || (pointers_ == Pointers::kWatched && !memory.watched)) continue;
    op->results[i] = layout_of(outputs[i]);
    memory.contents = {op, op->operands.size() + i};
    recomputable_.push_back(&memory);
  }
}

CheckpointFrame& Tape::innermost_frame_with(const TapedOp& op) const {
  auto frame = frames_.rbegin();
  while (frame->second->begin() > op.number) ++frame;
  return *frame->second;
}

void Tape::drop_saved(const std::shared_ptr<const NodeData>& node,
                      const std::shared_ptr<TapedOp>& op, std::span<const SavedTensor> saved) {
  for (const auto& [variable, tensor, operand] : saved) {
    ClaimPtr claim;
    if (op && !operand) {
      const size_t position = op->operands.size() + op->results.size() + op->inner_tensors++;
      claim = frames_.back().second->claim_saved({op, position}, tensor);
    } else if (Memory* memory = find(tensor)) {
      notice_pointers(*memory, tensor.storage());
      if (!memory->contents.op) continue;
      claim = innermost_frame_with(*memory->contents.op).claim_saved(memory->contents, tensor);
      if (memory->watched && memory->claims.empty()) held_.push_back(tensor.storage());
      memory->claims.push_back(claim);
    }
    if (claim) variable->register_hooks(std::make_unique<Recomputed>(std::move(claim), node));
  }
}

// The dispatcher sees a custom Function only as some ops without grad, whose results get a history
// afterwards. So its saved tensors are looked for at the next op with grad, or at the region's end.
void Tape::drop_saved_of_functions() {
  std::vector<AutogradNode> seen;
  for (const auto& [weak, node] : std::exchange(without_history_, {})) {
    const at::Tensor result(weak.lock());
    const AutogradNode function = result.defined() ? history_of(result) : nullptr;
    if (!function || !is_custom_function(*function) || std::ranges::count(seen, function) > 0)
      continue;
    seen.push_back(function);
    drop_saved(node, nullptr, saved_tensors({&function, 1}, {}, {}));
  }
}

}  // namespace blockgraph::detail
