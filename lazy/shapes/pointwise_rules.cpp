#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/TensorIterator.h>
#include <ATen/native/TypeProperties.h>

#include "blockgraph/lazy/graph/arguments.h"
#include "blockgraph/lazy/shapes/rules.h"
#include "blockgraph/lazy/tensor/dispatch_keys.h"
#include "blockgraph/lazy/tensor/lazy_storage.h"

namespace blockgraph::detail {
namespace {

at::ScalarType promoted_dtype(Arguments operands) {
  at::native::ResultTypeState state;
  for (const c10::IValue& operand : operands) {
    if (operand.isScalar()) {
      state = at::native::update_result_type_state(operand.toScalar(), state);
    } else if (const at::Tensor tensor = tensor_or_none(operand); tensor.defined()) {
      state = at::native::update_result_type_state(tensor, state);
    }
  }
  return at::native::result_type(state);
}

at::ScalarType at_least_float(at::ScalarType dtype) {
  return at::isIntegralType(dtype, /*includeBool=*/true) ? c10::get_default_dtype_as_scalartype()
                                                         : dtype;
}

at::ScalarType pointwise_dtype(OpFacts op, Arguments a) {
  if (op.has(Fact::kGivesBool)) return at::kBool;
  if (op.is("where")) {
    const at::ScalarType condition = a[0].toTensor().scalar_type();
    TORCH_CHECK(condition == at::kBool || condition == at::kByte,
                "where expected condition to be a boolean tensor, but got a tensor with dtype ",
                condition);
    return promoted_dtype(a.slice(1));
  }
  // The Scalars of these are settings, not operands.
  if (op.is("angle") || op.is("logit")) {
    return at_least_float(c10::toRealValueType(a[0].toTensor().scalar_type()));
  }
  if (op.is("hardtanh")) return a[0].toTensor().scalar_type();
  return promoted_dtype(a);
}

Tensors of_two_operands(Arguments a) {
  return {elementwise(a.slice(0, 2), promoted_dtype(a.slice(0, 2)))};
}

Tensors reversed_difference(Arguments a) { return of_two_operands({a[1], a[0]}); }

bool of_complex_self(Arguments a) { return a[0].toTensor().is_complex(); }

Tensors complex_angle(Arguments a) {
  const at::Tensor& self = a[0].toTensor();
  return {self.new_empty(self.sizes(), c10::toRealValueType(self.scalar_type()))};
}

Tensors like_self(Arguments a) { return {at::empty_like(a[0].toTensor())}; }

Tensors complex_from_parts(Arguments a) {
  const at::Tensor& first = a[0].toTensor();
  check_same_dtype(first, a[1].toTensor());
  return {elementwise(a, c10::toComplexType(first.scalar_type()))};
}

Tensors prelu_kernel(Arguments a) {
  check_same_dtype(a[0].toTensor(), a[1].toTensor());
  return like_self(a);
}

Tensors contiguous_like_self(Arguments a) {
  return {at::empty_like(a[0].toTensor(), at::MemoryFormat::Contiguous)};
}

Tensors log_sigmoid_forward(Arguments a) {
  const at::Tensor& input = a[0].toTensor();
  return {input.new_empty(input.sizes()), input.new_empty(input.sizes())};
}

Tensors dropout_with_mask(Arguments a) {
  const at::Tensor& input = a[0].toTensor();
  return {at::empty_like(input), at::empty_like(input, input.options().dtype(at::kBool))};
}

Tensors mantissa_and_exponent(Arguments a) {
  const at::Tensor& self = a[0].toTensor();
  return {at::empty_like(self), at::empty_like(self, self.options().dtype(at::kInt))};
}

}  // namespace

at::Tensor elementwise(Arguments operands, at::ScalarType dtype) {
  const RealOps real;
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  at::Device device = at::kCPU;
  at::TensorIteratorConfig config;
  config.check_all_same_dtype(false).set_check_mem_overlap(false);
  config.add_owned_output(at::detail::empty_meta({0}, dtype));
  for_each_tensor(operands, [&](const at::Tensor& operand) {
    if (device.is_cpu()) device = operand.device();
    config.add_owned_const_input(
        at::detail::empty_strided_meta(operand.sizes(), operand.strides(), operand.scalar_type()));
  });
  return lazy_like(config.build().output(), device);
}

at::Tensor pointwise_result(const c10::OperatorHandle& op, Arguments arguments) {
  return elementwise(arguments, pointwise_dtype(facts_of(op), arguments));
}

void add_pointwise_rules(RuleTable& rules) {
  rules.add({"floor_divide", "_add_relu.Tensor", "binomial"}, of_two_operands);
  rules.add({"rsub.Tensor"}, reversed_difference);
  rules.add({"angle"}, complex_angle, of_complex_self);
  rules.add({"hardswish"}, like_self);
  rules.add({"complex", "polar"}, complex_from_parts);
  rules.add({"_prelu_kernel"}, prelu_kernel);
  rules.add({"rrelu_with_noise", "poisson", "_standard_gamma", "_sample_dirichlet"},
            contiguous_like_self);
  rules.add({"log_sigmoid_forward"}, log_sigmoid_forward, on_cpu);
  rules.add({"native_dropout"}, dropout_with_mask);
  rules.add({"frexp.Tensor"}, mantissa_and_exponent);
}

}  // namespace blockgraph::detail
