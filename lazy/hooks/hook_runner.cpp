#include "blockgraph/lazy/hooks/hook_runner.h"

#include <ATen/ops/alias.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <bit>

#include "blockgraph/lazy/graph/effects.h"
#include "blockgraph/lazy/tensor/history.h"
#include "blockgraph/lazy/tensor/storage.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

thread_local const HookRunner* innermost_hook_runner = nullptr;

bool is_member_of(const HookTable& table, int block, const at::Tensor& tensor) {
  const auto word = std::bit_cast<uintptr_t>(tensor.unsafeGetTensorImpl());
  return std::ranges::any_of(table.members[block],
                             [&](auto words) { return std::ranges::count(words, word) > 0; });
}

}  // namespace

/// One call of a block that has hooks.
struct HookRunner::Call {
  int block = 0, number = 0, first_op = 0;
  /// Its identity in the live placer, and its position among the calls there.
  int serial = 0;
  size_t depth = 0;
  CallPtr parent;
  /// Whether the op before the call had grad.
  bool follows_grad = false;
  Modes modes = Modes::current();
  bool is_open = true, has_lost_inputs = false;
  /// The inputs as forward holds them, and as its ops get them.
  c10::SmallVector<const Entry*, 2> given;
  c10::SmallVector<at::Tensor, 2> inputs;
  /// The tensors that were at home in it when last seen.
  c10::SmallVector<Entry*, 4> made;
  /// The last of those, until an op reads it. It stands for the output if no op reads any.
  at::Tensor last;
  size_t outputs = 0;
};

HookRunner::HookRunner(const ModuleIndex& index, std::shared_ptr<const HookTable> table,
                       Placer& host, OwnersOf owners_of, Precisions& precisions)
    : index_(index),
      table_(std::move(table)),
      host_(host),
      owners_of_(std::move(owners_of)),
      precisions_(precisions),
      outer_(innermost_hook_runner),
      borders_(index, *table_, host) {
  innermost_hook_runner = this;
}

HookRunner::~HookRunner() { innermost_hook_runner = outer_; }

bool HookRunner::applies(const HookTable* table) {
  for (const HookRunner* each = innermost_hook_runner; each != nullptr; each = each->outer_) {
    if (each->table_.get() == table) return true;
  }
  return false;
}

LabelPtr HookRunner::running_region() {
  const HookRunner* runner = innermost_hook_runner;
  return runner != nullptr && runner->running_ ? runner->running_->region(runner->index_) : nullptr;
}

std::string HookRunner::name_of(const Call& call) const {
  return display_path(index_.labels[call.block]->path, index_.labels[call.block]->class_name);
}

HookRunner::Entry& HookRunner::entry_of(const at::Tensor& tensor) {
  const auto found = entries_.find(tensor.unsafeGetTensorImpl());
  if (found != entries_.end()) return found->second;
  return entries_.emplace(tensor.unsafeGetTensorImpl(), Entry{WeakTensor(tensor.getIntrusivePtr())})
      .first->second;
}

HookRunner::Entry& HookRunner::entry_of_read(const at::Tensor& tensor) {
  Entry& entry = entry_of(tensor);
  if (entry.op != kNone || entry.is_argument) return entry;
  const auto origin =
      origins_.find(tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl());
  if (origin == origins_.end() || !origin->second.second->maker) return entry;
  entry.op = origin->second.second->op;
  entry.maker = entry.home = origin->second.second->maker;
  entry.home->made.push_back(&entry);
  return entry;
}

void HookRunner::move_to(std::span<const LivePlacer::Call> calls) {
  calls_ = calls;
  const auto goes_on = [&](const Call& call) {
    return call.depth < calls.size() && calls[call.depth].serial == call.serial;
  };
  for (; !open_.empty() && !goes_on(*open_.back()); open_.pop_back()) {
    Call& call = *open_.back();
    call.is_open = false;
    if (call.parent) {
      call.parent->made.append(call.made);
      call.parent->last = call.last;
      call.parent->modes.grad |= call.modes.grad;
    }
    if (table_->hooks[call.block].after.empty()) {
      call.inputs.clear();
      call.last.reset();
    } else {
      waiting_.push_back(open_.back());
    }
  }
  for (size_t depth = open_.empty() ? 0 : open_.back()->depth + 1; depth < calls.size(); ++depth) {
    const int block = calls[depth].block;
    if (table_->hooks[block].empty()) continue;
    open_.push_back(std::make_shared<Call>(
        block, call_counts_[index_.outline.blocks[block].module]++, host_.op_count(),
        calls[depth].serial, depth, open_.empty() ? nullptr : open_.back(), had_grad_));
  }
  if (!open_.empty()) open_.back()->modes.grad |= c10::GradMode::is_enabled();
}

