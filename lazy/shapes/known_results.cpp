#include "blockgraph/lazy/shapes/known_results.h"

#include <torch/csrc/autograd/functions/basic_ops.h>

#include <bit>

#include "blockgraph/lazy/tensor/history.h"
#include "blockgraph/lazy/tensor/storage.h"

namespace blockgraph::detail {
namespace {

/// Appends all that inference can see of an argument. Returns false for a kind that it does not
/// know.
bool describe_for_inference(const c10::IValue& argument, std::vector<int64_t>& numbers) {
  enum Kind : uint8_t { kNothing, kInteger, kReal, kTruth, kText, kList, kTensor };
  if (argument.isNone() || (argument.isTensor() && !argument.toTensor().defined())) {
    numbers.push_back(kNothing);
  } else if (argument.isInt()) {
    numbers.insert(numbers.end(), {kInteger, argument.toInt()});
  } else if (argument.isDouble()) {
    numbers.insert(numbers.end(), {kReal, std::bit_cast<int64_t>(argument.toDouble())});
  } else if (argument.isBool()) {
    numbers.insert(numbers.end(), {kTruth, int64_t{argument.toBool()}});
  } else if (argument.isString()) {
    const std::string& text = argument.toStringRef();
    numbers.insert(numbers.end(), {kText, std::ssize(text)});
    numbers.insert(numbers.end(), text.begin(), text.end());
  } else if (argument.isList()) {
    numbers.insert(numbers.end(), {kList, std::ssize(argument.toListRef())});
    return std::ranges::all_of(argument.toListRef(), [&](const c10::IValue& item) {
      return describe_for_inference(item, numbers);
    });
  } else if (argument.isTensor() && has_lazy_form(argument.toTensor())) {
    const at::Tensor& tensor = argument.toTensor();
    numbers.insert(numbers.end(),
                   {kTensor, static_cast<int64_t>(tensor.key_set().raw_repr()),
                    static_cast<int64_t>(tensor.scalar_type()), tensor.get_device(),
                    int64_t{tensor.requires_grad()},
                    int64_t{tensor.unsafeGetTensorImpl()->is_wrapped_number()}, tensor.dim()});
    numbers.insert(numbers.end(), tensor.sizes().begin(), tensor.sizes().end());
    numbers.insert(numbers.end(), tensor.strides().begin(), tensor.strides().end());
  } else {
    return false;
  }
  return true;
}

/// Gives `result` a node that leads to the arguments, so that autograd's engine cannot pass it by.
void give_history(at::Tensor& result, const Stack& arguments) {
  torch::autograd::edge_list edges;
  for_each_tensor(arguments, [&](const at::Tensor& argument) {
    if (argument.requires_grad()) edges.push_back(torch::autograd::impl::gradient_edge(argument));
  });
  torch::autograd::create_gradient_edge(
      result, make_autograd_node<torch::autograd::Error>(
                  "it runs autograd's engine, through backward() or grad(), which a lazy forward "
                  "cannot. Train without stages.",
                  std::move(edges)));
}

bool is_plain_new_tensor(const Stack& arguments, const Stack& results) {
  if (results.size() != 1 || !results[0].isTensor()) return false;
  const at::Tensor& result = results[0].toTensor();
  bool is_new = result.defined() && lazy_state(result) != nullptr && result.storage_offset() == 0 &&
                !result.is_conj() && !result.is_neg();
  for_each_tensor(arguments, [&](const at::Tensor& argument) {
    is_new = is_new && !same_storage(argument, result);
  });
  return is_new;
}

}  // namespace

void KnownResults::refresh() {
  constexpr size_t kMaxKnown = 1 << 14;
  if (size_ > kMaxKnown || settings_.find_change()) *this = {};
}

Effects KnownResults::run(const c10::OperatorHandle& op, Stack& stack) {
  const Modes modes = Modes::current();
  Signature& signature = signature_ = {int64_t{modes.grad}, int64_t{modes.inference},
                                       static_cast<int64_t>(modes.default_dtype)};
  const auto describe = [&](const c10::IValue& argument) {
    return describe_for_inference(argument, signature);
  };
  if (!is_aten(op) || op.schema().hasAnyAliasInfo() || modes.any_autocast() ||
      !std::ranges::all_of(stack, describe))
    return run_lazily(op, stack);
  auto& types = types_[op];
  if (const auto known = types.find(signature); known != types.end()) {
    const TensorType& type = known->second;
    at::Tensor result = make_lazy(type.sizes, type.strides, type.dtype, type.device);
    if (type.requires_grad) give_history(result, stack);
    stack = {std::move(result)};
    return {};
  }
  const Stack arguments = stack;
  Effects effects = run_lazily(op, stack);
  if (effects.written.empty() && !effects.random && is_plain_new_tensor(arguments, stack))
    size_ += types.emplace(signature, TensorType::of(stack[0].toTensor())).second ? 1 : 0;
  return effects;
}

}  // namespace blockgraph::detail
