#include "blockgraph/lazy/passes/rewriting.h"

#include <ostream>

#include "blockgraph/scope/logger.h"
#include "blockgraph/scope/text.h"

namespace blockgraph {
namespace detail {
namespace {

bool is_valid(const GraphEditor& editor) {
  try {
    editor.validate();
  } catch (const std::exception&) {
    return false;
  }
  return true;
}

}  // namespace

bool Rewrites::attempt(NodeId node, c10::function_ref<void()> edits) {
  const size_t mark = draft_.mark();
  bool made = index(node) >= banned_.size() || !banned_[index(node)];
  try {
    if (made) draft_.atomically(edits);
  } catch (const std::exception& error) {
    log(LogLevel::kOps, "{} stays as it is: {}", draft_.graph().describe(node), message_of(error));
    made = false;
  }
  if (made) made_.emplace_back(node, mark);
  ++(made ? report_.changes[draft_[node].name()] : report_.reverted);
  return made;
}

PassReport run_pass(GraphEditor& editor, std::string name,
                    c10::function_ref<void(Draft&, const std::vector<NodeId>&, Rewrites&)> pass) {
  Draft& draft = Draft::of(editor);
  if (!draft.observers.empty()) editor.validate();
  const size_t start = draft.mark();
  std::vector<bool> banned(draft.graph().nodes.size());
  while (true) {
    Rewrites rewrites(draft, banned);
    pass(draft, draft.refresh(), rewrites);
    if (rewrites.made_.empty() || is_valid(editor)) {
      rewrites.report_.pass = std::move(name);
      return rewrites.report_;
    }
    // Halving can only go back, so a half that turns out valid has to be made again.
    std::vector<std::pair<NodeId, size_t>>& made = rewrites.made_;
    size_t valid = 0;
    size_t invalid = made.size();
    while (invalid - valid > 1) {
      const size_t middle = (valid + invalid) / 2;
      draft.revert(made[middle].second);
      if (!is_valid(editor)) {
        invalid = middle;
        continue;
      }
      valid = middle;
      draft.revert(start);
      Rewrites again(draft, banned);
      pass(draft, draft.refresh(), again);
      made = std::move(again.made_);
    }
    draft.revert(start);
    banned[index(made[valid].first)] = true;
  }
}

std::vector<bool> returned_storages(const GraphData& graph) {
  std::vector<bool> returned(graph.writers.size());
  for (const ValueId output : graph.outputs) returned[graph[output].storage] = true;
  return returned;
}

std::optional<c10::OperatorHandle> find_variant(const c10::OperatorHandle& op,
                                                const std::string& name, size_t more) {
  const auto& formals = op.schema().arguments();
  const std::string& overload = op.operator_name().overload_name;
  for (const std::string& candidate : {overload, std::string("out"), overload + "_out"}) {
    const auto other = c10::Dispatcher::singleton().findSchema({name, candidate});
    if (!other || other->schema().arguments().size() != formals.size() + more) continue;
    const auto same = [](const c10::Argument& a, const c10::Argument& b) {
      return *a.type() == *b.type();
    };
    if (std::equal(formals.begin(), formals.end(), other->schema().arguments().begin(), same))
      return other;
  }
  return std::nullopt;
}

}  // namespace detail

std::ostream& operator<<(std::ostream& stream, const PassReport& report) {
  std::vector<std::string> parts;
  for (const auto& [op, count] : report.changes) parts.push_back(fmt::format("{} {}", count, op));
  stream << fmt::format("{}: {}", report.pass,
                        parts.empty() ? "nothing" : fmt::to_string(fmt::join(parts, ", ")));
  if (report.reverted > 0) stream << "; " << report.reverted << " reverted";
  return stream << '\n';
}

}  // namespace blockgraph
