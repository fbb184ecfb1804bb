#include "blockgraph/lazy/live/live_checkpointing.h"

#include "blockgraph/lazy/graph/arguments.h"
#include "blockgraph/lazy/graph/block_calls.h"
#include "blockgraph/lazy/graph/effects.h"
#include "blockgraph/lazy/run/generators.h"
#include "blockgraph/lazy/run/random_streams.h"
#include "blockgraph/lazy/tensor/storage.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {

LiveCheckpointing::LiveCheckpointing(const ModelTensors& model,
                                     std::span<const at::Tensor* const> arguments,
                                     CheckpointFrame::Recompute around)
    : tape_(
          Tape::Pointers::kWatched,
          around ? std::move(around) : [](c10::function_ref<void()> work) { work(); }) {
  // By their memory, since ops often get a view, such as a weight's transpose.
  for (const auto& [impl, facts] : model) {
    if (impl->has_storage()) model_by_storage_[impl->storage().unsafeGetStorageImpl()] = &facts;
  }
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i] != nullptr && arguments[i]->has_storage())
      argument_names_.try_emplace(storage_of(*arguments[i]), fmt::format("argument {}", i));
  }
}

Tape::Origin LiveCheckpointing::origin_of(const at::Tensor& tensor) {
  const at::StorageImpl* memory = storage_of(tensor);
  if (const auto known = model_by_storage_.find(memory); known != model_by_storage_.end())
    return {.name = known->second->name, .steady = known->second->role == Role::kParameter};
  if (const auto argument = argument_names_.find(memory); argument != argument_names_.end())
    return {.name = argument->second, .argument = true};
  return {};
}

void LiveCheckpointing::run(const c10::OperatorHandle& op, Stack& stack, Site site) {
  if (site.scope != scope_) {
    scope_ = site.scope;
    tape_.enter(regions_around(scope_));
  }
  Effects effects;
  note_effects(op, stack, effects);
  const auto node = std::make_shared<NodeData>();
  node->op = op;
  node->modes = Modes::current();
  node->random = effects.random;
  node->site = std::move(site);
  // The node's values are positions among its inputs.
  std::vector<at::Tensor> inputs;
  node->arguments = describe_arguments(stack, [&](const at::Tensor& tensor) {
    const ValueId id = node->inputs.emplace_back(ValueId(inputs.size()));
    inputs.push_back(tensor);
    const auto same = [&](const at::Tensor& written) { return written.is_same(tensor); };
    if (std::ranges::any_of(effects.written, same)) node->writes.push_back(id);
    return id;
  });
  at::Generator generator;
  if (node->random) {
    const at::Device device = result_device(op, stack);
    generator = generator_of(*node, device.is_meta() ? at::kCPU : device);
  }

  std::vector<at::Tensor> outputs;
  tape_.run(
      node, inputs, generator, [&](size_t position) { return origin_of(inputs[position]); },
      [&] {
        const auto call = [&] { op.callBoxed(stack); };
        node->random ? draw(generator, *node, call) : call();
        for_each_tensor(stack, [&](const at::Tensor& output) { outputs.push_back(output); });
        return std::span<const at::Tensor>(outputs);
      });
}

}  // namespace blockgraph::detail
