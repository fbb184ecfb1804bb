#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/SmallVector.h>

#include <functional>
#include <limits>

#include "blockgraph/lazy/graph/graph.h"
#include "blockgraph/lazy/graph/modes.h"
#include "blockgraph/lazy/graph/op_facts.h"
#include "blockgraph/scope/placement/placer.h"

// What the handles of graph.h point to.
namespace blockgraph::detail {

/// Stands for an undefined tensor or a None in a list.
inline constexpr ValueId kNoValue{std::numeric_limits<uint32_t>::max()};

constexpr size_t index(ValueId id) { return static_cast<size_t>(id); }
constexpr size_t index(NodeId id) { return static_cast<size_t>(id); }

using ValueIds = c10::SmallVector<ValueId, 4>;
using WeakTensor = c10::weak_intrusive_ptr<at::TensorImpl, at::UndefinedTensorImpl>;
using GradientHook = std::function<at::TensorBase(const at::TensorBase&)>;

/// Pairs of a generator and a copy of it.
using GeneratorCopies = std::vector<std::pair<at::Generator, at::Generator>>;

/// Where a run of the graph finds a parameter, a buffer or a constant. `live` or `kept` is set.
struct Source {
  /// Somebody else's tensor; once they drop it, the trace is out of date.
  std::optional<WeakTensor> live;
  /// A tensor that only the graph keeps.
  at::Tensor kept;
  /// If forward reads the tensor from a member that it then replaces, this is that member's
  /// address. It tells members apart, and must not be followed.
  const void* member = nullptr;
  /// Whether eager makes this tensor anew on each call, so that no change to it may last.
  bool temporary = false;
  /// Whether nobody else has the memory of `kept`, so that it stays as it is.
  bool literal = false;

  /// Undefined if the tensor is gone.
  at::Tensor get() const;
};

struct ValueData {
  TensorType type;
  int64_t storage_offset = 0;
  Role role = Role::kActivation;
  std::string name;
  std::optional<NodeId> producer;
  std::optional<ValueId> view_of;
  /// Equal for values that share memory; indexes `GraphData::writers`.
  uint32_t storage = 0;
  Source source;
  std::vector<GradientHook> hooks;
};

inline std::string name_of(const ValueData& value) {
  return value.name.empty() ? "an unregistered tensor" : value.name;
}

struct Argument {
  enum class Kind : uint8_t { kConstant, kTensor, kTensorList, kOptionalTensorList };
  Kind kind = Kind::kConstant;
  c10::IValue constant;
  ValueIds values;
  /// If `constant` follows named dimensions, how it is shown, such as "[batch, length, 12, 64]".
  std::string expression;
};

struct NodeData {
  enum class Kind : uint8_t {
    kOp,
    /// An op whose answer forward read; a replay holds only while it gives `expected`.
    kGuard,
    /// Gives the results of a custom autograd::Function their backward. Its three lists are the
    /// Function's inputs, its results, and what the backward reads.
    kFunction,
  };

  Kind kind = Kind::kOp;
  std::optional<c10::OperatorHandle> op;
  /// The class of a kFunction.
  std::string function_name;
  std::vector<Argument> arguments;
  /// Every tensor that the op returns, in order, with kNoValue for an undefined one.
  ValueIds results;
  /// `arguments` and `results` without kNoValue.
  ValueIds inputs, outputs;
  /// The inputs whose data or shape it changes, whether or not the schema says so.
  ValueIds writes;
  Modes modes;
  bool random = false;
  /// Whether it could not be traced without its operands' values, as with nonzero. The sizes of its
  /// results are then guards.
  bool reads_values = false;
  /// Whether the trace lacked those values, and so has assumed the sizes. See `AssumedCounts`.
  bool assumes_sizes = false;
  /// Whether it stands for something that forward did without an op, as set_requires_grad is.
  bool implied = false;

  c10::IValue expected;
  /// kGuard: whether the answer was assumed, and not computed, when it was traced.
  bool assumed = false;
  /// If it can miss: what forward did, for messages.
  std::string_view read;
  /// kFunction: from the results' gradients and the third list, to the inputs' gradients.
  std::shared_ptr<GraphData> backward;
  /// kFunction: for each of the third list, whether autograd refuses a change to it.
  std::vector<bool> saved_for_backward;

  Site site;

