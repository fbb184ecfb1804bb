#include "blockgraph/lazy/trace/recorder.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>

#include "blockgraph/lazy/graph/slice.h"
#include "blockgraph/lazy/run/sandbox.h"
#include "blockgraph/lazy/trace/lazy_storage.h"
#include "blockgraph/lazy/trace/reads.h"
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

std::vector<Argument> describe_arguments(const Bindings& bindings, const Stack& arguments) {
  std::vector<Argument> described(arguments.size());
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::IValue& value = arguments[i];
    if (value.isTensor() && value.toTensor().defined()) {
      described[i] = {.kind = Argument::Kind::kTensor,
                      .values = {bindings.value_of(value.toTensor())}};
    } else if (value.isTensorList() || value.isOptionalTensorList()) {
      described[i].kind =
          value.isTensorList() ? Argument::Kind::kTensorList : Argument::Kind::kOptionalTensorList;
      for (const c10::IValue& item : value.toListRef()) {
        described[i].values.push_back(item.isNone() ? kNoValue
                                                    : bindings.value_of(item.toTensor()));
      }
    } else {
      described[i].constant = value;
    }
  }
  return described;
}

NodeData aten_node(const char* name, const char* overload, std::initializer_list<ValueId> values,
                   std::initializer_list<c10::IValue> constants) {
  NodeData node{.op = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload),
                .modes = Modes::current()};
  node.modes.grad = false;
  for (const ValueId value : values) {
    node.arguments.push_back({.kind = Argument::Kind::kTensor, .values = {value}});
  }
  for (const c10::IValue& constant : constants) node.arguments.push_back({.constant = constant});
  return node;
}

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
        "runs autograd's engine, through backward() or grad(), which a replay cannot repeat. "
        "Trace the forward alone, and take the gradient of its replay.");
  }
  if (is_set_data(op)) {
    record_set_data(stack[0].toTensor(), stack[1].toTensor());
    stack = {true};
    return;
  }
  record(op, stack);
}

void Recorder::record(const c10::OperatorHandle& op, Stack& stack) {
  const Stack given = stack;
  for (c10::IValue& argument : stack) {
    replace_tensors(argument, [&](const at::Tensor& tensor) { return stand_in(tensor); });
    if (argument.isStorage()) refuse("hands a raw Storage to an op. Use as_strided or view.");
  }
  const Stack arguments = stack;
  const std::string& name = op.operator_name().name;
  std::optional<Effects> effects;
  try {
    if (is_printing(*this, op)) {
      printing_ = read_for_printing(*this, op, arguments);
      stack = {printing_};
      return;
    }
    try {
      effects = run_lazily(op, stack);
    } catch (const NeedsData&) {
      stack = arguments;
      return answer_read(*this, op, stack);
    }
  } catch (const std::exception& error) {
    failed_op_ = observe(name, given);
    // Should forward swallow this, it goes on along a path that eager need not take.
    const bool lacks_data =
        dynamic_cast<const NeedsData*>(&error) != nullptr || is_data_access(error);
    if (lacks_data && !refusal_)
      refusal_ = {
          failed_op_,
          "caught an error about a tensor that has no data while tracing. Remove the try block."};
    if (is_data_access(error)) throw NeedsData(needs_values(op));
    throw;
  }
  // A query such as is_same_size has no part in the graph.
  if (!op.schema().returns().empty() && !has_tensor(stack) && effects->written.empty() &&
      !stack[0].isTensorList())
    return;

  host_memory.before_node(*this, op, arguments, stack, *effects);
  NodeData node{.op = op,
                .arguments = describe_arguments(bindings, arguments),
                .modes = Modes::current(),
                .random = effects->random};
  for (const at::Tensor& written : effects->written) {
    // The kernel may have written through a view that it made itself.
    for_each_tensor(arguments, [&](const at::Tensor& argument) {
      const ValueId value = bindings.value_of(argument);
      if (same_storage(argument, written) && std::ranges::count(node.writes, value) == 0) {
        node.writes.push_back(value);
      }
    });
  }
  const int number = observe(name, given);
  if (placer_ != nullptr) {
    for (const Argument& argument : node.arguments) {
      for (const ValueId id : argument.values) {
        if (id == kNoValue) continue;
        if (graph[id].producer) placer_->op(number).feeds.push_back(op_of(*graph[id].producer));
        if (graph[id].role == Role::kInput)
          placer_->op(number).feeds.push_back(-1 - static_cast<int>(id));
      }
    }
  }
  define_results(node, stack, *effects);
  recorded(append(std::move(node), number), *effects);
}

