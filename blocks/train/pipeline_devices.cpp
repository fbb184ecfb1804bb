#include "blockgraph/blocks/train/pipeline_devices.h"

#include <algorithm>

#include "blockgraph/blocks/trace/trace.h"
#include "blockgraph/lazy/graph/print.h"
#include "blockgraph/lazy/graph/stages.h"
#include "blockgraph/scope/logger.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

/// The ops of the stages on one kind of device, each as text with the place of its call.
using StageOps = std::vector<std::pair<std::string, const Site*>>;

StageOps ops_on(at::Device kind, const GraphData& graph, std::span<const at::Device> devices) {
  const std::vector<int> stages = stages_of(graph);
  StageOps ops;
  for (size_t n = 0; n < graph.nodes.size(); ++n) {
    const NodeData& node = graph.nodes[n];
    // These come and go with the devices and the strides of tensors, and change no value.
    const bool only_moves = node.is("contiguous") || node.is("_to_copy");
    if (only_moves || std::cmp_greater_equal(stages[n], devices.size()) ||
        devices[stages[n]].type() != kind.type())
      continue;
    std::vector<std::string> words = changed_attributes(node);
    std::erase_if(words, [](const std::string& word) { return word.starts_with("device="); });
    for (const ValueId input : node.inputs) words.push_back(graph[input].name);
    ops.emplace_back(fmt::format("{} {}", node.name(), fmt::join(words, " ")), &node.site);
  }
  return ops;
}

const Site* first_difference(const StageOps& a, const StageOps& b) {
  constexpr auto kText = &StageOps::value_type::first;
  const auto [in_a, in_b] = std::ranges::mismatch(a, b, {}, kText, kText);
  if (in_a != a.end()) return in_a->second;
  return in_b != b.end() ? in_b->second : nullptr;
}

}  // namespace

std::vector<at::Device> one_of_each_kind(std::span<const at::Device> devices, size_t own) {
  std::vector<at::Device> kinds;
  if (own < devices.size()) kinds.push_back(devices[own]);
  for (const at::Device device : devices) {
    if (std::ranges::count(kinds, device.type(), &at::Device::type) == 0) kinds.push_back(device);
  }
  std::ranges::sort(kinds, std::greater(), &at::Device::type);
  return kinds;
}

at::Device choose_trace_device(const Block& root, const Invocation& call,
                               std::span<const at::Device> devices,
                               std::span<const at::Device> kinds) {
  std::vector<std::pair<at::Device, Graph>> traces;
  for (const at::Device kind : kinds) {
    try {
      traces.emplace_back(kind, Trace(root, call, {.device = kind}).graph());
    } catch (const Error& error) {
      if (traces.empty() && kind == kinds.back()) throw;
      log(LogLevel::kWarnings,
          "pipeline: forward cannot be traced for {}, so the stages there get the ops of another "
          "kind of device. {}",
          kind.str(), message_of(error));
    }
  }
  std::vector<std::string> places;
  for (const auto& [candidate, graph] : traces) {
    const Site* differs = nullptr;
    for (const auto& [kind, own] : traces) {
      if (differs != nullptr) break;
      differs = first_difference(ops_on(kind, GraphAccess::data(own), devices),
                                 ops_on(kind, GraphAccess::data(graph), devices));
    }
    if (differs == nullptr) return candidate;
    places.push_back(where(*differs));
  }
  fail(
      "pipeline: the ops of {} depend on the kind of device, and forward can be traced for only "
      "one kind. Put every stage on one kind of device.",
      fmt::join(places, " and of "));
}

}  // namespace blockgraph::detail
