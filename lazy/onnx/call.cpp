#include "blockgraph/lazy/onnx/call.h"

#include <ATen/native/TypeProperties.h>

#include <algorithm>

#include "blockgraph/lazy/graph/same_graph.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail::lowering {

std::string rule_name(std::string_view op) {
  std::string name(short_op(op));
  if (!OpFacts(op).is_aten()) return name;
  if (name.starts_with("__i")) name.erase(2, 1);
  if (name.ends_with('_') && !name.ends_with("__")) name.pop_back();
  return name;
}

Sizes SymbolicGraph::sizes_of(ValueId value) const {
  const at::DimVector& numbers = data[value].type.sizes;
  Sizes sizes(numbers.begin(), numbers.end());
  const bool is_fixed =
      fit == nullptr || (!data[value].producer && data[value].role != Role::kInput);
  for (size_t axis = 0; axis < sizes.size() && !is_fixed; ++axis) {
    const size_t slot = fit->pattern().first_slot(value) + axis;
    const auto* formula = std::get_if<Formula>(&fit->number(slot));
    sizes[axis] = formula != nullptr ? *formula : Formula::dim(fit->dims().size() + slot);
  }
  return sizes;
}

bool SymbolicGraph::varies(NodeId node, size_t argument) const {
  if (fit == nullptr) return false;
  for (auto [slot, end] = fit->pattern().slots_of(node, argument); slot < end; ++slot) {
    const auto* formula = std::get_if<Formula>(&fit->number(slot));
    const auto* real = std::get_if<RealFormula>(&fit->number(slot));
    if (formula != nullptr ? !formula->constant() : real == nullptr || !real->is_constant())
      return true;
  }
  return false;
}

Call::Call(const SymbolicGraph& graph, NodeId node, Builder& builder,
           std::function<Term(ValueId)> read, bool widens)
    : graph_(graph),
      id_(node),
      node_(graph.data[node]),
      builder_(builder),
      read_(std::move(read)),
      name_(rule_name(node_.name())),
      targets_(node_.outputs.empty() ? node_.writes : node_.outputs),
      asked_(node_.arguments.size()),
      widens_(widens) {
  // The result's type shows what `dtype` does, and the others do not concern values.
  ignore({"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "copy",
          "cudnn_enable", "cudnn_enabled", "generator"});
}

size_t Call::ask(std::string_view name) {
  const auto position = node_.op->schema().argumentIndexWithName(name);
  if (!position)
    throw Unsupported(fmt::format("has no argument `{}`, for which its rule asks", name));
  asked_[*position] = true;
  return *position;
}

void Call::ignore(std::initializer_list<std::string_view> names) {
  for (const std::string_view name : names) {
    if (const auto position = node_.op->schema().argumentIndexWithName(name))
      asked_[*position] = true;
  }
}

void Call::require_all_asked() const {
  for (size_t a = 0; a < asked_.size(); ++a) {
    const c10::Argument& formal = node_.op->schema().arguments()[a];
    if (asked_[a] || formal.is_out() || !has(formal.name())) continue;
    const Argument& given = node_.arguments[a];
    if (given.kind != Argument::Kind::kConstant)
      throw Unsupported(fmt::format("has no rule for its argument `{}`", formal.name()));
    if (varies(a) || !formal.default_value() ||
        !is_same_constant(*formal.default_value(), given.constant))
      throw Unsupported(
          fmt::format("has no rule for {}={}", formal.name(), c10::str(given.constant)));
  }
}

bool Call::has(std::string_view name) const {
  const auto position = node_.op->schema().argumentIndexWithName(name);
  if (!position) return false;
  const Argument& argument = node_.arguments[*position];
  return argument.kind != Argument::Kind::kConstant ||
         !(argument.constant.isNone() || argument.constant.isTensor());
}

bool Call::is_tensor(std::string_view name) const {
  const auto position = node_.op->schema().argumentIndexWithName(name);
  return position && node_.arguments[*position].kind == Argument::Kind::kTensor;
}

