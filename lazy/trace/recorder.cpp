// The half of the recorder that turns ops into nodes.

#include "blockgraph/lazy/trace/recorder.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>

#include "blockgraph/lazy/graph/arguments.h"
#include "blockgraph/lazy/graph/devices.h"
#include "blockgraph/lazy/graph/effects.h"
#include "blockgraph/lazy/shapes/probe.h"
#include "blockgraph/lazy/tensor/lazy_storage.h"
#include "blockgraph/lazy/tensor/storage.h"
#include "blockgraph/lazy/trace/reads.h"
#include "blockgraph/lazy/trace/value_dependence.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

thread_local Recorder* current_recorder = nullptr;

bool has_tensor(const Stack& stack) {
  bool found = false;
  for_each_tensor(stack, [&](const at::Tensor&) { found = true; });
  return found;
}

bool is_among(const at::Tensor& tensor, std::span<const at::Tensor> tensors) {
  return std::ranges::any_of(tensors,
                             [&](const at::Tensor& other) { return other.is_same(tensor); });
}

}  // namespace

Recorder::Recorder(const void* entry, Placer* placer, const ModelTensors& model)
    : entry_(entry),
      placer_(placer),
      model_(model),
      outer_(std::exchange(current_recorder, this)),
      graph_task_(torch::autograd::get_current_graph_task_id()) {
  graph.modes = Modes::current();
}

Recorder::~Recorder() {
  release();
  current_recorder = outer_;
}

Recorder* Recorder::current() { return current_recorder; }

CallStack Recorder::call_stack() const {
  return call_stack_.empty() ? capture_stack(entry_) : call_stack_;
}

void Recorder::on_op(const c10::OperatorHandle& op, Stack& stack) {
  const auto forget_stack = c10::make_scope_exit([&] { call_stack_.clear(); });
  if (placer_ != nullptr) call_stack_ = capture_stack(entry_);
  failed_op_ = kNone;
  if (continues_printing(printing_, op, stack)) return;
  autograd_.poll();
  if (torch::autograd::get_current_graph_task_id() != graph_task_) {
    refuse(
        "runs autograd's engine, through backward() or grad(), which its graph cannot repeat. Call "
        "net(...), or trace the forward alone and take the gradient of its result.");
  }
  // A constructor, which has no placer, may well set these for what comes after it.
  if (const auto setting = placer_ != nullptr ? kernel_settings_.find_change() : std::nullopt) {
    refuse(
        fmt::format("runs after forward has changed {}, which its graph would not do. Set that "
                    "around the call, or call net(...).",
                    *setting));
  }
  // At once, before the optimizer has put a lazy tensor into its state.
  if (placer_ != nullptr && !c10::GradMode::is_enabled() &&
      runs_in(call_stack_, "torch::optim::", "step")) {
    throw NeedsData(
        "calls an optimizer's step, whose counts and rates a graph would not follow. Call it "
        "outside the traced function.");
  }
  if (is_set_data(op)) {
    record_set_data(stack[0].toTensor(), stack[1].toTensor());
    stack = {true};
    return;
  }
  record(op, stack);
}

Recorder::Inference Recorder::infer_lazily(const c10::OperatorHandle& op, Stack& stack,
                                           Effects& effects) const {
  try {
    effects = known_results != nullptr ? known_results->run(op, stack) : run_lazily(op, stack);
    return Inference::kLazily;
  } catch (const NeedsData&) {
    return Inference::kSizesFromValues;
  } catch (const ProbeFailure&) {
    if (!has_real_inputs()) throw;
  } catch (const c10::Error& error) {
    if (!is_data_access(error)) throw;
  }
  return Inference::kFromValues;
}

