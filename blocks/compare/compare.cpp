#include "blockgraph/blocks/compare.h"

#include <range/v3/view/enumerate.hpp>

#include "blockgraph/blocks/compare/call_values.h"
#include "blockgraph/blocks/compare/differences.h"
#include "blockgraph/blocks/tree.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

/// Returns the path in the second net of the block at `path` in the first.
std::string counterpart_of(const std::string& path, const CompareOptions& options) {
  if (path.empty()) return path;
  for (size_t end = path.size();; end = path.rfind('.', end - 1)) {
    const size_t length = end == path.npos ? 0 : end;
    const auto mapped = options.paths.find(path.substr(0, length));
    if (length == path.size() && mapped != options.paths.end()) return mapped->second;
    if (mapped != options.paths.end())
      return join_path(mapped->second, path.substr(length == 0 ? 0 : length + 1));
    if (length == 0) return path;
  }
}

bool has_guessed_ops(const ComparedNet& net, const BlockCall& call) {
  const auto nodes = std::span(GraphAccess::data(net.graph).nodes).first(call.end);
  return std::ranges::any_of(nodes.subspan(call.begin), [&](const NodeData& node) {
    return node.site.scope.get() == call.scope && node.site.placement == Placement::kGuessed;
  });
}

void compare_calls(const ComparedNet& a, const CallValues& ours, const ComparedNet& b,
                   const CallValues& theirs, double tolerance, BlockComparison& row) {
  const std::string& other_path = theirs.call.scope->path();
  row.output = difference_of_tensors(ours.outputs, theirs.outputs, !row.caller, row.notes);
  std::vector<std::string> about_inputs;
  row.input = difference_of_tensors(ours.inputs, theirs.inputs, !row.caller, about_inputs);
  if (std::ranges::count(about_inputs, kOtherOrder) > 0)
    row.notes.emplace_back("it reads its inputs in another order");
  // A region is no module, and has no tensors.
  if (Tree::of(a.root).by_path.contains(row.path) &&
      Tree::of(b.root).by_path.contains(other_path)) {
    const Block block = row.path.empty() ? a.root : a.root[row.path];
    const Block other = other_path.empty() ? b.root : b.root[other_path];
    if (block.type() == BlockType::kModule && other.type() == BlockType::kModule)
      note_other_weights(block, other, tolerance, row.notes);
  }
  note_other_settings(a.graph, ours.call, b.graph, theirs.call, row.notes);
  if (has_guessed_ops(a, ours.call) || has_guessed_ops(b, theirs.call))
    row.notes.emplace_back("which ops it ran is a guess");
}

void find_first_difference(std::span<const CallValues> calls, Comparison& comparison) {
  // Of two calls that end together, the later row is the inner one.
  for (const auto [position, row] : ranges::views::enumerate(comparison.rows)) {
    if (row.output > comparison.tolerance &&
        (!comparison.first || calls[position].call.end <= calls[*comparison.first].call.end))
      comparison.first = position;
  }
  for (comparison.origin = comparison.first; comparison.origin;) {
    const BlockComparison& row = comparison.rows[*comparison.origin];
    const bool has_good_input = row.output && !(row.input > comparison.tolerance);
    if (!row.caller || (has_good_input && !is_container(row.class_name))) break;
    comparison.origin = row.caller;
  }
}

}  // namespace

Comparison compare_nets(const ComparedNet& a, const ComparedNet& b, const CompareOptions& options) {
  if (!(options.tolerance >= 0))
    fail("compare: the tolerance is {}, and must be at least 0.", options.tolerance);
  for (const auto& [ours, theirs] : options.paths) {
    // These throw with the nearest path.
    if (!ours.empty()) a.root[ours];
    if (!theirs.empty()) b.root[theirs];
  }
  const std::vector<CallValues> calls = values_of_calls(a.graph, a.inputs);
  const std::vector<CallValues> other_calls = values_of_calls(b.graph, b.inputs);
  if (calls[0].outputs.empty() || other_calls[0].outputs.empty()) {
    fail(
        "compare: a forward returns no tensor that can be seen. For a struct, specialise "
        "blockgraph::Flatten.");
  }
  std::map<std::string, std::vector<const CallValues*>> others;
  for (const CallValues& call : other_calls) others[call.call.scope->path()].push_back(&call);

  Comparison comparison{.tolerance = options.tolerance};
  std::map<std::string, int> counts;
  std::unordered_set<std::string> paired;
  for (const CallValues& ours : calls) {
    const Scope& scope = *ours.call.scope;
    BlockComparison& row = comparison.rows.emplace_back(
        BlockComparison{scope.path(), scope.class_name(), counts[scope.path()]++});
    if (ours.call.parent != kNone) row.caller = ours.call.parent;
    const std::string other_path = counterpart_of(row.path, options);
    const auto theirs = others.find(other_path);
    if (theirs == others.end() || row.call_number >= std::ssize(theirs->second)) {
      row.notes.emplace_back("no counterpart ran");
      continue;
    }
    paired.insert(other_path);
    compare_calls(a, ours, b, *theirs->second[row.call_number], options.tolerance, row);
  }
  for (const CallValues& call : other_calls) {
    const std::string& path = call.call.scope->path();
    if (paired.insert(path).second) comparison.unpaired.push_back(path);
  }
  find_first_difference(calls, comparison);
  return comparison;
}

}  // namespace blockgraph::detail
