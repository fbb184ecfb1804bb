#include "blockgraph/lazy/pipeline/cut.h"

#include <algorithm>
#include <map>
#include <set>

#include "blockgraph/lazy/graph/config_use.h"
#include "blockgraph/lazy/graph/stages.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

class Cutter {
 public:
  explicit Cutter(const GraphData& graph) : graph_(graph) {
    cut_.stages = stages_of(graph);
    cut_.stages.resize(graph.nodes.size());
    int last = cut_.stages.empty() ? 0 : std::ranges::max(cut_.stages);
    for (const auto& [first, skipped] : graph.stage_floors) last = std::max(last, skipped);
    cut_.nodes.resize(last + 1);
    for (const NodeId node : all_nodes(graph)) cut_.nodes[stage(node)].push_back(node);
  }

  Cut run(std::span<const Delivery> deliveries) && {
    check_guessed_stages(graph_, cut_.stages);
    check_order();
    check_gaps();
    check_generators();
    for (const NodeId node : all_nodes(graph_)) {
      for (const ValueId input : graph_[node].inputs) supply(input, stage(node), node);
    }
    const int end = static_cast<int>(cut_.nodes.size());
    for (const ValueId output : graph_.outputs) {
      const auto from = last_to_touch(output, end);
      cut_.output_stages.push_back(from ? stage(*from) : end - 1);
      if (from) supply(output, stage(*from), *from);
    }
    for (const auto& [output, to] : deliveries) {
      cut_.output_stages.push_back(to);
      if (const auto from = last_to_touch(graph_.outputs[output], end))
        supply(graph_.outputs[output], to, *from);
    }
    for (auto& [ends, values] : transfers_)
      cut_.transfers.push_back({ends.first, ends.second, std::move(values)});
    return std::move(cut_);
  }

 private:
  int stage(NodeId node) const { return cut_.stages[index(node)]; }
  std::string describe(NodeId node) const {
    return fmt::format("{} in stage {}", where(graph_[node].site), stage(node));
  }

  void check_gaps() const {
    std::optional<NodeId> before;
    for (auto nodes = cut_.nodes.begin(); nodes != cut_.nodes.end() && !graph_.nodes.empty();
         ++nodes) {
      const int id = static_cast<int>(nodes - cut_.nodes.begin());
      if (!nodes->empty()) before = nodes->back();
      if (!nodes->empty() ||
          std::ranges::count(graph_.stage_floors, id, &std::pair<size_t, int>::second) > 0)
        continue;
      const auto next =
          std::find_if_not(nodes, cut_.nodes.end(), std::mem_fn(&std::vector<NodeId>::empty));
      const std::string after =
          next != cut_.nodes.end() ? describe(next->front()) : "a block that did not run";
      if (!before)
        fail(
            "pipeline: no op is in stage {0}, and the first is {1}. Set stage_id({0}) on the first "
            "block.",
            id, after);
      fail(
          "pipeline: no op is in stage {}, after {}, and then comes {}. Number the stages from 0 "
          "with no gap.",
          id, describe(*before), after);
    }
  }

  void check_generators() const {
    std::map<const c10::GeneratorImpl*, NodeId> first_draws;
    for (const NodeId id : all_nodes(graph_)) {
      for (const Argument& argument : graph_[id].arguments) {
        if (!argument.constant.isGenerator()) continue;
        const NodeId first =
            first_draws.emplace(argument.constant.toGenerator().unsafeGetGeneratorImpl(), id)
                .first->second;
        if (stage(first) == stage(id)) continue;
        fail(
            "pipeline: {} and {} draw from one generator, in an order that would vary. Give each "
            "stage its own, or pass none.",
            describe(first), describe(id));
      }
    }
  }

  [[noreturn]] void refuse_backflow(NodeId later, std::string_view verb, NodeId earlier,
                                    std::string_view did) const {
    fail(
        "pipeline: {} {} a tensor that {} {}, and nothing can flow to an earlier stage. Change the "
        "stage_id of one of them.",
        describe(later), verb, describe(earlier), did);
  }

  /// Running stage after stage must not reorder a write and another use of its memory.
  void check_order() const {
    struct Uses {
      std::optional<NodeId> read, written;
    };
    std::vector<Uses> highest(graph_.writers.size());
    for (const NodeId id : all_nodes(graph_)) {
      const auto is_later = [&](std::optional<NodeId> other) {
        return other && stage(*other) > stage(id);
      };
      for (const ValueId input : graph_[id].inputs) {
        Uses& uses = highest[graph_[input].storage];
        if (is_later(graph_[input].producer))
          refuse_backflow(id, "reads", *graph_[input].producer, "makes");
        if (is_later(uses.written)) refuse_backflow(id, "reads", *uses.written, "writes to");
        check_state(id, input);
        if (!is_later(uses.read)) uses.read = id;
      }
      for (const ValueId value : graph_[id].writes) {
        Uses& uses = highest[graph_[value].storage];
        if (is_later(uses.read)) refuse_backflow(id, "writes to", *uses.read, "has read");
        uses.written = id;
      }
    }
  }

