#include "blockgraph/blocks/inspect/step_observer.h"

#include <c10/util/ScopeExit.h>

#include <ranges>

#include "blockgraph/blocks/tree.h"
#include "blockgraph/lazy/hooks/hook_runner.h"
#include "blockgraph/lazy/tensor/dispatch_keys.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

using torch::autograd::variable_list;

/// Forward may have kept a tensor with its history, so these can outlive the step.
struct BeforeBackward : torch::autograd::FunctionPreHook {
  variable_list operator()(const variable_list& given) override {
    if (!step.expired()) call(given);
    return given;
  }
  std::weak_ptr<void> step;
  std::function<void(const variable_list&)> call;
};

struct AfterBackward : torch::autograd::FunctionPostHook {
  variable_list operator()(const variable_list& computed, const variable_list& given) override {
    if (!step.expired()) call(given, computed);
    return computed;
  }
  std::weak_ptr<void> step;
  std::function<void(const variable_list&, const variable_list&)> call;
};

}  // namespace

const GraphData& StepObserver::run(const StepCall& call) {
  if (is_lazy_mode()) fail("A step cannot be inspected while this thread traces or defers.");
  std::vector<at::Tensor> inputs;
  for (const at::Tensor* argument : call.arguments) {
    if (argument != nullptr && argument->defined()) inputs.push_back(*argument);
  }
  log_.emplace(inputs);
  wants_sites = true;
  LiveRunner(call.root).run(typeid(void), call.arguments, call.body, call.results, this);
  std::vector<at::Tensor> outputs;
  if (call.results) call.results([&](at::Tensor& output) { outputs.push_back(output); });
  graph_ = std::move(*log_).finish(outputs);
  describe_graph(call.root);
  if (!outputs.empty() && outputs[0].numel() == 1 && outputs[0].requires_grad())
    run_backward(outputs[0]);
  return graph_;
}

void StepObserver::on_op(const c10::OperatorHandle& op, Stack& stack, int number, Run run) {
  if (is_in_op_ || torch::autograd::get_current_graph_task_id() != graph_task_) return run(op);
  is_in_op_ = true;
  const auto leave = c10::make_scope_exit([&] { is_in_op_ = false; });
  const UnseenOps unseen;
  Effects effects;
  note_effects(op, stack, effects);
  std::vector<at::Tensor> inputs;
  NodeData node = log_->begin(op, stack, effects, inputs);
  around_op(index(log_->next_node()), op, stack, [&] { run(op); });
  log_->end(std::move(node), stack);
  if (LabelPtr region = HookRunner::running_region()) regions_[numbers_.size()] = std::move(region);
  numbers_.push_back(number);
  sequence_ends_.push_back(at::sequence_number::peek());
}

void StepObserver::describe_graph(const Block& root) {
  const std::vector<Site> all = sites();
  graph_.root = all.empty() ? root.scope() : all.front().scope;
  while (&graph_.root->config() != &root.config()) graph_.root = graph_.root->previous();
  // A custom op has no number, and takes the block of the op before it.
  for (Site last{graph_.root}; size_t n : std::views::iota(size_t{0}, graph_.nodes.size())) {
    last = numbers_[n] != kNone ? all[numbers_[n]] : Site{last.scope};
    graph_.nodes[n].site = last;
    const auto region = regions_.find(n);
    if (region == regions_.end()) continue;
    ScopePtr around = last.scope;
    while (around != graph_.root && !region->second->path.starts_with(around->path() + '.'))
      around = around->previous();
    graph_.nodes[n].site = {std::make_shared<Scope>(around, region->second, kNone)};
  }
  const ModelTensors model = Tree::of(root).tensors();
  for (ValueData& value : graph_.values) {
    const auto found = model.find(value.source.get().unsafeGetTensorImpl());
    if (found != model.end())
      std::tie(value.role, value.name) = std::tie(found->second.role, found->second.name);
  }
  for (size_t i = 0; i < graph_.inputs.size(); ++i)
    graph_[graph_.inputs[i]].name = fmt::format("input {}", i);
  for (const ValueId output : graph_.outputs) {
    if (graph_[output].role == Role::kActivation) graph_[output].role = Role::kOutput;
  }
  graph_.attachments = Tree::of(root).attachments();
  graph_.refusal =
      "graph: it shows a step that has run, and cannot run itself. Trace the function.";
}

void StepObserver::run_backward(const at::Tensor& loss) {
  const auto step = std::make_shared<bool>();
  std::unordered_set<const torch::autograd::Node*> seen{nullptr};
  for (std::vector todo{loss.grad_fn().get()}; !todo.empty();) {
    torch::autograd::Node* function = todo.back();
    todo.pop_back();
    if (!seen.insert(function).second || function->sequence_nr() < first_sequence_) continue;
    const size_t node =
        std::ranges::upper_bound(sequence_ends_, function->sequence_nr()) - sequence_ends_.begin();
    for (const torch::autograd::Edge& edge : function->next_edges())
      todo.push_back(edge.function.get());
    // The nodes that add to a leaf's gradient have the highest number, and belong to no op.
    if (node == sequence_ends_.size()) continue;
    auto before = std::make_unique<BeforeBackward>();
    auto after = std::make_unique<AfterBackward>();
    before->step = after->step = step;
    before->call = [=, this](const variable_list& given) {
      before_backward(node, *function, given);
    };
    after->call = [=, this](const variable_list& given, const variable_list& computed) {
      after_backward(node, given, computed);
    };
    function->add_pre_hook(std::move(before));
    function->add_post_hook(std::move(after));
  }
  // With one thread for all devices, the nodes come one at a time.
  const c10::AutogradState state = c10::AutogradState::get_tls_state();
  const auto restore = c10::make_scope_exit([&] { c10::AutogradState::set_tls_state(state); });
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  loss.backward();
}

}  // namespace blockgraph::detail
