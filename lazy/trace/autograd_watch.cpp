#include "blockgraph/lazy/trace/autograd_watch.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/cpp_hook.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>

#include "blockgraph/lazy/run/custom_function.h"
#include "blockgraph/lazy/tensor/history.h"
#include "blockgraph/lazy/trace/backward.h"
#include "blockgraph/lazy/trace/recorder.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

namespace autograd = torch::autograd;

constexpr std::string_view kEagerRemedy =
    "Train through net(...), or run the graph under NoGradGuard.";

template <class T>
bool has_class(const T& object, std::string_view name) {
  return std::string_view(typeid(object).name()).find(name) != std::string_view::npos;
}

}  // namespace

void AutogradWatch::note_history(const at::Tensor& lazy, ValueId value, bool hookable) {
  const Function function = history_of(lazy);
  if (!function && !histories_.contains(lazy.unsafeGetTensorImpl())) return;
  histories_[lazy.unsafeGetTensorImpl()] = function.get();
  if (function) edges_.try_emplace({function.get(), lazy.output_nr()}, function, value, hookable);
}

void AutogradWatch::note_source(const at::Tensor& original, const at::Tensor& proxy,
                                ValueId value) {
  note_history(proxy, value, false);
  if (proxy.requires_grad() && proxy.is_leaf()) leaves_.push_back(proxy);
  // The hooks on an outside history are not forward's, so that is not kept for `finish`.
  if (const Function outer = history_of(original)) {
    edges_.try_emplace({outer.get(), original.output_nr()}, nullptr, value, false);
  }
}

void AutogradWatch::note_result(const at::Tensor& lazy, ValueId value) {
  note_history(lazy, value, true);
  if (!Modes::current().grad && recorder_.graph.modes.grad)
    pending_.emplace_back(lazy.getIntrusivePtr());
}

void AutogradWatch::note_write(const at::Tensor& lazy) {
  for (const at::Tensor& tensor :
       {lazy, lazy.is_view() ? at::Tensor(lazy._base()) : at::Tensor()}) {
    if (!tensor.defined() || recorder_.bindings.find_lazy(tensor) == nullptr) continue;
    note_history(tensor, recorder_.bindings.value_of(tensor), false);
    if (!Modes::current().grad && recorder_.graph.modes.grad)
      pending_.emplace_back(tensor.getIntrusivePtr());
  }
}

bool AutogradWatch::has_new_history(const at::Tensor& lazy) const {
  const auto* meta = autograd::impl::get_autograd_meta(lazy);
  if (meta == nullptr || !meta->grad_fn_) return false;
  const auto known = histories_.find(lazy.unsafeGetTensorImpl());
  return known == histories_.end() || known->second != meta->grad_fn_.get();
}

void AutogradWatch::poll() {
  if (pending_.empty() || !c10::GradMode::is_enabled()) return;
  // There a Function's node has some of its results, and cannot be run yet.
  if (runs_in(recorder_.call_stack(), "torch::autograd", "_wrap_outputs")) return;
  scan_pending();
  pending_.clear();
}

void AutogradWatch::check(const at::Tensor& lazy) {
  if (scanning_ || !has_new_history(lazy)) return;
  scan_pending();
  if (has_new_history(lazy)) explain_history(lazy);
}

void AutogradWatch::scan_pending() {
  scanning_ = true;
  const auto done = c10::make_scope_exit([&] { scanning_ = false; });
  std::erase_if(pending_, [](const WeakTensor& tensor) { return tensor.expired(); });
  for (const WeakTensor& weak : std::vector(pending_)) {
    const at::Tensor lazy(weak.lock());
    if (lazy.defined() && has_new_history(lazy)) explain_history(lazy);
  }
}

void AutogradWatch::explain_history(const at::Tensor& lazy) {
  const Function function = history_of(lazy);
  const ValueId value = recorder_.bindings.value_of(lazy);
  if (is_custom_function(*function) && !edges_.contains({function.get(), lazy.output_nr()})) {
    return record_function(function);
  }
  // A view's history is rebuilt whenever its base has changed.
  if (!lazy.is_view() && !edges_.contains({function.get(), lazy.output_nr()})) {
    recorder_.refuse(
        fmt::format(
            "gives a tensor the backward {}, which no op or plain autograd::Function made. {}",
            function->name(), kEagerRemedy),
        recorder_.graph[value].producer);
  }
  note_history(lazy, value, false);
}

