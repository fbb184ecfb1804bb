#include "blockgraph/blocks/train/holdings.h"

#include "blockgraph/blocks/part_access.h"
#include "blockgraph/blocks/tree.h"
#include "blockgraph/lazy/defer/recipe.h"
#include "blockgraph/lazy/tensor/storage.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {

Holdings::Holdings(const Block& root, const PipelineStep& step)
    : part_(PartAccess::of_stages(root, step.batches.back().staged->traced(),
                                  [&](int stage) { return step.is_local(stage); })) {
  const StagedGraph& staged = *step.batches.back().staged;
  const int own = step.link != nullptr ? step.ranks()->worker() : 0;
  const auto is_earlier = [&](int stage) { return step.worker_of(stage) < own; };
  if (own > 0) {
    for (const Block& tensor : PartAccess::of_stages(root, staged.traced(), is_earlier).tensors())
      held_earlier_.insert(Tree::index_of(tensor));
  }
  std::unordered_map<const at::TensorImpl*, size_t> positions;
  for (int stage = 0; stage < step.stages(); ++stage) {
    const Plan& plan = staged.stages()[stage].plan;
    for (size_t i = 0; i < plan.sources().size(); ++i) {
      const ValueData& value = staged.graph()[plan.sources()[i]];
      if (step.is_local(stage) && !step.devices.empty())
        homes_.try_emplace(value.name, step.devices[stage]);
      const at::Tensor tensor = value.source.get();
      if (value.producer || value.role != Role::kConstant || value.source.temporary ||
          !tensor.defined() || !tensor.is_leaf() || !(tensor.requires_grad() || plan.writes(i)))
        continue;
      const auto [position, is_new] =
          positions.try_emplace(tensor.unsafeGetTensorImpl(), unregistered_.size());
      if (is_new) add_unregistered({tensor, false, true});
      unregistered_[position->second].is_here |= step.is_local(stage);
      unregistered_[position->second].is_first_holder &= !is_earlier(stage);
    }
  }
  for (WeakUnregistered& other : unregistered_) other.is_first_holder &= other.is_here;
  const auto is_elsewhere = [&](const auto& entry) {
    return entry.second != homes_.begin()->second;
  };
  if (!homes_.empty() && std::ranges::none_of(homes_, is_elsewhere))
    only_home_ = homes_.begin()->second;
}

std::vector<Block> Holdings::held_elsewhere() const {
  std::unordered_set<int> here;
  for (const Block& tensor : part_.tensors()) here.insert(Tree::index_of(tensor));
  std::vector<Block> others = Part(PartAccess::block(part_)).tensors();
  std::erase_if(others, [&](const Block& tensor) { return here.contains(Tree::index_of(tensor)); });
  return others;
}

std::vector<Holdings::Unregistered> Holdings::unregistered() const {
  std::vector<Unregistered> alive;
  for (const auto& [weak, is_here, is_first] : unregistered_) {
    if (!weak.expired()) alive.push_back({at::Tensor(weak.lock()), is_here, is_first});
  }
  return alive;
}

void Holdings::add_unregistered(const Unregistered& other) {
  std::erase_if(unregistered_,
                [](const WeakUnregistered& known) { return known.tensor.expired(); });
  unregistered_.push_back(
      {WeakTensor(other.tensor.getIntrusivePtr()), other.is_here, other.is_first_holder});
}

bool Holdings::is_first_holder(const Block& tensor) const {
  return !held_earlier_.contains(Tree::index_of(tensor));
}

std::optional<at::Device> Holdings::home_of(const Block& tensor) const {
  const auto found = homes_.find(tensor.path());
  return found != homes_.end() ? found->second : only_home_;
}

void Holdings::drop_stale(c10::function_ref<bool(const at::Tensor&)> has_changed) const {
  std::vector<at::Tensor> others;
  for (const Block& block : held_elsewhere()) {
    if (has_lazy_form(block.origin().tensor)) others.push_back(block.origin().tensor);
  }
  for (const std::vector<at::Tensor>& tied : group_tied(others)) {
    if (shards_of(tied.front()) == nullptr && std::ranges::any_of(tied, has_changed))
      leave_to_other_rank(tied);
  }
}

void require_held_data(const at::Tensor& tensor, std::string_view name) {
  const LazyState* state = lazy_state(held_part_of(tensor));
  if (state == nullptr) return;
  if (!state->absence.empty()) {
    fail(
        "pipeline: this rank is to read {}, which {}. To change the stages of a trained model, "
        "call save, and then load with the new ones.",
        name, state->absence);
  }
  fail(
      "pipeline: {} has no data yet. Call prepare, and then blockgraph::materialize or "
      "load_weights on the pipeline's part().",
      name);
}

}  // namespace blockgraph::detail
