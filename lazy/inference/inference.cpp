#include "blockgraph/lazy/inference/inference.h"

#include <ATen/CPUGeneratorImpl.h>

#include <map>
#include <unordered_set>

#include "blockgraph/lazy/graph/devices.h"
#include "blockgraph/lazy/graph/type_checks.h"
#include "blockgraph/lazy/inference/inference_steps.h"
#include "blockgraph/lazy/run/runner.h"
#include "blockgraph/lazy/run/stopwatch.h"
#include "blockgraph/lazy/tensor/lazy_storage.h"
#include "blockgraph/lazy/tensor/storage.h"
#include "blockgraph/scope/logger.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

Graph finish_in_place(GraphEditor& editor) {
  eliminate_dead_code(editor);
  rewrite_in_place(editor);
  return editor.finish().graph;
}

/// Times two whole graphs and returns the faster, since a layout pays for its conversions only over
/// many ops.
Graph faster_of(const Graph& packed, const Graph& plain) {
  const GraphData& data = GraphAccess::data(packed);
  std::vector<at::Tensor> inputs;
  for (const ValueId input : data.inputs) inputs.push_back(sample_of(data[input].type));
  const Replay first(data);
  const Replay second(GraphAccess::data(plain));
  const std::array<std::function<void()>, 2> actions{[&] { first.rehearse(inputs, {}); },
                                                     [&] { second.rehearse(inputs, {}); }};
  try {
    const std::vector<double> times = time_each(actions);
    log(LogLevel::kPhases, "with packed convolutions it is {:.2f} times as fast",
        times[1] / times[0]);
    return times[0] < times[1] ? packed : plain;
  } catch (const Error&) {  // The graph reads or checks values, and made-up ones do not pass.
    return packed;
  }
}

/// Gives the graph memory of its own for the literals that still lie in the model's.
Graph take_snapshot(const Graph& optimized, const Graph& traced) {
  std::unordered_map<const at::StorageImpl*, at::Storage> copies;
  for (const ValueData& value : GraphAccess::data(traced).values) {
    const at::Tensor tensor = value.source.literal ? at::Tensor() : value.source.get();
    if (tensor.defined() && tensor.has_storage()) copies[tensor.storage().unsafeGetStorageImpl()];
  }
  GraphData data = GraphAccess::data(optimized);
  for (ValueData& value : data.values) {
    at::Tensor& kept = value.source.kept;
    if (!value.source.literal || kept.is_mkldnn()) continue;
    if (!has_lazy_form(kept)) {
      kept = kept.clone();
    } else if (const auto copy = copies.find(kept.storage().unsafeGetStorageImpl());
               copy != copies.end()) {
      if (!copy->second) copy->second = copy_of(kept.storage());
      kept = over_storage(kept, copy->second);
    }
  }
  return GraphAccess::make(std::move(data));
}

Graph optimize(const Graph& traced) {
  Graph graph = freeze(traced);
  const ModesGuard modes(GraphAccess::data(graph).modes);
  {
    GraphEditor editor(graph);
    Draft& draft = Draft::of(editor);
    purify(draft);
    eliminate_dead_code(editor);
    eliminate_common_subexpressions(editor);
    fold_constants(editor);
    {
      const ModesGuard exact({.grad = false});
      fold_batch_norms(draft);
      if (has_onednn()) pack_linears(draft);
    }
    graph = editor.finish().graph;
  }
  GraphEditor plain(graph);
  GraphEditor packed(graph);
  const bool convolves = has_onednn() && pack_convolutions(Draft::of(packed));
  graph = convolves ? faster_of(finish_in_place(packed), finish_in_place(plain))
                    : finish_in_place(plain);
  return take_snapshot(graph, traced);
}

/// The variant with an `out` argument, if that has a kernel of its own and does not merely copy.
std::optional<c10::OperatorHandle> out_variant(const GraphData& graph, const NodeData& node) {
  if (node.kind != NodeData::Kind::kOp || !node.is_aten() || !node.writes.empty() || node.random ||
      node.reads_values || node.results.size() != 1 || node.outputs.size() != 1 ||
      node.modes.any_autocast()) {
    return std::nullopt;
  }
  const ValueData& result = graph[node.outputs[0]];
  const auto same_dtype = [&](ValueId input) {
    return graph[input].type.dtype == result.type.dtype;
  };
  const auto op = find_variant(*node.op, node.name(), 1);
  const bool fits = op && op->schema().arguments().back().is_out() &&
                    op->hasKernelForDispatchKey(c10::DispatchKey::CPU) && !result.view_of &&
                    result.storage_offset == 0 && is_dense(result.type) &&
                    result.type.numel() > 1 && std::ranges::all_of(node.inputs, same_dtype);
  return fits ? op : std::nullopt;
}

}  // namespace

std::vector<double> time_each(std::span<const std::function<void()>> actions) {
  constexpr int kLeastRounds = 3;
  constexpr int kMostRounds = 50;
  constexpr double kEnoughSeconds = 0.02;
  const Stopwatch all;
  std::vector<double> best(actions.size(), std::numeric_limits<double>::infinity());
  for (int round = 0;
       round < kLeastRounds || (round < kMostRounds && all.seconds() < kEnoughSeconds); ++round) {
    for (size_t i = 0; i < actions.size(); ++i) {
      const Stopwatch one;
      actions[i]();
      best[i] = std::min(best[i], one.seconds());
    }
  }
  return best;
}

