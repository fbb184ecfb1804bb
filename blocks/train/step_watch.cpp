#include "blockgraph/blocks/train/step_watch.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/graph_task.h>

#include <ranges>

#include "blockgraph/lazy/distributed/synced_norm.h"
#include "blockgraph/lazy/pipeline/sample_flow.h"
#include "blockgraph/lazy/tensor/dispatch_keys.h"
#include "blockgraph/lazy/tensor/storage.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {

StepWatch::StepWatch(const SyncedNorms& norms, std::optional<at::Device> device, bool is_split,
                     bool is_scaled)
    : norms_(norms), device_(device), graph_task_(torch::autograd::get_current_graph_task_id()) {
  wants_sites = is_split;
  if (is_split || is_scaled) first_history_ = at::sequence_number::peek();
  known_.reserve(64);
}

void StepWatch::begin(MicroBatch& batch, bool counts_targets) {
  batch_ = &batch;
  counts_targets_ = counts_targets;
  for (const at::Tensor& input : batch.inputs) know(input);
  if (wants_sites) log_.emplace(batch.inputs);
}

std::optional<GraphData> StepWatch::end(std::span<const at::Tensor> outputs) {
  ++forwards_;
  if (!log_) return std::nullopt;
  GraphData graph = std::move(*log_).finish(outputs);
  log_.reset();
  return graph;
}

std::function<void()> StepWatch::placer_of(GraphData& graph) {
  return [&graph, numbers = std::exchange(numbers_, {}), sites = std::move(sites)] {
    const std::vector<Site> all = sites();
    for (size_t n = 0; n < numbers.size(); ++n) {
      // A custom op or an implied one has no number, and takes the block of the op before it.
      if (numbers[n] != kNone) {
        graph.nodes[n].site = all[numbers[n]];
      } else if (n > 0) {
        graph.nodes[n].site = {.scope = graph.nodes[n - 1].site.scope};
      }
    }
  };
}

Gradients StepWatch::bring_operands(const c10::OperatorHandle& op, Stack& stack) const {
  Gradients copies;
  bool is_on_device = false;
  for_each_tensor(stack, [&](const at::Tensor& tensor) { is_on_device |= !tensor.is_cpu(); });
  for (size_t i = 0; i < stack.size(); ++i) {
    if (stack[i].isDevice() && !stack[i].toDevice().is_cpu()) stack[i] = *device_;
    const c10::AliasInfo* alias = op.schema().arguments()[i].alias_info();
    // Indices and lengths may stay on the CPU, and copy_ works between devices.
    if (!is_on_device || (facts_of(op).has(Fact::kSizedByIndices) && i > 0) ||
        (alias != nullptr && (!alias->isWrite() || facts_of(op).has(Fact::kOverwrites))))
      continue;
    replace_tensors(stack[i], [&](const at::Tensor& tensor) {
      if (!tensor.is_cpu() || (tensor.dim() == 0 && alias == nullptr)) return tensor;
      const at::Tensor brought = tensor.to(*device_);
      if (alias != nullptr) copies.emplace_back(tensor, brought);
      return brought;
    });
  }
  return copies;
}

void StepWatch::find_outside(Stack& stack) {
  bool has_history = false;
  for_each_tensor(stack, [&](const at::Tensor& tensor) {
    if (!tensor.requires_grad() || known_.count(tensor.unsafeGetTensorImpl()) > 0) return;
    const AutogradNode history = history_of(tensor);
    if (!history) {
      know(tensor);
      outside_.push_back({tensor, tensor});
    } else if (history->sequence_nr() < first_history_ &&
               history->thread_id() == at::RecordFunction::currentThreadId()) {
      // The backward of an earlier computation can run only once, and so on the step's whole and
      // unscaled gradient.
      has_history = true;
      const auto [entry, is_new] = with_history_.try_emplace(tensor.unsafeGetTensorImpl());
      if (!is_new) return;
      entry->second = outside_.emplace_back(tensor, tensor.variable_data().set_requires_grad(true));
      know(entry->second.leaf);
    }
  });
  for (size_t i = 0; has_history && i < stack.size(); ++i) {
    replace_tensors(stack[i], [&](const at::Tensor& tensor) {
      const auto found = with_history_.find(tensor.unsafeGetTensorImpl());
      return found != with_history_.end() ? found->second.leaf : tensor;
    });
  }
}

