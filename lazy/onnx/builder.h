#pragma once

#include <map>
#include <unordered_map>
#include <unordered_set>

#include "blockgraph/lazy/dims/formula.h"
#include "blockgraph/lazy/onnx/onnx_model.h"
#include "blockgraph/scope/placer.h"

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
  /// `dims` are the named dimensions to which formulas refer. They must outlive the builder.
  explicit Builder(std::span<const Dim> dims) : dims_(dims) {}

  /// Names the nodes from now on by this site's block, and gives them its line.
  void move_to(const Site& site);

  Term input(std::string name, at::ScalarType dtype, const Sizes& sizes);
  void output(std::string name, Term term, const Sizes& sizes);
  /// Tensors that are the same memory, and small unnamed ones with the same contents, are stored
  /// once.
  Term weight(const at::Tensor& tensor, const std::string& name = "");
  /// Stands for the result of an op that could not be lowered, so that lowering can go on.
  Term placeholder(at::ScalarType dtype) { return define(Kind::kComputed, "", dtype); }
  Term term(uint32_t id) { return {this, id, values_.at(id).dtype}; }

  /// Adds a node with an output of each of `dtypes`. Unless it is `pure`, it is made anew each
  /// time.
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
  /// Makes the graph fail, in a node named after the dimension, for sizes outside the ranges.
  void check_ranges();
  Term check_range(size_t position);
  /// Returns, for each value, whether an output needs it.
  std::vector<bool> find_needed() const;
  OnnxModel::Typed typed(const Value& value) const;

  std::span<const Dim> dims_;
  std::vector<Value> values_;
  std::vector<Node> nodes_;
  std::vector<uint32_t> inputs_, outputs_;
  /// The outputs of the nodes and the weights, by a text that is the same for equal ones.
  std::unordered_map<std::string, std::vector<Term>> known_;
  std::map<size_t, std::vector<Place>> places_;
  std::string prefix_ = "/", source_;
};

}  // namespace blockgraph::detail::lowering
