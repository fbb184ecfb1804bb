#include "blockgraph/lazy/run/plan.h"

#include <ATen/autocast_mode.h>
#include <ATen/ops/empty_strided.h>

#include <bit>
#include <unordered_map>
#include <unordered_set>

#include "blockgraph/lazy/graph/block_calls.h"
#include "blockgraph/lazy/graph/prefetch.h"
#include "blockgraph/lazy/graph/type_checks.h"
#include "blockgraph/lazy/run/custom_function.h"
#include "blockgraph/lazy/run/generators.h"
#include "blockgraph/lazy/run/random_streams.h"
#include "blockgraph/lazy/tensor/fast_kernels.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

/// Compares by bits, so that NaN equals itself and the two zeros differ.
bool same_answer(const c10::IValue& a, const c10::IValue& b) {
  if (!a.isDouble() || !b.isDouble()) return a == b;
  return std::bit_cast<uint64_t>(a.toDouble()) == std::bit_cast<uint64_t>(b.toDouble());
}

}  // namespace

at::Tensor with_strides(const at::Tensor& tensor, at::IntArrayRef strides) {
  return at::empty_strided(tensor.sizes(), strides, tensor.options()).copy_(tensor);
}

Plan::Plan(const GraphData& graph) : Plan(graph, all_nodes(graph), graph.outputs) {}

Plan::Plan(const GraphData& graph, std::span<const NodeId> nodes, std::span<const ValueId> outputs)
    : graph_(&graph), nodes_(nodes.begin(), nodes.end()) {
  std::unordered_map<ValueId, uint32_t> slots;
  const auto slot_of = [&](ValueId value) {
    if (value == kNoValue) return kNoSlot;
    const auto [slot, is_new] = slots.try_emplace(value, slot_count_);
    if (is_new) {
      sources_.push_back(value);
      source_slots_.push_back(slot_count_++);
    }
    return slot->second;
  };
  std::unordered_set<uint32_t> written_storages;
  for (const NodeId id : nodes) {
    const NodeData& node = graph[id];
    for (const Argument& argument : node.arguments) {
      for (const ValueId value : argument.values) reads_.push_back({slot_of(value)});
    }
    for (const ValueId value : node.results) {
      results_.push_back(value == kNoValue ? kNoSlot : slots[value] = slot_count_++);
    }
    for (const ValueId value : node.writes) written_storages.insert(graph[value].storage);
  }
  for (const ValueId value : outputs) output_slots_.push_back(slot_of(value));
  for (const ValueId value : sources_)
    written_.push_back(written_storages.contains(graph[value].storage));

  std::vector<bool> needed(slot_count_);
  for (const uint32_t slot : output_slots_) {
    if (slot != kNoSlot) needed[slot] = true;
  }
  for (auto read = reads_.rbegin(); read != reads_.rend(); ++read) {
    if (read->slot == kNoSlot) continue;
    read->last = !needed[read->slot];
    needed[read->slot] = true;
  }
  for (uint32_t& slot : results_) {
    if (slot != kNoSlot && !needed[slot]) slot = kNoSlot;
  }
}

/// The state of one run.
class Plan::Run {
 public:
  Run(const Plan& plan, std::vector<at::Tensor> sources)
      : plan_(plan), graph_(*plan.graph_), slots_(plan.slot_count_), in_force_(graph_.modes) {
    for (size_t i = 0; i < sources.size(); ++i)
      slots_[plan.source_slots_[i]] = std::move(sources[i]);
    stack_.reserve(16);
  }
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;
  ~Run() { switch_modes(graph_.modes); }

  /// Turns the fast kernels on or off, as the node's block says. A graph that holds only for the
  /// values that were traced keeps libtorch's, with which those were computed.
  void choose_kernels(const NodeData& node) {
    if (node.site.scope.get() == scope_) return;
    scope_ = node.site.scope.get();
    const bool is_wanted = scope_ != nullptr && scope_->fast_kernels();
    if (is_wanted && !is_exact_) is_exact_ = rests_on_values(graph_);
    if (!is_wanted || *is_exact_) return kernels_.reset();
    if (!kernels_) kernels_.emplace(true);
  }

  /// Hands the node to `around`, with its inputs and a function that executes it.
  void execute_within(const Around& around, NodeId id) {
    const NodeData& node = graph_[id];
    std::vector<at::Tensor> inputs;
    for (size_t next = next_read_; inputs.size() < node.inputs.size(); ++next) {
      const uint32_t slot = plan_.reads_[next].slot;
      if (slot != kNoSlot) inputs.push_back(slots_[slot]);
    }
    around(id, inputs, [&] {
      made_.emplace();
      execute(node);
      return std::span<const at::Tensor>(*made_);
    });
    made_.reset();
  }

  void execute(const NodeData& node) {
    if (node.modes != in_force_) switch_modes(node.modes);
    for (const Argument& argument : node.arguments)
      stack_.push_back(argument_value(argument, [this] { return read(); }));
    if (node.kind == NodeData::Kind::kFunction) {
      attach_backward(graph_, node, stack_);
    } else if (node.op->schema().returns().empty() && !node.results.empty()) {
      c10::IValue self =
          stack_.front();  // set_data returns nothing, but its target is a new value.
      node.op->callBoxed(stack_);
      stack_.push_back(std::move(self));
    } else if (node.random) {
      draw(generator_of(graph_, node), node, [&] { node.op->callBoxed(stack_); });
    } else {
      node.op->callBoxed(stack_);
    }
    if (node.kind == NodeData::Kind::kGuard) check_guard(node);
    if (!node.results.empty()) store_results(node);
    stack_.clear();
  }

