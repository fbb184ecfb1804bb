#include "blockgraph/lazy/graph/print.h"

#include <ostream>
#include <range/v3/view/transform.hpp>

#include "blockgraph/lazy/graph/type_checks.h"
#include "blockgraph/scope/text.h"

namespace blockgraph {
namespace detail {
namespace {

std::string attribute_text(const c10::Argument& formal, const c10::IValue& value) {
  if (value.isDouble()) return fmt::format("{:g}", value.toDouble());
  if (value.isBool()) return value.toBool() ? "true" : "false";
  if (value.isInt()) {
    // The dispatcher passes enums as integers.
    c10::TypePtr type = formal.real_type();
    if (const auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
    if (type->kind() == c10::TypeKind::ScalarTypeType)
      return std::string(dtype_name(value.toScalarType()));
    if (type->kind() == c10::TypeKind::MemoryFormatType) return c10::str(value.toMemoryFormat());
    if (type->kind() == c10::TypeKind::LayoutType) return c10::str(value.toLayout());
  }
  return c10::str(value);
}

std::string reference(ValueId id) {
  return id == kNoValue ? "None" : fmt::format("%{}", index(id));
}

std::string references(std::span<const ValueId> ids) {
  return fmt::to_string(fmt::join(ids | ranges::views::transform(reference), ", "));
}

std::string definition(const GraphData& graph, ValueId id) {
  const ValueData& value = graph[id];
  return fmt::format("{}: {}{}", reference(id), value.type.to_string(),
                     value.view_of ? " view of " + reference(*value.view_of) : "");
}

/// Unlike `attribute_text`, which is for labels, this tells any two values apart.
std::string exact_text(const c10::Argument& formal, const c10::IValue& value) {
  if (value.isTensor()) return "None";
  if (value.isGenerator())
    return fmt::format("Generator(seed={})", value.toGenerator().current_seed());
  if (!value.isDouble()) return attribute_text(formal, value);
  const std::string text = fmt::format("{}", value.toDouble());
  return text.find_first_not_of("-0123456789") == text.npos ? text + ".0" : text;
}

std::string call_text(const NodeData& node) {
  constexpr std::array kListsOfFunction{"inputs", "results", "saved"};
  std::vector<std::string> arguments;
  for (size_t i = 0; i < node.arguments.size(); ++i) {
    const Argument& argument = node.arguments[i];
    std::string text = argument.kind == Argument::Kind::kConstant
                           ? exact_text(node.op->schema().arguments()[i], argument.constant)
                           : references(argument.values);
    if (argument.kind != Argument::Kind::kConstant && argument.kind != Argument::Kind::kTensor)
      text = fmt::format("[{}]", text);
    if (!argument.expression.empty()) text = argument.expression;
    arguments.push_back(fmt::format(
        "{}={}", node.op ? node.op->schema().arguments()[i].name() : kListsOfFunction.at(i), text));
  }
  return fmt::format("{}({})", node.op ? c10::toString(node.op->operator_name()) : node.name(),
                     fmt::join(arguments, ", "));
}

/// Names the modes in which a node differs from its graph, each after a comma.
std::string modes_text(const Modes& modes, const Modes& around) {
  std::string text;
  if (modes.grad != around.grad) text += modes.grad ? ", with grad" : ", without grad";
  if (modes.inference != around.inference)
    text += modes.inference ? ", in inference mode" : ", outside inference mode";
  for (size_t i = 0; i < modes.autocast.size(); ++i) {
    const bool is_said =
        i > 0 && modes.autocast[i] == modes.autocast[0] && modes.autocast[0] != around.autocast[0];
    if (modes.autocast[i] == around.autocast[i] || is_said) continue;
    text += modes.autocast[i] == at::ScalarType::Undefined
                ? ", without autocast"
                : fmt::format(", autocast to {}", dtype_name(modes.autocast[i]));
  }
  if (modes.default_dtype != around.default_dtype)
    text += fmt::format(", default dtype {}", dtype_name(modes.default_dtype));
  return text;
}

std::string node_line(const GraphData& graph, const NodeData& node) {
  std::vector<std::string> outputs;
  for (const ValueId id : node.outputs) outputs.push_back(definition(graph, id));

  std::string line = node.kind == NodeData::Kind::kGuard ? "guard " : "";
  if (!outputs.empty()) line = fmt::format("{} = ", fmt::join(outputs, ", "));
  line += call_text(node);
  if (node.kind == NodeData::Kind::kGuard) line += " == " + c10::str(node.expected);
  line += "  # " + call_title(*node.site.scope);
  if (node.site.placement == Placement::kGuessed) line += ", guessed";
  if (node.site.location.line != 0) line += ", " + short_location(node.site.location);
  return node.implied ? line : line + modes_text(node.modes, graph.modes);
}

}  // namespace

std::string_view role_name(Role role) {
  constexpr std::array kNames{"input", "parameter", "buffer", "constant", "activation", "output"};
  return kNames.at(static_cast<size_t>(role));
}

std::vector<std::string> changed_attributes(const NodeData& node) {
  std::vector<std::string> texts;
  for (size_t i = 0; i < node.arguments.size(); ++i) {
    const c10::IValue& value = node.arguments[i].constant;
    if (value.isNone() || value.isTensor()) continue;
    const c10::Argument& formal = node.op->schema().arguments()[i];
    const std::string& expression = node.arguments[i].expression;
    const std::string text = expression.empty() ? attribute_text(formal, value) : expression;
    if (formal.default_value() && text == attribute_text(formal, *formal.default_value())) continue;
    texts.push_back(fmt::format("{}={}", formal.name(), text));
  }
  return texts;
}

}  // namespace detail

std::ostream& operator<<(std::ostream& stream, const Graph& graph) {
  const detail::GraphData& data = detail::GraphAccess::data(graph);
  for (const std::string& note : data.notes) stream << "# " << note << '\n';
  for (const Value& value : graph.values()) {
    if (value.producer()) continue;
    stream << detail::definition(data, value.id()) << " = " << detail::role_name(value.role())
           << (value.name().empty() ? "" : " ") << value.name() << '\n';
  }
  for (const detail::NodeData& node : data.nodes) stream << detail::node_line(data, node) << '\n';
  return stream << "return " << detail::references(data.outputs) << '\n';
}

}  // namespace blockgraph
