#include "blockgraph/lazy/draw/profile.h"

#include <algorithm>
#include <cmath>
#include <ostream>

#include "blockgraph/lazy/draw/look.h"
#include "blockgraph/lazy/draw/profile_match.h"
#include "blockgraph/lazy/graph/block_calls.h"
#include "blockgraph/lazy/graph/print.h"
#include "blockgraph/lazy/graph/queries.h"
#include "blockgraph/scope/text.h"

namespace blockgraph {
namespace detail {

std::vector<std::string> timed_signatures(const GraphData& graph) {
  std::vector<std::string> signatures;
  for (const NodeData& node : graph.nodes) {
    std::vector<std::string> arguments;
    for (const ValueId id : node.inputs) arguments.push_back(graph[id].type.to_string());
    std::ranges::move(changed_attributes(node), std::back_inserter(arguments));
    signatures.push_back(fmt::format("{}({})", node.name(), fmt::join(arguments, ", ")));
  }
  return signatures;
}

void require_signatures(std::string_view operation, const GraphData& graph,
                        std::span<const std::string> signatures) {
  const std::vector<std::string> own = timed_signatures(graph);
  const auto [here, there] = std::ranges::mismatch(own, signatures);
  if (here == own.end() && there == signatures.end()) return;
  fail("{}: the profile is of another graph: {}. Make a profile from the trace of this graph.",
       operation,
       here == own.end() || there == signatures.end()
           ? fmt::format("it has {} ops, and this graph {}", signatures.size(), own.size())
           : fmt::format("its op {} is {}, and this graph's is {} in {}", here - own.begin(),
                         *there, *here, where(graph.nodes[here - own.begin()].site)));
}

void require_profile_of(std::string_view operation, const GraphData& graph,
                        const Profile& profile) {
  const GraphData& profiled = GraphAccess::data(profile.graph());
  if (&profiled != &graph) require_signatures(operation, graph, timed_signatures(profiled));
}

namespace {

struct TimeSpent {
  double seconds = 0;
  size_t calls = 0;
  StepTimes parts;

  void add(const StepTimes& more) {
    seconds += more.total();
    parts += more;
  }
};

void write_longest(std::ostream& stream, std::string_view heading,
                   const std::map<std::string, TimeSpent>& spent, const Profile& profile) {
  constexpr size_t kRows = 12;
  const double total = profile.seconds();
  const auto parts = [&](auto forward, auto backward, auto recomputation) {
    return profile.is_of_step()
               ? fmt::format("{:>9}  {:>9}  {:>10}  ", forward, backward, recomputation)
               : "";
  };
  std::vector<std::pair<std::string, TimeSpent>> rows(spent.begin(), spent.end());
  std::ranges::stable_sort(rows, std::greater(),
                           [](const auto& row) { return row.second.seconds; });
  stream << fmt::format("{:>9}  {:>6}  {}{:>6}  {}\n", "Time", "Share",
                        parts("Forward", "Backward", "Recomputed"), "Calls", heading);
  for (const auto& [name, time] : std::span(rows).first(std::min(kRows, rows.size()))) {
    stream << fmt::format(
        "{:>9}  {:>5.1f}%  {}{:>6}  {}\n", duration_text(time.seconds),
        total > 0 ? 100 * time.seconds / total : 0,
        parts(duration_text(time.parts.forward), duration_text(time.parts.backward),
              time.parts.recomputation > 0 ? duration_text(time.parts.recomputation) : ""),
        time.calls, name);
  }
}

}  // namespace
}  // namespace detail

Profile::Profile(Graph graph, std::vector<double> seconds, std::vector<std::string> kernels)
    : graph_(std::move(graph)), seconds_(std::move(seconds)), kernels_(std::move(kernels)) {
  if (!kernels_.empty() && kernels_.size() != seconds_.size())
    detail::fail("profile: there are {} kernels for {} timings.", kernels_.size(), seconds_.size());
  if (seconds_.size() != graph_.nodes().size()) {
    detail::fail("profile: there are {} timings for {} nodes.", seconds_.size(),
                 graph_.nodes().size());
  }
  for (size_t n = 0; n < seconds_.size(); ++n) {
    if (!std::isfinite(seconds_[n]) || seconds_[n] < 0)
      detail::fail("profile: node {} cannot have taken {} seconds.", n, seconds_[n]);
  }
}

Profile Profile::of_step(Graph graph, std::vector<StepTimes> times) {
  std::vector<double> seconds;
  for (const StepTimes& each : times) {
    if (std::min({each.forward, each.backward, each.recomputation}) < 0)
      detail::fail("profile: a part of node {} has a negative time.", seconds.size());
    seconds.push_back(each.total());
  }
  Profile profile(std::move(graph), std::move(seconds));
  profile.parts_ = std::move(times);
  return profile;
}

StepTimes Profile::times(NodeId node) const {
  const size_t position = detail::index(graph_.node(node).id());
  return parts_.empty() ? StepTimes{seconds_[position]} : parts_[position];
}

double Profile::seconds(NodeId node) const {
  return seconds_[detail::index(graph_.node(node).id())];
}

std::string_view Profile::kernel(NodeId node) const {
  const size_t position = detail::index(graph_.node(node).id());
  return kernels_.empty() ? std::string_view() : kernels_[position];
}

double Profile::seconds(std::string_view block) const { return times(block).total(); }

StepTimes Profile::times(std::string_view block) const {
  const std::vector<Node> nodes = nodes_in(graph_, block);
  if (nodes.empty() && !block.empty())
    detail::fail("profile: no op ran in a block named {}.", block);
  detail::TimeSpent spent;
  for (const Node& node : nodes) spent.add(times(node.id()));
  return spent.parts;
}

std::ostream& operator<<(std::ostream& stream, const Profile& profile) {
  const detail::GraphData& graph = detail::GraphAccess::data(profile.graph());
  std::map<std::string, detail::TimeSpent> ops;
  std::map<std::string, detail::TimeSpent> kernels;
  for (const Node& node : profile.graph().nodes()) {
    const auto add = [&](detail::TimeSpent& spent) {
      spent.add(profile.times(node.id()));
      ++spent.calls;
    };
    const std::string_view kernel = profile.kernel(node.id());
    add(ops[kernel.empty() ? node.op_name() : fmt::format("{}: {}", node.op_name(), kernel)]);
    if (kernel.empty()) continue;
    const std::string block = detail::display_path(*graph[node.id()].site.scope);
    add(kernels[fmt::format("{}, {}: {}", block, node.op_name(), kernel)]);
  }
  std::map<std::string, detail::TimeSpent> blocks;
  std::unordered_set<const Scope*> counted;
  for (const detail::BlockCall& call : detail::block_calls(graph)) {
    detail::TimeSpent& spent = blocks[detail::display_path(*call.scope)];
    spent.calls +=
        size_t{call.scope->call_number() != detail::kNone && counted.insert(call.scope).second};
    for (size_t n = call.begin; n < call.end; ++n) spent.add(profile.times(NodeId(n)));
  }
  detail::write_longest(stream, "Block", blocks, profile);
  detail::write_longest(stream << '\n', "Op", ops, profile);
  if (!kernels.empty()) detail::write_longest(stream << '\n', "Block and kernel", kernels, profile);
  return stream;
}

}  // namespace blockgraph
