#include "blockgraph/lazy/run/checkpoint_frame.h"

#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/function.h>

#include <algorithm>

#include "blockgraph/lazy/graph/slice.h"
#include "blockgraph/lazy/run/random_streams.h"
#include "blockgraph/lazy/run/saved_tensors.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {

at::Tensor CheckpointFrame::Claim::take() {
  const std::scoped_lock lock(frame_->mutex_);
  if (!recomputed_.defined()) frame_->recompute();
  if (!recomputed_.defined() || !recomputed_.sizes().equals(layout_.sizes())) {
    fail(
        "backward: {} saved other tensors when it was recomputed than in forward. Turn its "
        "activation checkpointing off.",
        display_path(*frame_->region_.scope));
  }
  return std::exchange(recomputed_, {});
}

CheckpointFrame::CheckpointFrame(std::shared_ptr<const Checkpointing::Layout> layout,
                                 const BlockCall& region, std::shared_ptr<const DrawStarts> draws,
                                 Checkpointing::Recompute runner)
    : layout_(std::move(layout)),
      graph_(*layout_->graph),
      region_(region),
      draws_(std::move(draws)),
      runner_(std::move(runner)) {}

bool CheckpointFrame::has(NodeId node) const {
  return std::ranges::binary_search(
      std::span(layout_->nodes).subspan(region_.begin, region_.end - region_.begin), node);
}

CheckpointFrame::ClaimPtr CheckpointFrame::add_claim(const at::Tensor& like) {
  static const at::Storage nothing = at::detail::empty_cpu({0}, at::kByte).storage();
  auto claim = std::make_shared<Claim>();
  claim->frame_ = shared_from_this();
  claim->layout_ = over_storage(like, nothing);
  claims_.push_back(claim);
  return claim;
}

CheckpointFrame::ClaimPtr CheckpointFrame::claim_value(ValueId value,
                                                       const at::Tensor& over_its_memory) {
  ClaimPtr claim = add_claim(over_its_memory);
  claim->value_ = value;
  return claim;
}

CheckpointFrame::ClaimPtr CheckpointFrame::claim_inner(NodeId node, size_t ordinal,
                                                       const at::Tensor& tensor) {
  ClaimPtr claim = add_claim(tensor);
  claim->node_ = node;
  claim->ordinal_ = ordinal;
  return claim;
}

bool CheckpointFrame::needs_input(ValueId value) const {
  const auto producer = graph_[value].producer;
  return !inputs_.contains(value) && !(producer && has(*producer));
}

void CheckpointFrame::keep_input(NodeId reader, ValueId value, const at::Tensor& tensor,
                                 ClaimPtr claim) {
  Input& input = inputs_[value] = {.claim = std::move(claim), .flags = GradFlags::of(tensor)};
  if (input.claim) return;
  const uint32_t storage = graph_[value].storage;
  const std::vector<NodeId>& writers = graph_.writers[storage];
  // The next replay writes to the model's state again, perhaps before this one's backward.
  const bool overwritten =
      graph_.is_written_state(value) || (!writers.empty() && writers.back() >= reader);
  // No version tells of a change to an inference tensor, nor of a norm's to its statistics.
  const bool unversioned =
      tensor.is_inference() ||
      (!graph_[value].producer && graph_[value].role != Role::kInput && !tensor.requires_grad() &&
       graph_[reader].name().find("_norm") != std::string::npos);
  if (!tensor.has_storage()) {
    input.tensor = tensor;
  } else if (unversioned && writers.empty() && tensor.is_non_overlapping_and_dense() &&
             !(tensor.is_inference() && graph_.uses_offsets())) {
    input.tensor = tensor.clone();  // It may be a small part of its storage.
  } else if (overwritten || unversioned) {
    at::Storage& copy = copies_[storage];
    if (!copy) copy = as_bytes(tensor.storage()).clone().storage();
    input.tensor = over_storage(tensor, copy);
  } else {
    input.tensor = over_storage(tensor, tensor.storage());
    input.version = VersionCheck(tensor);
  }
}

