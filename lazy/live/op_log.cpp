#include "blockgraph/lazy/live/op_log.h"

#include "blockgraph/lazy/tensor/storage.h"

namespace blockgraph::detail {

OpLog::OpLog(std::span<const at::Tensor> inputs) {
  graph_.modes = Modes::current();
  for (const at::Tensor& input : inputs) {
    const auto known = values_.find(input.unsafeGetTensorImpl());
    graph_.inputs.push_back(known != values_.end() ? known->second.second
                                                   : define(input, Role::kInput));
  }
}

ValueId OpLog::define(const at::Tensor& tensor, Role role) {
  const ValueId id{static_cast<uint32_t>(graph_.values.size())};
  ValueData value{.role = role, .storage = static_cast<uint32_t>(graph_.writers.size())};
  if (!tensor.is_nested()) value.type = TensorType::of(tensor);
  if (tensor.has_storage() && !tensor.is_nested()) value.storage_offset = tensor.storage_offset();
  if (role == Role::kConstant) value.source.live.emplace(tensor.getIntrusivePtr());
  if (tensor.has_storage()) {
    const auto [base, is_new] =
        bases_.try_emplace(storage_of(tensor), tensor.storage().getWeakStorageImpl(), id);
    if (!is_new) {
      value.view_of = base->second.second;
      value.storage = graph_[*value.view_of].storage;
    }
  }
  if (!value.view_of) graph_.writers.emplace_back();
  graph_.values.push_back(std::move(value));
  values_.insert_or_assign(tensor.unsafeGetTensorImpl(),
                           std::pair(WeakTensor(tensor.getIntrusivePtr()), id));
  return id;
}

ValueId OpLog::value_of(const at::Tensor& tensor) {
  const auto known = values_.find(tensor.unsafeGetTensorImpl());
  if (known != values_.end()) return known->second.second;
  // Autograd's engine makes its results out of sight, and data() gives a new tensor over old
  // memory.
  const AutogradNode history = history_of(tensor);
  const auto base = bases_.find(storage_of(tensor));
  const bool is_derived =
      (history && history->sequence_nr() >= first_history_) ||
      (base != bases_.end() &&
       (graph_[base->second.second].producer || graph_[base->second.second].role == Role::kInput));
  const ValueId value = define(tensor, is_derived ? Role::kActivation : Role::kConstant);
  if (!differentiated_mean_ || !history || !is_derived) return value;
  // The gradient of a mean follows the number of its terms, as a product with that mean would.
  NodeData product = aten_node("mul", "Tensor", {value, *differentiated_mean_});
  product.results = {define(tensor, Role::kActivation)};
  graph_[product.results[0]].view_of.reset();
  return graph_[graph_.append(std::move(product))].results[0];
}

NodeData OpLog::begin(const c10::OperatorHandle& op, const Stack& arguments, const Effects& effects,
                      std::vector<at::Tensor>& inputs) {
  NodeData node{.op = op, .modes = Modes::current(), .random = effects.random && is_aten(op)};
  node.arguments = describe_arguments(
      arguments, [&](const at::Tensor& tensor) { return value_of(inputs.emplace_back(tensor)); });
  for (const at::Tensor& written : effects.written) node.writes.push_back(value_of(written));
  return node;
}

NodeId OpLog::end(NodeData node, const Stack& results) {
  for_each_tensor(results, [&](const at::Tensor& result) {
    node.results.push_back(define(result, Role::kActivation));
    if (const AutogradNode history = history_of(result); history && node.is("mean"))
      means_[history->sequence_nr()] = node.results.back();
  });
  if (results.size() == 1 && results[0].isScalar()) node.expected = results[0];
  return graph_.append(std::move(node));
}

void OpLog::note_backward(const torch::autograd::Node& running) {
  if (const auto mean = means_.find(running.sequence_nr()); mean != means_.end())
    differentiated_mean_ = mean->second;
}

GraphData OpLog::finish(std::span<const at::Tensor> outputs) && {
  for (const at::Tensor& output : outputs) graph_.outputs.push_back(value_of(output));
  return std::move(graph_);
}

}  // namespace blockgraph::detail
