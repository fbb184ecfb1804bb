#pragma once

#include <functional>
#include <memory>
#include <typeindex>

#include "blockgraph/blocks/leaves.h"
#include "blockgraph/lazy/graph/dim.h"

// A call of the user's function and its outcome, with their C++ types erased.
namespace blockgraph::detail {

/// What a call gave: its tensors, and the C++ values into which they go.
struct Outcome {
  std::vector<at::Tensor> tensors;
  std::shared_ptr<const void> result;
  /// The names of `tensors`.
  std::vector<std::string> names;
  /// The parts of the result that are no tensors.
  std::vector<Constant> constants;
  /// The names of the arguments' constants to which the call gave another value.
  std::vector<std::string> changed_constants;
  /// The arguments after the call, or null if it did not change them. Their tensors follow the
  /// result's.
  std::shared_ptr<const void> arguments;
  /// The outputs that an edit added.
  std::vector<at::Tensor> extras;

  /// Gives the result's tensors to `visit`, and returns whether it can hold no others.
  bool visit_result(c10::function_ref<void(at::Tensor&)> visit) {
    for (size_t i = 0; i < names.size() && names[i].starts_with("output"); ++i) visit(tensors[i]);
    return std::ranges::all_of(constants, &Constant::is_comparable);
  }
};

/// The arguments of one call, and the means to make it.
struct Invocation {
  Leaves arguments;
  std::type_index types;
  /// Calls the function with these tensors in the arguments. It is empty if the arguments have
  /// other C++ types than the function takes.
  std::function<Outcome(std::vector<at::Tensor>)> run;
};

/// An integer argument for which a named dimension stands.
struct NamedInteger {
  Dim dim;
  /// The name of the argument, as `Leaves` has it.
  std::string name;
};

/// A call that owns its function and arguments, and so can be traced again later.
struct Example {
  /// Returns the call with a value for each of `integers`.
  std::function<Invocation(std::span<const int64_t>)> invoke;
  std::vector<NamedInteger> integers;
  /// Replaces the tensors among its arguments, in order.
  std::function<void(std::span<at::Tensor>)> set_tensors;
  /// Whether the function may refer to variables that are gone once its trace is.
  bool captures = true;
};

/// Stands for a tensor in a stored result, where a lazy one must not stay.
BLOCKGRAPH_API const at::Tensor& placeholder();
/// Returns whether a call changed its arguments, and if so adds their names to `outcome`.
BLOCKGRAPH_API bool note_changes(const Leaves& before, const Leaves& after, Outcome& outcome);

}  // namespace blockgraph::detail
