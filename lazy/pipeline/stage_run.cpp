#include "blockgraph/lazy/pipeline/stage_run.h"

#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/function.h>

#include <algorithm>

#include "blockgraph/lazy/pipeline/sample_flow.h"
#include "blockgraph/lazy/pipeline/saved_state.h"
#include "blockgraph/lazy/run/random_streams.h"
#include "blockgraph/lazy/tensor/history.h"
#include "blockgraph/lazy/tensor/storage.h"

namespace blockgraph::detail {
namespace {

at::Tensor new_leaf(const at::Tensor& tensor) {
  return tensor.variable_data().set_requires_grad(tensor.requires_grad());
}

/// Returns a copy for a stage to write to, since the sender may have saved the original for its
/// backward.
at::Tensor writable_copy(const at::Tensor& tensor) {
  return at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options()).copy_(tensor);
}

}  // namespace

uint64_t StageRun::seed(bool backward) const {
  return stream_seed(step_.seed, step_.link != nullptr ? step_.ranks()->replica() : 0,
                     {action_.stage, action_.micro_batch, backward});
}

at::Tensor StageRun::admit(const at::Tensor& tensor) const {
  return with_inlet(step_.bring(tensor.variable_data(), action_.stage), tensor.requires_grad());
}

std::vector<at::Tensor> StageRun::gather(Lists received) {
  const GraphData& graph = batch_.staged->graph();
  std::unordered_map<ValueId, at::Tensor> imports;
  for (size_t t = 0; t < received.size(); ++t) {
    const std::vector<ValueId>& values = batch_.staged->cut().transfers[stage_.incoming[t]].values;
    inlets_.emplace_back();
    for (size_t i = 0; i < values.size(); ++i)
      inlets_.back().push_back(history_of(imports[values[i]] = admit(received[t][i])));
  }
  std::vector<at::Tensor> sources;
  for (size_t i = 0; i < stage_.plan.sources().size(); ++i) {
    const ValueId id = stage_.plan.sources()[i];
    if (const auto import = imports.find(id); import != imports.end()) {
      sources.push_back(stage_.plan.writes(i) ? writable_copy(import->second) : import->second);
    } else if (const auto given = batch_.given.find(id); given != batch_.given.end()) {
      const auto& [tensor, earlier, outputs] = given->second;
      sources.push_back(tensor.defined()
                            ? step_.bring(tensor, action_.stage)
                            : step_.batches[earlier].outputs[outputs.at(action_.stage)]);
    } else if (graph[id].role != Role::kInput) {
      sources.push_back(weights_.get(graph[id], action_.stage));
      if (is_split()) later_.add_weight(sources.back());
    } else {
      const size_t position = std::ranges::find(graph.inputs, id) - graph.inputs.begin();
      const at::Tensor input = batch_.origins[position].is_leaf()
                                   ? new_leaf(step_.bring(batch_.inputs[position], action_.stage))
                                   : admit(batch_.inputs[position]);
      if (input.requires_grad()) arguments_.emplace_back(batch_.origins[position], input);
      sources.push_back(stage_.plan.writes(i) ? writable_copy(input) : input);
      if (stage_.plan.writes(i)) batch_.written[position] = sources.back().variable_data();
    }
  }
  return sources;
}

Around StageRun::count_targets_within(Around outer) {
  const GraphData& graph = batch_.staged->graph();
  const auto has_targets = [&](NodeId id) { return graph[id].has(Fact::kIgnoresTargets); };
  if (!step_.is_split() || step_.loss_count ||
      std::ranges::none_of(batch_.staged->cut().nodes[action_.stage], has_targets))
    return outer;
  return [this, &graph, outer = std::move(outer)](NodeId id, std::span<const at::Tensor> inputs,
                                                  RunNode run) {
    if (at::Tensor count = count_targets(graph[id], inputs); count.defined()) {
      static std::mutex mutex;  // Two stages may have a loss, and run on two threads.
      const std::scoped_lock lock(mutex);
      batch_.targets[id] = std::move(count);
    }
    outer ? outer(id, inputs, run) : void(run());
  };
}

