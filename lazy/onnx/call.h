#pragma once

#include "blockgraph/lazy/dims/fit.h"
#include "blockgraph/lazy/onnx/operand.h"

namespace blockgraph::detail::lowering {

/// A graph with a formula for each of its numbers. Without named dimensions, all are constants.
struct SymbolicGraph {
  const GraphData& data;
  /// The fit whose pattern `data` is, or null.
  const Fit* fit = nullptr;

  /// A size that has no expression is a variable of its own, after those of the named dimensions.
  Sizes sizes_of(ValueId value) const;
  /// Whether the argument of a node at this position has a number that is not always the same.
  bool varies(NodeId node, size_t argument) const;
};

/// One node, as its rule sees it. Arguments go by their names in the op's schema, so that one rule
/// serves all overloads of an op and its in-place and out= forms. The call notes which arguments
/// were asked for, so that a rule cannot overlook one.
class Call {
 public:
  /// `read` returns the present contents of a value. If the call `widens`, its tensors and its
  /// dtype are float in place of float16 and bfloat16.
  Call(const SymbolicGraph& graph, NodeId node, Builder& builder, std::function<Term(ValueId)> read,
       bool widens = false);

  /// Returns the op's name without "aten::" and without the underscore of an in-place form.
  const std::string& name() const { return name_; }
  const NodeData& node() const { return node_; }
  const SymbolicGraph& graph() const { return graph_; }
  Builder& builder() const { return builder_; }

  /// Whether the op has such an argument, and it is neither None nor an undefined tensor.
  bool has(std::string_view name) const;
  bool is_tensor(std::string_view name) const;
  /// Whether the argument is this number at every point. If so, it counts as asked for.
  bool is(std::string_view name, double number);

  /// Returns an empty operand if the argument is missing.
  Operand tensor(std::string_view name);
  /// Returns the first argument, whatever its name.
  Operand self() { return tensor(node_.op->schema().arguments()[0].name()); }
  std::vector<Operand> tensors(std::string_view name);
  /// Returns a tensor or a number as a term of this dtype, or an empty term if it is missing.
  Term term(std::string_view name, at::ScalarType dtype);
  /// These two return integers that may follow named dimensions.
  Formula size(std::string_view name) { return sizes(name).at(0); }
  Sizes sizes(std::string_view name);

  /// These refuse an argument that follows a named dimension.
  const c10::IValue& constant(std::string_view name);
  int64_t integer(std::string_view name) { return constant(name).toInt(); }
  double real(std::string_view name) { return constant(name).toScalar().toDouble(); }
  /// Returns false if the argument is missing.
  bool flag(std::string_view name) { return has(name) && constant(name).toBool(); }
  const std::string& text(std::string_view name) { return constant(name).toStringRef(); }
  /// Returns one integer or a list of them as a list, which is empty if the argument is missing.
  Axes integers(std::string_view name);

  /// Returns the number of tensors that the rule is to give.
  size_t results() const { return targets_.size(); }
  Sizes result_sizes(size_t position = 0) const { return graph_.sizes_of(targets_.at(position)); }
  /// Returns the dtype of the first result.
  at::ScalarType stored_dtype() const { return graph_.data[targets_.at(0)].type.dtype; }
  at::ScalarType dtype() const { return widens_ ? widened(stored_dtype()) : stored_dtype(); }
  /// Returns the values for which the rule gives terms: the results, or else what the op writes to.
  const ValueIds& targets() const { return targets_; }
  /// Returns the dtype to which libtorch promotes these tensors and numbers.
  at::ScalarType promoted(std::initializer_list<std::string_view> names) const;

  /// Declares that arguments have no effect, or none beyond the sizes of the results.
  void ignore(std::initializer_list<std::string_view> names);
  void ignore_rest() { asked_.assign(asked_.size(), true); }
  /// Throws Unsupported for an argument that was not asked for and does not have its default value.
  void require_all_asked() const;

 private:
  /// Returns the position of an argument, and notes that it was asked for. Throws if there is none.
  size_t ask(std::string_view name);
  bool varies(size_t position) const { return graph_.varies(id_, position); }
  Operand operand(ValueId value);
  Term real_term(size_t position, at::ScalarType dtype);

  const SymbolicGraph& graph_;
  NodeId id_;
  const NodeData& node_;
  Builder& builder_;
  std::function<Term(ValueId)> read_;
  std::string name_;
  ValueIds targets_;
  std::vector<bool> asked_;
  bool widens_;
};

/// Returns the name under which the rule of an op is found. See `Call::name`.
std::string rule_name(std::string_view op);

}  // namespace blockgraph::detail::lowering
