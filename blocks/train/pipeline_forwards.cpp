#include "blockgraph/blocks/train/pipeline_forwards.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <map>
#include <set>

#include "blockgraph/lazy/graph/slice.h"
#include "blockgraph/lazy/graph/type_checks.h"
#include "blockgraph/lazy/tensor/lazy_storage.h"
#include "blockgraph/lazy/tensor/storage.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

constexpr size_t kMaxSnapshotBytes = 4096;

constexpr std::string_view kRunsAhead =
    "With several stages, each rank runs forward ahead of them, without that value. Use tensor ops "
    "such as torch::where, return it among a bg::Loss's metrics, or train without stages.";

bool is_outside_tensor(const ValueData& value) {
  return !value.producer && value.role != Role::kInput;
}

bool has_same_bytes(const at::Storage& a, const at::Storage& b) {
  return a.nbytes() == b.nbytes() && std::memcmp(a.data(), b.data(), a.nbytes()) == 0;
}

/// The gradients of a model's parameters, which forward must leave alone.
class GradientWatch {
 public:
  explicit GradientWatch(const ModelView& model) {
    for (const at::Tensor& tensor : model.registered) {
      if (!tensor.is_leaf() || !tensor.grad().defined()) continue;
      gradients_.push_back(
          {tensor, tensor.grad(), &model.tensors.at(tensor.unsafeGetTensorImpl()).name});
    }
  }

  /// Names the first that forward has dropped or replaced, or that an op of `graph` uses.
  const std::string* find_use(const GraphData& graph) const {
    if (gradients_.empty()) return nullptr;
    std::unordered_set<const at::TensorImpl*> used;
    for (const ValueData& value : graph.values) {
      if (is_outside_tensor(value)) used.insert(value.source.get().unsafeGetTensorImpl());
    }
    for (const auto& [parameter, gradient, name] : gradients_) {
      if (!parameter.grad().is_same(gradient) || used.contains(gradient.unsafeGetTensorImpl()))
        return name;
    }
    return nullptr;
  }

  void restore() const {
    for (const auto& [parameter, gradient, name] : gradients_) parameter.mutable_grad() = gradient;
  }

 private:
  struct Watched {
    at::Tensor parameter, gradient;
    const std::string* name;
  };
  std::vector<Watched> gradients_;
};

[[noreturn]] void refuse_carrying(const std::string& cause, std::string_view remedy) {
  fail("pipeline: {}, so a micro-batch would depend on the one before it. {}", cause, remedy);
}

}  // namespace

void refuse_changed_arguments(const Outcome& outcome, const Leaves& arguments) {
  if (outcome.arguments && std::ranges::all_of(arguments.constants, &Constant::is_comparable))
    refuse_carrying("the function assigns to an argument", "Keep that state in a member.");
}

void refuse_reads_of_changing_tensors(const GraphData& graph, bool trains) {
  for (uint32_t n = 0; n < graph.nodes.size(); ++n) {
    const NodeId id{n};
    if (!graph[id].can_miss() || graph[id].assumed) continue;
    ValueIds read = graph[id].inputs;
    // The sizes of a masked selection, for one, follow from its mask alone.
    if (graph[id].has(Fact::kSizedByIndices)) {
      read.erase(read.begin());
      read.erase(std::remove_if(read.begin(), read.end(),
                                [&](ValueId value) { return can_require_grad(graph[value].type); }),
                 read.end());
    }
    const std::vector<NodeId> earlier =
        slice(graph, read, {}, {.within = [&](NodeId other) { return other < id; }});
    for (const NodeId needed : earlier) read.append(graph[needed].inputs);
    for (const ValueId value : read) {
      const ValueData& base = graph.base_of(value);
      const bool changes = (trains && base.type.requires_grad) || graph.is_written_state(value);
      if (!is_outside_tensor(base) || !changes) continue;
      fail("pipeline: {} reads a value computed from {}, which only its stage's rank holds. {}",
           where(graph[id].site), name_of(base), kRunsAhead);
    }
  }
}

PipelineForwards::PipelineForwards(ModelView model, CaptureOptions options)
    : model_(std::move(model)), options_(std::move(options)) {
  options_.counts_as_call = options_.keeps_draws = true;
  options_.without_values = kRunsAhead;
}