void CheckpointFrame::close() {
  std::vector<NodeId> rerun;
  for (const std::weak_ptr<Claim>& weak : claims_) {
    const ClaimPtr claim = weak.lock();
    if (claim && claim->value_ != kNoValue) claimed_values_.push_back(claim->value_);
    if (claim && claim->value_ == kNoValue) rerun.push_back(claim->node_);
  }
  std::ranges::sort(claimed_values_);
  plan_.emplace(
      graph_,
      slice(graph_, claimed_values_, rerun, {.within = [&](NodeId node) { return has(node); }}),
      claimed_values_);
  std::unordered_map<ValueId, Input> needed;
  for (const ValueId source : plan_->sources()) needed.insert(inputs_.extract(source));
  inputs_ = std::move(needed);
  copies_.clear();
}

at::Tensor CheckpointFrame::fetch_input(ValueId value) const {
  const Input& input = inputs_.at(value);
  if (input.version.is_stale()) {
    const std::string& name = graph_.base_of(value).name;
    fail(
        "backward: {} is recomputed from {}, which has been changed in place since forward. Change "
        "it after backward, or pass a clone.",
        display_path(*region_.scope), name.empty() ? "a tensor" : name);
  }
  const at::Tensor tensor = input.claim ? input.claim->take() : input.tensor;
  return tensor.has_storage() ? with_grad_like(over_storage(tensor, tensor.storage()), input.flags)
                              : tensor;
}

void CheckpointFrame::recompute() {
  if (const auto setting = settings_.find_change(/*of_this_thread=*/false)) {
    fail(
        "backward: {} cannot be recomputed as forward ran it, since the program has changed {}. "
        "Keep that setting until backward has run.",
        display_path(*region_.scope), *setting);
  }
  std::vector<at::Tensor> sources;
  sources.reserve(plan_->sources().size());
  for (const ValueId source : plan_->sources()) sources.push_back(fetch_input(source));
  std::vector<ClaimPtr> of_values;
  std::unordered_multimap<NodeId, ClaimPtr> of_nodes;
  for (const std::weak_ptr<Claim>& weak : claims_) {
    const ClaimPtr claim = weak.lock();
    if (claim && claim->value_ != kNoValue) of_values.push_back(claim);
    if (claim && claim->value_ == kNoValue) of_nodes.emplace(claim->node_, claim);
  }

  const auto collect = [&](NodeId id, std::span<const at::Tensor> inputs, RunNode run) {
    const AutogradMark mark;
    std::span<const at::Tensor> outputs;
    const auto call = [&] { outputs = run(); };
    graph_[id].random ? repeat_draws(draws_->at(id), call) : call();
    const std::vector<AutogradNode> made = mark.nodes_since(inputs, outputs);
    if (const auto [first, last] = of_nodes.equal_range(id); first != last) {
      std::vector<SavedTensor> inner = saved_tensors(made, inputs, outputs);
      std::erase_if(inner, [](const SavedTensor& saved) { return saved.operand.has_value(); });
      for (auto entry = first; entry != last; ++entry) {
        Claim& claim = *entry->second;
        if (claim.ordinal_ < inner.size())
          claim.recomputed_ = inner[claim.ordinal_].tensor.tensor_data();
      }
    }
    // This graph is never differentiated, and would hold what nested regions drop.
    for (const AutogradNode& node : made) node->release_variables();
  };
  // The cache would keep the casts of these stand-ins for the weights.
  const auto restore = c10::make_scope_exit([was = at::autocast::is_autocast_cache_enabled()] {
    at::autocast::set_autocast_cache_enabled(was);
  });
  at::autocast::set_autocast_cache_enabled(false);
  std::vector<at::Tensor> values;
  runner_([&] { values = run_in_sandbox(graph_, *plan_, std::move(sources), collect); });
  for (const ClaimPtr& claim : of_values) {
    const auto position = std::ranges::lower_bound(claimed_values_, claim->value_);
    claim->recomputed_ =
        over_storage(claim->layout_, values[position - claimed_values_.begin()].storage());
  }
}

}  // namespace blockgraph::detail
