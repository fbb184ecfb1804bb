// The fake accelerator's ops. Each finds the types of its results at once, by running on zeros, and
// leaves the real computation to a stream.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/Event.h>
#include <torch/library.h>

#include "device/fake_runtime.h"

namespace fake {
namespace {

using Stack = torch::jit::Stack;
constexpr c10::DispatchKeySet kCardKeys(c10::DispatchKey::PrivateUse1);

at::Tensor empty_strided_on(at::IntArrayRef sizes, at::IntArrayRef strides,
                            std::optional<at::ScalarType> dtype,
                            std::optional<at::Layout> /*layout*/, std::optional<at::Device> card,
                            std::optional<bool> /*pinned*/) {
  const c10::DeviceGuard guard(*card);
  return at::detail::empty_strided_generic(sizes, strides, allocator(), kCardKeys,
                                           c10::dtype_or_default(dtype));
}

at::Tensor empty_on(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                    std::optional<at::Layout> /*layout*/, std::optional<at::Device> card,
                    std::optional<bool> /*pinned*/, std::optional<at::MemoryFormat> format) {
  const c10::DeviceGuard guard(*card);
  return at::detail::empty_generic(sizes, allocator(), kCardKeys, c10::dtype_or_default(dtype),
                                   format);
}

/// The contents are not kept.
void lay_out(const at::Tensor& tensor, at::IntArrayRef sizes, at::IntArrayRef strides) {
  if (tensor.sizes() == sizes) return;
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  const size_t bytes =
      at::detail::computeStorageNbytes(sizes, strides, tensor.itemsize(), tensor.storage_offset());
  if (bytes <= tensor.storage().nbytes()) return;
  const c10::DeviceGuard guard(tensor.device());
  tensor.storage().set_data_ptr_noswap(allocator()->allocate(bytes));
  tensor.storage().set_nbytes(bytes);
}

const at::Tensor& resize_on(const at::Tensor& tensor, at::IntArrayRef sizes,
                            std::optional<at::MemoryFormat> /*format*/) {
  lay_out(tensor, sizes, c10::contiguous_strides(sizes));
  return tensor;  // NOLINT(bugprone-return-const-ref-from-parameter): the op's signature.
}

void order_after(c10::Stream later, c10::Stream earlier) {
  if (later == earlier) return;
  c10::Event event(kCard);
  event.record(earlier);
  event.block(later);
}

/// As with CUDA, a copy to or from the host blocks it unless told otherwise, and a copy between
/// cards is ordered with the current streams of both.
at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  const c10::Stream own = current_stream(from.is_cpu() ? to.device() : from.device());
  const c10::Stream other = to.is_cpu() ? own : current_stream(to.device());
  note_op_on(own);
  order_after(own, other);
  enqueue(own, [source = memory_of(from), target = to.is_cpu() ? to.tensor_data() : memory_of(to)] {
    const c10::InferenceMode mode(target.is_inference());
    target.variable_data().copy_(source);
  });
  order_after(other, own);
  if (to.is_cpu() || (from.is_cpu() && !non_blocking)) synchronize(own);
  return to;
}

Stack map_tensors(Stack values, const std::function<at::Tensor(const at::Tensor&)>& change) {
  for (c10::IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) value = change(value.toTensor());
    if (!value.isTensorList() && !value.isOptionalTensorList()) continue;
    c10::impl::GenericList list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) list.set(i, map_tensors({list.get(i)}, change)[0]);
    value = list;
  }
  return values;
}

std::vector<at::Tensor> tensors_of(const Stack& values) {
  std::vector<at::Tensor> tensors;
  map_tensors(values, [&](const at::Tensor& tensor) { return tensors.emplace_back(tensor); });
  return tensors;
}

at::Device common_card(const c10::OperatorHandle& op, const Stack& arguments) {
  std::optional<at::Device> card;
  for (const at::Tensor& tensor : tensors_of(arguments)) {
    if (tensor.is_cpu() && tensor.dim() == 0) continue;
    TORCH_CHECK(card.value_or(tensor.device()) == tensor.device(),
                "Expected all tensors to be on the same device, but found ", *card, " and ",
                tensor.device(), " in ", op.operator_name());
    card = tensor.device();
  }
  for (const c10::IValue& argument : arguments) {
    if (!card && argument.isDevice()) card = argument.toDevice();
  }
  return current_stream(card.value_or(kCard)).device();
}

