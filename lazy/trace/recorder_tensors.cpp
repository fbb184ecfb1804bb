// The half of the recorder that finds a tensor's stand-in, and what was done to it without an op.

#include <torch/csrc/autograd/function.h>

#include <algorithm>

#include "blockgraph/lazy/graph/arguments.h"
#include "blockgraph/lazy/graph/type_checks.h"
#include "blockgraph/lazy/tensor/history.h"
#include "blockgraph/lazy/tensor/lazy_storage.h"
#include "blockgraph/lazy/tensor/storage.h"
#include "blockgraph/lazy/trace/recorder.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {

void Recorder::pretend_device(at::Device device) {
  bindings.device = device;
  for (const auto& [impl, facts] : model_) {
    const at::Tensor tensor(facts.tensor.lock());
    if (!tensor.defined() || !has_lazy_form(tensor) || tensor.device() == device) continue;
    undo_.emplace_back([weak = facts.tensor] {
      const at::Tensor shown(weak.lock());
      if (shown.defined()) show_device(shown, shown.storage().device());
    });
    show_device(tensor, device);
  }
}

at::Tensor Recorder::add_input(const at::Tensor& example, std::string name) {
  at::Tensor proxy = bindings.define_proxy(example, Role::kInput, std::move(name));
  const ValueId value = bindings.value_of(proxy);
  examples_[value] = example;
  autograd_.note_source(proxy, proxy, value);
  if (computes_all) open_values(value, proxy);
  return proxy;
}

at::Tensor Recorder::add_literal(const at::Tensor& tensor) {
  at::Tensor proxy = bindings.define_proxy(tensor, Role::kConstant, "");
  const ValueId value = bindings.value_of(proxy);
  graph[value].source = {.kept = tensor, .literal = true};
  examples_[value] = tensor;
  return proxy;
}

at::Tensor Recorder::stand_in(const at::Tensor& tensor) {
  if (Bindings::Outside* outside = bindings.find_outside(tensor)) return build_origin(*outside);
  if (bindings.find_lazy(tensor) != nullptr) {
    autograd_.check(tensor);
    sync_flags(tensor);
    return tensor;
  }
  const bool ours = bindings.knows_storage(tensor);
  if (ours || (!tensor.requires_grad() && !model_.contains(tensor.unsafeGetTensorImpl()))) {
    if (!ours) adopt_original_of(tensor);
    if (const auto proxy = bindings.find_proxy_of_copy(tensor)) return adopt_copy(tensor, *proxy);
  }
  if (const LazyState* state = lazy_state(tensor);
      state != nullptr && state->session == current_session()) {
    refuse(
        "uses a tensor from inside a libtorch op, such as one saved for backward. Compute it with "
        "ops of its own.");
    bindings.define(tensor, Role::kConstant);
    return tensor;
  }
  return adopt_outside(tensor);
}

/// `weight.data()` may reach an op before `weight` does, and has to follow it all the same.
void Recorder::adopt_original_of(const at::Tensor& copy) {
  if (!copy.has_storage() || copy.storage().use_count() == 1) return;
  if (by_storage_.empty()) {
    for (const auto& [impl, facts] : model_) {
      if (impl->has_storage()) by_storage_.emplace(impl->storage().unsafeGetStorageImpl(), &facts);
    }
  }
  const auto [first, last] = by_storage_.equal_range(copy.storage().unsafeGetStorageImpl());
  for (auto entry = first; entry != last; ++entry) {
    const at::Tensor original(entry->second->tensor.lock());
    if (bindings.find_outside(original) == nullptr &&
        has_type(original.tensor_data(), TensorType::of(copy)) &&
        original.storage_offset() == copy.storage_offset()) {
      add_outside(original);
    }
  }
}

at::Tensor Recorder::adopt_outside(const at::Tensor& tensor) {
  return build_origin(add_outside(tensor));
}

Bindings::Outside& Recorder::add_outside(const at::Tensor& tensor) {
  const auto known = model_.find(tensor.unsafeGetTensorImpl());
  const ModelTensor unknown(tensor);
  const ModelTensor& facts = known != model_.end() ? known->second : unknown;
  // The graph starts from the flag as it was, so that it has forward's change to it.
  const bool asks = asks_for_grad(tensor);
  const bool toggled = facts.flags.requires_grad() == !asks;
  if (toggled) tensor.set_requires_grad(!asks);
  Bindings::Outside& outside = bindings.add_outside(tensor, facts.role, facts.name);
  if (toggled) tensor.set_requires_grad(asks);
  examples_[outside.value] = tensor;
  if (known == model_.end()) {
    if (at::Tensor copy = host_memory.borrow(tensor, outside.value); copy.defined()) {
      graph[outside.value].source.kept = examples_[outside.value] = std::move(copy);
    }
  }
  autograd_.note_source(tensor, outside.proxy, outside.value);
  return outside;
}

/// `tensor` shares memory and layout with a known value, and no op made it.
at::Tensor Recorder::adopt_copy(const at::Tensor& tensor, ValueId proxy) {
  at::Tensor lazy = bindings.knows_storage(tensor)
                        ? tensor
                        : over_storage(tensor, bindings.proxy_storage(tensor));
  if (!tensor.is_leaf()) {  // Autograd's copy of a saved result, history and all.
    bindings.bind(lazy, proxy);
    return lazy;
  }
  NodeData node = aten_node("data", "", {proxy});
  node.results = {bindings.define(lazy)};
  graph[node.results[0]].type.requires_grad = bindings.find_lazy(lazy)->requires_grad = false;
  emit(std::move(node));
  sync_flags(lazy);
  return lazy;
}

