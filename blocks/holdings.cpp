#include "blockgraph/blocks/holdings.h"

#include "blockgraph/blocks/part_access.h"
#include "blockgraph/blocks/tree.h"

namespace blockgraph::detail {

Holdings::Holdings(const Block& root, const PipelineStep& step)
    : part_(PartAccess::of_stages(root, step.batches.back().staged->traced(),
                                  [&](int stage) { return step.is_local(stage); })) {
  const StagedGraph& staged = *step.batches.back().staged;
  if (step.link != nullptr && step.link->rank() > 0) {
    const auto is_earlier = [&](int stage) { return step.worker_of(stage) < step.link->rank(); };
    for (const Block& tensor : PartAccess::of_stages(root, staged.traced(), is_earlier).tensors())
      held_earlier_.insert(Tree::index_of(tensor));
  }
  for (int stage = 0; stage < std::ssize(step.devices); ++stage) {
    if (!step.is_local(stage)) continue;
    for (const ValueId source : staged.stages()[stage].plan.sources())
      homes_.try_emplace(staged.graph()[source].name, step.devices[stage]);
  }
}

bool Holdings::is_first_holder(const Block& tensor) const {
  return !held_earlier_.contains(Tree::index_of(tensor));
}

std::optional<at::Device> Holdings::home_of(const Block& tensor) const {
  const auto found = homes_.find(tensor.path());
  return found != homes_.end() ? std::optional(found->second) : std::nullopt;
}

std::optional<at::Device> Holdings::only_home() const {
  const auto is_elsewhere = [&](const auto& entry) {
    return entry.second != homes_.begin()->second;
  };
  if (homes_.empty() || std::ranges::any_of(homes_, is_elsewhere)) return std::nullopt;
  return homes_.begin()->second;
}

}  // namespace blockgraph::detail
