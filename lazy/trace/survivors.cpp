#include "blockgraph/lazy/trace/survivors.h"

#include <torch/csrc/autograd/variable.h>

#include <algorithm>

#include "blockgraph/lazy/defer/recipe.h"
#include "blockgraph/lazy/graph/slice.h"
#include "blockgraph/lazy/run/random_streams.h"
#include "blockgraph/lazy/run/sandbox.h"
#include "blockgraph/lazy/tensor/dispatch_keys.h"
#include "blockgraph/lazy/tensor/history.h"
#include "blockgraph/lazy/tensor/lazy_storage.h"
#include "blockgraph/lazy/tensor/storage.h"
#include "blockgraph/scope/logger.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

/// Which values follow from the sources and the nodes that a caller accepts.
class Derivable {
 public:
  Derivable(const GraphData& graph, c10::function_ref<bool(ValueId)> has_source,
            c10::function_ref<bool(const NodeData&)> accepts)
      : graph_(graph), values_(graph.values.size()), spoiled_(graph.writers.size()) {
    for (uint32_t v = 0; v < graph.values.size(); ++v)
      values_[v] = !graph.values[v].producer && has_source(ValueId{v});
    for (const NodeData& node : graph.nodes) {
      const bool runs = accepts(node) && std::ranges::all_of(node.inputs, std::cref(*this));
      nodes_.push_back(runs);
      for (const ValueId output : node.outputs) values_[index(output)] = runs;
      for (const ValueId written : node.writes) {
        if (!runs) spoiled_[graph[written].storage] = true;
      }
    }
  }

  bool operator()(ValueId id) const { return values_[index(id)] && !spoiled_[graph_[id].storage]; }
  bool runs(NodeId id) const { return nodes_[index(id)]; }

 private:
  const GraphData& graph_;
  std::vector<bool> values_, spoiled_, nodes_;
};

class CarryingOut {
 public:
  CarryingOut(const GraphData& graph, std::span<const at::Tensor> inputs,
              const CarryOutOptions& options)
      : graph_(graph), inputs_(inputs), options_(options) {}

  void run(std::span<const Survivor> survivors) {
    const Derivable derivable(
        graph_, [&](ValueId id) { return source_of(id).defined() && !is_lazy(source_of(id)); },
        [](const NodeData& /*node*/) { return true; });
    choose_state();
    if (!std::ranges::all_of(
            state_, [&](ValueId id) { return derivable(id) || !is_statistic(graph_[id]); }))
      std::erase_if(state_, [&](ValueId id) { return is_statistic(graph_[id]); });

    std::vector<ValueId> wanted;
    for (const Survivor& survivor : survivors) wanted.push_back(graph_.outputs[survivor.output]);
    wanted.insert(wanted.end(), state_.begin(), state_.end());
    std::erase_if(wanted, std::not_fn(std::cref(derivable)));
    std::vector<NodeId> draws;
    for (uint32_t n = 0; options_.draws && n < graph_.nodes.size(); ++n) {
      if (graph_.nodes[n].random && derivable.runs(NodeId{n})) draws.push_back(NodeId{n});
    }
    const std::unordered_map<ValueId, at::Tensor> results = compute(wanted, draws);

    for (const Survivor& survivor : survivors) {
      const auto result = results.find(graph_.outputs[survivor.output]);
      const at::Tensor lazy(survivor.tensor.lock());
      if (result != results.end()) {
        fill(survivor, options_.detached ? result->second.detach() : result->second);
      } else if (is_lazy(lazy)) {
        poison(lazy.storage(),
               "forward kept this tensor from a lazy run that could not compute it, so it has a "
               "shape and no data. Assign or clear what holds it.");
      }
    }
    for (const ValueId id : state_) {
      if (!results.contains(id) && source_of(id).has_storage() && !is_lazy(source_of(id)))
        withhold(source_of(id), name_of(graph_[id]));
    }
  }