const Recording& PipelineForwards::run(const Invocation& call, bool last) {
  const GradientWatch gradients(model_);
  const auto restore = c10::make_scope_exit([&] { gradients.restore(); });
  Forward& forward =
      forwards_.emplace_back(record(model_, call, options_, last), call.arguments.tensors);
  const GraphData& graph = forward.recording.data();
  const std::vector<Survivor>& survivors = forward.recording.capture.survivors;
  hold_sources(forward);
  if (const std::string* gradient = gradients.find_use(graph)) {
    forwards_.pop_back();
    fail(
        "pipeline: the function uses the grad() of {}, to which every micro-batch adds. Call "
        "zero_grad before the step.",
        *gradient);
  }
  refuse_changed_arguments(forward.recording.shape, call.arguments);
  refuse_reads_of_stale_state(graph);

  // A table that follows from shapes alone is there at once, on every rank and for every stage.
  if (const auto tables = made_of_literals(graph, survivors); !tables.empty())
    carry_out(graph, forward.inputs, tables, {});
  for (const Survivor& survivor : survivors) {
    const at::Tensor tensor(survivor.tensor.lock());
    if (is_lazy(tensor))
      origins_[tensor.unsafeGetTensorImpl()] = {forwards_.size() - 1, survivor.output};
  }
  for (const ValueData& value : graph.values) {
    if (is_outside_tensor(value) && !value.source.temporary &&
        !graph.writers[value.storage].empty())
      written_.insert(storage_of(value.source.get()));
  }
  follow_layouts(forward.recording);
  return forward.recording;
}

void PipelineForwards::hold_sources(Forward& forward) {
  const GraphData& graph = forward.recording.data();
  for (uint32_t v = 0; v < graph.values.size(); ++v) {
    const ValueData& value = graph.values[v];
    if (!is_outside_tensor(value) || value.source.literal) continue;
    const at::Tensor& tensor = forward.held.emplace_back(value.source.get());
    if (!tensor.requires_grad() && tensor.has_storage() && tensor.is_cpu() && !is_lazy(tensor) &&
        tensor.storage().nbytes() <= kMaxSnapshotBytes && graph.writers[value.storage].empty())
      forward.snapshots.emplace_back(ValueId{v}, copy_with_storage(tensor));
  }
}

void PipelineForwards::refuse_reads_of_stale_state(const GraphData& graph) const {
  for (uint32_t n = 0; n < graph.nodes.size() && !written_.empty(); ++n) {
    const NodeId id{n};
    if (!graph[id].can_miss() || graph[id].assumed) continue;
    for (const NodeId needed : slice(graph, {}, {&id, 1})) {
      for (const ValueId input : graph[needed].inputs) {
        const ValueData& base = graph.base_of(input);
        // A norm that updates its running statistics normalises by those of the batch.
        if (graph[needed].has(Fact::kUpdatesStatistics) &&
            std::ranges::count(graph[needed].writes, input) > 0)
          continue;
        if (!is_outside_tensor(base) || !written_.contains(storage_of(base.source.get()))) continue;
        refuse_carrying(fmt::format("{} {} that follows from {}, which forward changes",
                                    where(graph[id].site), graph[id].read, name_of(base)),
                        "Keep that value in a plain C++ member, or use it in tensor ops alone.");
      }
    }
  }
}

void PipelineForwards::follow_layouts(const Recording& recording) {
  for (const auto& [original, lazy] : recording.capture.reshaped) {
    reshaped_.emplace_back(original, original.tensor_data());
    original.unsafeGetTensorImpl()->shallow_copy_from(lazy.getIntrusivePtr());
  }
}

void PipelineForwards::restore_layouts() {
  for (; !reshaped_.empty(); reshaped_.pop_back()) {
    const auto& [original, was] = reshaped_.back();
    original.unsafeGetTensorImpl()->shallow_copy_from(was.getIntrusivePtr());
  }
}

void PipelineForwards::plan(PipelinePlans& plans, PipelineStep& step) {
  restore_layouts();
  std::map<std::pair<size_t, size_t>, std::vector<Reader>> readers;
  for (size_t number = 0; number < forwards_.size(); ++number) {
    const Forward& forward = forwards_[number];
    const GraphData& graph = forward.recording.data();
    MicroBatch& batch = step.batches[number];
    batch.staged = plans.plan(forward.recording.capture.graph);
    for (const auto& [value, snapshot] : forward.snapshots) {
      if (!has_same_bytes(snapshot.storage(), graph[value].source.get().storage()))
        batch.given[value] = {.tensor = snapshot};
    }
    for (const Survivor& survivor : forward.recording.capture.survivors) {
      if (is_lazy(at::Tensor(survivor.tensor.lock()))) batch.survivors.push_back({survivor});
    }
    const auto note = [&](ValueId id, std::optional<NodeId> node) {
      if (!is_outside_tensor(graph[id])) return;
      const auto found = origins_.find(graph[id].source.get().unsafeGetTensorImpl());
      if (found != origins_.end())
        readers[{found->second.batch, found->second.output}].push_back({number, id, node});
    };
    for (uint32_t n = 0; n < graph.nodes.size() && !origins_.empty(); ++n) {
      for (const ValueId input : graph.nodes[n].inputs) note(input, NodeId{n});
    }
    for (const ValueId output : graph.outputs) note(output, std::nullopt);
  }
  std::map<size_t, std::vector<Delivery>> deliveries;
  for (const auto& [origin, of_one] : readers)
    carry({origin.first, origin.second}, of_one, step, deliveries[origin.first]);
  for (const auto& [number, more] : deliveries) {
    MicroBatch& batch = step.batches[number];
    if (!more.empty()) batch.staged = plans.with_deliveries(*batch.staged, more);
  }
}

