#include "blockgraph/blocks/scripted/marked_code.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/ir/ir.h>
#include <torch/csrc/jit/passes/autocast.h>
#include <torch/csrc/jit/passes/constant_propagation.h>
#include <torch/csrc/jit/passes/peephole.h>
#include <torch/csrc/jit/runtime/custom_operator.h>
#include <torch/csrc/jit/runtime/graph_executor.h>

#include <unordered_set>

#include "blockgraph/blocks/exported/module_calls.h"
#include "blockgraph/lazy/graph/modes.h"
#include "blockgraph/scope/foreign_line.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

namespace jit = torch::jit;

/// The code that this thread is running.
struct RunningScript {
  ScriptListener* listener = nullptr;
  std::span<const SourceLocation* const> lines;
};
thread_local RunningScript running_script;

/// The marks are operators of TorchScript alone, so the dispatcher never sees them.
void register_marks() {
  constexpr auto kHasEffects = c10::AliasAnalysisKind::CONSERVATIVE;
  static const jit::RegisterOperators kMarks({
      jit::Operator(
          "blockgraph::enter(Any module) -> ()",
          [](jit::Stack& stack) {
            const c10::IValue module = jit::pop(stack);
            if (ScriptListener* listener = running_script.listener)
              listener->enter(module.toObjectRef());
          },
          kHasEffects),
      jit::Operator(
          "blockgraph::leave() -> ()",
          [](jit::Stack& /*stack*/) {
            if (ScriptListener* listener = running_script.listener) listener->leave();
          },
          kHasEffects),
      jit::Operator(
          "blockgraph::arrive(int line, bool only_sizes) -> ()",
          [](jit::Stack& stack) {
            const bool only_sizes = jit::pop(stack).toBool();
            const auto line = static_cast<size_t>(jit::pop(stack).toInt());
            if (line < running_script.lines.size())
              running_script.listener->arrive(running_script.lines[line], only_sizes);
          },
          kHasEffects),
  });
}

jit::Node* make_mark(jit::Graph& graph, const std::string& name, at::ArrayRef<jit::Value*> inputs) {
  return graph.create(c10::Symbol::fromQualString("blockgraph::" + name), inputs, 0);
}

/// Returns the nodes of `block` and of the blocks inside it, each before those inside it.
std::vector<jit::Node*> nodes_within(jit::Block& block) {
  std::vector<jit::Node*> nodes;
  for (jit::Node* node : block.nodes()) {
    nodes.push_back(node);
    for (jit::Block* inner : node->blocks())
      std::ranges::copy(nodes_within(*inner), std::back_inserter(nodes));
  }
  return nodes;
}

/// Returns the function that a node calls, or null if it calls none, or one that is chosen at run
/// time or written in C++.
jit::GraphFunction* callee_of(const jit::Node& node) {
  if (node.kind() == jit::prim::CallFunction)
    return jit::tryToGraphFunction(
        *node.input(0)->type()->expectRef<c10::FunctionType>().function());
  if (node.kind() != jit::prim::CallMethod) return nullptr;
  const auto type = node.input(0)->type()->cast<c10::ClassType>();
  return type ? jit::tryToGraphFunction(type->getMethod(node.s(jit::attr::name))) : nullptr;
}

const SourceLocation* line_of(const jit::Node& node) {
  // A loaded module has the code that saving it wrote, and a map from that to Python's.
  const jit::SourceRange range = node.sourceRange();
  const auto place = range.findSourceRangeThatGenerated().value_or(range).file_line_col();
  if (!place || std::get<0>(*place).empty()) return nullptr;
  return lasting_location(std::get<0>(*place), std::get<1>(*place));
}

/// Gives the nodes of PyTorch's own code in `callee` the line of the call, which is nearer to the
/// user's.
void lend_line(const jit::Node& call, jit::Graph& callee) {
  if (line_of(call) == nullptr) return;
  for (jit::Node* node : nodes_within(*callee.block())) {
    const SourceLocation* line = line_of(*node);
    if (line == nullptr || is_pytorchs(line->file)) node->setSourceRange(call.sourceRange());
  }
}

/// Returns a copy of `original` with its calls inlined, and those of modules between marks.
/// TorchScript has no recursion, so this ends.
std::shared_ptr<jit::Graph> with_marked_calls(jit::Graph& original) {
  const std::shared_ptr<jit::Graph> graph = original.copy();
  for (jit::Node* node : nodes_within(*graph->block())) {
    if (node->kind() == jit::prim::fork)
      node->g_(jit::attr::Subgraph, with_marked_calls(*node->g(jit::attr::Subgraph)));
    const bool is_method = node->kind() == jit::prim::CallMethod;
    const bool is_module = is_method && node->input(0)->type()->is_module();
    if (is_module) {
      make_mark(*graph, "enter", {node->input(0)})->insertBefore(node);
      make_mark(*graph, "leave", {})->insertAfter(node);
    }
    jit::GraphFunction* callee = callee_of(*node);
    if (callee == nullptr) continue;
    const jit::WithInsertPoint before(node);
    const std::shared_ptr<jit::Graph> body = with_marked_calls(*callee->graph());
    lend_line(*node, *body);
    const std::vector<jit::Value*> results =
        jit::insertGraph(*graph, *body, node->inputs().slice(is_method ? 0 : 1));
    for (auto result = results.begin(); jit::Value* output : node->outputs())
      output->replaceAllUsesWith(*result++);
    node->destroy();
  }
  return graph;
}