void Recorder::define_results(NodeData& node, Stack& results, const Effects& effects) {
  const auto define = [&](const at::Tensor& result) {
    at::Tensor tensor = result;
    if (!is_lazy(tensor) && tensor.has_storage()) tensor = lazy_like(result, result.device());
    if (!bindings.knows_storage(tensor))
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
    Bindings::Outside* outside = bindings.find_original(written);
    if (outside == nullptr) continue;
    const at::Tensor& original = outside->original;
    if (!original.sizes().equals(written.sizes()) || !original.strides().equals(written.strides()))
      mirror(*outside);
  }
}

/// Forward reads sizes straight from the outside tensor, so that has to follow its twin for now.
void Recorder::mirror(Bindings::Outside& outside) {
  const at::Tensor original = outside.original;
  const at::Tensor backup = original.tensor_data();
  if (const auto example = examples_.find(outside.value); example->second.is_same(original))
    example->second = backup;
  undo_.emplace_back([original, backup] {
    original.unsafeGetTensorImpl()->shallow_copy_from(backup.getIntrusivePtr());
  });
  original.unsafeGetTensorImpl()->shallow_copy_from(outside.twin.getIntrusivePtr());
}

void Recorder::record_set_data(const at::Tensor& self, const at::Tensor& data) {
  if (self.is_same(data)) return;
  const at::Tensor target = stand_in(self);
  const at::Tensor source = stand_in(data);
  NodeData node = aten_node("aten::set_data", "", {bindings.value_of(target), read(source)});
  node.writes = {bindings.value_of(target)};
  if (!is_lazy(data) && target.is_same(self) && placer_ != nullptr) {
    refuse("calls set_data on an activation with a tensor from outside. Use copy_.");
  }
  target.unsafeGetTensorImpl()->shallow_copy_from(source.getIntrusivePtr());
  node.results = {bindings.define(target)};
  emit(std::move(node));
  if (Bindings::Outside* outside = bindings.find_original(target)) mirror(*outside);
}

