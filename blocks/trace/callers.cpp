#include "blockgraph/blocks/trace/callers.h"

#include <c10/util/ScopeExit.h>

#include "blockgraph/blocks/live_runner.h"
#include "blockgraph/lazy/graph/same_graph.h"
#include "blockgraph/lazy/inference/inference.h"
#include "blockgraph/lazy/program/runner.h"
#include "blockgraph/lazy/tensor/lazy_tensor.h"
#include "blockgraph/scope/recent.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

void require_real(const Leaves& arguments) {
  for (size_t i = 0; i < arguments.tensors.size(); ++i) {
    if (is_lazy(arguments.tensors[i]))
      fail("traced: {} is lazy and has no data. Pass a real tensor.", arguments.names[i]);
  }
}

class LiveCaller final : public Caller {
 public:
  explicit LiveCaller(const Block& root) : live_(root) {}

  Outcome call(const Invocation& call) override {
    const Leaves& leaves = call.arguments;
    if (!is_lazy_mode()) require_real(leaves);
    // These are the tensor that each argument is, or null.
    std::vector<const at::Tensor*> tensors;
    for (size_t begin = 0; const size_t end : leaves.ends)
      tensors.push_back(end == std::exchange(begin, end) + 1 ? &leaves.tensors[end - 1] : nullptr);
    Outcome outcome;
    live_.run(
        call.types, tensors, [&] { outcome = call.run(leaves.tensors); },
        [&](auto visit) { return outcome.visit_result(visit); });
    return outcome;
  }

 private:
  LiveRunner live_;
};

class EditedCaller final : public Caller {
 public:
  EditedCaller(Block root, const TraceFamily& family, const Graph& edited)
      : root_(std::move(root)),
        rewrites_(family.rewrites()),
        first_{family.largest().graph(), std::make_shared<Runner>(edited)} {}

  Outcome call(const Invocation& call) override {
    // What is known to stop the graph has to do so before forward has changed anything.
    require_real(call.arguments);
    const GraphData& known = GraphAccess::data(first_.traced);
    if (known.refusal) throw Error(*known.refusal);
    for (const ValueData& value : known.values) {
      if (!value.name.empty() && is_lazy(value.source.get())) fetch_source(value);
    }

    const Tree& tree = Tree::of(root_);
    const Gate::Alone alone(*tree.gate, "traced");
    const Recording recording =
        record(tree.view("traced"), call,
               {.assume_unequal = false,
                .counts_as_call = true,
                .memory = &memory_,
                .keeps_changes = true,
                .without_values = "An edited or tapped trace runs forward lazily. Use tensor ops, "
                                  "or call the trace without its edits."},
               /*keeps_results=*/true);
    const std::vector<at::Tensor>& inputs = call.arguments.tensors;
    const Capture& capture = recording.capture;
    // Not all of forward's C++ effects can be taken back, so a call that is refused before its
    // graph runs is completed without the edits.
    CarryOutOptions completion{.writes = [](auto&) { return true; }, .draws = true};
    auto complete = c10::make_scope_exit(
        [&] { carry_out(recording.data(), inputs, capture.survivors, completion); });
    if (recording.data().refusal) throw Error(*recording.data().refusal);
    const std::shared_ptr<const Runner> runner = runner_for(capture);
    runner->check_call(inputs);
    std::vector<at::Tensor> outputs;
    try {
      outputs = (*runner)(inputs);
    } catch (...) {
      // A member must not lose its tensor to one that cannot be computed.
      capture.changes.undo();
      completion = {};
      rethrow_failure();
    }
    complete.release();
    for (const Survivor& survivor : capture.survivors) {
      const at::Tensor real = outputs[survivor.output];
      fill(survivor, real);
      // A tensor that forward both keeps and returns is one tensor.
      if (const at::Tensor kept(survivor.tensor.lock()); kept.defined())
        std::ranges::replace_if(outputs, std::bind_front(&at::Tensor::is_same, real), kept);
    }
    return recording.outcome_of(std::move(outputs));
  }

 private:
  struct Edited {
    Graph traced;
    std::shared_ptr<const Runner> runner;
  };

  [[noreturn]] static void rethrow_failure() {
    try {
      throw;
    } catch (const GuardMiss& miss) {
      fail(
          "traced: an edit changes a value that forward reads in C++, in {}. Forward runs before "
          "the edit, so read that value from the result, outside the traced function.",
          miss.place);
    }
  }