StageRun::Lists StageRun::forward(Lists received) {
  const GraphData& graph = batch_.staged->graph();
  const RandomStream stream(seed(false));
  std::vector<at::Tensor> sources = gather(std::move(received));
  std::vector<at::Tensor> written;
  for (size_t i = 0; i < sources.size() && step_.train; ++i) {
    const ValueData& value = graph[stage_.plan.sources()[i]];
    if (stage_.plan.writes(i) && !value.producer && value.role != Role::kInput)
      written.push_back(sources[i]);
  }
  SavedState state(std::move(written));
  const auto time_recomputation = [&step = step_,
                                   action = action_](c10::function_ref<void()> work) {
    step.time({Timeline::Kind::kRecompute, action.stage, action.micro_batch}, work);
  };
  Around around = count_targets_within(state.watch(stage_.checkpointing.start(time_recomputation)));
  if (is_split()) around = later_.watch(std::move(around));
  std::vector<at::Tensor> outputs = stage_.plan.run(std::move(sources), std::exchange(around, {}));
  for (at::Tensor& output : outputs) {
    // A view of a sharded parameter has no data once the pass has ended.
    if (OnDemand::of(output) != nullptr) output = output.clone();
  }
  // Autocast would keep its casts of the whole parameters until the step ends.
  if (step_.replicated != nullptr && !step_.replicated->sharded.empty())
    at::autocast::clear_cache();
  state.copy();
  auto next = outputs.begin();
  Lists lists;
  for (const size_t transfer : stage_.outgoing) {
    lists.emplace_back();
    sent_.emplace_back();
    for (size_t left = batch_.staged->cut().transfers[transfer].values.size(); left > 0;
         --left, ++next) {
      const bool trained = step_.train && next->requires_grad();
      sent_.back().push_back(trained ? torch::autograd::impl::gradient_edge(*next)
                                     : torch::autograd::Edge());
      lists.back().push_back(new_leaf(*next));
    }
  }
  for (const size_t position : stage_.results) {
    if (step_.train && position == 0) loss_ = *next;
    at::Tensor& output = batch_.outputs[position] = next++->detach();
    // The next micro-batch would overwrite it.
    if (position < step_.results && graph.is_written_state(graph.outputs[position]))
      output = output.clone();
    for (const auto& [survivor, written_later] : batch_.survivors) {
      if (survivor.output != position) continue;
      // This backward may have saved it. Otherwise it is filled now, for a hook that captured it.
      written_later ? void(output = copy_with_storage(output)) : fill(survivor, output);
    }
  }
  return lists;
}

StageRun::Lists StageRun::backward(const Lists& gradients) {
  torch::autograd::edge_list roots;
  std::vector<at::Tensor> seeds;
  // The mean over an empty share is not a number, which even a weight of zero would pass on.
  if (loss_.defined() && loss_.requires_grad() && (step_.loss_count || batch_.weight > 0)) {
    roots.push_back(torch::autograd::impl::gradient_edge(loss_));
    seeds.push_back(seed_of(loss_, batch_.weight, step_.loss_count, step_.loss_scale->applied()));
  }
  // The last reader first, as eager's backward would come to them.
  for (size_t t = sent_.size(); t-- > 0;) {
    for (size_t i = 0; i < sent_[t].size(); ++i) {
      const torch::autograd::Edge& edge = sent_[t][i];
      if (!edge.is_valid() || !gradients[t][i].defined()) continue;
      roots.push_back(edge);
      seeds.push_back(gradients[t][i].to(edge.function->input_metadata(edge.input_nr).device()));
    }
  }
  const RandomStream stream(seed(true));
  later_.hold_back();
  run_backward(roots, seeds);
  Lists lists;
  for (const std::vector<AutogradNode>& inlets : std::exchange(inlets_, {}))
    std::ranges::transform(inlets, std::back_inserter(lists.emplace_back()), gradient_at);
  return lists;
}

Gradients StageRun::argument_gradients() const {
  Gradients gradients;
  for (const auto& [origin, input] : arguments_) {
    const at::Tensor gradient = input.is_leaf() ? input.grad() : gradient_at(history_of(input));
    // An inlet's gradient may be expanded or shared, and is still to be scaled in place.
    if (gradient.defined())
      gradients.emplace_back(origin, gradient.to(origin.options(), false, /*copy=*/true));
  }
  return gradients;
}

}  // namespace blockgraph::detail
