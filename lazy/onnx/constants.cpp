#include "blockgraph/lazy/onnx/constants.h"

#include <algorithm>

#include "blockgraph/lazy/graph/same_graph.h"
#include "blockgraph/lazy/graph/slice.h"
#include "blockgraph/lazy/run/sandbox.h"
#include "blockgraph/lazy/tensor/lazy_tensor.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail::lowering {
namespace {

bool follows_sizes(const SymbolicGraph& graph, NodeId id) {
  const NodeData& node = graph.data[id];
  for (size_t a = 0; a < node.arguments.size(); ++a) {
    if (graph.varies(id, a)) return true;
  }
  return std::ranges::any_of(node.outputs, [&](ValueId output) {
    return !std::ranges::all_of(graph.sizes_of(output),
                                [](const Formula& size) { return size.constant().has_value(); });
  });
}

bool has_same_bits(const at::Tensor& a, const at::Tensor& b) {
  const auto bytes = [](const at::Tensor& x) {
    return x.detach().cpu().contiguous().view(-1).view(at::kByte);
  };
  return a.sizes() == b.sizes() && bytes(a).equal(bytes(b));
}

/// Whether what a tensor holds before the last write to it has any effect but on those writes, as a
/// flag for the first call has. Such a tensor is state, even if later calls leave it as it is.
bool shows_old_contents(const GraphData& graph, const Constants& constants, ValueId tensor) {
  const uint32_t own = graph[tensor].storage;
  std::vector<bool> is_reached(graph.writers.size());
  for (size_t n = 0; n < graph.nodes.size(); ++n) {
    const NodeData& node = graph.nodes[n];
    const auto is_old = [&](ValueId id) {
      return graph[id].storage == own ? NodeId(n) <= graph.writers[own].back()
                                      : bool(is_reached[graph[id].storage]);
    };
    if (std::ranges::none_of(node.inputs, is_old)) continue;
    if (!constants.is_constant(NodeId(n)) || node.can_miss()) return true;
    for (const ValueId id : node.outputs) is_reached[graph[id].storage] = true;
    for (const ValueId id : node.writes) is_reached[graph[id].storage] = true;
  }
  is_reached[own] = false;
  const auto is_shown = [&](const ValueData& value) {
    return !value.producer && is_reached[value.storage];
  };
  return std::ranges::any_of(graph.values, is_shown) ||
         std::ranges::any_of(graph.outputs,
                             [&](ValueId id) { return is_reached[graph[id].storage]; });
}

/// The nodes of a graph that follow from its inputs and its state.
struct DataFlow {
  explicit DataFlow(const GraphData& graph) : constants({graph}, changing_sources(graph)) {
    for (size_t n = 0; n < graph.nodes.size(); ++n) {
      const NodeData& node = graph.nodes[n];
      if (constants.follows_data(NodeId(n)) && !node.is("slice") && !node.is("alias"))
        nodes.emplace_back(NodeId(n));
    }
  }

  static std::vector<ValueId> changing_sources(const GraphData& graph) {
    std::vector<ValueId> sources;
    for (size_t v = 0; v < graph.values.size(); ++v) {
      const ValueData& value = graph.values[v];
      const bool is_written = !value.source.temporary && !graph.writers[value.storage].empty();
      if (!value.producer &&
          (value.role == Role::kInput || value.source.member != nullptr || is_written))
        sources.emplace_back(ValueId(v));
    }
    return sources;
  }

  Constants constants;
  /// Slices are left out, since libtorch's C++ skips one that keeps all.
  std::vector<NodeId> nodes;
};

bool is_close(const at::Tensor& a, const at::Tensor& b) {
  constexpr double kRounding = 1e-5;
  if (a.sizes() != b.sizes() || a.scalar_type() != b.scalar_type()) return false;
  return (a.const_data_ptr() == b.const_data_ptr() && a.strides() == b.strides()) ||
         at::allclose(a, b, kRounding, kRounding, /*equal_nan=*/true);
}

}  // namespace

at::Tensor stored_tensor(const ValueData& value) {
  at::Tensor tensor = value.source.get();
  if (!tensor.defined())
    fail("export_onnx: {} has been destroyed. Keep its model alive.", name_of(value));
  if (is_lazy(tensor)) {
    fail("export_onnx: {} has no data yet. Call blockgraph::materialize or load_weights first.",
         name_of(value));
  }
  return tensor;
}

Constants::Constants(const SymbolicGraph& graph, std::span<const ValueId> inputs)
    : data_(graph.data), inputs_(inputs.begin(), inputs.end()) {
  // A view has the causes of its memory, and those of the op that took it.
  std::vector<Cause> of_memory(data_.writers.size());
  std::vector<Cause> of_value(data_.values.size());
  for (const ValueId input : inputs) of_memory[data_[input].storage] = Cause::kData;
  for (size_t n = 0; n < data_.nodes.size(); ++n) {
    const NodeData& node = data_.nodes[n];
    Cause cause = follows_sizes(graph, NodeId(n)) ? Cause::kSizes : Cause::kNothing;
    if (node.random) cause = Cause::kData;
    for (const ValueId input : node.inputs)
      cause = std::max({cause, of_value[index(input)], of_memory[data_[input].storage]});
    for (const ValueId output : node.outputs) of_value[index(output)] = cause;
    for (const ValueId written : node.writes) {
      if (!node.has(Fact::kSetsAutogradFlag)) of_memory[data_[written].storage] = cause;
    }
    causes_.push_back(cause);
  }
}