  const std::string& name() const { return op ? op->operator_name().name : function_name; }
  bool is(KnownOp known) const { return OpFacts(name()).is(known); }
  bool has(Fact fact) const { return OpFacts(name()).has(fact); }
  bool is_aten() const { return OpFacts(name()).is_aten(); }
  /// Whether it is known to draw random numbers. A custom op counts as `random` without that.
  bool draws() const { return random && is_aten(); }
  /// Whether a replay may find here that the graph does not hold for its values.
  bool can_miss() const { return kind == Kind::kGuard || reads_values; }
  /// Returns the operand at this position, counting the inputs and then the outputs.
  ValueId operand(size_t position) const {
    return position < inputs.size() ? inputs[position] : outputs[position - inputs.size()];
  }
};

/// Says, for an error, who is freezing a graph and what the user can do in its place.
struct Freezing {
  std::string_view operation, remedy;
};

/// The traced function from which a graph stems.
class GraphOrigin {
 public:
  virtual ~GraphOrigin() = default;
  /// Runs forward lazily again, and throws unless its calls still give the graph that was traced.
  virtual void require_steady(const Freezing& freezing) const = 0;
};

struct GraphData {
  std::vector<NodeData> nodes;
  std::vector<ValueData> values;
  std::vector<ValueId> inputs, outputs;
  /// For pictures: "output.logits", "member of h.0". Missing or empty where the position says all.
  std::vector<std::string> output_names;
  /// For each storage, the nodes that write to it, in order.
  std::vector<std::vector<NodeId>> writers;
  /// What was in force around the traced function.
  Modes modes;
  ScopePtr root;
  /// Why it cannot be run, with the block, the line and a remedy.
  std::optional<std::string> refusal;
  /// Whether an edit has relied on different storages being different memory.
  bool rewired = false;
  /// If values that forward read follow from draws: the generators as they were when it was traced.
  GeneratorCopies traced_draws;
  /// For each stage whose blocks did not run: the node from which on it begins all the same, and
  /// its id.
  std::vector<std::pair<size_t, int>> stage_floors;
  /// Sentences about its named dimensions, to be shown wherever their expressions are.
  std::vector<std::string> notes;
  /// For pictures: "hooked", "parametrized" or a precision, by the paths of the blocks that had it
  /// when traced.
  std::map<std::string, std::string> attachments;
  /// The traces that its nodes come from. Edits and extractions hand them on.
  std::vector<std::shared_ptr<const GraphOrigin>> origins;

  const NodeData& operator[](NodeId id) const { return nodes[index(id)]; }
  const ValueData& operator[](ValueId id) const { return values[index(id)]; }
  ValueData& operator[](ValueId id) { return values[index(id)]; }

  /// The first value over the memory of `id`.
  const ValueData& base_of(ValueId id) const { return (*this)[(*this)[id].view_of.value_or(id)]; }

  /// Whether `id` lies in a parameter, a buffer or a constant that some node writes to.
  bool is_written_state(ValueId id) const {
    const ValueData& base = base_of(id);
    return !base.producer && base.role != Role::kInput && !writers[base.storage].empty();
  }

  /// Is called before the graph is frozen, to stand for all later calls.
  void require_steady(const Freezing& freezing) const {
    for (const auto& origin : origins) origin->require_steady(freezing);
  }

  /// For messages: "aten::relu in h.0 (gpt.cpp:12)", and "%7 from" that.
  std::string describe(NodeId id) const;
  std::string describe(ValueId id) const;

  /// Removes the notes and expressions, and leaves the numbers for which they stood.
  void drop_expressions();

  /// Appends a node whose results are already in `values`, and derives its redundant fields.
  NodeId append(NodeData node);
};

/// Whether the trace computed a value that forward read, or a size that depends on values.
bool rests_on_values(const GraphData& graph);
/// Whether ids mean the same in both.
bool has_same_ops(const GraphData& a, const GraphData& b);

struct GraphAccess {
  static Graph make(GraphData data) { return Graph(std::move(data)); }
  static const GraphData& data(const Graph& graph);
  static std::shared_ptr<const GraphData> share(const Graph& graph);

  static Node handle(const GraphData& graph, NodeId id) { return {graph, id}; }
  static Value handle(const GraphData& graph, ValueId id) { return {graph, id}; }
  static const GraphData& owner(const auto& handle) { return *handle.graph_; }
  /// The id of a node or a value, which must be one of `graph`.
  template <class Handle>
  static auto own(const GraphData& graph, const Handle& handle, std::string_view operation) {
    if (handle.graph_ != &graph) refuse_stranger(operation, handle);
    return handle.id();
  }
  [[noreturn]] static void refuse_stranger(std::string_view operation, const Node& node);
  [[noreturn]] static void refuse_stranger(std::string_view operation, const Value& value);
};

}  // namespace blockgraph::detail
