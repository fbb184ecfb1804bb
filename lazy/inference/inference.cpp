#include "blockgraph/lazy/inference/inference.h"

#include <map>
#include <unordered_set>

#include "blockgraph/lazy/graph/devices.h"
#include "blockgraph/lazy/graph/type_checks.h"
#include "blockgraph/lazy/inference/inference_steps.h"
#include "blockgraph/lazy/inference/op_rules.h"
#include "blockgraph/lazy/program/runner.h"
#include "blockgraph/lazy/tensor/lazy_storage.h"
#include "blockgraph/lazy/tensor/storage.h"
#include "blockgraph/scope/logger.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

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

Graph optimize(const Graph& traced, IsHeld is_held) {
  const Graph frozen = freeze(traced, is_held);
  const ModesGuard modes(GraphAccess::data(frozen).modes);
  GraphEditor editor(frozen);
  Draft& draft = Draft::of(editor);
  purify(draft);
  eliminate_dead_code(editor);
  eliminate_common_subexpressions(editor);
  fold_constants(editor);
  {
    const ModesGuard exact({.grad = false});
    fold_into_layers(draft);
  }
  eliminate_dead_code(editor);
  rewrite_in_place(editor);
  return take_snapshot(editor.finish().graph, traced);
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

Inference::Inference(const Graph& traced, IsHeld is_held)
    : graph_(optimize(traced, is_held)), planned_(GraphAccess::data(graph_)) {
  plan_buffers();
  replay_.emplace(planned_);
  // Calls may come on other streams than the one that computes the folded weights.
  std::unordered_set<at::Device> devices;
  for (const ValueData& value : planned_.values) {
    if (value.source.literal) engine_.weights.add(value.source.kept, at::kFloat);
    if (devices.insert(value.type.device).second) synchronize(value.type.device);
  }
}

void Inference::plan_buffers() {
  GraphData& graph = planned_;
  std::vector<bool> unfit = returned_storages(graph);
  std::vector<bool> of_engine(graph.writers.size());
  std::vector<size_t> last_use(graph.writers.size());
  for (size_t n = 0; n < graph.nodes.size(); ++n) {
    const NodeData& node = graph.nodes[n];
    // The engine has memory of its own for its products, and for the ops that it fuses with them.
    const bool is_product = std::ranges::any_of(
        layer_rules(), [&](const NamedRule& layer) { return node.is(layer.op); });
    const bool fused =
        node.op && rule_for(*node.op) && std::ranges::any_of(node.inputs, [&](ValueId id) {
          const ValueData& input = graph[id];
          return of_engine[input.storage] ||
                 (is_product && input.source.literal && is_plain(input.source.kept));
        });
    for (const ValueId value : node.outputs) {
      last_use[graph[value].storage] = n;
      if (fused) unfit[graph[value].storage] = of_engine[graph[value].storage] = true;
    }
    for (const ValueId value : node.inputs) {
      last_use[graph[value].storage] = n;
      // A buffer's tensor has to keep its shape, and a custom op might keep what it is given.
      if (!node.is_aten() || reshapes_in_place(node)) unfit[graph[value].storage] = true;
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
  std::vector<at::Tensor> outputs;
  engine_.run([&] { outputs = (*replay_)(all); });
  const std::scoped_lock lock(mutex_);
  idle_.emplace(std::move(current), std::move(buffers));
  return outputs;
}

}  // namespace blockgraph::detail