bool HookRunner::is_member(const at::Tensor& tensor, size_t depth) const {
  return std::ranges::any_of(calls_.subspan(depth), [&](const LivePlacer::Call& call) {
    return is_member_of(*table_, call.block, tensor);
  });
}

at::Tensor HookRunner::run_hooks(Call& call, bool is_before, at::Tensor value) {
  const BlockHooks& all = table_->hooks[call.block];
  const auto& hooks = is_before ? all.before : all.after;
  if (hooks.empty()) return value;
  // A hook has its caller's mode. A block may turn grad off for itself, as a custom Function does,
  // so the ops on both sides of the call count too.
  Modes modes = is_before ? Modes::current() : call.modes;
  const bool is_amid_grad = call.follows_grad && (is_before || c10::GradMode::is_enabled());
  modes.grad |= has_grad_ && !modes.inference && (value.requires_grad() || is_amid_grad);
  std::optional<ModesGuard> in_modes;
  if (modes != Modes::current()) in_modes.emplace(modes);
  running_ = {call.block, is_before, call.first_op};
  const auto stop = c10::make_scope_exit([&] { running_.reset(); });
  const HookFacts facts{call.number, is_before ? call.inputs.size() : call.outputs++, call.inputs,
                        call.has_lost_inputs};
  const char* kind = is_before ? "pre-hook" : "hook";
  for (const auto& hook : hooks) {
    at::Tensor result;
    try {
      result = (*hook)(facts, value);
    } catch (const c10::OutOfMemoryError&) {
      throw;
    } catch (const std::exception& error) {
      std::throw_with_nested(HookError(
          fmt::format("the forward {} of {} threw: {}", kind, name_of(call), message_of(error))));
    }
    if (!result.defined() || result.is_same(value)) continue;
    if (table_->mixes_precisions() && result.is_floating_point() && value.is_floating_point() &&
        result.dtype() != value.dtype())
      result = result.to(value.scalar_type());
    if (result.sizes() != value.sizes() || result.dtype() != value.dtype() ||
        result.device() != value.device()) {
      throw HookError(fmt::format(
          "the forward {} of {} returned {} for {}. Forward goes on to ask its own tensor for "
          "those, so a hook has to keep the sizes, the dtype and the device.",
          kind, name_of(call), TensorType::of(result).to_string(),
          TensorType::of(value).to_string()));
    }
    // Forward may take a view because its own tensor is contiguous.
    value = value.layout() == at::kStrided && value.is_contiguous() ? result.contiguous() : result;
  }
  return value;
}

at::Tensor HookRunner::leave(const at::Tensor& tensor, Entry& entry) {
  at::Tensor value = entry.replacement.defined() ? entry.replacement : tensor;
  while (entry.home && !entry.home->is_open) {
    Call& call = *entry.home;
    value = run_hooks(call, /*is_before=*/false, std::move(value));
    call.last.reset();
    entry.home = CallPtr(call.parent);
    if (value.is_same(tensor)) continue;
    if (!entry.replacement.defined()) replaced_.push_back(&entry);
    entry.replacement = value;
  }
  return value;
}

bool HookRunner::is_state(const at::Tensor& tensor, const Entry& entry) const {
  for (const Call* call = entry.maker.get(); call != nullptr && !call->is_open;
       call = call->parent.get()) {
    const auto again = std::ranges::find(calls_, call->block, &LivePlacer::Call::block);
    if (again != calls_.end() && is_member(tensor, again - calls_.begin())) return true;
  }
  return false;
}

at::Tensor HookRunner::read(const at::Tensor& tensor) {
  const std::vector<int>* owners = owners_of_(tensor);
  const auto holds = [&](const CallPtr& call) {
    return owners != nullptr && std::ranges::any_of(*owners, [&](int owner) {
             return index_.outline.contains(call->block, owner);
           });
  };
  if (owners != nullptr && std::ranges::all_of(open_, holds)) return tensor;
  Entry& entry = entry_of_read(tensor);
  entry.was_read = true;
  if (is_state(tensor, entry)) return tensor;
  at::Tensor value = leave(tensor, entry);
  const Call* home = entry.home.get();
  const bool may_be_state = entry.op == kNone && !entry.is_argument;
  for (const CallPtr& call : open_) {
    if (call->last.is_same(tensor)) call->last.reset();
    if ((home != nullptr && call->depth <= home->depth) || holds(call)) continue;
    const auto known = std::ranges::find(call->given, &entry);
    if (known != call->given.end()) {
      value = call->inputs[known - call->given.begin()];
    } else if (!may_be_state || !is_member(tensor, call->depth)) {
      value = run_hooks(*call, /*is_before=*/true, std::move(value));
      call->given.push_back(&entry);
      call->inputs.push_back(value);
    }
  }
  return value;
}