Stack run_on_host(const c10::OperatorHandle& op, Stack arguments, uint64_t seed) {
  if (const auto position = op.schema().argumentIndexWithName("generator"))
    arguments[*position] = at::detail::createCPUGenerator(seed);
  if (const auto position = op.schema().argumentIndexWithName("device"))
    arguments[*position] = at::Device(at::kCPU);
  op.callBoxed(arguments);
  return arguments;
}

/// A tensor of its own with this layout, and with zeros or with the same values.
at::Tensor scratch_like(const at::Tensor& tensor, bool with_values) {
  if (tensor.dim() == 0)
    return with_values || tensor.unsafeGetTensorImpl()->is_wrapped_number()
               ? memory_of(tensor)
               : at::zeros_like(tensor);
  const at::Tensor whole = tensor.as_strided(
      {static_cast<int64_t>(tensor.storage().nbytes() / tensor.itemsize())}, {1}, 0);
  return (with_values ? whole.clone() : at::zeros_like(whole))
      .as_strided(tensor.sizes(), tensor.strides(), tensor.storage_offset());
}

void any_op(const c10::OperatorHandle& op, Stack* stack) {
  const Stack given = torch::jit::pop(*stack, op.schema().arguments().size());
  const at::Device card = common_card(op, given);
  const c10::Stream on = current_stream(card);
  note_op_on(on);
  const auto generator = op.schema().argumentIndexWithName("generator");
  const uint64_t seed = generator ? next_seed(given[*generator], card) : 0;

  const Plain plain;
  Stack scratch;
  const auto rehearse = [&](bool with_values) {
    if (with_values) synchronize(on);
    scratch = map_tensors(given, [&](const at::Tensor& tensor) {
      return scratch_like(memory_of(tensor), with_values);
    });
    return run_on_host(op, scratch, seed);
  };
  Stack results;
  try {
    results = rehearse(op.hasTag(at::Tag::dynamic_output_shape) ||
                       op.hasTag(at::Tag::data_dependent_output));
  } catch (const c10::Error&) {
    results = rehearse(/*with_values=*/true);
  }

  const std::vector<at::Tensor> arguments = tensors_of(given);
  const std::vector<at::Tensor> rehearsed = tensors_of(scratch);
  for (size_t i = 0; i < arguments.size(); ++i)
    lay_out(arguments[i], rehearsed[i].sizes(), rehearsed[i].strides());
  results = map_tensors(results, [&](const at::Tensor& result) {
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (rehearsed[i].is_same(result)) return arguments[i];
    }
    return empty_strided_on(result.sizes(), result.strides(), result.scalar_type(), {}, card, {});
  });
  enqueue(on, [op, seed, inputs = map_tensors(given, memory_of),
               outputs = tensors_of(map_tensors(results, memory_of))] {
    const std::vector<at::Tensor> computed = tensors_of(run_on_host(op, inputs, seed));
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (outputs[i].const_data_ptr() != computed[i].const_data_ptr())
        outputs[i].copy_(computed[i]);
    }
  });
  stack->insert(stack->end(), results.begin(), results.end());
}

/// The CPU's kernel would draw from the CPU's generator.
std::tuple<at::Tensor, at::Tensor> dropout_on(const at::Tensor& x, double rate,
                                              std::optional<bool> /*train*/) {
  const at::Tensor kept = at::empty_like(x).bernoulli_(1 - rate);
  return {x * kept / (1 - rate), kept.to(at::kBool)};
}

}  // namespace

void register_kernels() {
  static auto any = MAKE_TORCH_LIBRARY_IMPL(_, PrivateUse1);
  any.fallback(torch::CppFunction::makeFromBoxedFunction<&any_op>());
  static auto aten = MAKE_TORCH_LIBRARY_IMPL(aten, PrivateUse1);
  aten.impl("empty.memory_format", &empty_on);
  aten.impl("empty_strided", &empty_strided_on);
  aten.impl("resize_", &resize_on);
  aten.impl("_copy_from", &copy_from);
  aten.impl("native_dropout", &dropout_on);
  aten.impl("as_strided", &at::native::as_strided_tensorimpl);
  aten.impl("view", &at::native::view);
  aten.impl("_reshape_alias", &at::native::_reshape_alias);
  aten.impl("unfold", &at::native::unfold);
  // This lets set_data, and so Module::to, move a tensor between the CPU and a card.
  aten.impl("_has_compatible_shallow_copy_type",
            [](const at::Tensor& /*self*/, const at::Tensor& /*from*/) { return true; });
}

}  // namespace fake