/// TorchScript's `with autocast` does nothing by itself. Its executor turns it into casts, as this
/// does.
void apply_autocast(std::shared_ptr<jit::Graph>& graph) {
  const auto makes_autocast = [](const jit::Node* node) {
    return node->kind() == jit::prim::CreateObject &&
           node->output()->type()->str().ends_with("autocast_mode.autocast");
  };
  if (std::ranges::none_of(nodes_within(*graph->block()), makes_autocast)) return;
  // The pass would build the first caller's autocast into the code.
  Modes plain = Modes::current();
  plain.autocast = Modes().autocast;
  const ModesGuard guard(plain);
  jit::PeepholeOptimize(graph, /*disable_shape_peepholes=*/true);
  jit::ConstantPropagationImmutableTypes(graph);
  jit::Autocast(graph);
}

/// Tells the nodes that compute with sizes alone. torch.jit.trace turns a size into a tensor, does
/// arithmetic on that and reads it back, which would look like a branch on values.
class SizeFlow {
 public:
  /// The nodes have to come in their order.
  bool only_has_sizes(const jit::Node& node) {
    static const std::unordered_set<std::string_view> kArithmetic{
        "Int",       "ScalarImplicit", "add", "add_", "sub", "sub_", "rsub",
        "mul",       "mul_",           "neg", "div",  "to",  "pow",  "floor_divide",
        "remainder", "detach"};
    const auto is_tensor = [](const jit::Value* value) {
      return value->type()->kind() == c10::TensorType::Kind;
    };
    const auto is_size = [&](const jit::Value* value) { return sizes_.contains(value); };
    const auto is_plain = [&](const jit::Value* value) {
      if (!is_tensor(value) || is_size(value)) return true;
      const std::optional<c10::IValue> constant = jit::toIValue(value);
      return constant && constant->isTensor() && constant->toTensor().dim() == 0;
    };
    const bool is_of_size = node.kind() == jit::prim::NumToTensor &&
                            node.input(0)->type()->kind() == c10::IntType::Kind;
    const bool computes = node.kind().is_aten() &&
                          kArithmetic.contains(node.kind().toUnqualString()) &&
                          std::ranges::any_of(node.inputs(), is_size) &&
                          std::ranges::all_of(node.inputs(), is_plain) &&
                          (is_size(node.input(0)) || !node.schema().is_mutable());
    if (!is_of_size && !computes) return false;
    if (is_tensor(node.output(0))) sizes_.insert(node.output(0));
    return true;
  }

 private:
  std::unordered_set<const jit::Value*> sizes_;
};

/// An IValue tells a list of optional tensors by the address of its type, and TorchScript makes
/// types of its own. Whoever watches ops would then not see the indices of `index`.
void use_known_list_type(jit::Node& node) {
  const c10::TypePtr& element = c10::getTypePtr<std::optional<at::Tensor>>();
  for (jit::Value* output : node.outputs()) {
    const auto list = output->type()->cast<c10::ListType>();
    if (!list || *list->getElementType() != *element) continue;
    // Under UBSan, the inline `setType` needs a symbol that libtorch hides.
    jit::Node* model = node.owningGraph()->createList(element, {});
    output->copyMetadata(model->output());
    model->destroy();
  }
}

void mark_lines(jit::Graph& graph, std::vector<const SourceLocation*>& lines) {
  SizeFlow flow;
  for (jit::Node* node : nodes_within(*graph.block())) {
    use_known_list_type(*node);
    const c10::Symbol kind = node->kind();
    if (kind == jit::prim::fork) mark_lines(*node->g(jit::attr::Subgraph), lines);
    if (kind == jit::prim::Constant || kind == jit::prim::GetAttr ||
        std::string_view(kind.toQualString()).starts_with("blockgraph::"))
      continue;
    const jit::WithInsertPoint before(node);
    graph.insertNode(make_mark(graph, "arrive",
                               {graph.insertConstant(std::ssize(lines)),
                                graph.insertConstant(flow.only_has_sizes(*node))}));
    lines.push_back(line_of(*node));
  }
}

}  // namespace

MarkedCode::MarkedCode(jit::Function& method) {
  register_marks();
  method.ensure_defined();
  graph_ = with_marked_calls(*jit::toGraphFunction(method).graph());
  apply_autocast(graph_);
  reads_train_mode_ = std::ranges::any_of(nodes_within(*graph_->block()), [](jit::Node* node) {
    // What a call through an interface reads is not known.
    return node->kind() == jit::prim::CallMethod ||
           (node->kind() == jit::prim::GetAttr && node->s(jit::attr::name) == "training");
  });
  mark_lines(*graph_, lines_);
  code_ = jit::Code(graph_, method.name());
}

void MarkedCode::show_ops(FixedMode& mode) const {
  for (const jit::Node* node : nodes_within(*graph_->block())) {
    const c10::FunctionSchema* schema = node->kind().is_aten() ? node->maybeSchema() : nullptr;
    if (schema == nullptr || schema->arguments().size() != node->inputs().size()) continue;
    mode.see(*schema, [&](size_t position) { return jit::toIValue(node->input(position)); });
  }
}

void MarkedCode::run(jit::Stack& stack, ScriptListener& listener) const {
  const RunningScript outer = std::exchange(running_script, {&listener, lines_});
  const auto restore = c10::make_scope_exit([&] { running_script = outer; });
  // A fused kernel would hide its ops, and so would a fork to another thread.
  const jit::GraphOptimizerEnabledGuard plain(false);
  jit::InterpreterState(code_, [](const std::function<void()>& task) { task(); }).run(stack);
}

}  // namespace blockgraph::detail
