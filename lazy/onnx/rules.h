#pragma once

#include "blockgraph/lazy/onnx/call.h"

// The tables that say in ONNX what libtorch's ops compute. An op that libtorch itself composes from
// other ops needs no rule; see decompose.h.
namespace blockgraph::detail::lowering {

/// The terms for an op's results, in order. Those that a rule leaves out cannot be read.
struct Results : std::vector<Term> {
  using std::vector<Term>::vector;
  // NOLINTBEGIN(google-explicit-constructor): a rule returns one term or several.
  Results(const Term& term) : std::vector<Term>{term} {}
  Results(std::vector<Term> terms) : std::vector<Term>(std::move(terms)) {}
  // NOLINTEND(google-explicit-constructor)
};

/// A rule gives the right sizes, and need not give the result's dtype. That of a view must work on
/// a first argument of any dtype, since it also serves to find where the view's elements lie.
struct Rule {
  using Lower = Results (*)(Call&);

  Rule(std::string_view names, Lower function) : ops(names), lower(function) {}
  template <class Lambda>
    requires std::is_empty_v<Lambda>
  Rule(std::string_view names, Lambda /*lambda*/)
      : ops(names), lower([](Call& call) -> Results { return Lambda()(call); }) {}

  /// The ops, as `Call::name` has them, separated by spaces.
  std::string_view ops;
  Lower lower;
  /// Whether the rule sees float16 and bfloat16 as float, in which libtorch computes them.
  bool widens = true;
  /// Whether the rule is right for complex numbers too.
  bool takes_complex = false;
};

using Rules = std::vector<Rule>;
Rules joined(std::initializer_list<Rules> tables);
/// Marks rules that move elements or multiply matrices, which engines do well in 16 bits.
Rules keeping_dtype(Rules rules);
Rules also_complex(Rules rules);

Rules activation_rules();
Rules index_rules();
Rules layer_rules();
Rules linear_algebra_rules();
Rules loss_rules();
Rules pointwise_rules();
Rules pooling_rules();
Rules random_rules();
Rules reduction_rules();
Rules resize_rules();
Rules scatter_rules();
Rules sequence_rules();
Rules shape_rules();
Rules sorting_rules();
Rules spatial_rules();
Rules spectral_rules();

/// Returns the built-in rule for a node, or null.
const Rule* find_rule(const GraphData& graph, const NodeData& node);

using UserRules = std::map<std::string, OnnxRule>;
/// Returns the user's rule for a node, or null.
const OnnxRule* find_rule(const UserRules& rules, const NodeData& node);
/// Runs a user's rule.
Results apply(const OnnxRule& rule, Call& call);

}  // namespace blockgraph::detail::lowering