int Recorder::observe(std::string_view name, const Stack& arguments) {
  if (placer_ == nullptr) return kNone;
  const int number = placer_->observe(call_stack(), name);
  ObservedOp& op = placer_->op(number);
  for_each_tensor(arguments, [&](const at::Tensor& tensor) {
    const auto known = model_.find(tensor.unsafeGetTensorImpl());
    if (known != model_.end()) {
      op.owners.emplace_back(known->second.owners);
    } else if (bindings.find_outside(tensor) != nullptr) {
      op.reads_foreign |= tensor.requires_grad();
    }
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

at::Tensor Recorder::add_input(const at::Tensor& example, std::string name) {
  at::Tensor twin = bindings.define_twin(example, Role::kInput, std::move(name));
  const ValueId value = bindings.value_of(twin);
  examples_[value] = example;
  autograd_.note_source(twin, twin, value);
  return twin;
}

at::Tensor Recorder::add_literal(const at::Tensor& tensor) {
  at::Tensor twin = bindings.define_twin(tensor, Role::kConstant, "");
  const ValueId value = bindings.value_of(twin);
  graph[value].source.kept = examples_[value] = tensor;
  return twin;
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
    if (const auto twin = bindings.find_twin_of_copy(tensor)) return adopt_copy(tensor, *twin);
  }
  if (const LazyState* state = lazy_state(tensor);
      state != nullptr && state->session == current_session()) {
    refuse(
        "uses a tensor from inside a libtorch op, such as one saved for backward. Compute it "
        "with ops of its own.");
    bindings.define(tensor, Role::kConstant);
    return tensor;
  }
  return adopt_outside(tensor);
}

at::Tensor Recorder::adopt_outside(const at::Tensor& tensor) {
  const auto known = model_.find(tensor.unsafeGetTensorImpl());
  const ModelTensor unknown;
  const ModelTensor& facts = known != model_.end() ? known->second : unknown;
  Bindings::Outside& outside = bindings.add_outside(tensor, facts.role, facts.name);
  examples_[outside.value] = tensor;
  if (known == model_.end()) {
    if (at::Tensor copy = host_memory.borrow(tensor, outside.value); copy.defined()) {
      graph[outside.value].source.kept = examples_[outside.value] = std::move(copy);
    }
  }
  autograd_.note_source(tensor, outside.twin, outside.value);
  return build_origin(outside);
}

/// `tensor` shares memory and layout with a known value, and no op made it.
at::Tensor Recorder::adopt_copy(const at::Tensor& tensor, ValueId twin) {
  at::Tensor lazy =
      bindings.knows_storage(tensor) ? tensor : over_storage(tensor, bindings.twin_storage(tensor));
  if (!tensor.is_leaf()) {  // Autograd's copy of a saved result, history and all.
    bindings.bind(lazy, twin);
    return lazy;
  }
  NodeData node = aten_node("aten::data", "", {twin});
  node.results = {bindings.define(lazy)};
  graph[node.results[0]].type.requires_grad = bindings.find_lazy(lazy)->requires_grad = false;
  emit(std::move(node));
  sync_flags(lazy);
  return lazy;
}

at::Tensor Recorder::build_origin(Bindings::Outside& outside) {
  const at::Tensor& original = outside.original;
  if (original.is_leaf() && asks_for_grad(original) != asks_for_grad(outside.twin) &&
      outside.twin.is_leaf()) {
    undo_.emplace_back(
        [original, was = asks_for_grad(outside.twin)] { original.set_requires_grad(was); });
    outside.twin.set_requires_grad(asks_for_grad(original));
    sync_flags(outside.twin);
  }
  const auto known = model_.find(original.unsafeGetTensorImpl());
  if (known == model_.end() || !known->second.builder) return outside.twin;
  const auto [entry, first_use] = built_.try_emplace(original.unsafeGetTensorImpl());
  at::Tensor& built = entry->second;
  if (!first_use) return built.defined() ? built : outside.twin;

  const ModelTensor& facts = known->second;
  const CallStack use = std::exchange(call_stack_, {});
  const ScopeGuard scope(facts.scope);
  // The first use may be one without grad, and later ones need the history.
  const ModesGuard modes(graph.modes);
  at::Tensor made = facts.builder(original);
  TORCH_CHECK(made.defined(), "the lazy origin builder of ", facts.name,
              " returned an undefined tensor.");
  const bool placeholder = is_lazy(made) && lazy_state(made)->session == 0 &&
                           made.sizes().equals(original.sizes()) &&
                           made.dtype() == original.dtype();
  built = placeholder ? outside.twin : stand_in(made);
  call_stack_ = use;
  return built;
}

void Recorder::sync_flags(const at::Tensor& lazy) {
  const Bindings::Lazy seen = *bindings.find_lazy(lazy);
  if (seen.requires_grad != asks_for_grad(lazy)) {
    NodeData node = aten_node("aten::requires_grad_", "", {seen.value}, {asks_for_grad(lazy)});
    node.writes = {seen.value};
    node.results = {bindings.define(lazy)};
    emit(std::move(node));
  }
  if (seen.retains_grad != lazy.retains_grad()) {
    bindings.find_lazy(lazy)->retains_grad = true;
    emit(aten_node("aten::retain_grad", "", {bindings.value_of(lazy)}));
  }
}

ValueId Recorder::read(const at::Tensor& tensor) {
  const at::Tensor lazy = stand_in(tensor);
  host_memory.catch_up(*this, lazy);
  return bindings.value_of(lazy);
}

at::Tensor Recorder::example_of(ValueId source) const {
  const auto example = examples_.find(source);
  if (example != examples_.end() && !is_lazy(example->second)) return example->second;
  const std::string& name = graph[source].name;
  throw NeedsData(fmt::format("a value computed from {}, which has no data while tracing",
                              name.empty() ? "a lazy tensor" : name));
}

at::Tensor Recorder::evaluate(ValueId value) {
  const std::vector<NodeId> nodes = slice(graph, {&value, 1});
  for (const NodeId node : nodes) {
    if (!graph[node].random) continue;
    throw NeedsData(fmt::format("a value that {} may draw at random", graph[node].name()));
  }
  const Plan plan(graph, nodes, {&value, 1});
  std::vector<at::Tensor> sources;
  for (const ValueId source : plan.sources()) sources.push_back(example_of(source));
  const RealOps real;
  return run_in_sandbox(graph, plan, std::move(sources)).front().detach();
}

bool Recorder::is_stand_in(const at::Tensor& lazy) {
  return bindings.find_original(lazy) != nullptr ||
         std::ranges::any_of(built_, [&](const auto& entry) { return entry.second.is_same(lazy); });
}

void Recorder::finish() {
  autograd_.finish();
  for (auto& [impl, outside] : bindings.outside()) {
    if (!built_.contains(impl)) build_origin(outside);
  }
}

void Recorder::release() {
  for (auto undo = undo_.rbegin(); undo != undo_.rend(); ++undo) (*undo)();
  undo_.clear();
  autograd_.release();
}

}  // namespace blockgraph::detail
