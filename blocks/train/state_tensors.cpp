#include "blockgraph/blocks/train/state_tensors.h"

#include "blockgraph/blocks/part_access.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {

at::Tensor StateTensors::Entry::sharded() const {
  const at::Tensor whole = parameter ? parameter->origin().tensor : at::Tensor();
  return shards_of(whole) != nullptr ? whole : at::Tensor();
}

StateTensors::StateTensors(const Holdings& holdings, const TrainingState& state, int worker) {
  std::vector<Block> parameters = holdings.part().tensors();
  std::erase_if(parameters,
                [](const Block& block) { return block.type() != BlockType::kParameter; });
  std::unordered_map<const at::TensorImpl*, Block> stands_for;
  for (const Block& block : parameters)
    stands_for.emplace(held_part_of(block.origin().tensor).unsafeGetTensorImpl(), block);

  for (const auto& [name, tensors] : state.copies) {
    if (name.find('/') != std::string::npos)
      fail("pipeline: the copies {:?} have a slash in their name. Name them without.", name);
    if (tensors.size() != parameters.size())
      fail("pipeline: the copies {:?} are {} tensors, but pipeline.parameters() has {}.", name,
           tensors.size(), parameters.size());
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (!tensors[i].defined()) continue;
      const at::Tensor held = held_part_of(parameters[i].origin().tensor);
      if (tensors[i].sizes() != held.sizes() || is_lazy(tensors[i])) {
        fail(
            "pipeline: the copy {:?} of {} is {}, and must be a real tensor of the sizes [{}], "
            "which that has in pipeline.parameters().",
            name, parameters[i].path(), TensorType::of(tensors[i]).to_string(),
            fmt::join(held.sizes(), ", "));
      }
      copies.push_back(
          {fmt::format("copy/{}/{}", name, parameters[i].path()), tensors[i], parameters[i]});
      stands_for.emplace(tensors[i].unsafeGetTensorImpl(), parameters[i]);
    }
  }

  // An optimizer of the whole model's parameters has those of the other ranks' stages too.
  std::unordered_set<const at::TensorImpl*> elsewhere;
  for (const Block& block : holdings.held_elsewhere())
    elsewhere.insert(block.origin().tensor.unsafeGetTensorImpl());
  for (const OptimizerRef& optimizer : state.optimizers) {
    const std::string number = optimizers.empty() ? "" : std::to_string(optimizers.size());
    OfOptimizer& own = optimizers.emplace_back(OfOptimizer{.states = states_of(optimizer)});
    std::unordered_set<std::string> keys;
    for (int unregistered = 0; const at::Tensor& tensor : tensors_of(*optimizer.optimizer)) {
      if (elsewhere.contains(tensor.unsafeGetTensorImpl())) continue;
      if (is_lazy(tensor) && !stands_for.contains(tensor.unsafeGetTensorImpl())) {
        fail(
            "pipeline: the optimizer has a tensor of sizes [{}] that has no data and is not among "
            "pipeline.parameters(). Make the optimizer from those, after prepare.",
            fmt::join(tensor.sizes(), ", "));
      }
      const auto found = stands_for.find(tensor.unsafeGetTensorImpl());
      const Entry& entry = own.entries.emplace_back(
          found != stands_for.end()
              ? Entry{fmt::format("optimizer{}/{}/", number, found->second.path()), tensor,
                      found->second}
              : Entry{fmt::format("unregistered{}/{}/{}/", number, worker, unregistered++),
                      tensor});
      if (!keys.insert(entry.key).second)
        fail("pipeline: one optimizer has {} twice, as itself or as a copy.", entry.name());
    }
  }
}

}  // namespace blockgraph::detail
