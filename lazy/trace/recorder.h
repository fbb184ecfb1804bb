#pragma once

#include <functional>
#include <unordered_map>

#include "blockgraph/lazy/graph/arguments.h"
#include "blockgraph/lazy/graph/effects.h"
#include "blockgraph/lazy/graph/kernel_settings.h"
#include "blockgraph/lazy/shapes/dispatch.h"
#include "blockgraph/lazy/shapes/known_results.h"
#include "blockgraph/lazy/trace/assumed_counts.h"
#include "blockgraph/lazy/trace/autograd_watch.h"
#include "blockgraph/lazy/trace/bindings.h"
#include "blockgraph/lazy/trace/evaluator.h"
#include "blockgraph/lazy/trace/host_memory.h"
#include "blockgraph/lazy/trace/model_tensors.h"

namespace blockgraph::detail {

/// Why a graph can be looked at but not replayed. The text continues "BLOCK (LINE) ".
struct Refusal {
  /// The placer's number for the op that it concerns, or kNone.
  int op = kNone;
  std::string text;
};

/// Turns the ops that reach it into a graph.
class Recorder : public OpSink {
 public:
  /// `entry` is an address in the frame that calls the recorded code. `placer` may be null.
  Recorder(const void* entry, Placer* placer, const ModelTensors& model);
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;
  ~Recorder() override;

  /// The one that this thread's ops go to, or null.
  static Recorder* current();

  void on_op(const c10::OperatorHandle& op, Stack& stack) override;

  /// Records as if the model and the inputs were on `device`. Until `release`, the model's tensors
  /// report it too, since forward may ask them.
  void pretend_device(at::Device device);
  /// A lazy stand-in for `example`, which `evaluate` may read if it is real.
  at::Tensor add_input(const at::Tensor& example, std::string name);
  /// The lazy tensor that an op gets for `tensor`, after recording what was done to it without the
  /// dispatcher's knowledge.
  virtual at::Tensor stand_in(const at::Tensor& tensor);
  /// The value of `tensor` for something that reads its data.
  ValueId read(const at::Tensor& tensor);
  /// Computes a value for real, on copies of whatever that would change. Throws NeedsData if it
  /// depends on a lazy source.
  virtual at::Tensor evaluate(ValueId value);

  /// Appends a node at the present place in the code, or at that of the node `beside`.
  NodeId emit(NodeData node, std::optional<NodeId> beside = std::nullopt);
  /// The stand-in of a constant that the graph keeps.
  at::Tensor add_literal(const at::Tensor& tensor);
  /// Keeps the first reason given, at the place of the node `about` or else at the present one.
  void refuse(std::string text, std::optional<NodeId> about = std::nullopt);
  /// Catches up with what was done since the last op.
  void finish();
  /// Puts back every outside tensor whose shape, storage or flag the recorded code changed, and
  /// lets go of autograd's nodes.
  void release();
  /// Whether `lazy` is one that ops get for an outside tensor, which this recorder keeps alive.
  bool is_stand_in(const at::Tensor& lazy);
  /// How many references to an outside tensor this holds.
  int references_to(const at::Tensor& tensor);
  /// Leaves `bindings` as the only holder of outside tensors here. Ends `evaluate`.
  void forget_examples() {
    examples_.clear();
    evaluator_.reset();
  }
  /// Whether the call has tensor arguments, and all of them have data.
  bool has_real_inputs() const;

  AutogradWatch& autograd() { return autograd_; }
  /// Where the present op was called from.
  CallStack call_stack() const;
  /// The op that threw and has not been followed by another, or kNone.
  int failed_op() const { return failed_op_; }
  int op_of(NodeId node) const { return node_ops_[index(node)]; }
  const std::optional<Refusal>& refusal() const { return refusal_; }

  GraphData graph;
  Bindings bindings{graph};
  HostMemory host_memory;
  /// Whether attention's `equal(query, key)` may be taken as false without computing either.
  bool assume_unequal = true;
  /// See `Evaluator::keeps_draws`.
  bool keeps_draws = false;
  /// Whether every op is computed at once, so that forward can take pointers to the results. The
  /// graph does not show what it does with those.
  bool computes_all = false;
  /// Describes the last value that `evaluate` could not compute, if there was one.
  std::string unknown_value;
  /// If it is set, an op that repeats an earlier one takes its type from here.
  KnownResults* known_results = nullptr;
  /// If it is set, sizes that depend on lacking values are assumed.
  std::optional<AssumedCounts> counts;
  /// If it is set, it numbers the ops that the placer is not to see, from -2 downwards. For all
  /// others it returns kNone.
  std::function<int(const CallStack&)> number_aside;

 protected:
  virtual void recorded(NodeId /*node*/, const Effects& /*effects*/) {}
  virtual at::Tensor adopt_outside(const at::Tensor& tensor);

 private:
  void record(const c10::OperatorHandle& op, Stack& stack);
  /// Records a copy to the pretended device for each operand that forward left on the CPU.
  void bring_operands(const c10::OperatorHandle& op, Stack& stack);
  /// How an op's results were found.
  enum class Inference : uint8_t { kLazily, kFromValues, kSizesFromValues, kSizesAssumed };
  /// Runs the op on lazy tensors, or says what else it needs.
  Inference infer_lazily(const c10::OperatorHandle& op, Stack& stack, Effects& effects) const;
  void add_node(const c10::OperatorHandle& op, const Stack& given, const Stack& arguments,
                Stack& results, const Effects& effects, Inference inference);
  void open_values(ValueId value, const at::Tensor& lazy);
  void record_set_data(const at::Tensor& self, const at::Tensor& data);
  void define_results(NodeData& node, Stack& results, const Effects& effects);
  int observe(std::string_view name, const Stack& arguments);
  NodeId append(NodeData node, int op);
  at::Tensor adopt_copy(const at::Tensor& tensor, ValueId proxy);
  void adopt_original_of(const at::Tensor& copy);
  Bindings::Outside& add_outside(const at::Tensor& tensor);
  at::Tensor build_origin(Bindings::Outside& outside);
  void sync_flags(const at::Tensor& lazy);
  void sync_outside(Bindings::Outside& outside);
  void mirror(Bindings::Outside& outside);
  void mirror_history(const at::Tensor& lazy);

  const void* entry_;
  Placer* placer_;
  const ModelTensors& model_;
  Recorder* outer_;
  AutogradWatch autograd_{*this};
  KernelSettings kernel_settings_;
  CallStack call_stack_;
  std::vector<int> node_ops_;
  int failed_op_ = kNone;
  int graph_task_;
  bool released_ = false;
  bool has_value_dependent_sizes_ = false;
  std::optional<Refusal> refusal_;
  std::unordered_map<ValueId, at::Tensor> examples_;
  /// Made on first need.
  std::optional<Evaluator> evaluator_;
  /// The model's tensors by their storage; filled on first need.
  std::unordered_multimap<const at::StorageImpl*, const ModelTensor*> by_storage_;
  /// What the builders made, by the original; undefined while a builder runs.
  std::unordered_map<const at::TensorImpl*, at::Tensor> built_;
  std::vector<std::function<void()>> undo_;
  /// The real copy that operator<< is working on.
  at::Tensor printing_;
};

/// The arguments of a node that runs on these lazy tensors.
inline std::vector<Argument> describe_arguments(const Bindings& bindings, const Stack& arguments) {
  return describe_arguments(arguments,
                            [&](const at::Tensor& lazy) { return bindings.value_of(lazy); });
}

}  // namespace blockgraph::detail