  std::vector<at::Tensor> outputs() {
    std::vector<at::Tensor> tensors;
    tensors.reserve(plan_.output_slots_.size());
    for (const uint32_t slot : plan_.output_slots_) {
      tensors.push_back(slot == kNoSlot ? at::Tensor() : slots_[slot]);
    }
    return tensors;
  }

 private:
  /// Sets the thread's modes for a node that was traced in `wanted`. Where the node's modes are
  /// those of the whole trace, the caller's stay in force.
  void switch_modes(const Modes& wanted) {
    // The casts that autocast cached go stale at the next optimizer step, and have one dtype.
    if (in_force_.any_autocast() && wanted.autocast != in_force_.autocast &&
        (wanted.any_autocast() || !graph_.modes.any_autocast()))
      at::autocast::clear_cache();
    modes_.reset();
    in_force_ = wanted;
    if (wanted == graph_.modes) return;
    Modes modes = wanted;
    if (wanted.grad == graph_.modes.grad) modes.grad = Modes::current().grad;
    modes_.emplace(modes);
  }

  at::Tensor read() {
    const Read& read = plan_.reads_[next_read_++];
    if (read.slot == kNoSlot) return {};
    if (read.last) return std::move(slots_[read.slot]);
    return slots_[read.slot];
  }

  void check_guard(const NodeData& node) const {
    if (same_answer(stack_.front(), node.expected)) return;
    throw GuardMiss(
        fmt::format("graph: {} {} that is not what it was when traced, so forward may take another "
                    "path. {}",
                    where(node.site), node.read,
                    node.assumed ? "Give attention one tensor for inputs that are equal, or call "
                                   "net(...), which runs forward on every call."
                                 : kTraceAgain),
        where(node.site));
  }

  static void check_sizes(const NodeData& node, const at::Tensor& tensor, const TensorType& type) {
    if (has_shape(tensor, type)) return;
    const std::string now = tensor.defined() ? TensorType::of(tensor).to_string() : "no tensor";
    TORCH_CHECK(node.reads_values, "it returned ", now, ", but ", type.to_string(),
                " when traced. An op's shapes must not depend on values, unless it has the tag "
                "dynamic_output_shape. If they do not, correct its rule with set_shape_rule.");
    throw GuardMiss(fmt::format("graph: {} in {} gives {} for these values, but gave {} when "
                                "traced, and the graph holds only for that size. {}",
                                node.name(), where(node.site), now, type.to_string(), kTraceAgain),
                    where(node.site));
  }

  void store_results(const NodeData& node) {
    size_t stored = 0;
    const auto store_next = [&](at::Tensor tensor) {
      if (stored++ < node.results.size()) store(node, node.results[stored - 1], std::move(tensor));
    };
    for (c10::IValue& result : stack_) {
      if (result.isTensor()) {
        store_next(std::move(result).toTensor());
      } else if (result.isTensorList()) {
        for (const c10::IValue& item : result.toListRef()) store_next(item.toTensor());
      } else if (result.isNone()) {
        store_next({});
      }
    }
    TORCH_CHECK(stored == node.results.size(), "it returned ", stored, " tensors, but ",
                node.results.size(), " when traced. An op's shapes must not depend on values.");
  }

  void store(const NodeData& node, ValueId id, at::Tensor tensor) {
    const uint32_t slot = plan_.results_[next_result_++];
    if (id == kNoValue) return;
    const ValueData& value = graph_[id];
    // Forward may have read these sizes, even of a tensor that no op uses.
    check_sizes(node, tensor, value.type);
    // The graph has a contiguous() only where the traced strides needed one, so later nodes rely on
    // those strides.
    if (!value.view_of && !has_layout(tensor, value.type))
      tensor = with_strides(tensor, value.type.strides);
    if (tensor.requires_grad()) {
      for (const GradientHook& hook : value.hooks)
        static_cast<const at::TensorBase&>(tensor).register_hook(hook);
    }
    if (made_) made_->push_back(tensor);
    if (slot != kNoSlot) slots_[slot] = std::move(tensor);
  }

  const Plan& plan_;
  const GraphData& graph_;
  std::vector<at::Tensor> slots_;
  torch::jit::Stack stack_;
  /// The outputs of the present node. They are collected only for an `Around`.
  std::optional<std::vector<at::Tensor>> made_;
  size_t next_read_ = 0;
  size_t next_result_ = 0;
  Modes in_force_;
  std::optional<ModesGuard> modes_;
  const Scope* scope_ = nullptr;
  std::optional<bool> is_exact_;
  std::optional<FastKernels> kernels_;
};

std::vector<at::Tensor> Plan::run(std::vector<at::Tensor> sources, const Around& around) const {
  Run run(*this, std::move(sources));
  for (size_t turn = 0; turn < nodes_.size(); ++turn) {
    if (turn + 2 < nodes_.size()) {
      prefetch(std::span(&(*graph_)[nodes_[turn + 2]], 1));
      const NodeData& next = (*graph_)[nodes_[turn + 1]];
      prefetch(std::span(next.arguments));
      if (!next.outputs.empty()) prefetch(std::span(&(*graph_)[next.outputs[0]], 1));
    }
    const NodeId id = nodes_[turn];
    const NodeData& node = (*graph_)[id];
    run.choose_kernels(node);
    try {
      around ? run.execute_within(around, id) : run.execute(node);
    } catch (const Error&) {
      throw;
    } catch (const c10::OutOfMemoryError&) {
      throw;  // Callers catch this type in order to retry with less.
    } catch (const c10::Error& error) {
      std::throw_with_nested(Error(fmt::format("graph: {} in {} failed: {}", node.name(),
                                               where(node.site), message_of(error))));
    }
  }
  return run.outputs();
}

}  // namespace blockgraph::detail