at::Tensor sample_of(const TensorType& type) {
  const auto count = extent_of(type) / static_cast<int64_t>(c10::elementSize(type.dtype));
  const at::Tensor data = at::isFloatingType(type.dtype)
                              ? at::rand({count}, at::detail::createCPUGenerator())
                              : at::zeros({count});
  return data.to(type.device, type.dtype).as_strided(type.sizes, type.strides);
}

Inference::Inference(const Graph& traced)
    : graph_(optimize(traced)), planned_(GraphAccess::data(graph_)) {
  plan_buffers();
  replay_.emplace(planned_);
  // Calls may come on other streams than the one that computes the folded weights.
  std::unordered_set<at::Device> devices;
  for (const ValueData& value : planned_.values) {
    if (devices.insert(value.type.device).second) synchronize(value.type.device);
  }
}

void Inference::plan_buffers() {
  GraphData& graph = planned_;
  std::vector<bool> unfit = returned_storages(graph);
  std::vector<size_t> last_use(graph.writers.size());
  for (size_t n = 0; n < graph.nodes.size(); ++n) {
    const NodeData& node = graph.nodes[n];
    for (const ValueId value : node.outputs) last_use[graph[value].storage] = n;
    for (const ValueId value : node.inputs) {
      last_use[graph[value].storage] = n;
      // A buffer's tensor has to keep its shape, and a custom op might keep what it is given.
      const bool known = node.is_aten() || OpFacts(node.name()).is_onednn();
      if (!known || reshapes_in_place(node)) unfit[graph[value].storage] = true;
    }
  }
  std::map<at::DeviceIndex, std::multimap<int64_t, size_t>> free;
  std::multimap<size_t, size_t> busy;
  for (size_t n = 0; n < graph.nodes.size(); ++n) {
    for (; !busy.empty() && busy.begin()->first < n; busy.erase(busy.begin())) {
      const auto& [bytes, device] = buffers_[busy.begin()->second];
      free[device.index()].emplace(bytes, busy.begin()->second);
    }
    NodeData& node = graph.nodes[n];
    const auto op = out_variant(graph, node);
    if (!op || unfit[graph[node.outputs[0]].storage]) continue;
    const ValueData result = graph[node.outputs[0]];
    auto& sizes = free[result.type.device.index()];
    size_t buffer = buffers_.size();
    if (const auto smallest = sizes.lower_bound(bytes_of(result.type)); smallest != sizes.end()) {
      buffer = sizes.extract(smallest).mapped();
    } else {
      buffers_.emplace_back(bytes_of(result.type), result.type.device);
    }
    busy.emplace(last_use[result.storage], buffer);
    placements_.push_back({buffer, result.type});
    graph.inputs.push_back(ValueId(graph.values.size()));
    graph.values.push_back({.type = result.type,
                            .role = Role::kInput,
                            .storage = static_cast<uint32_t>(graph.writers.size())});
    graph.writers.emplace_back();
    node.op = op;
    node.arguments.push_back({.kind = Argument::Kind::kTensor, .values = {graph.inputs.back()}});
    node.inputs.push_back(graph.inputs.back());
  }
  log(LogLevel::kPhases, "{} ops write to {} reused buffers", placements_.size(), buffers_.size());
}

Inference::Streams Inference::streams() const {
  Streams ids;
  const auto on_device =
      std::ranges::find_if(buffers_, [](const auto& buffer) { return !buffer.second.is_cpu(); });
  if (on_device == buffers_.end()) return ids;
  for (const c10::Stream stream : current_streams(on_device->second)) ids.push_back(stream.id());
  return ids;
}

std::vector<at::Tensor> Inference::take_buffers(const Streams& streams) const {
  if (const std::scoped_lock lock(mutex_); idle_.contains(streams))
    return std::move(idle_.extract(streams).mapped());
  const c10::InferenceMode usable_outside(false);
  std::vector<at::Tensor> memory;
  for (const auto& [bytes, device] : buffers_)
    memory.push_back(at::empty({bytes}, at::dtype(at::kByte).device(device)));
  std::vector<at::Tensor> tensors;
  for (const auto& [buffer, type] : placements_) {
    tensors.push_back(memory[buffer]
                          .narrow(0, 0, bytes_of(type))
                          .view(type.dtype)
                          .as_strided(type.sizes, type.strides)
                          .variable_data());
  }
  return tensors;
}

std::vector<at::Tensor> Inference::operator()(std::span<const at::Tensor> inputs) const {
  const ModesGuard modes({.grad = false,
                          .inference = c10::InferenceMode::is_enabled(),
                          .autocast = planned_.modes.autocast});
  const GraphData& data = GraphAccess::data(graph_);
  std::vector<at::Tensor> all = conform_inputs(data, inputs);
  Streams current = streams();
  std::vector<at::Tensor> buffers = take_buffers(current);
  all.insert(all.end(), buffers.begin(), buffers.end());
  std::vector<at::Tensor> outputs = (*replay_)(all);
  const std::scoped_lock lock(mutex_);
  idle_.emplace(std::move(current), std::move(buffers));
  return outputs;
}

}  // namespace blockgraph::detail