// A forward hook runs later than the end of its call, and must not see what was written since.
void HookRunner::before_write(const at::Tensor& written) {
  for (const CallPtr& call : waiting_) {
    if (const at::Tensor last = call->last; last.defined() && share_memory(last, written))
      leave(last, entry_of(last));
    for (at::Tensor& input : call->inputs) {
      if (!share_memory(input, written)) continue;
      // Most calls have one output, so a copy for later ones would usually be wasted.
      call->has_lost_inputs |= call->outputs > 0;
      if (call->outputs > 0) continue;
      const c10::AutoGradMode grad(call->modes.grad);
      input = input.clone();
    }
  }
}

// A Function takes the history of forward's own tensor, and may run its modules again in backward.
void HookRunner::require_seen_by_autograd(const at::Tensor& tensor, const at::Tensor& value) const {
  if (!has_grad_ || c10::GradMode::is_enabled()) return;
  const bool may_hide =
      borders_.lacks_debug_info() && (tensor.requires_grad() || value.requires_grad());
  if (!may_hide && !runs_in(borders_.last_stack(), "torch::autograd::Function", "apply")) return;
  fail(
      "a hook has replaced a tensor that a custom autograd Function may read, whose gradient would "
      "pass the hook by. Hook a block outside that Function, and give it `x.alias()` in place of "
      "`x`.");
}

void HookRunner::require_replacements_in_backward() const {
  const auto* nodes = torch::autograd::get_current_graph_task_nodes_in_graph();
  for (const Entry* entry : replaced_) {
    const at::Tensor tensor(entry->tensor.lock());
    if (!tensor.defined() || !entry->replacement.defined() || nodes == nullptr) continue;
    // The root is not among the nodes, and it or a node right behind it runs the first op.
    const AutogradNode own = history_of(tensor);
    const auto is_running = [](const auto& node) {
      return node == torch::autograd::get_current_node();
    };
    const bool is_in_graph = own && (nodes->contains(own.get()) || is_running(own) ||
                                     std::ranges::any_of(own->next_edges(), is_running,
                                                         &torch::autograd::Edge::function));
    const AutogradNode other = history_of(entry->replacement);
    if (is_in_graph && !nodes->contains(other.get())) {
      throw HookError(
          "a hook has replaced a tensor from which forward takes a gradient, and that would pass "
          "the hook by. Take the gradient of `y.alias()` in place of `y`.");
    }
  }
}

void HookRunner::note_result(const at::Tensor& result, const at::Tensor& replacement) {
  if (owners_of_(result) != nullptr) return;
  Entry& entry = entry_of(result);
  if (replacement.defined() && !entry.replacement.defined()) replaced_.push_back(&entry);
  entry.replacement = replacement;
  entry.op = borders_.last_op();
  entry.was_read = false;
  entry.maker = entry.home = open_.empty() ? nullptr : open_.back();
  if (!entry.home) return;
  entry.home->made.push_back(&entry);
  entry.home->last = result;
}

void HookRunner::run_op(const c10::OperatorHandle& op, Stack& stack,
                        c10::function_ref<void()> run) {
  if (!table_->mixes_precisions() || std::exchange(is_in_op_, true)) return run();
  const auto leave = c10::make_scope_exit([&] { is_in_op_ = false; });
  precisions_.around(op, stack,
                     running_ ? table_->precisions[running_->block] : borders_.precision(), run);
}

