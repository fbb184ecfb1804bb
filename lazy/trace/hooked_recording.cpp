#include "blockgraph/lazy/trace/hooked_recording.h"

namespace blockgraph::detail {

HookedRecording::HookedRecording(const ModelView& model, Placer& placer, Recorder& recorder,
                                 Precisions& precisions)
    : index_(*model.index),
      recorder_(recorder),
      runner_(std::in_place, index_, model.hooks, placer, owners_in(model.tensors), precisions) {
  recorder.number_aside = [this](const CallStack& stack) {
    if (!runner_->running()) return kNone;
    ops_.emplace_back(*runner_->running(), Placer::location_of(stack));
    return kNone - static_cast<int>(ops_.size());
  };
}

void HookedRecording::begin(std::span<const at::Tensor> inputs) {
  for (const at::Tensor& input : inputs) runner_->add_argument(input);
}

void HookedRecording::on_op(const c10::OperatorHandle& op, Stack& stack) {
  runner_->around(op, stack, [&] { recorder_.on_op(op, stack); });
}

void HookedRecording::finish(std::span<at::Tensor> results) {
  runner_->finish([&](auto visit) {
    std::ranges::for_each(results, visit);
    return true;
  });
}

void HookedRecording::stop() {
  recorder_.number_aside = nullptr;
  runner_.reset();
}

Site HookedRecording::site_of(int op, std::span<const Site> sites, const ScopePtr& root) {
  const auto& [hook, location] = ops_[kNone - op - 1];
  const LabelPtr& label = index_.labels[hook.block];
  ScopePtr call = hook.first_op < std::ssize(sites) ? sites[hook.first_op].scope : nullptr;
  while (call && &call->config() != label->config.get()) call = call->previous();
  // The recording has failed before the call's first op.
  if (!call) call = hook.block == 0 ? root : std::make_shared<Scope>(root, label);
  ScopePtr& region = regions_[{call.get(), hook.is_before}];
  if (!region) {
    region = std::make_shared<Scope>(call, hook.region(index_), call->call_number());
  }
  return {.scope = region, .location = location, .placement = Placement::kExact};
}

}  // namespace blockgraph::detail
