#include "blockgraph/blocks/inspect/step_observer.h"
#include "blockgraph/lazy/graph/block_calls.h"

namespace blockgraph::detail {
namespace {

std::optional<TensorStatistics> measure(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_floating_point() || tensor.layout() != at::kStrided ||
      tensor.is_nested() || tensor.numel() == 0)
    return std::nullopt;
  const at::NoGradGuard no_grad;
  const at::Tensor values = tensor.element_size() < 4 ? tensor.to(at::kFloat) : tensor;
  const auto [spread, centre] = at::std_mean(values, /*unbiased=*/false);
  const auto count = static_cast<double>(values.numel());
  const auto mean = centre.item<double>();
  const auto deviation = spread.item<double>();
  return TensorStatistics{mean, deviation, 1 - values.count_nonzero().item<double>() / count,
                          std::hypot(mean, deviation) * std::sqrt(count)};
}

/// Measures the result of every op, since only hindsight tells which of them are outputs.
class Measuring : public StepObserver {
 public:
  struct Measured {
    std::optional<TensorStatistics> activation, gradient;
  };
  /// They are found by a node, and the position among its results.
  std::map<std::pair<size_t, size_t>, Measured> results;

 private:
  void around_op(size_t node, const c10::OperatorHandle& /*op*/, const Stack& stack,
                 c10::function_ref<void()> run) override {
    run();
    size_t position = 0;
    for_each_tensor(stack, [&](const at::Tensor& result) {
      Measured& measured = results[{node, position++}];
      // A view of a parameter, such as its transpose, is no activation.
      if (result.is_view() && result._base().is_leaf() && result._base().requires_grad()) return;
      measured.activation = measure(result);
      if (result.requires_grad() && result.grad_fn())
        by_edge_.emplace(std::pair(result.grad_fn()->sequence_nr(), result.output_nr()), &measured);
    });
  }

  void before_backward(size_t /*node*/, const torch::autograd::Node& function,
                       Gradients given) override {
    for (size_t i = 0; i < given.size(); ++i) {
      for (auto [each, end] = by_edge_.equal_range({function.sequence_nr(), i}); each != end;
           ++each)
        each->second->gradient = measure(given[i]);
    }
  }

  std::multimap<std::pair<uint64_t, size_t>, Measured*> by_edge_;
};

}  // namespace

StepStatistics statistics_of(const StepCall& step) {
  Measuring measuring;
  const GraphData& graph = measuring.run(step);
  std::vector<size_t> last_readers(graph.values.size());
  for (size_t n = 0; n < graph.nodes.size(); ++n) {
    for (const ValueId input : graph.nodes[n].inputs) last_readers[index(input)] = n;
  }
  for (const ValueId output : graph.outputs) last_readers[index(output)] = graph.nodes.size();

  const auto last_output =
      [&](const BlockCall& call) -> std::pair<size_t, const Measuring::Measured*> {
    for (size_t n = call.end; n-- > call.begin;) {
      for (size_t i = 0; i < graph.nodes[n].results.size(); ++i) {
        const Measuring::Measured& measured = measuring.results.at({n, i});
        if (measured.activation && last_readers[index(graph.nodes[n].results[i])] >= call.end)
          return {n, &measured};
      }
    }
    return {};
  };
  StepStatistics statistics;
  std::vector<int> depths;
  for (const BlockCall& call : block_calls(graph)) {
    const Scope& scope = *call.scope;
    const auto [node, output] = last_output(call);
    const bool counts =
        output != nullptr && scope.call_number() != kNone && !is_container(scope.class_name());
    const int depth = call.parent == kNone ? 0 : depths[call.parent];
    depths.push_back(depth + int{counts});
    if (!counts) continue;
    statistics.calls.push_back({scope.path(), scope.class_name(), scope.call_number(), depth,
                                graph.nodes[node].site.placement == Placement::kGuessed,
                                *output->activation, output->gradient});
  }
  return statistics;
}

}  // namespace blockgraph::detail
