#include "blockgraph/lazy/graph/arguments.h"

namespace blockgraph::detail {

std::vector<Argument> describe_arguments(const Stack& arguments,
                                         c10::function_ref<ValueId(const at::Tensor&)> value_of) {
  const auto id_of = [&](const c10::IValue& item) {
    return item.isTensor() && item.toTensor().defined() ? value_of(item.toTensor()) : kNoValue;
  };
  std::vector<Argument> described(arguments.size());
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::IValue& value = arguments[i];
    if (value.isTensor() && value.toTensor().defined()) {
      described[i] = {.kind = Argument::Kind::kTensor, .values = {id_of(value)}};
    } else if (value.isTensorList() || value.isOptionalTensorList()) {
      described[i].kind =
          value.isTensorList() ? Argument::Kind::kTensorList : Argument::Kind::kOptionalTensorList;
      for (const c10::IValue& item : value.toListRef()) described[i].values.push_back(id_of(item));
    } else {
      described[i].constant = value;
    }
  }
  return described;
}

NodeData aten_node(KnownOp op, const char* overload, std::initializer_list<ValueId> values,
                   std::initializer_list<c10::IValue> constants) {
  NodeData node{.op = op.handle(overload), .modes = Modes::current(), .implied = true};
  node.modes.grad = false;
  for (const ValueId value : values) {
    node.arguments.push_back({.kind = Argument::Kind::kTensor, .values = {value}});
  }
  for (const c10::IValue& constant : constants) node.arguments.push_back({.constant = constant});
  return node;
}

at::Device result_device(const c10::OperatorHandle& op, const Stack& stack) {
  const auto position = op.schema().argumentIndexWithName("device");
  if (position && stack[*position].isDevice()) return stack[*position].toDevice();
  at::Device device = at::kCPU;
  for_each_tensor(stack, [&](const at::Tensor& tensor) {
    if (device.is_cpu()) device = tensor.device();
  });
  return device;
}

void replace_tensors(c10::IValue& value, c10::function_ref<at::Tensor(const at::Tensor&)> visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) value = visit(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    c10::impl::GenericList list = value.toList().copy();  // The caller may still hold the original.
    for (size_t i = 0; i < list.size(); ++i) {
      c10::IValue item = list.get(i);
      replace_tensors(item, visit);
      list.set(i, std::move(item));
    }
    value = list;
  }
}

void for_each_tensor(at::ArrayRef<c10::IValue> values,
                     c10::function_ref<void(const at::Tensor&)> visit) {
  for (const c10::IValue& value : values) {
    if (value.isTensor()) {
      if (value.toTensor().defined()) visit(value.toTensor());
    } else if (value.isTensorList() || value.isOptionalTensorList()) {
      for_each_tensor(value.toListRef(), visit);
    }
  }
}

}  // namespace blockgraph::detail
