#pragma once

#include <filesystem>
#include <iosfwd>

#include "blockgraph/blocks/net.h"
#include "blockgraph/lazy/draw/profile.h"

// Each function here runs one real step: `net.call_with(function, args...)` and then, if the first
// tensor of the result is a single number that requires grad, its backward. Gradients are added to
// the model's, as in any step. None of them needs a trace, and a guessed block is marked as such.
namespace blockgraph {

/// The op at which a NaN or an infinity first appears in a step.
struct NonFinite {
  /// The op of forward, such as "aten::sqrt".
  std::string op;
  /// The path of its block, and its line.
  std::string block;
  SourceLocation location;
  Placement placement = Placement::kInferred;
  /// Whether it is a gradient that the op's backward has computed.
  bool in_backward = false;
  /// Whether it is a NaN, and not an infinity.
  bool is_nan = false;
  /// Whether the op got the NaN from an argument or a weight, and did not make it.
  bool was_given = false;
};

/// Writes a sentence such as "The backward of aten::sqrt in h.3.norm (gpt.cpp:88) makes a NaN."
BLOCKGRAPH_API std::ostream& operator<<(std::ostream& stream, const NonFinite& found);

/// Describes the elements of one tensor. `zeros` is a share from 0 to 1, and `norm` is Euclidean.
struct TensorStatistics {
  double mean = 0, deviation = 0, zeros = 0, norm = 0;
};

/// The output of one call of a block in a step. Of several outputs, this is the last to be made.
struct BlockStatistics {
  std::string path, class_name;
  /// The number of earlier calls of the block, and the number of calls around this one.
  int call_number = 0, depth = 0;
  /// Whether it is a guess that the output was made in this block.
  bool is_guess = false;
  TensorStatistics activation;
  /// The gradient of the loss with respect to that output, if backward has reached it.
  std::optional<TensorStatistics> gradient;
};

struct StepStatistics {
  /// The calls that have a floating-point output, in the order in which they begin.
  std::vector<BlockStatistics> calls;
};

/// Writes a table with a row for each call.
BLOCKGRAPH_API std::ostream& operator<<(std::ostream& stream, const StepStatistics& statistics);
/// Draws a row of bars for each call at most `depth` levels down, as .svg, .png, .pdf or .dot. The
/// default is the deepest level that gives at most 80 rows.
BLOCKGRAPH_API void draw(const StepStatistics& statistics, const std::filesystem::path& file,
                         std::optional<int> depth = std::nullopt);

namespace detail {

/// One call of a function of a model, without its C++ types.
struct StepCall {
  const Block& root;
  std::span<const at::Tensor* const> arguments;
  c10::function_ref<void()> body;
  ResultTensors results;
};

BLOCKGRAPH_API std::optional<NonFinite> non_finite_in(const StepCall& call);
BLOCKGRAPH_API StepStatistics statistics_of(const StepCall& call);
BLOCKGRAPH_API Profile profile_of(const StepCall& call);

template <class Report, class Module, class Function, class... Args>
Report inspect(Report (*observe)(const StepCall&), const Net<Module>& net, Function& function,
               Args&&... args) {
  const auto module = std::dynamic_pointer_cast<Module>(net.origin().module);
  const std::array<const at::Tensor*, sizeof...(Args)> tensors{if_tensor(args)...};
  std::optional<Report> report;
  call_through([&] { return call_directly(function, *module, std::forward<Args>(args)...); },
               [&](c10::function_ref<void()> body, ResultTensors results) {
                 report.emplace(observe({net, tensors, body, results}));
               });
  return *std::move(report);
}

}  // namespace detail

/// Runs a step, and returns the first op that makes a NaN or an infinity, if one does. An infinity
/// that an op was given, as by a mask, does not count until it turns into a NaN.
template <class Module, class Function, class... Args>
std::optional<NonFinite> find_non_finite(const Net<Module>& net, Function function,
                                         Args&&... args) {
  return detail::inspect(detail::non_finite_in, net, function, std::forward<Args>(args)...);
}

/// Runs a step, and returns the statistics of each block's output and of its gradient.
template <class Module, class Function, class... Args>
StepStatistics step_statistics(const Net<Module>& net, Function function, Args&&... args) {
  return detail::inspect(detail::statistics_of, net, function, std::forward<Args>(args)...);
}

/// Runs a step, and returns the time of each op's forward, backward and recomputation. The
/// profile's graph has the ops that ran, and can be drawn but not run.
template <class Module, class Function, class... Args>
Profile profile_step(const Net<Module>& net, Function function, Args&&... args) {
  return detail::inspect(detail::profile_of, net, function, std::forward<Args>(args)...);
}

}  // namespace blockgraph