void PipelineForwards::carry(const Origin& origin, std::span<const Reader> readers,
                             PipelineStep& step, std::vector<Delivery>& deliveries) {
  MicroBatch& maker = step.batches[origin.batch];
  const GraphData& made_in = maker.staged->graph();
  const ValueId made = made_in.outputs[origin.output];
  const int home = maker.staged->cut().output_stages[origin.output];
  const bool is_argument = !made_in[made].producer;
  std::map<int, size_t> outputs{{home, origin.output}};
  std::optional<int> writing_stage;
  std::set<int> stages;
  for (const auto& [number, value, node] : readers) {
    MicroBatch& batch = step.batches[number];
    const GraphData& graph = batch.staged->graph();
    const int stage = node ? batch.staged->cut().stages[index(*node)] : step.stages() - 1;
    const std::string reader = node ? where(graph[*node].site) : "the function";
    if (step.train && made_in[made].type.requires_grad && node && graph[*node].modes.grad &&
        !graph[*node].has(Fact::kCutsHistory)) {
      refuse_carrying(reader + " reads a member that forward then replaces, history and all",
                      "Store it detached, as eager accumulation would need too.");
    }
    if (stage < home && !is_argument) {
      refuse_carrying(fmt::format("{} in stage {} reads {} in stage {}", reader, stage,
                                  made_in.describe(made), home),
                      "Put both in one stage.");
    }
    const auto [output, is_new] =
        outputs.try_emplace(stage, made_in.outputs.size() + deliveries.size());
    if (is_new) deliveries.push_back({origin.output, stage});
    batch.given[value].batch = origin.batch;
    batch.given[value].output_by_stage[stage] = output->second;
    stages.insert(stage);
    if (!graph.writers[graph[value].storage].empty()) writing_stage = stage;
  }
  if (!writing_stage) return;
  const auto shares_memory = [&](const MicroBatch::Kept& other) {
    return made_in[made_in.outputs[other.survivor.output]].storage == made_in[made].storage;
  };
  if (stages.size() > 1 || std::ranges::count_if(maker.survivors, shares_memory) > 1) {
    refuse_carrying(fmt::format("forward keeps {}, and then writes to it beside other uses",
                                made_in.describe(made)),
                    "Keep one tensor over that memory, and use it in one stage.");
  }
  MicroBatch::Kept& kept = *std::ranges::find_if(maker.survivors, shares_memory);
  kept.survivor.output = outputs.at(*writing_stage);
  kept.written_later = true;
}

void PipelineForwards::finish(const PipelineStep& step) const {
  for (const MicroBatch& batch : step.batches) {
    for (const MicroBatch::Kept& kept : batch.survivors)
      fill(kept.survivor, batch.outputs[kept.survivor.output]);
  }
  // Where another rank's stage has reshaped a tensor, forward has to find that shape here too.
  std::unordered_set<const at::TensorImpl*> seen;
  for (auto forward = forwards_.rbegin(); forward != forwards_.rend(); ++forward) {
    for (const auto& [original, lazy] : forward->recording.capture.reshaped) {
      if (!seen.insert(original.unsafeGetTensorImpl()).second ||
          (original.sizes() == lazy.sizes() && original.dtype() == lazy.dtype()))
        continue;
      poison(lazy.storage(), "another rank holds this tensor, so here it has a shape and no data.");
      original.unsafeGetTensorImpl()->shallow_copy_from(lazy.getIntrusivePtr());
    }
  }
}

void PipelineForwards::abandon() {
  restore_layouts();
  if (forwards_.empty()) return;
  // What the last forward still writes to is no part of a setup that happens once.
  std::unordered_set<const at::TensorImpl*> recurring;
  const GraphData& last = forwards_.back().recording.data();
  for (const ValueData& value : last.values) {
    if (is_outside_tensor(value) && !last.writers[value.storage].empty())
      recurring.insert(value.source.get().unsafeGetTensorImpl());
  }
  const auto happens_once = [&](const ValueData& value) {
    return !is_statistic(value) && !recurring.contains(value.source.get().unsafeGetTensorImpl());
  };
  for (const Forward& forward : forwards_) {
    carry_out(forward.recording.data(), forward.inputs, forward.recording.capture.survivors,
              {.writes = happens_once, .detached = true});
  }
}

}  // namespace blockgraph::detail
