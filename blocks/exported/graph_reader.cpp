#include "blockgraph/blocks/exported/graph_reader.h"

#include <algorithm>

#include "blockgraph/blocks/exported/operands.h"
#include "blockgraph/blocks/exported/targets.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail::inline exported {
namespace {

using nlohmann::json;

/// Returns the argument that a node has under `name`, or null.
const json* argument_named(const json& node, const std::string& name) {
  for (const json& input : node.at("inputs")) {
    if (input.at("name").get_ref<const std::string&>() == name) return &input.at("arg");
  }
  return nullptr;
}

/// For `x * 2`, Python calls mul.Tensor with a wrapped number and C++ calls mul.Scalar, which does
/// the same. Fusions and named dimensions need to see the number, so this returns the second.
c10::OperatorHandle overload_for_number(const c10::OperatorHandle& op, const json& node) {
  constexpr std::string_view kTensor = "Tensor";
  const auto& [name, overload] = op.operator_name();
  const json* other = argument_named(node, "other");
  if (!name.starts_with("aten::") || !overload.starts_with(kTensor) || other == nullptr ||
      !Alternative(*other).is_number())
    return op;
  const auto scalar =
      c10::Dispatcher::singleton().findSchema({name, "Scalar" + overload.substr(kTensor.size())});
  const auto name_of = &c10::Argument::name;
  const bool fits = scalar && std::ranges::equal(scalar->schema().arguments(),
                                                 op.schema().arguments(), {}, name_of, name_of);
  return fits ? *scalar : op;
}

void for_each_slot(const Operand& operand, const auto& visit) {
  using enum Operand::Kind;
  if (operand.kind == kSlot || operand.kind == kWrappedNumber || operand.kind == kAsReal)
    visit(operand.slot);
  for (const Operand& item : operand.items) for_each_slot(item, visit);
}

/// Lets each value go after its last use, as Python does.
void mark_dead_slots(Routine& routine) {
  std::vector<bool> needed(routine.slots);
  for (const Operand& output : routine.outputs)
    for_each_slot(output, [&](size_t slot) { needed[slot] = true; });
  for (auto each = routine.instructions.rbegin(); each != routine.instructions.rend(); ++each) {
    const auto use = [&](size_t slot) {
      if (!needed[slot]) each->dead.push_back(slot);
      needed[slot] = true;
    };
    for (const Destination& result : each->results) std::ranges::for_each(result.slots, use);
    for (const Operand& operand : each->operands) for_each_slot(operand, use);
  }
}

class GraphReader {
 public:
  explicit GraphReader(const GraphContext& context)
      : context_(context), operands_(context.input_device) {}

  Routine read(const json& graph) {
    Routine routine;
    for (const json& input : graph.at("inputs")) operands_.define(input, /*is_input=*/true);
    routine.inputs = operands_.slots();
    for (const json& node : graph.at("nodes")) {
      // This asserts the dtype and device that a tensor had at the export. The inputs are checked
      // for those, and it would forbid autocast and `to`.
      if (node.at("target") == "torch.ops.aten._assert_tensor_metadata.default") continue;
      routine.instructions.push_back(read_node(node));
    }
    for (const json& output : graph.at("outputs"))
      routine.outputs.push_back(operands_.read(output));
    routine.slots = operands_.slots();
    mark_dead_slots(routine);
    return routine;
  }

 private:
  using Kind = Instruction::Kind;

  Instruction read_node(const json& node) {
    Instruction instruction = instruction_for(node.at("target").get<std::string>()).value();
    const json& metadata = node.at("metadata");
    instruction.line = users_line_in(metadata.value("stack_trace", ""));
    const int call = context_.calls.add_stack(metadata.value("nn_module_stack", ""));
    // Export moves arithmetic on sizes out of its call, and a region may span several calls. If
    // either entered its scope, one call of a module would count as two.
    if (instruction.kind == Kind::kOp || instruction.kind == Kind::kCond ||
        instruction.kind == Kind::kWhile)
      instruction.call = call;
    try {
      instruction.op ? read_by_schema(node, instruction) : read_in_order(node, instruction);
      for (const json& output : node.at("outputs"))
        instruction.results.push_back(operands_.define(output));
      require_whole(instruction);
    } catch (const Error& error) {
      fail("{:.200}{}: {}", instruction.name,
           instruction.line == nullptr ? "" : " (" + short_location(*instruction.line) + ")",
           message_of(error));
    }
    return instruction;
  }

  void read_by_schema(const json& node, Instruction& instruction) {
    instruction.op = overload_for_number(*instruction.op, node);
    const c10::FunctionSchema& schema = instruction.op->schema();
    size_t given = 0;
    for (const c10::Argument& formal : schema.arguments()) {
      if (const json* argument = argument_named(node, formal.name())) {
        instruction.operands.push_back(operands_.read_for(formal, *argument));
        ++given;
      } else if (formal.default_value()) {
        instruction.operands.push_back({.constant = *formal.default_value()});
      } else {
        fail("it lacks the argument {}.", formal.name());
      }
    }
    if (given != node.at("inputs").size()) {
      fail(
          "it has an argument that this libtorch does not know. Export with the PyTorch of its "
          "version.");
    }
    context_.mode.see(schema, [&](size_t position) -> std::optional<c10::IValue> {
      const Operand& operand = instruction.operands[position];
      if (operand.kind != Operand::Kind::kConstant) return std::nullopt;
      return operand.constant;
    });
  }

  void read_in_order(const json& node, Instruction& instruction) {
    for (const json& input : node.at("inputs")) {
      const Alternative argument(input.at("arg"));
      if (argument.kind == "as_graph") {
        instruction.bodies.push_back(read_graph(argument.value.at("graph"), context_));
      } else {
        instruction.operands.push_back(operands_.read(input.at("arg")));
      }
    }
  }

  /// Checks the counts that the interpreter relies on.
  static void require_whole(const Instruction& instruction) {
    using Counts = std::pair<size_t, size_t>;
    const auto [operands, bodies] = [&]() -> Counts {
      switch (instruction.kind) {
        case Kind::kGradMode:
          return {1, 1};
        case Kind::kAutocast:
          return {4, 1};
        case Kind::kCond:
        case Kind::kWhile:
          return {2, 2};
        case Kind::kSize:
        case Kind::kStride:
        case Kind::kAssert:
          return {2, 0};
        case Kind::kConstrain:
          return {3, 0};
        case Kind::kOp:
          return {0, 0};
        default:
          return {1, 0};
      }
    }();
    if (instruction.operands.size() < operands || instruction.bodies.size() != bodies)
      fail("it is damaged: it has the wrong number of arguments.");
  }

  const GraphContext& context_;
  Operands operands_;
};

}  // namespace

Routine read_graph(const json& graph, const GraphContext& context) {
  return GraphReader(context).read(graph);
}

}  // namespace blockgraph::detail::inline exported