bool Constants::follows_data(ValueId value, NodeId reader) const {
  const ValueData& data = data_[value];
  const auto shares = [&](ValueId input) { return data_[input].storage == data.storage; };
  const auto brings_data = [&](NodeId writer) { return writer < reader && follows_data(writer); };
  return (data.producer && follows_data(*data.producer)) || std::ranges::any_of(inputs_, shares) ||
         std::ranges::any_of(data_.writers[data.storage], brings_data);
}

std::vector<at::Tensor> Constants::compute(std::span<const ValueId> values, NodeId last,
                                           const std::map<ValueId, at::Tensor>& given) const {
  const auto within = [&](NodeId node) { return node <= last && is_constant(node); };
  const Plan plan(data_, slice(data_, values, {}, {.within = within}), values);
  std::vector<at::Tensor> sources;
  for (const ValueId id : plan.sources()) {
    const auto found = given.find(id);
    sources.push_back(found != given.end() ? found->second : stored_tensor(data_[id]));
  }
  std::vector<at::Tensor> results = Sandbox().run(data_, plan, std::move(sources));
  for (at::Tensor& result : results) result = result.detach();
  return results;
}

std::map<ValueId, at::Tensor> find_settled(const SymbolicGraph& graph) {
  const GraphData& data = graph.data;
  std::vector<ValueId> inputs;
  std::vector<ValueId> candidates;
  for (size_t v = 0; v < data.values.size(); ++v) {
    const ValueData& value = data.values[v];
    if (value.producer || value.source.temporary) continue;
    if (value.role == Role::kInput || value.source.member != nullptr) {
      inputs.push_back(ValueId(v));
    } else if (!data.writers[value.storage].empty()) {
      candidates.push_back(ValueId(v));
    }
  }
  // A candidate that turns out to be state may make state of others, so this goes on until none
  // does.
  for (std::vector<ValueId> unsettled; !candidates.empty(); unsettled.clear()) {
    const Constants constants(graph, inputs);
    std::ranges::copy_if(candidates, std::back_inserter(unsettled), [&](ValueId id) {
      return !std::ranges::all_of(data.writers[data[id].storage],
                                  [&](NodeId writer) { return constants.is_constant(writer); });
    });
    if (unsettled.empty()) {
      const auto end = NodeId(data.nodes.size() - 1);
      const std::vector<at::Tensor> once = constants.compute(candidates, end);
      std::map<ValueId, at::Tensor> settled;
      for (size_t i = 0; i < once.size(); ++i) settled[candidates[i]] = once[i];
      const std::vector<at::Tensor> twice = constants.compute(candidates, end, settled);
      for (size_t i = 0; i < once.size(); ++i) {
        const ValueId id = candidates[i];
        if (!has_same_bits(once[i], twice[i]) ||
            (!has_same_bits(once[i], stored_tensor(data[id])) &&
             shows_old_contents(data, constants, id)))
          unsettled.push_back(id);
      }
      if (unsettled.empty()) return settled;
    }
    inputs.insert(inputs.end(), unsettled.begin(), unsettled.end());
    std::erase_if(candidates, [&](ValueId id) { return std::ranges::count(unsettled, id) > 0; });
  }
  return {};
}

std::optional<Site> find_other_constants(const GraphData& a, const GraphData& b) {
  const DataFlow first(a);
  const DataFlow second(b);
  for (size_t i = 0; i < std::min(first.nodes.size(), second.nodes.size()); ++i) {
    const NodeId n = first.nodes[i];
    const NodeId m = second.nodes[i];
    const auto has_same_tensor = [&](ValueId x, ValueId y) {
      const bool follows_data = first.constants.follows_data(x, n);
      if (follows_data != second.constants.follows_data(y, m)) return false;
      return follows_data || is_close(first.constants.compute({&x, 1}, n)[0],
                                      second.constants.compute({&y, 1}, m)[0]);
    };
    const auto has_same_constant = [](const Argument& x, const Argument& y) {
      return is_same_constant(x.constant, y.constant);
    };
    if (a[n].op != b[m].op ||
        !std::ranges::equal(a[n].arguments, b[m].arguments, has_same_constant) ||
        !std::ranges::equal(a[n].inputs, b[m].inputs, has_same_tensor))
      return a[n].site;
  }
  return first.nodes.size() == second.nodes.size() ? std::nullopt : std::optional(Site{a.root});
}

}  // namespace blockgraph::detail::lowering
