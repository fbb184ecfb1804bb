// A profile as a Chrome trace. `otherData.blockgraph_profile` is the format's version. Each op is a
// slice of the category "op", with its `node` number, `signature` and `seconds` as arguments; the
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
  std::vector<double> starts{0};
  for (const double seconds : seconds_) starts.push_back(starts.back() + seconds);
  nlohmann::json events = nlohmann::json::array({detail::trace_track(0, "forward")});
  for (const detail::BlockCall& call : detail::block_calls(graph)) {
    events.push_back(detail::trace_slice(detail::display_path(*call.scope), "block", 0,
                                         starts[call.begin], starts[call.end],
                                         {{"class", call.scope->class_name()}}));
  }
  for (size_t n = 0; const std::string& signature : detail::timed_signatures(graph)) {
    const detail::NodeData& node = graph.nodes[n];
    events.push_back(detail::trace_slice(detail::short_op(node.name()), "op", 0, starts[n],
                                         starts[n + 1],
                                         {{"node", n},
                                          {"signature", signature},
                                          {"seconds", seconds_[n]},
                                          {"block", detail::where(node.site)}}));
    ++n;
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
    }
  } catch (const std::exception& error) {
    detail::fail("profile: {} is not as Profile::save writes it: {}.", file.string(), error.what());
  }
  detail::require_signatures("profile: " + file.string(), detail::GraphAccess::data(graph),
                             signatures);
  return {graph, std::move(seconds)};
}

}  // namespace blockgraph
