// A profile as a Chrome trace. `otherData.blockgraph_profile` is the format's version. Each op is a
// slice of the category "op", with its `node` number, `signature` and `seconds` as arguments. In
// the profile of a step, its `parts` are the seconds of forward, backward and recomputation. The
// rest is for viewers.

#include <fstream>

#include "blockgraph/lazy/draw/json.h"
#include "blockgraph/lazy/draw/look.h"
#include "blockgraph/lazy/draw/output.h"
#include "blockgraph/lazy/draw/profile_match.h"
#include "blockgraph/lazy/graph/block_calls.h"
#include "blockgraph/scope/text.h"

namespace blockgraph {
namespace {

constexpr int kProfileFormat = 1;

}  // namespace

void Profile::save(const std::filesystem::path& file) const {
  const detail::GraphData& graph = detail::GraphAccess::data(graph_);
  nlohmann::json events =
      nlohmann::json::array({detail::trace_track(0, is_of_step() ? "step" : "forward")});
  const std::vector<std::string> signatures = detail::timed_signatures(graph);
  // Both have an entry for each node, and one for the end. Backward starts with the last node.
  std::vector<double> starts{0};
  for (size_t n = 0; n < seconds_.size(); ++n)
    starts.push_back(starts.back() + times(NodeId(n)).forward);
  std::vector<double> ends(starts.size(), starts.back());
  for (size_t n = parts_.size(); n-- > 0;)
    ends[n] = ends[n + 1] + parts_[n].backward + parts_[n].recomputation;
  const auto add = [&](std::string_view name, std::string_view category, double start, double end,
                       nlohmann::json arguments) {
    events.push_back(detail::trace_slice(name, category, 0, start, end, std::move(arguments)));
  };
  for (const detail::BlockCall& call : detail::block_calls(graph)) {
    const std::string path = detail::display_path(*call.scope);
    const nlohmann::json arguments{{"class", call.scope->class_name()}};
    add(path, "block", starts[call.begin], starts[call.end], arguments);
    if (ends[call.begin] > ends[call.end])
      add("backward of " + path, "block", ends[call.end], ends[call.begin], arguments);
  }
  for (size_t n = 0; n < signatures.size(); ++n) {
    const std::string name(detail::short_op(graph.nodes[n].name()));
    const std::string block = detail::where(graph.nodes[n].site);
    const auto [forward, backward, recomputation] = times(NodeId(n));
    nlohmann::json arguments{
        {"node", n}, {"signature", signatures[n]}, {"seconds", seconds_[n]}, {"block", block}};
    if (is_of_step()) arguments["parts"] = {forward, backward, recomputation};
    add(name, "op", starts[n], starts[n + 1], std::move(arguments));
    const double middle = ends[n + 1] + recomputation;
    if (recomputation > 0)
      add(name + " again", "recomputation", ends[n + 1], middle, {{"block", block}});
    if (backward > 0) add("backward of " + name, "backward", middle, ends[n], {{"block", block}});
  }
  detail::write_file("profile", file,
                     detail::json_text({{"otherData", {{"blockgraph_profile", kProfileFormat}}},
                                        {"traceEvents", std::move(events)}}));
}

Profile Profile::load(const Graph& graph, const std::filesystem::path& file) {
  std::ifstream stream(file);
  if (!stream) {
    detail::fail("profile: cannot read {}: {}.", file.string(),
                 std::generic_category().message(errno));
  }
  std::vector<std::string> signatures;
  std::vector<double> seconds;
  std::vector<StepTimes> parts;
  try {
    const nlohmann::json trace = nlohmann::json::parse(stream);
    const int format = trace.at("otherData").at("blockgraph_profile");
    if (format != kProfileFormat)
      detail::fail("its format is {}, and this release reads {}", format, kProfileFormat);
    std::map<size_t, const nlohmann::json*> ops;
    for (const nlohmann::json& event : trace.at("traceEvents")) {
      if (event.value("cat", "") != "op") continue;
      const size_t node = event.at("args").at("node");
      if (!ops.emplace(node, &event.at("args")).second) detail::fail("op {} is in it twice", node);
    }
    for (const auto& [node, arguments] : ops) {
      if (node != seconds.size()) detail::fail("op {} is missing", seconds.size());
      signatures.push_back(arguments->at("signature"));
      seconds.push_back(arguments->at("seconds"));
      if (!ops.begin()->second->contains("parts")) continue;
      const nlohmann::json& three = arguments->at("parts");
      parts.push_back({three.at(0), three.at(1), three.at(2)});
    }
  } catch (const std::exception& error) {
    detail::fail("profile: {} is not as Profile::save writes it: {}.", file.string(), error.what());
  }
  detail::require_signatures("profile: " + file.string(), detail::GraphAccess::data(graph),
                             signatures);
  return parts.empty() ? Profile(graph, std::move(seconds)) : of_step(graph, std::move(parts));
}

}  // namespace blockgraph
