#pragma once

#include <map>
#include <unordered_map>
#include <unordered_set>

#include "blockgraph/lazy/dims/formula.h"
#include "blockgraph/lazy/onnx/onnx_model.h"
#include "blockgraph/scope/placement/placer.h"

namespace blockgraph::detail::lowering {

class Builder;
using Sizes = std::vector<Formula>;
using Axes = std::vector<int64_t>;

/// An op has no ONNX form. The text continues the op's name, as in "has no rule".
class Unsupported : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A tensor of the ONNX graph. One without a builder stands for an input that is left out.
struct Term {
  Builder* builder = nullptr;
  uint32_t id = 0;
  at::ScalarType dtype = at::kFloat;

  explicit operator bool() const { return builder != nullptr; }
};

/// Collects the nodes of an ONNX graph. A node that is asked for twice is made once, and one that
/// no output needs is left out in the end.
class Builder {
 public:
  /// `dims` are the variables of formulas: the first `named` are named dimensions, and the others
  /// counts. They must outlive the builder.
  Builder(std::span<const Dim> dims, size_t named, int64_t opset)
      : dims_(dims), named_(named), opset_(opset) {}

  int64_t opset() const { return opset_; }

  /// Names the nodes from now on by this site's block, and gives them its line.
  void move_to(const Site& site);

  Term input(std::string name, at::ScalarType dtype, const Sizes& sizes);
  void output(std::string name, Term term, const Sizes& sizes);
  /// Tensors that are the same memory, and small unnamed ones with the same contents, are stored
  /// once.
  Term weight(const at::Tensor& tensor, const std::string& name = "");
  /// Stands for the result of an op that could not be lowered, so that lowering can go on.
  Term placeholder(at::ScalarType dtype);
  Term term(uint32_t id) { return {this, id, values_.at(id).dtype}; }

  /// Engines have no complex numbers, so a complex term stands for two real ones. An input or an
  /// output has them along a last axis of its own.
  Term complex(const Term& real, const Term& imaginary);
  std::pair<Term, Term> parts(const Term& complex) const { return parts_.at(complex.id); }
  /// Returns the operator that makes `term` and its first input. Both are empty if no node does.
  std::pair<std::string_view, Term> maker(const Term& term) const;

  /// Adds a node with an output of each of `dtypes`. Unless it is `pure`, it is made anew each
  /// time. Rules use `add_operator`, which knows what engines can run.
  std::vector<Term> node(std::string_view op, std::span<const Term> inputs,
                         const OnnxAttributes& attributes, std::span<const at::ScalarType> dtypes,
                         bool pure = true);
  /// Records the type of a node's output in the file, unless it has one.
  void annotate(Term term, at::ScalarType dtype, const Sizes& sizes);

  /// Says that the variable at `position` of formulas is a size of `term`, or its value if there is
  /// no axis. The file takes it from the first such place, and checks that a named dimension is the
  /// same in the others.
  void locate(size_t position, Term term, std::optional<int64_t> axis);
  /// Whether a formula can be computed, since each of its variables has been located.
  bool knows(const Formula& formula) const;
  bool is_located(size_t position) const { return places_.contains(position); }
  /// Returns two numbers between which a formula always lies.
  std::pair<double, double> range_of(const Formula& formula) const;
  bool may_be_zero(const Formula& size) const { return range_of(size).first <= 0; }

  Term constant(const at::Scalar& value, at::ScalarType dtype);
  /// Returns a formula's value as a tensor without dimensions.
  Term scalar(const Formula& formula, at::ScalarType dtype = at::kLong);
  /// Returns the values of the formulas as a vector of int64.
  Term list(const Sizes& formulas);

  OnnxModel finish() &&;

 private:
  enum class Kind : uint8_t { kInput, kWeight, kComputed };
  struct Value {
    Kind kind;
    std::string name;
    at::ScalarType dtype;
    std::optional<Sizes> sizes = std::nullopt;
    at::Tensor data = {};
    bool is_output = false;
    std::optional<size_t> maker = std::nullopt;
  };
  struct Node {
    std::string op;
    std::vector<Term> inputs, outputs;
    OnnxAttributes attributes;
    std::string name, source;
  };
  struct Place {
    Term term;
    std::optional<int64_t> axis;
  };

  Term define(Kind kind, std::string name, at::ScalarType dtype);
  /// Returns a formula's value as a vector of one int64.
  Term item(const Formula& formula);
  Term item(const Place& place);
  /// Makes the graph fail, in a node whose name gives the cause, for sizes outside the ranges.
  void check_ranges();
  Term check_range(size_t position);
  Term check_bound(const DimBound& bound);
  Term check(const Term& is_valid, std::string name);
  /// Returns, for each value, whether an output needs it.
  std::vector<bool> find_needed() const;
  OnnxModel::Typed typed(const Value& value) const;

  std::span<const Dim> dims_;
  size_t named_;
  int64_t opset_;
  std::vector<Value> values_;
  std::vector<Node> nodes_;
  std::vector<uint32_t> inputs_, outputs_;
  /// The outputs of the nodes and the weights, by a text that is the same for equal ones.
  std::unordered_map<std::string, std::vector<Term>> known_;
  std::map<size_t, std::vector<Place>> places_;
  std::unordered_map<uint32_t, std::pair<Term, Term>> parts_;
  std::string prefix_ = "/", source_;
};

}  // namespace blockgraph::detail::lowering