ValueId AutogradWatch::value_behind(const autograd::Edge& edge) {
  if (const auto* leaf = dynamic_cast<const autograd::AccumulateGrad*>(edge.function.get())) {
    return recorder_.read(leaf->variable);
  }
  const auto target = edges_.find({edge.function.get(), edge.input_nr});
  return target == edges_.end() ? kNoValue : target->second.value;
}

void AutogradWatch::record_function(const Function& function) {
  Bindings& bindings = recorder_.bindings;
  std::vector<at::Tensor> results(function->num_inputs());
  std::optional<ValueId> last;
  for (const WeakTensor& weak : pending_) {
    const at::Tensor lazy(weak.lock());
    if (!lazy.defined() || history_of(lazy) != function) continue;
    results[lazy.output_nr()] = lazy;
    histories_[lazy.unsafeGetTensorImpl()] = function.get();
    last = bindings.value_of(lazy);
  }
  NodeData node{.kind = NodeData::Kind::kFunction,
                .function_name = function_class(*function),
                .modes = Modes::current()};
  node.modes.grad = true;
  node.arguments.resize(3, {.kind = Argument::Kind::kTensorList});
  try {
    TORCH_CHECK(last, "its result is a tensor that none of its ops made.");
    for (const autograd::Edge& edge : function->next_edges()) {
      if (!edge.is_valid()) continue;
      node.arguments[0].values.push_back(value_behind(edge));
      TORCH_CHECK(node.arguments[0].values.back() != kNoValue,
                  "its forward uses an input in no op.");
    }
    for (const at::Tensor& result : results) {
      if (result.defined()) node.arguments[1].values.push_back(recorder_.read(result));
    }
    const std::vector<at::Tensor> saved = context_of(*function).get_saved_variables();
    node.backward = trace_backward(recorder_, *function, results, node.arguments[2].values);
    for (const ValueId captured : node.arguments[2].values) {
      node.saved_for_backward.push_back(std::ranges::any_of(saved, [&](const at::Tensor& tensor) {
        return bindings.storage_id(tensor) == recorder_.graph[captured].storage;
      }));
    }
  } catch (const std::exception& error) {
    recorder_.refuse(fmt::format("applies {}, whose backward cannot be traced: {} {}", node.name(),
                                 message_of(error), kEagerRemedy),
                     last ? recorder_.graph[*last].producer : std::nullopt);
    for (const at::Tensor& result : results) {
      if (result.defined()) note_history(result, bindings.value_of(result), false);
    }
    return;
  }
  for (const at::Tensor& result : results) {
    if (!result.defined()) continue;
    node.results.push_back(bindings.define(result));
    note_history(result, node.results.back(), true);
  }
  recorder_.emit(std::move(node), recorder_.graph[*last].producer);
}

// UBSan would need the type_info of the hook's class, which libtorch hides.
[[gnu::no_sanitize("vptr")]] void AutogradWatch::finish() {
  scan_pending();
  const auto refuse = [&](std::string_view what, ValueId value) {
    recorder_.refuse(fmt::format("registers a gradient hook on {}, which its graph cannot repeat. "
                                 "Register it on `x.view_as(x)` and use that. {}",
                                 what, kEagerRemedy),
                     recorder_.graph[value].producer);
  };
  for (const auto& [edge, target] : edges_) {
    if (!target.function) continue;
    if (!target.function->pre_hooks().empty() || !target.function->post_hooks().empty())
      refuse("a grad_fn", target.value);
    for (const auto& hook : target.function->tensor_pre_hooks()) {
      if (!has_class(*hook, "CppFunctionTensorPreHook")) {
        refuse("a grad_fn", target.value);
        continue;
      }
      const auto& list = static_cast<const autograd::CppFunctionTensorPreHook&>(*hook);
      if (list.value_idx_ != edge.second) continue;
      if (!target.hookable) refuse("an input or on a tensor changed through a view", target.value);
      std::ranges::copy_if(*list.hooks_, std::back_inserter(recorder_.graph[target.value].hooks),
                           [](const GradientHook& function) { return function != nullptr; });
    }
  }
  for (const at::Tensor& leaf : leaves_) {
    if (!autograd::impl::hooks(leaf).empty()) refuse("an input", recorder_.bindings.value_of(leaf));
  }
}

void AutogradWatch::release() {
  edges_.clear();
  leaves_.clear();
}

}  // namespace blockgraph::detail