  std::shared_ptr<const Runner> runner_for(const Capture& capture) {
    const GraphData& graph = GraphAccess::data(capture.graph);
    const auto is_same = [&](const Edited& known) {
      return is_same_graph(GraphAccess::data(known.traced), graph);
    };
    if (is_same(first_)) return first_.runner;
    const auto edit = [&] {
      return Edited{capture.graph, std::make_shared<Runner>(rewritten(capture.graph, rewrites_))};
    };
    // A graph that holds state which forward has replaced never comes again.
    const auto holds = [](const ValueData& value) { return value.source.kept.defined(); };
    if (!capture.survivors.empty() && std::ranges::any_of(graph.values, holds))
      return edit().runner;
    return others_.find_or_add(is_same, edit).runner;
  }

  Block root_;
  std::vector<Rewrite> rewrites_;
  Edited first_;
  /// The model's gate guards these two.
  Recent<Edited> others_;
  CaptureMemory memory_;
};

class OptimizedCaller final : public Caller {
 public:
  OptimizedCaller(const Tree& tree, const Recording& recording, const Graph& graph)
      : recording_(recording), inference_(graph), labels_(tree.modules.labels) {
    for (const ValueData& value : GraphAccess::data(inference_.graph()).values) {
      if (value.source.live) state_.insert(word_of(value.source.get()));
    }
    if (!state_.empty()) members_.emplace(tree.view("optimize_for_inference").members());
  }

  const Graph& graph() const { return inference_.graph(); }

  Outcome call(const Invocation& call) override {
    require_real(call.arguments);
    for (const Constant& constant : call.arguments.constants) {
      if (!constant.is_comparable())
        fail(
            "traced: {} cannot be compared with the traced one. Optimize the net, which takes any "
            "call.",
            constant.name);
    }
    if (const auto owner = members_ ? members_->find_loss(state_) : std::nullopt) {
      fail(
          "traced: a member of {} has been given another tensor since this trace was optimized. "
          "Change the tensor in place, or optimize the net.",
          display_path(labels_[*owner]->path, labels_[*owner]->class_name));
    }
    return recording_.outcome_of(inference_(call.arguments.tensors));
  }

 private:
  const Recording& recording_;
  Inference inference_;
  std::vector<LabelPtr> labels_;
  /// These are the model's tensors that the graph reads. One may outlive an assignment to its
  /// member, as a registered buffer does, so the members are compared on each call.
  std::unordered_set<Word> state_;
  std::optional<Members> members_;
};

void require_eval_mode(const Trace& trace, const GraphData& edited) {
  const auto refuse = [](const GraphData& graph, NodeId node) {
    fail("optimize_for_inference: {} is in train mode. Call eval() on the model, and trace again.",
         graph.describe(node));
  };
  if (const auto draw = trace.draw_in_training()) refuse(trace.recording().data(), *draw);
  for (uint32_t n = 0; n < edited.nodes.size(); ++n) {
    if (!edited.nodes[n].writes.empty() && edited.nodes[n].has(Fact::kUpdatesStatistics))
      refuse(edited, NodeId{n});
  }
}

}  // namespace

std::shared_ptr<Caller> call_live(const Block& root) { return std::make_shared<LiveCaller>(root); }

std::shared_ptr<Caller> call_edited(const Block& root, const TraceFamily& family,
                                    const Graph& edited) {
  return std::make_shared<EditedCaller>(root, family, edited);
}

std::pair<std::shared_ptr<Caller>, Graph> call_optimized(const Block& root, const Trace& trace,
                                                         const Graph& graph) {
  const GraphData& data = GraphAccess::data(graph);
  require_eval_mode(trace, data);
  data.require_steady(
      {"optimize_for_inference", "optimize the net, which runs forward on every call"});
  const Recording& recording = trace.recording();
  const std::vector<Assignment>& assigned = recording.capture.assignments;
  if (!assigned.empty() || recording.data().outputs.size() > recording.results) {
    fail(
        "optimize_for_inference: forward assigns to a {}, which a frozen graph would not do. "
        "Optimize the net, which runs forward on every call.",
        assigned.empty() ? recording.data().output_names.back() : "member of " + assigned[0].owner);
  }
  const auto caller = std::make_shared<OptimizedCaller>(Tree::of(root), recording, graph);
  return {caller, caller->graph()};
}

}  // namespace blockgraph::detail