void Recorder::sync_outside(Bindings::Outside& outside) {
  const at::Tensor& original = outside.original;
  if (!released_ && original.is_leaf() && asks_for_grad(original) != asks_for_grad(outside.proxy) &&
      outside.proxy.is_leaf()) {
    undo_.emplace_back(
        [original, was = asks_for_grad(outside.proxy)] { original.set_requires_grad(was); });
    outside.proxy.set_requires_grad(asks_for_grad(original));
    sync_flags(outside.proxy);
  }
}

at::Tensor Recorder::build_origin(Bindings::Outside& outside) {
  sync_outside(outside);
  const at::Tensor& original = outside.original;
  const auto known = model_.find(original.unsafeGetTensorImpl());
  if (known == model_.end() || !known->second.builder) return outside.proxy;
  const auto [entry, first_use] = built_.try_emplace(original.unsafeGetTensorImpl());
  at::Tensor& built = entry->second;
  if (!first_use) return built.defined() ? built : outside.proxy;

  const CallStack use = std::exchange(call_stack_, {});
  built = stand_in(known->second.build(original, graph.modes));
  call_stack_ = use;
  return built;
}

void Recorder::sync_flags(const at::Tensor& lazy) {
  const Bindings::Lazy seen = *bindings.find_lazy(lazy);
  if (seen.requires_grad != asks_for_grad(lazy)) {
    NodeData node = aten_node("requires_grad_", "", {seen.value}, {asks_for_grad(lazy)});
    node.writes = {seen.value};
    node.results = {bindings.define(lazy)};
    emit(std::move(node));
  }
  if (seen.retains_grad != lazy.retains_grad()) {
    bindings.find_lazy(lazy)->retains_grad = true;
    emit(aten_node("retain_grad", "", {bindings.value_of(lazy)}));
  }
}

/// Forward reads sizes straight from the outside tensor, so that has to follow its proxy for now.
void Recorder::mirror(Bindings::Outside& outside) {
  const at::Tensor original = outside.original;
  const at::Tensor backup = original.tensor_data();
  if (const auto example = examples_.find(outside.value); example->second.is_same(original))
    example->second = backup;
  undo_.emplace_back([original, backup] {
    original.unsafeGetTensorImpl()->shallow_copy_from(backup.getIntrusivePtr());
  });
  original.unsafeGetTensorImpl()->shallow_copy_from(outside.proxy.getIntrusivePtr());
}

/// Tells the original of a proxy whether it now requires grad, which detach_ or a write in place
/// may have changed.
void Recorder::mirror_history(const at::Tensor& lazy) {
  const Bindings::Outside* outside = bindings.find_original(lazy);
  if (outside == nullptr || outside->original.requires_grad() == lazy.requires_grad()) return;
  auto* meta = torch::autograd::impl::materialize_autograd_meta(outside->original);
  const auto history = [meta] {
    return std::tie(meta->requires_grad_, meta->grad_fn_, meta->output_nr_);
  };
  undo_.emplace_back([history, was = std::tuple(meta->requires_grad_, meta->grad_fn_,
                                                meta->output_nr_)] { history() = was; });
  history() = std::tuple(asks_for_grad(lazy), history_of(lazy), lazy.output_nr());
}

void Recorder::record_set_data(const at::Tensor& self, const at::Tensor& data) {
  if (self.is_same(data)) return;
  const at::Tensor target = stand_in(self);
  const at::Tensor source = stand_in(data);
  NodeData node = aten_node("set_data", "", {bindings.value_of(target), read(source)});
  node.writes = {bindings.value_of(target)};
  if (!is_lazy(data) && target.is_same(self) && placer_ != nullptr) {
    refuse("calls set_data on an activation with a tensor from outside. Use copy_.");
  }
  target.unsafeGetTensorImpl()->shallow_copy_from(source.getIntrusivePtr());
  node.results = {bindings.define(target)};
  emit(std::move(node));
  if (Bindings::Outside* outside = bindings.find_original(target)) mirror(*outside);
}

bool Recorder::is_stand_in(const at::Tensor& lazy) {
  return bindings.find_original(lazy) != nullptr ||
         std::ranges::any_of(built_, [&](const auto& entry) { return entry.second.is_same(lazy); });
}

int Recorder::references_to(const at::Tensor& tensor) {
  const auto is_it = [&](const auto& entry) { return entry.second.is_same(tensor); };
  return std::ranges::count_if(examples_, is_it) + int{bindings.find_outside(tensor) != nullptr};
}

void Recorder::finish() {
  autograd_.finish();
  for (const auto& [impl, facts] : model_) {
    const at::Tensor tensor(facts.tensor.lock());
    if (!tensor.defined()) continue;
    if (facts.flags.has_more_hooks(tensor)) {
      refuse(fmt::format("registers a gradient hook on {}, which its graph cannot repeat. {}",
                         facts.name.empty() ? "a member" : facts.name,
                         facts.flags.requires_grad()
                             ? "Register it once, outside the traced function."
                             : "Call register_hook or retain_grad where that is made."));
    }
    if (facts.flags.requires_grad() == !asks_for_grad(tensor) && !bindings.find_outside(tensor))
      add_outside(tensor);
  }
  for (auto& [impl, outside] : bindings.outside()) sync_outside(outside);
  for (const at::Tensor& lazy : bindings.alive()) {
    if (bindings.find_lazy(lazy) != nullptr) sync_flags(lazy);
  }
}

void Recorder::release() {
  if (std::exchange(released_, true)) return;
  for (auto undo = undo_.rbegin(); undo != undo_.rend(); ++undo) (*undo)();
  undo_.clear();
  for (const auto& [impl, facts] : model_) {
    const at::Tensor tensor(facts.tensor.lock());
    if (tensor.defined()) facts.flags.restore(tensor);
  }
  autograd_.release();
}

}  // namespace blockgraph::detail