void Recorder::record(const c10::OperatorHandle& op, Stack& stack) {
  const Stack given = stack;
  for (c10::IValue& argument : stack) {
    replace_tensors(argument, [&](const at::Tensor& tensor) { return stand_in(tensor); });
    if (argument.isDevice() && !resolved(argument.toDevice()).is_cpu() && bindings.device)
      argument = *bindings.device;
    if (argument.isStorage()) refuse("hands a raw Storage to an op. Use as_strided or view.");
  }
  if (bindings.device && !bindings.device->is_cpu()) bring_operands(op, stack);
  const Stack arguments = stack;
  const std::string& name = op.operator_name().name;
  Effects effects;
  at::Tensor lengths;
  Inference inference = Inference::kLazily;
  try {
    if (is_printing(*this, op)) {
      printing_ = read_for_printing(*this, op, arguments);
      stack = {printing_};
      return;
    }
    if (counts && counts->run(*this, op, stack, lengths)) {
      inference = Inference::kSizesAssumed;
    } else {
      inference = infer_lazily(op, stack, effects);
    }
    if (inference == Inference::kFromValues || inference == Inference::kSizesFromValues) {
      stack = arguments;
      if (is_read(op)) return answer_read(*this, op, stack);
      RunOnValues run = run_on_values(*this, op, stack);
      effects = std::move(run.effects);
      lengths = std::move(run.lengths);
    }
  } catch (const std::exception& error) {
    failed_op_ = observe(name, given);
    // Should forward swallow this, it goes on along a path that eager need not take.
    const bool lacks_data =
        dynamic_cast<const NeedsData*>(&error) != nullptr || is_data_access(error);
    if (lacks_data && !refusal_)
      refusal_ = {failed_op_,
                  "caught an error about a tensor that has no data while tracing. Remove the try "
                  "block, or call net(...)."};
    if (is_data_access(error)) throw NeedsData(needs_values(op));
    throw;
  }
  // A query such as is_same_size has no part in the graph, unless its answer follows from data.
  if (!op.schema().returns().empty() && !has_tensor(stack) && effects.written.empty() &&
      !stack[0].isTensorList()) {
    if (!facts_of(op).has(Fact::kInspectsSparse)) return;
    stack = arguments;
    return answer_read(*this, op, stack);
  }
  add_node(op, given, arguments, stack, effects, inference);
  if (lengths.defined() && evaluator_)
    evaluator_->provide(graph.nodes.back().outputs.back(), lengths);
}

void Recorder::bring_operands(const c10::OperatorHandle& op, Stack& stack) {
  bool on_device = false;
  for_each_tensor(stack, [&](const at::Tensor& tensor) { on_device |= !tensor.is_cpu(); });
  if (!on_device || facts_of(op).has(Fact::kSizedByIndices)) return;
  for (size_t i = 0; i < stack.size(); ++i) {
    if (op.schema().arguments()[i].alias_info() != nullptr) continue;
    replace_tensors(stack[i], [&](const at::Tensor& tensor) {
      if (!tensor.is_cpu() || tensor.dim() == 0 || !is_lazy(tensor)) return tensor;
      Stack copy{tensor, {}, {}, *bindings.device, {}, false, {}};
      record(KnownOp("_to_copy").handle(), copy);
      return copy[0].toTensor();
    });
  }
}

void Recorder::add_node(const c10::OperatorHandle& op, const Stack& given, const Stack& arguments,
                        Stack& results, const Effects& effects, Inference inference) {
  host_memory.before_node(*this, op, arguments, results, effects);
  NodeData node{.op = op,
                .arguments = describe_arguments(bindings, arguments),
                .modes = Modes::current(),
                .random = effects.random,
                .reads_values = inference != Inference::kLazily,
                .assumes_sizes = inference == Inference::kSizesAssumed,
                .read = "calls an op whose sizes depend on values"};
  for (const at::Tensor& written : effects.written) {
    // The kernel may have written through a view that it made itself.
    for_each_tensor(arguments, [&](const at::Tensor& argument) {
      const ValueId value = bindings.value_of(argument);
      if (same_storage(argument, written) && std::ranges::count(node.writes, value) == 0) {
        node.writes.push_back(value);
      }
    });
  }
  const int number = observe(op.operator_name().name, given);
  if (number >= 0) {
    for (const Argument& argument : node.arguments) {
      for (const ValueId id : argument.values) {
        if (id == kNoValue) continue;
        if (graph[id].producer && op_of(*graph[id].producer) >= kNone)
          placer_->op(number).feeds.push_back(op_of(*graph[id].producer));
        if (graph[id].role == Role::kInput)
          placer_->op(number).feeds.push_back(-1 - static_cast<int>(id));
      }
    }
  }
  define_results(node, results, effects);
  const NodeId id = append(std::move(node), number);
  const bool chooses_sizes = inference >= Inference::kSizesFromValues;
  has_value_dependent_sizes_ |= chooses_sizes;
  if (has_value_dependent_sizes_) mark_value_dependent_sizes(graph, graph[id], chooses_sizes);
  if (computes_all) {
    auto output = graph[id].outputs.begin();
    for_each_tensor(results, [&](const at::Tensor& result) { open_values(*output++, result); });
  }
  recorded(id, effects);
}