 private:
  at::Tensor source_of(ValueId id) const {
    if (graph_[id].role != Role::kInput) return graph_[id].source.get();
    return inputs_[std::ranges::find(graph_.inputs, id) - graph_.inputs.begin()];
  }

  void choose_state() {
    for (uint32_t v = 0; options_.writes && v < graph_.values.size(); ++v) {
      const ValueData& value = graph_.values[v];
      if (!value.producer && !value.source.temporary && graph_.is_written_state(ValueId{v}) &&
          options_.writes(value))
        state_.push_back(ValueId{v});
    }
  }

  /// Computes the `wanted` values. The result is empty if an op throws.
  std::unordered_map<ValueId, at::Tensor> compute(std::span<const ValueId> wanted,
                                                  std::span<const NodeId> draws) const {
    Sandbox sandbox;
    for (const ValueId id : state_) {
      if (std::ranges::count(wanted, id) > 0) sandbox.expose(source_of(id));
    }
    const Plan plan(graph_, slice(graph_, wanted, draws), wanted);
    std::vector<at::Tensor> sources;
    for (const ValueId id : plan.sources()) {
      // A trace may have pretended that the model is on another device.
      if (sources.emplace_back(source_of(id)).device() != graph_[id].type.device)
        sandbox.protect(sources.back(), graph_[id].type.device);
    }
    std::unordered_map<ValueId, at::Tensor> results;
    try {
      PrivateDraws private_draws;
      const auto outputs =
          sandbox.run(graph_, plan, std::move(sources), private_draws.around(graph_));
      if (options_.draws) private_draws.commit();
      for (size_t i = 0; i < wanted.size(); ++i) results[wanted[i]] = outputs[i];
    } catch (const c10::Error& error) {
      log(LogLevel::kWarnings, "the tensors that forward keeps cannot be computed: {}",
          message_of(error));
    }
    return results;
  }

  const GraphData& graph_;
  std::span<const at::Tensor> inputs_;
  const CarryOutOptions& options_;
  /// The model's tensors whose writes last.
  std::vector<ValueId> state_;
};

}  // namespace

void fill(const Survivor& survivor, const at::Tensor& real) {
  const at::Tensor lazy(survivor.tensor.lock());
  if (!is_lazy(lazy)) return;
  lazy.unsafeGetTensorImpl()->shallow_copy_from(real.getIntrusivePtr());
  if (real.is_inference()) return;
  namespace variable = torch::autograd::impl;
  variable::set_version_counter(lazy, variable::version_counter(real));
  if (!real.requires_grad() || lazy.requires_grad()) return;
  const at::AutoGradMode grad(true);
  // It takes the very place of `real` in autograd's graph, so that it can be asked for a gradient.
  variable::set_gradient_edge(lazy, variable::gradient_edge(real.grad_fn() ? real : real.alias()));
  if (real.retains_grad()) lazy.retain_grad();
}

std::vector<Survivor> made_of_literals(const GraphData& graph,
                                       std::span<const Survivor> survivors) {
  if (survivors.empty()) return {};
  const Derivable derivable(
      graph,
      [&](ValueId id) { return graph[id].source.literal && !is_lazy(graph[id].source.kept); },
      [](const NodeData& node) { return !node.random; });
  std::vector<Survivor> found;
  std::ranges::copy_if(survivors, std::back_inserter(found), [&](const Survivor& survivor) {
    const ValueId id = graph.outputs[survivor.output];
    return derivable(id) && !graph[id].type.requires_grad;
  });
  return found;
}

bool is_statistic(const ValueData& value) {
  return value.role == Role::kBuffer &&
         (value.name.ends_with("running_mean") || value.name.ends_with("running_var") ||
          value.name.ends_with("num_batches_tracked"));
}

void carry_out(const GraphData& graph, std::span<const at::Tensor> inputs,
               std::span<const Survivor> survivors, const CarryOutOptions& options) {
  const UnseenOps unseen;
  CarryingOut(graph, inputs, options).run(survivors);
}

}  // namespace blockgraph::detail
