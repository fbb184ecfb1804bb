#include "blockgraph/blocks/scripted/script_values.h"

#include <ATen/ops/scalar_tensor.h>

#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

c10::TypePtr without_optional(const c10::TypePtr& type) {
  return type->kind() == c10::OptionalType::Kind ? type->containedType(0) : type;
}

/// Gives a container the kind that `type` asks for. What does not fit is left to the schema's
/// check.
c10::IValue script_value(const Given& given, const c10::TypePtr& wanted) {
  const c10::TypePtr type = without_optional(wanted);
  if (!given.is_container) {
    const bool widens = given.value.isInt() && type->kind() == c10::FloatType::Kind;
    return widens ? c10::IValue(given.value.toScalar().toDouble()) : given.value;
  }
  const auto checked = [&](const Given& part, const c10::TypePtr& element) {
    c10::IValue value = script_value(part, element);
    if (!value.type()->isSubtypeOf(*element))
      fail("a {} cannot hold a {}.", type->repr_str(), value.type()->repr_str());
    return value;
  };
  if (const auto list = type->cast<c10::ListType>()) {
    c10::impl::GenericList items(list->getElementType());
    for (const Given& part : given.parts) items.push_back(checked(part, list->getElementType()));
    return items;
  }
  const auto dict = type->cast<c10::DictType>();
  if (dict && dict->getKeyType()->kind() == c10::StringType::Kind) {
    c10::impl::GenericDict items(dict->getKeyType(), dict->getValueType());
    for (const Given& part : given.parts)
      items.insert(part.key, checked(part, dict->getValueType()));
    return items;
  }
  const auto tuple = type->cast<c10::TupleType>();
  if (!tuple || tuple->elements().size() != given.parts.size())
    fail("a container of {} cannot be passed for a {}.", given.parts.size(), type->repr_str());
  std::vector<c10::IValue> items;
  for (const Given& part : given.parts)
    items.push_back(checked(part, tuple->elements()[items.size()]));
  if (tuple->name()) return c10::ivalue::Tuple::createNamed(std::move(items), tuple);
  return c10::ivalue::Tuple::create(std::move(items));
}

}  // namespace

std::vector<c10::IValue> script_arguments(const c10::FunctionSchema& method, c10::IValue module,
                                          std::span<const Given> arguments) {
  const std::vector<c10::Argument>& formals = method.arguments();
  std::vector<c10::IValue> stack{std::move(module)};
  std::unordered_map<std::string, c10::IValue> named;
  const auto type_at = [&](size_t position) -> c10::TypePtr {
    if (position < formals.size()) return formals[position].type();
    return c10::AnyType::get();
  };
  for (const Given& argument : arguments) {
    if (!argument.key.empty()) {
      const size_t position = method.argumentIndexWithName(argument.key).value_or(formals.size());
      if (!named.try_emplace(argument.key, script_value(argument, type_at(position))).second)
        fail("{} is given twice.", argument.key);
    } else if (stack.size() == 1 && argument.is_container &&
               without_optional(type_at(1))->kind() == c10::TensorType::Kind) {
      for (const Given& part : argument.parts)
        stack.push_back(script_value(part, type_at(stack.size())));
    } else {
      stack.push_back(script_value(argument, type_at(stack.size())));
    }
  }
  try {
    method.checkAndNormalizeInputs(stack, named);
  } catch (const std::exception& error) {
    fail("{}", message_of(error));
  }
  return stack;
}

void add_script_results(const c10::IValue& result, std::vector<at::Tensor>& tensors) {
  if (result.isTensor()) {
    tensors.push_back(result.toTensor());
  } else if (result.isNone()) {
    tensors.emplace_back();
  } else if (result.isScalar()) {
    tensors.push_back(at::scalar_tensor(result.toScalar(), result.toScalar().type()));
  } else if (result.isTuple()) {
    for (const c10::IValue& item : result.toTupleRef().elements())
      add_script_results(item, tensors);
  } else if (result.isList()) {
    for (const c10::IValue& item : result.toListRef()) add_script_results(item, tensors);
  } else if (result.isGenericDict()) {
    for (const auto& item : result.toGenericDict()) add_script_results(item.value(), tensors);
  } else {
    fail("the result holds a {}, and only tensors, numbers and None can be returned.",
         result.type()->repr_str());
  }
}

}  // namespace blockgraph::detail