bool Call::is(std::string_view name, double number) {
  if (!has(name) || is_tensor(name)) return false;
  const size_t position = *node_.op->schema().argumentIndexWithName(name);
  const c10::IValue& given = node_.arguments[position].constant;
  if (varies(position) || !given.isScalar() || !given.toScalar().equal(number)) return false;
  asked_[position] = true;
  return true;
}

Operand Call::operand(ValueId value) {
  if (value == kNoValue) return {};
  return {widens_ ? wide(read_(value)) : read_(value), graph_.sizes_of(value)};
}

Operand Call::tensor(std::string_view name) {
  if (!has(name)) return {};
  if (!is_tensor(name)) throw Unsupported(fmt::format("has no rule where `{}` is no tensor", name));
  return operand(node_.arguments[ask(name)].values[0]);
}

std::vector<Operand> Call::tensors(std::string_view name) {
  std::vector<Operand> operands;
  for (const ValueId value : node_.arguments[ask(name)].values) operands.push_back(operand(value));
  return operands;
}

Term Call::term(std::string_view name, at::ScalarType dtype) {
  if (!has(name)) return {};
  if (is_tensor(name)) return cast(tensor(name), dtype);
  const size_t position = ask(name);
  const c10::IValue& given = node_.arguments[position].constant;
  if (!given.isScalar())
    throw Unsupported(fmt::format("has no rule for {}={}", name, c10::str(given)));
  if (!varies(position)) return builder_.constant(given.toScalar(), dtype);
  return given.isInt() ? builder_.scalar(size(name), dtype) : real_term(position, dtype);
}

Term Call::real_term(size_t position, at::ScalarType dtype) {
  const size_t slot = graph_.fit->pattern().slots_of(id_, position).first;
  const auto& formula = std::get<RealFormula>(graph_.fit->number(slot));
  Term base = builder_.scalar(formula.base, at::kDouble);
  if (std::abs(formula.power) != 1) base = op("Sqrt", {base});
  return cast(formula.power > 0 ? formula.factor * base : formula.factor / base, dtype);
}

Sizes Call::sizes(std::string_view name) {
  if (!has(name)) return {};
  const size_t position = ask(name);
  if (!varies(position)) return as_sizes(integers(name));
  Sizes formulas;
  for (auto [slot, end] = graph_.fit->pattern().slots_of(id_, position); slot < end; ++slot)
    formulas.push_back(std::get<Formula>(graph_.fit->number(slot)));
  return formulas;
}

const c10::IValue& Call::constant(std::string_view name) {
  const size_t position = ask(name);
  if (node_.arguments[position].kind != Argument::Kind::kConstant)
    throw Unsupported(fmt::format("has no rule where `{}` is a tensor", name));
  if (varies(position))
    throw Unsupported(fmt::format("has no rule where `{}` follows a named dimension", name));
  return node_.arguments[position].constant;
}

Axes Call::integers(std::string_view name) {
  if (!has(name)) return {};
  const c10::IValue& given = constant(name);
  return given.isInt() ? Axes{given.toInt()} : given.toIntVector();
}

at::ScalarType Call::promoted(std::initializer_list<std::string_view> names) const {
  at::native::ResultTypeState state;
  for (const std::string_view name : names) {
    if (!has(name)) continue;
    const Argument& argument = node_.arguments[*node_.op->schema().argumentIndexWithName(name)];
    if (argument.kind == Argument::Kind::kConstant) {
      state = at::native::update_result_type_state(argument.constant.toScalar(), state);
      continue;
    }
    const ValueData& value = graph_.data[argument.values[0]];
    at::Tensor example = value.source.get();
    if (!example.defined()) example = at::empty(Axes(value.type.sizes.size(), 0), value.type.dtype);
    state = at::native::update_result_type_state(example, state);
  }
  return at::native::result_type(state);
}

}  // namespace blockgraph::detail::lowering