void Recorder::open_values(ValueId value, const at::Tensor& lazy) {
  const at::Tensor real = evaluate(value);
  if (is_lazy(lazy)) open_to_pointers(lazy.storage(), real.storage());
}

void Recorder::define_results(NodeData& node, Stack& results, const Effects& effects) {
  const auto define = [&](const at::Tensor& result) {
    at::Tensor tensor = result;
    if (!is_lazy(tensor) && has_lazy_form(tensor)) tensor = lazy_like(result, result.device());
    if (!computes_all && !bindings.knows_storage(tensor))
      tensor = host_memory.back(*node.op, tensor, ValueId(graph.values.size()));
    Bindings::Outside* outside = bindings.find_original(tensor);
    const bool written = is_among(tensor, effects.written);
    node.results.push_back(
        bindings.define(tensor, Role::kActivation, outside == nullptr || written));
    autograd_.note_result(tensor, node.results.back());
    // A no-op such as `weight.to(its own dtype)` returns the very tensor that it was given.
    return outside != nullptr ? outside->original : tensor;
  };
  for (c10::IValue& result : results) {
    if (result.isNone() || (result.isTensor() && !result.toTensor().defined()))
      node.results.push_back(kNoValue);
    replace_tensors(result, define);
  }
  for (const at::Tensor& written : effects.written) {
    autograd_.note_write(written);
    mirror_history(written.is_view() ? at::Tensor(written._base()) : written);
    Bindings::Outside* outside = bindings.find_original(written);
    if (outside == nullptr) continue;
    const at::Tensor& original = outside->original;
    if (!original.sizes().equals(written.sizes()) || !original.strides().equals(written.strides()))
      mirror(*outside);
  }
}

int Recorder::observe(std::string_view name, const Stack& arguments) {
  if (placer_ == nullptr) return kNone;
  CallStack stack = call_stack();
  if (const int aside = number_aside ? number_aside(stack) : kNone; aside != kNone) return aside;
  const int number = placer_->observe(std::move(stack), name);
  ObservedOp& op = placer_->op(number);
  for_each_tensor(arguments, [&](const at::Tensor& tensor) {
    const auto known = model_.find(tensor.unsafeGetTensorImpl());
    if (known != model_.end()) op.owners.emplace_back(known->second.owners);
    const Bindings::Outside* outside = bindings.find_outside(tensor);
    op.reads_foreign |= outside != nullptr && tensor.requires_grad() &&
                        graph[outside->value].role == Role::kConstant;
  });
  return number;
}

NodeId Recorder::append(NodeData node, int op) {
  node_ops_.push_back(op);
  return graph.append(std::move(node));
}

NodeId Recorder::emit(NodeData node, std::optional<NodeId> beside) {
  const int op = beside ? op_of(*beside) : observe(node.op->operator_name().name, {});
  return append(std::move(node), op);
}

void Recorder::refuse(std::string text, std::optional<NodeId> about) {
  if (!refusal_) refusal_ = {about ? op_of(*about) : observe("refusal", {}), std::move(text)};
}

ValueId Recorder::read(const at::Tensor& tensor) {
  const at::Tensor lazy = stand_in(tensor);
  host_memory.catch_up(*this, bindings.value_of(lazy), lazy);
  return bindings.value_of(lazy);
}

bool Recorder::has_real_inputs() const {
  return !graph.inputs.empty() && std::ranges::none_of(graph.inputs, [&](ValueId input) {
    const auto example = examples_.find(input);
    return example == examples_.end() || is_lazy(example->second);
  });
}

at::Tensor Recorder::evaluate(ValueId value) {
  if (!evaluator_) {
    evaluator_.emplace(graph, bindings, [this](ValueId source) {
      const auto example = examples_.find(source);
      if (example == examples_.end()) return graph[source].source.kept;
      return is_lazy(example->second) ? at::Tensor() : example->second;
    });
    evaluator_->keeps_draws = keeps_draws;
  }
  try {
    return evaluator_->evaluate(value);
  } catch (const NeedsData& lack) {
    unknown_value = lack.what();
    throw;
  }
}

}  // namespace blockgraph::detail
