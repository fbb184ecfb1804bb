#include "blockgraph/lazy/inference/op_rules.h"

#include <c10/util/flat_hash_map.h>

#include "blockgraph/lazy/tensor/dispatch_keys.h"

namespace blockgraph::detail {

const at::Tensor& OpContext::tensor(size_t position) const {
  static const at::Tensor none;
  return arguments[position].isTensor() ? arguments[position].toTensor() : none;
}

OpRule rule_for(const c10::OperatorHandle& op) {
  static const auto* const rules = [] {
    auto* all = new ska::flat_hash_map<const c10::FunctionSchema*, OpRule>;
    for (const auto& table : {layer_rules(), step_rules()}) {
      for (const auto& [name, overload, rule] : table)
        (*all)[&name.handle(overload).schema()] = rule;
    }
    (*all)[&KnownOp("scaled_dot_product_attention").handle().schema()] = attention_rule;
    return all;
  }();
  const auto found = rules->find(&op.schema());
  return found != rules->end() ? found->second : nullptr;
}

bool is_plain(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kOrdinary({c10::DispatchKey::CPU, c10::DispatchKey::AutogradCPU,
                                           c10::DispatchKey::ADInplaceOrView,
                                           c10::DispatchKey::AutocastCPU, kUpperKey});
  const at::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  return tensor.defined() && kOrdinary.isSupersetOf(tensor.key_set()) &&
         tensor.scalar_type() == at::kFloat && tensor.numel() > 0 &&
         (impl->autograd_meta() == nullptr || !tensor._fw_grad(0).defined());
}

PendingValue::Ptr after_step(PendingValue::Ptr input, kernels::Step step,
                             std::vector<float> constants) {
  auto value =
      std::make_shared<PendingValue>(PendingValue::Kind::kStep, input->sizes, input->channel_dim);
  value->input = std::move(input);
  value->step = step;
  value->constants = std::move(constants);
  return value;
}

std::vector<float> floats_of(const at::Tensor& tensor) {
  const c10::MaybeOwned<at::Tensor> dense = tensor.expect_contiguous();
  const auto* data = dense->const_data_ptr<float>();
  return {data, data + tensor.numel()};
}

}  // namespace blockgraph::detail
