#include "blockgraph/lazy/draw/figures.h"

#include <algorithm>

#include "blockgraph/lazy/draw/profile_match.h"
#include "blockgraph/lazy/graph/cost.h"
#include "blockgraph/lazy/graph/print.h"
#include "blockgraph/lazy/graph/stages.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

/// A node waits for those that make its inputs and for the last write to their memory. One that
/// writes also waits for all that have read that memory, and a random one for the draw before it.
std::vector<Ready> ready_times(const GraphData& graph, std::span<const Cost> costs) {
  std::vector<Ready> ready(graph.nodes.size());
  const auto later = [&](int a, int b) {
    return a == kNone || (b != kNone && ready[b].in_parallel >= ready[a].in_parallel) ? b : a;
  };
  std::vector<int> awaited(ready.size(), kNone);
  std::vector<int> writer(graph.writers.size(), kNone);
  std::vector<int> reader = writer;
  int drawer = kNone;
  int last = kNone;
  double clock = 0;
  for (int n = 0; n < std::ssize(ready); ++n) {
    const NodeData& node = graph.nodes[n];
    int& before = awaited[n];
    for (const ValueId input : node.inputs) {
      const ValueData& value = graph[input];
      before = later(before, writer[value.storage]);
      if (value.producer) before = later(before, static_cast<int>(*value.producer));
    }
    for (const ValueId id : node.writes) before = later(before, reader[graph[id].storage]);
    if (node.random) before = later(before, std::exchange(drawer, n));
    clock += costs[n].seconds;
    ready[n] = {clock, (before == kNone ? 0 : ready[before].in_parallel) + costs[n].seconds};
    for (const ValueId id : node.inputs)
      reader[graph[id].storage] = later(reader[graph[id].storage], n);
    for (const ValueId id : node.writes) writer[graph[id].storage] = n;
    last = later(last, n);
  }
  for (std::optional<NodeId> next; last != kNone; last = awaited[last]) {
    ready[last].critical = true;
    ready[last].next = std::exchange(next, NodeId(last));
  }
  return ready;
}

std::string measure_text(ColorBy by, double amount) {
  if (by == ColorBy::kTime) return duration_text(amount);
  const auto whole = static_cast<int64_t>(amount);
  return by == ColorBy::kMemory ? byte_size(whole) : with_prefix(whole) + " mult-adds";
}

}  // namespace

Cost& Cost::operator+=(const Cost& other) {
  seconds += other.seconds;
  bytes += other.bytes;
  multiply_adds += other.multiply_adds;
  return *this;
}

double Cost::measure(ColorBy by) const {
  if (by == ColorBy::kTime) return seconds;
  return static_cast<double>(by == ColorBy::kMemory ? bytes : multiply_adds);
}

std::string Ready::text() const {
  return fmt::format("ready at {}, in parallel {}", duration_text(in_sequence),
                     duration_text(in_parallel));
}

Figures::Figures(const GraphData& graph, const DrawOptions& options)
    : color(options.color.value_or(options.profile ? ColorBy::kTime : ColorBy::kStage)),
      stages(stages_of(graph)),
      profile(options.profile) {
  if (options.profile) require_profile_of("draw", graph, *options.profile);
  if (color == ColorBy::kTime && !options.profile)
    fail("draw: colouring by time takes a profile. Set .profile = traced.profile(arguments).");
  for (uint32_t n = 0; n < graph.nodes.size(); ++n) {
    costs.push_back({options.profile ? options.profile->seconds(NodeId{n}) : 0,
                     activation_bytes(graph, graph.nodes[n]),
                     multiply_adds(graph, graph.nodes[n])});
  }
  if (options.profile) ready = ready_times(graph, costs);
}

std::string Figures::text(const Cost& cost) const {
  std::vector<std::string> parts;
  if (is_timed()) parts.push_back(duration_text(cost.seconds));
  if (color != ColorBy::kStage && color != ColorBy::kTime && cost.measure(color) > 0)
    parts.push_back(measure_text(color, cost.measure(color)));
  return fmt::to_string(fmt::join(parts, ", "));
}

Coloring::Coloring(ColorBy by, std::span<const Cost> boxes) : by_(by) {
  std::vector<double> amounts;
  for (const Cost& cost : boxes) amounts.push_back(cost.measure(by));
  std::ranges::sort(amounts);
  for (size_t step = 0; step < thresholds_.size() && !amounts.empty(); ++step) {
    thresholds_.at(step) = by == ColorBy::kTime
                               ? amounts[(amounts.size() - 1) * kTimePercentiles.at(step) / 100]
                               : amounts.back() * kSizePercentages.at(step) / 100;
  }
}

Tints Coloring::of(const Cost& cost, int stage) {
  if (by_ == ColorBy::kStage) {
    if (stage != kNone) stages_.insert(stage);
    return stage_tints(stage);
  }
  const auto step = std::ranges::lower_bound(thresholds_, cost.measure(by_)) - thresholds_.begin();
  return {kGrey.line, kHeat.at(step), kGrey.ground};
}

std::vector<LegendEntry> Coloring::legend() const {
  std::vector<LegendEntry> entries;
  for (const int stage : stages_) {
    const Tints tints = stage_tints(stage);
    // The colours come round again from here on, and each box names its stage.
    if (entries.size() == kStageTints.size()) break;
    entries.push_back({fmt::format("stage {}", stage), dot_op_style(tints.box, tints.line)});
  }
  for (size_t step = 0; by_ != ColorBy::kStage && step < thresholds_.size(); ++step) {
    std::string text = "over " + measure_text(by_, thresholds_.at(step));
    if (by_ == ColorBy::kTime) text += fmt::format(" ({}th percentile)", kTimePercentiles.at(step));
    entries.push_back({text, dot_op_style(kHeat.at(step + 1), kGrey.line)});
  }
  return entries;
}

Tints stage_tints(int stage) {
  return stage == kNone ? kGrey : kStageTints.at(stage % kStageTints.size());
}

Facts facts_of(const GraphData& graph, NodeId id, const Figures& figures) {
  const NodeData& node = graph[id];
  Facts facts;
  for (const std::string& attribute : changed_attributes(node)) {
    const size_t equals = attribute.find('=');
    facts.emplace_back(attribute.substr(0, equals), attribute.substr(equals + 1));
  }
  const Site& site = node.site;
  facts.emplace_back("block", display_path(*site.scope));
  if (site.placement == Placement::kGuessed) {
    facts.emplace_back("guessed among", fmt::to_string(fmt::join(
                                            GraphAccess::handle(graph, id).candidates(), ", ")));
  }
  if (site.location.line != 0) facts.emplace_back("source", short_location(site.location));
  if (const int stage = figures.stage_of(index(id)); stage != kNone)
    facts.emplace_back("stage", std::to_string(stage));
  if (site.scope->activation_checkpointing()) facts.emplace_back("checkpointed", "yes");
  if (site.scope->sharded()) facts.emplace_back("sharded", "yes");
  if (figures.is_timed())
    facts.emplace_back("time", duration_text(figures.costs[index(id)].seconds));
  if (figures.profile && figures.profile->is_of_step()) {
    const StepTimes times = figures.profile->times(id);
    facts.emplace_back("forward", duration_text(times.forward));
    facts.emplace_back("backward", duration_text(times.backward));
    if (times.recomputation > 0)
      facts.emplace_back("recomputation", duration_text(times.recomputation));
  }
  if (figures.profile && !figures.profile->kernel(id).empty())
    facts.emplace_back("kernel", figures.profile->kernel(id));
  return facts;
}

}  // namespace blockgraph::detail