void HookRunner::around(const c10::OperatorHandle& op, Stack& stack,
                        c10::function_ref<void()> run) {
  if (is_busy_) return running_ ? run_op(op, stack, run) : run();
  if (const int task = torch::autograd::get_current_graph_task_id(); task != graph_task_) {
    if (std::exchange(checked_task_, task) != task) require_replacements_in_backward();
    return run();
  }
  is_busy_ = true;
  const auto rest = c10::make_scope_exit([&] { is_busy_ = false; });
  ObservedOp& observed = borders_.observe(op);
  for_each_tensor(stack, [&](const at::Tensor& tensor) {
    if (const std::vector<int>* owners = owners_of_(tensor)) {
      observed.owners.emplace_back(*owners);
    } else if (const Entry& entry = entry_of(tensor); entry.op != kNone) {
      observed.feeds.push_back(entry.op);
    } else {
      observed.reads_foreign |= !entry.is_argument && tensor.requires_grad() && tensor.is_leaf();
    }
  });
  move_to(borders_.place());

  // These are forward's tensors, each with what the op gets for it.
  c10::SmallVector<std::pair<at::Tensor, at::Tensor>, 4> given;
  for (c10::IValue& argument : stack) {
    replace_tensors(argument, [&](const at::Tensor& tensor) {
      at::Tensor value = read(tensor);
      if (!value.is_same(tensor)) require_seen_by_autograd(tensor, value);
      return given.emplace_back(tensor, std::move(value)).second;
    });
  }
  Effects effects;
  if (op.schema().is_mutable()) note_effects(op, stack, effects);
  for (const at::Tensor& written : effects.written) before_write(written);
  run_op(op, stack, run);

  const Call* home = open_.empty() ? nullptr : open_.back().get();
  for (c10::IValue& result : stack) {
    replace_tensors(result, [&](at::Tensor tensor) {
      const auto source = std::ranges::find_if(
          given, [&](const auto& each) { return each.second.is_same(tensor); });
      if (source == given.end() || owners_of_(source->first) != nullptr) {
        note_result(tensor);
        const at::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
        const auto is_viewed = [&](const auto& each) { return share_memory(each.second, tensor); };
        if (home != nullptr && storage && std::ranges::none_of(given, is_viewed))
          origins_.try_emplace(storage.unsafeGetStorageImpl(), storage.getWeakStorageImpl(),
                               &entry_of(tensor));
      } else if (!op.schema().is_mutable()) {
        // Forward may go on to use both, so an argument that comes back needs an identity of its
        // own.
        if (entry_of(source->first).home.get() != home || !source->first.is_same(tensor))
          tensor = at::alias(tensor);
        note_result(tensor);
      } else if (source->first.sizes() != tensor.sizes()) {
        fail("{} changes the sizes of a tensor that a hook has replaced. Use its form without `_`.",
             op.operator_name().name);
      } else {
        note_result(source->first, source->first.is_same(tensor) ? at::Tensor() : tensor);
        tensor = source->first;
      }
      return tensor;
    });
  }
  had_grad_ = c10::GradMode::is_enabled();
  given.clear();
  release();
}

void HookRunner::release() {
  // With grad, most tensors stay alive and the lists grow, so long ones are looked through rarely.
  if (8 * ++ops_since_release_ < waiting_.size() + replaced_.size()) return;
  ops_since_release_ = 0;
  std::erase_if(replaced_, [](Entry* entry) {
    if (entry->tensor.expired()) entry->replacement.reset();
    return !entry->replacement.defined();
  });
  std::erase_if(waiting_, [](const CallPtr& call) {
    const auto is_inside = [&](const Entry& entry) {
      const Call* home = entry.tensor.expired() ? nullptr : entry.home.get();
      while (home != nullptr && home != call.get()) home = home->parent.get();
      return home != nullptr;
    };
    while (!call->made.empty() && !is_inside(*call->made.back())) call->made.pop_back();
    if (call->made.empty()) call->inputs.clear();
    return call->made.empty();
  });
}

void HookRunner::finish(c10::function_ref<bool(c10::function_ref<void(at::Tensor&)>)> results) {
  is_busy_ = true;
  move_to({});
  borders_.confirm();
  const bool sees_all = !results || results([&](at::Tensor& result) { result = read(result); });
  // An output that only C++ code has can be looked at, but not replaced.
  const auto look = [&](const Call& call, const at::Tensor& tensor) {
    if (!tensor.defined() || leave(tensor, entry_of(tensor)).is_same(tensor)) return;
    throw HookError(
        fmt::format("the forward hook of {} replaces an output that no op reads, which would have "
                    "no effect. Return that tensor from the function, with blockgraph::Flatten "
                    "specialised for a struct that holds it.",
                    name_of(call)));
  };
  for (const CallPtr& call : waiting_) {
    for (const Entry* entry : call->made) {
      if (!sees_all && !entry->was_read) look(*call, at::Tensor(entry->tensor.lock()));
    }
    if (call->outputs == 0 && !is_member_of(*table_, call->block, call->last))
      look(*call, at::Tensor(call->last));
  }
}

}  // namespace blockgraph::detail