void StepWatch::before_write(const at::Tensor& tensor) {
  if (!tensor.has_storage() || known_.count(storage_of(tensor)) > 0) return;
  for (size_t i = 0; i < batch_->inputs.size(); ++i) {
    if (!same_storage(tensor, batch_->inputs[i])) continue;
    batch_->written[i] = batch_->inputs[i];
    return;
  }
  // What from_blob has borrowed may be gone by the end of the step.
  if (tensor.storage().allocator() == nullptr || is_lazy(tensor) || OnDemand::of(tensor) != nullptr)
    return;
  const at::Tensor base = tensor.is_view() ? at::Tensor(tensor._base()) : tensor;
  const auto [position, is_new] = written_at_.try_emplace(
      {storage_of(base), base.storage_offset(), base.numel()}, written_.size());
  if (is_new) written_.push_back({Backup(base), forwards_, storage_of(base)});
  written_[position->second].forward = forwards_;
  written_addresses_.insert({storage_of(base), base.unsafeGetTensorImpl()});
}

bool StepWatch::has_written(const at::Tensor& tensor) const {
  return written_addresses_.contains(storage_of(tensor)) ||
         written_addresses_.contains(tensor.unsafeGetTensorImpl());
}

void StepWatch::roll_back(const std::unordered_set<const at::StorageImpl*>& statistics) const {
  for (const auto& [backup, forward, storage] : written_ | std::views::reverse) {
    if (forward > 0 || forwards_ < 2 || statistics.contains(storage)) backup.restore();
  }
}

void StepWatch::on_op(const c10::OperatorHandle& op, Stack& stack, int number, Run run) {
  // The ops of a backward that the function itself runs are none of its forward.
  if (torch::autograd::get_current_graph_task_id() != graph_task_) {
    if (const auto running = torch::autograd::get_current_node(); running && log_)
      log_->note_backward(*running);
    return run(op);
  }
  const bool is_custom = !is_aten(op);
  Effects effects;
  Gradients brought;
  std::optional<NodeData> node;
  c10::SmallVector<const void*, 8> given;
  {
    const UnseenOps unseen;
    find_outside(stack);
    note_effects(op, stack, effects);
    if (is_set_data(op)) effects.written = {stack[0].toTensor()};
    if (facts_of(op).has(Fact::kSetsAutogradFlag)) effects.written.clear();
    for (const at::Tensor& tensor : effects.written) before_write(tensor);
    if (log_ && custom_ops_ == 0) {
      std::vector<at::Tensor> inputs;
      node = log_->begin(op, stack, effects, inputs);
      if (at::Tensor count = counts_targets_ ? count_targets(*node, inputs) : at::Tensor();
          count.defined())
        batch_->targets[log_->next_node()] = std::move(count);
    }
    for_each_tensor(stack, [&](const at::Tensor& tensor) {
      given.append({tensor.unsafeGetTensorImpl(), storage_of(tensor)});
    });
    if (device_ && !device_->is_cpu() && !is_set_data(op)) brought = bring_operands(op, stack);
  }

  if (const std::optional<int64_t> id = norms_.id_of(op, stack)) {
    stack.emplace_back(*id);
    run(synced_batch_norm());
  } else {
    custom_ops_ += is_custom ? 1 : 0;
    const auto leave = c10::make_scope_exit([&] { custom_ops_ -= is_custom ? 1 : 0; });
    run(op);
  }

  const UnseenOps unseen;
  for (const auto& [original, copy] : brought) {
    original.copy_(copy);
    for (c10::IValue& result : stack) {
      if (result.isTensor() && result.toTensor().is_same(copy)) result = original;
    }
  }
  for_each_tensor(stack, [&](const at::Tensor& result) {
    for (const void* address : {static_cast<const void*>(result.unsafeGetTensorImpl()),
                                static_cast<const void*>(storage_of(result))}) {
      if (std::ranges::count(given, address) == 0) known_.insert(address);
    }
  });
  if (!node) return;
  numbers_.resize(index(log_->end(std::move(*node), stack)), kNone);
  numbers_.push_back(number);
}

}  // namespace blockgraph::detail