  /// One micro-batch's stage 0 runs beside another's stage 1.
  void check_state(NodeId reader, ValueId value) const {
    if (!graph_.is_written_state(value)) return;
    const NodeId writer = graph_.writers[graph_[value].storage].front();
    if (stage(writer) == stage(reader)) return;
    fail("pipeline: {} uses {}, which {} writes to. Put both in one stage.", describe(reader),
         name_of(graph_.base_of(value)), describe(writer));
  }

  /// The producer of `value` or, if that is in a later stage, the last to write to its memory
  /// before stage `before`.
  std::optional<NodeId> last_to_touch(ValueId value, int before) const {
    const std::vector<NodeId>& writers = graph_.writers[graph_[value].storage];
    const auto later =
        std::ranges::partition_point(writers, [&](NodeId n) { return stage(n) < before; });
    const auto producer = graph_[value].producer;
    if (later == writers.begin() || (producer && stage(*producer) >= stage(later[-1])))
      return producer;
    return later[-1];
  }

  void supply(ValueId value, int to, NodeId reader) {
    const auto from = last_to_touch(value, to);
    if (from && stage(*from) == to) return;
    if (!from && graph_[value].role != Role::kInput) return;
    if (!supplied_.emplace(to, value).second) return;
    check_import(value, to, reader);
    if (!from) return;
    transfers_[{stage(*from), to}].push_back(value);
    supply(value, stage(*from), *from);
  }

  /// What a stage receives is a copy, which shares memory with nothing.
  void check_import(ValueId value, int to, NodeId reader) {
    const uint32_t storage = graph_[value].storage;
    const std::vector<NodeId>& writers = graph_.writers[storage];
    const auto writer =
        std::ranges::lower_bound(writers, to, {}, [&](NodeId n) { return stage(n); });
    const bool writes = writer != writers.end() && stage(*writer) == to;
    if (writes && !imported_.emplace(to, storage).second) {
      fail(
          "pipeline: {} writes to a tensor from an earlier stage, and {} needs another view of it. "
          "Write to a clone, or make the views in one stage with the write.",
          describe(*writer), describe(reader));
    }
    const auto from = last_to_touch(value, to);
    if (!from) return;
    const auto refuse = [&](NodeId node, std::string_view action) {
      fail("pipeline: {} {} from {}. Put both in one stage.", describe(node), action,
           describe(*from));
    };
    if (writes && graph_.base_of(value).role == Role::kInput)
      refuse(*writer, "writes to an argument that it gets");
    for (const NodeId node : cut_.nodes[to]) {
      if (graph_[node].inputs.empty() || graph_[graph_[node].inputs[0]].storage != storage)
        continue;
      if (graph_[node].has(Fact::kReadsOffsets)) refuse(node, "calls as_strided on a tensor");
      // Eager's backward would see that, where it refuses any other write to what it saved.
      if (writes && graph_[node].is("data")) refuse(node, "writes through data() to a tensor");
    }
  }

  const GraphData& graph_;
  Cut cut_;
  std::map<std::pair<int, int>, std::vector<ValueId>> transfers_;
  std::set<std::pair<int, ValueId>> supplied_;
  /// The pairs of a stage and a storage that it both receives and writes to.
  std::set<std::pair<int, uint32_t>> imported_;
};

}  // namespace

Cut cut_by_stage(const GraphData& graph, std::span<const Delivery> deliveries) {
  return Cutter(graph).run(deliveries);
}

std::vector<std::string> first_blocks(const GraphData& graph, const Cut& cut) {
  std::vector<const Scope*> first(cut.nodes.size());
  for (const BlockCall& call : block_calls(graph)) {
    const int stage = cut.stages[call.begin];
    const auto stages = std::span(cut.stages).subspan(call.begin, call.end - call.begin);
    if (first[stage] == nullptr && std::ranges::count(stages, stage) == std::ssize(stages) &&
        !is_container(call.scope->class_name())) {
      first[stage] = call.scope;
    }
  }
  std::vector<std::string> paths;
  for (size_t s = 0; s < first.size(); ++s) {
    if (first[s] == nullptr)
      first[s] = cut.nodes[s].empty() ? graph.root.get() : graph[cut.nodes[s][0]].site.scope.get();
    paths.push_back(display_path(*first[s]));
  }
  return paths;
}

}  // namespace blockgraph::detail
