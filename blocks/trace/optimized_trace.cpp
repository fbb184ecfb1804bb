#include "blockgraph/blocks/trace/optimized_trace.h"

#include <unordered_set>

#include "blockgraph/scope/logger.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

std::vector<const at::TensorImpl*> tensors_in_members(const Block& root) {
  std::vector<const at::TensorImpl*> held;
  ModelView view = Tree::of(root).view("optimize_for_inference");
  Members(std::move(view.regions), std::move(view.registered),
          view.blindness ? Members::Sight::kOwnWords : Members::Sight::kHeap)
      .for_each_member([&](const at::Tensor& member, int /*owner*/) {
        held.push_back(member.unsafeGetTensorImpl());
      });
  return held;
}

}  // namespace

OptimizedTrace::OptimizedTrace(const Block& root, const Trace& trace, const Graph& graph,
                               bool edited)
    : root_(root),
      trace_(trace),
      traced_(graph),
      edited_(edited),
      obstacle_(trace.why_single_use()) {
  const GraphData& data = GraphAccess::data(graph);
  const auto is_replaced = [](const ValueData& value) { return value.source.member != nullptr; };
  if (!obstacle_ && std::ranges::any_of(data.values, is_replaced))
    obstacle_ = "forward reads a member that it then replaces";
  if (!obstacle_) {
    if (const auto module = allow_tolerable(trace.check_model()))
      fail("optimize_for_inference: a member of {} has changed since the trace. Trace again.",
           *module);
  }
  if (const auto draw = trace.draw_in_training())
    refuse_training(GraphAccess::data(trace.graph()), *draw);
  for (uint32_t n = 0; n < data.nodes.size(); ++n) {
    if (!data.nodes[n].writes.empty() && data.nodes[n].has(Fact::kUpdatesStatistics))
      refuse_training(data, NodeId{n});
  }
  if (obstacle_ && edited) {
    fail(
        "optimize_for_inference: {}, so no one graph stands for every call. Optimize the net, "
        "without the edits.",
        *obstacle_);
  }
  if (obstacle_) return;
  const std::vector<const at::TensorImpl*> members = tensors_in_members(root);
  const std::unordered_set held(members.begin(), members.end());
  inference_.emplace(
      graph, [&](const at::Tensor& tensor) { return held.contains(tensor.unsafeGetTensorImpl()); });
  state_ = state_in_members();
}

std::vector<const at::TensorImpl*> OptimizedTrace::state_in_members() const {
  std::unordered_set<const at::TensorImpl*> state;
  for (const ValueData& value : GraphAccess::data(graph()).values) {
    const at::Tensor tensor = value.source.live ? value.source.get() : at::Tensor();
    if (tensor.defined()) state.insert(tensor.unsafeGetTensorImpl());
  }
  if (state.empty()) return {};
  std::vector<const at::TensorImpl*> held = tensors_in_members(root_);
  std::erase_if(held, [&](const at::TensorImpl* member) { return !state.contains(member); });
  return held;
}

Outcome OptimizedTrace::run_forward(const Invocation& call, std::string_view reason) const {
  if (edited_ || !call.run)
    fail("replay: {}. Trace again and optimize that trace, or optimize the net.", reason);
  std::call_once(started_, [&] {
    log(LogLevel::kPhases, "optimize_for_inference: {}, so forward runs in place of the graph.",
        reason);
    server_.emplace(root_, InferenceOptions());
  });
  Outcome outcome;
  server_->run([&] { outcome = call.run(call.arguments.tensors); });
  return outcome;
}

Outcome OptimizedTrace::call(const Invocation& call, const Runner& runner) const {
  if (const auto mismatch = trace_.check_arguments(call.arguments)) {
    if (!mismatch->tolerable || inference_)
      fail("replay: {}. Optimize the net, which takes any call, or trace this call too.",
           mismatch->cause);
  }
  if (!inference_) return run_forward(call, *obstacle_);
  trace_.require_written_state();
  if (!state_.empty() && trace_.check_model() && state_in_members() != state_)
    return run_forward(call, "a member that the graph reads has been replaced");
  runner.check_call(call.arguments.tensors);
  return trace_.settle((*inference_)(call.arguments.tensors));
}

}  // namespace blockgraph::detail
