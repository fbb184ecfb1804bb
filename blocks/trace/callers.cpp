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
    live_.run(call.types, tensors, [&] { outcome = call.run(leaves.tensors); });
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
        record(calls_.view(tree, "traced"), call,
               {.assume_unequal = false, .counts_as_call = true, .memory = &calls_.memory},
               /*keeps_results=*/true);
    const std::vector<at::Tensor>& inputs = call.arguments.tensors;
    const std::vector<Survivor>& survivors = recording.capture.survivors;
    // Forward's C++ effects cannot be taken back, so a refused call is completed without the edits.
    CarryOutOptions completion{.writes = [](auto&) { return true; }, .draws = true};
    auto complete =
        c10::make_scope_exit([&] { carry_out(recording.data(), inputs, survivors, completion); });
    const Runner& runner = runner_for(recording.capture.graph);
    runner.check_call(inputs);
    completion = {};
    std::vector<at::Tensor> outputs = runner(inputs);
    complete.release();
    for (const Survivor& survivor : survivors) fill(survivor, outputs[survivor.output]);
    return recording.outcome_of(std::move(outputs));
  }

 private:
  struct Edited {
    Graph traced;
    std::shared_ptr<const Runner> runner;
  };

  const Runner& runner_for(const Graph& graph) {
    const auto is_same = [&](const Edited& known) {
      return is_same_graph(GraphAccess::data(known.traced), GraphAccess::data(graph));
    };
    if (is_same(first_)) return *first_.runner;
    const auto edit = [&] {
      return Edited{graph, std::make_shared<Runner>(rewritten(graph, rewrites_))};
    };
    return *others_.find_or_add(is_same, edit).runner;
  }

  Block root_;
  std::vector<Rewrite> rewrites_;
  Edited first_;
  /// The model's gate guards these two.
  Recent<Edited> others_;
  LazyCalls calls_;
};

class OptimizedCaller final : public Caller {
 public:
  OptimizedCaller(const Tree& tree, const Recording& recording, const Graph& graph)
      : recording_(recording), inference_(graph) {
    std::unordered_set<Word> live;
    for (const ValueData& value : GraphAccess::data(inference_.graph()).values) {
      if (value.source.live) live.insert(word_of(value.source.get()));
    }
    for (const BlockData& block : tree.blocks) {
      if (block.type != BlockType::kModule || live.empty()) continue;
      for (const Words words : own_words(block.module)) {
        for (const Word& word : words) {
          if (live.contains(word)) state_.push_back({&word, word, block.scope});
        }
      }
    }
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
    for (const auto& [member, was, owner] : state_) {
      if (*member == was) continue;
      fail(
          "traced: a member of {} has been given another tensor since this trace was optimized. "
          "Change the tensor in place, or optimize the net.",
          display_path(*owner));
    }
    return recording_.outcome_of(inference_(call.arguments.tensors));
  }

 private:
  /// A member whose tensor the graph reads. The tensor may outlive an assignment to the member, as
  /// a registered buffer does.
  struct State {
    const Word* member;
    Word was;
    ScopePtr owner;
  };

  const Recording& recording_;
  Inference inference_;
  std::vector<State> state_;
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
  for (const Assignment& assignment : trace.recording().capture.assignments) {
    fail(
        "optimize_for_inference: forward assigns to a member of {}, which a frozen graph would not "
        "do. Optimize the net, which runs forward on every call.",
        assignment.owner);
  }
  const auto caller = std::make_shared<OptimizedCaller>(Tree::of(root), trace.recording(), graph);
  return {caller, caller->graph()};
}

}  // namespace blockgraph::detail
