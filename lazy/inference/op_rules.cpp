#include "blockgraph/lazy/inference/op_rules.h"

#include <c10/util/flat_hash_map.h>

#include "blockgraph/lazy/tensor/dispatch_keys.h"

namespace blockgraph::detail {

const at::Tensor& OpContext::tensor(size_t position) const {
  static const at::Tensor none;
  return arguments[position].isTensor() ? arguments[position].toTensor() : none;
}

bool OpContext::is_float(const at::Tensor& tensor) {
  return is_plain_float(tensor) && (tensor.unsafeGetTensorImpl()->autograd_meta() == nullptr ||
                                    !tensor._fw_grad(0).defined());
}

bool OpContext::can_read(const at::Tensor& tensor) {
  // Only a deferred tensor, which has the upper key, can be one that the store holds.
  if (is_float(tensor) && (!tensor.key_set().has(kUpperKey) || pending.value_of(tensor) ||
                           weights.held(tensor) == nullptr))
    return true;
  obstacle = "its tensors are not float32 on the CPU";
  return false;
}

bool OpContext::can_read_optional(const at::Tensor& tensor, at::IntArrayRef sizes) {
  return !tensor.defined() || (can_read(tensor) && tensor.sizes() == sizes);
}

OpContext::Value OpContext::make(const char* name, at::IntArrayRef sizes,
                                 PendingValue::Inputs inputs, PendingValue::Kernel kernel,
                                 PendingValue::Kind kind) const {
  auto value = std::make_shared<PendingValue>(kind, sizes, std::move(inputs));
  value->kernel = std::move(kernel);
  value->name = name;
  value->op = number;
  return value;
}

OpContext::Value OpContext::after(Value input, const kernels::Step& step, Value operand) const {
  PendingValue::Inputs inputs;
  const at::IntArrayRef sizes = inputs.emplace_back(std::move(input))->sizes;
  if (operand) inputs.push_back(std::move(operand));
  Value value = make("elementwise", sizes, std::move(inputs), nullptr, PendingValue::Kind::kStep);
  value->step = step;
  return value;
}

OpContext::Value OpContext::after_per_channel(Value input, int64_t dim, kernels::Step::Kind kind,
                                              const at::Tensor& tensor) const {
  if (!tensor.defined()) return input;
  const int64_t channels = tensor.numel();
  const int64_t plane = c10::multiply_integers(at::IntArrayRef(input->sizes).slice(dim)) / channels;
  return after(std::move(input), {kind, kernels::Operand::per_channel(nullptr, channels, plane)},
               pending.read(tensor));
}

// Copying what an op reads lets later steps join its kernel, and so spares a pass over its result.
// That pays only if the copy is much smaller.
at::Tensor OpContext::emit(const Value& value, at::IntArrayRef strides) const {
  constexpr int64_t kAlwaysCopied = 1024;
  const bool in_place = op.schema().is_mutable();
  // The old value loses its reader first, so that the new one can take its memory.
  if (in_place) PendingTensors::replace(tensor(0), value);
  const bool may_attend = value->kind == PendingValue::Kind::kProducts;
  pending.computer.settle(*value, value->numel / (may_attend ? 1 : 4) + kAlwaysCopied);
  return in_place ? tensor(0) : pending.add(value, strides);
}

OpRule rule_for(const c10::OperatorHandle& op) {
  static const auto* const rules = [] {
    auto* all = new ska::flat_hash_map<const c10::FunctionSchema*, OpRule>;
    for (const auto& table :
         {product_rules(), window_rules(), row_rules(), recurrent_rules(), step_rules()}) {
      for (const auto& [name, overload, rule] : table)
        (*all)[&name.handle(overload).schema()] = rule;
    }
    return all;
  }();
  const auto found = rules->find(&op.schema());
  return found != rules->end() ? found->second : nullptr;
}

at::DimVector strides_in(at::MemoryFormat format, at::IntArrayRef sizes) {
  if (format == at::MemoryFormat::Contiguous) return {};
  const std::vector<int64_t> strides = sizes.size() == 4 ? c10::get_channels_last_strides_2d(sizes)
                                                         : c10::get_channels_last_strides_3d(sizes);
  return {strides.begin(), strides.end()};
}

}  // namespace blockgraph::detail
