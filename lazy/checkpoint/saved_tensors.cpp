#include "blockgraph/lazy/checkpoint/saved_tensors.h"

#include <torch/csrc/autograd/functions/basic_ops.h>
#include <torch/csrc/autograd/variable.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include <algorithm>
#include <unordered_set>

#include "blockgraph/lazy/tensor/history.h"
#include "blockgraph/scope/logger.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

namespace compiled = torch::dynamo::autograd;
using torch::autograd::SavedVariable;
using SavedArguments = std::unordered_map<const SavedVariable*, compiled::TensorArg*>;

// An explicit instantiation may name a private member. This one hands `_saved_variables`, to which
// libtorch gives no access, to a friend function.
template <auto kMember>
struct SavedArgumentsAccess {
  friend const SavedArguments& saved_arguments(const compiled::TensorArgs& arguments) {
    return arguments.*kMember;
  }
};
const SavedArguments& saved_arguments(const compiled::TensorArgs& arguments);
template struct SavedArgumentsAccess<&compiled::TensorArgs::_saved_variables>;

void warn_of_unlisted(const torch::autograd::Node& node, const std::exception& error) {
  // An Error node stands for a backward that does not exist, and saves nothing.
  if (dynamic_cast<const torch::autograd::Error*>(&node) != nullptr) return;
  static std::mutex mutex;
  static std::unordered_set<std::string> warned;
  if (const std::scoped_lock lock(mutex); !warned.insert(node.name()).second) return;
  log(LogLevel::kWarnings,
      "autograd's node {} does not list the tensors that it saved, so checkpointing keeps them in "
      "memory: {}",
      node.name(), message_of(error));
}

std::optional<size_t> find_operand(const at::Tensor& saved, std::span<const at::Tensor> inputs,
                                   std::span<const at::Tensor> outputs) {
  size_t position = 0;
  for (const auto operands : {inputs, outputs}) {
    for (const at::Tensor& operand : operands) {
      if (operand.has_storage() &&
          operand.storage().unsafeGetStorageImpl() == saved.storage().unsafeGetStorageImpl()) {
        return position;
      }
      ++position;
    }
  }
  return std::nullopt;
}

}  // namespace

std::vector<AutogradNode> AutogradMark::nodes_since(std::span<const at::Tensor> inputs,
                                                    std::span<const at::Tensor> outputs) const {
  std::vector<AutogradNode> nodes;
  const uint64_t end = at::sequence_number::peek();
  if (end == first_) return nodes;
  std::unordered_set<const void*> seen;
  const auto take = [&](const AutogradNode& node) {
    if (node && node->sequence_nr() >= first_ && node->sequence_nr() < end &&
        node->thread_id() == at::RecordFunction::currentThreadId() &&
        seen.insert(node.get()).second) {
      nodes.push_back(node);
    }
  };
  for (const auto operands : {outputs, inputs}) {
    for (const at::Tensor& tensor : operands) {
      take(history_of(tensor));
      if (tensor.is_view()) take(history_of(tensor._base()));
    }
  }
  for (size_t done = 0; done < nodes.size();) {
    for (const torch::autograd::Edge& edge : nodes[done++]->next_edges()) take(edge.function);
  }
  std::ranges::sort(nodes, {}, [](const AutogradNode& node) { return node->sequence_nr(); });
  return nodes;
}

std::vector<SavedTensor> saved_tensors(std::span<const AutogradNode> nodes,
                                       std::span<const at::Tensor> inputs,
                                       std::span<const at::Tensor> outputs, bool with_scalars) {
  std::vector<SavedTensor> saved;
  for (const AutogradNode& node : nodes) {
    // Only `compiled_args`, which exists for compiled autograd, makes a node list what it saved.
    compiled::AutogradCompilerCall call(compiled::SizeInput::STATIC);
    try {
      compiled::CompiledNodeArgs collector(call, call.node_calls.lookup(node));
      node->compiled_args(collector);
    } catch (const std::exception& error) {
      warn_of_unlisted(*node, error);
      continue;
    }
    const SavedArguments& found = saved_arguments(call.tensor_args);
    std::vector<std::pair<const SavedVariable*, compiled::TensorArg*>> ordered(found.begin(),
                                                                               found.end());
    std::ranges::sort(ordered, {}, [](const auto& entry) { return entry.second->id; });
    for (const auto& [variable, argument] : ordered) {
      if (!argument->defined()) continue;
      const at::Tensor& tensor = call.tensor_args.inputs[argument->index()];
      if (!tensor.has_storage() || tensor.layout() != at::kStrided ||
          (tensor.numel() <= 1 && !with_scalars))
        continue;
      saved.push_back(
          {const_cast<SavedVariable*>(variable), tensor, find_operand(tensor, inputs, outputs)});
    }
  }
  return saved;
}

}  // namespace blockgraph::detail
