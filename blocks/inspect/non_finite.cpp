#include <ostream>

#include "blockgraph/blocks/inspect/step_observer.h"
#include "blockgraph/scope/text.h"

namespace blockgraph {
namespace detail {
namespace {

/// The worst that some values have, in this order.
enum class Finiteness : uint8_t { kFinite, kInfinity, kNan };

Finiteness finiteness_of(const at::Tensor& tensor) {
  if (!tensor.defined() || !(tensor.is_floating_point() || tensor.is_complex()) ||
      tensor.is_nested())
    return Finiteness::kFinite;
  const at::NoGradGuard no_grad;
  const at::Tensor values = tensor.is_sparse() ? tensor._values() : tensor;
  if (values.layout() != at::kStrided || values.isfinite().all().item<bool>())
    return Finiteness::kFinite;
  return values.isnan().any().item<bool>() ? Finiteness::kNan : Finiteness::kInfinity;
}

Finiteness finiteness_of(std::span<const at::Tensor> tensors) {
  Finiteness worst = Finiteness::kFinite;
  for (const at::Tensor& tensor : tensors) worst = std::max(worst, finiteness_of(tensor));
  return worst;
}

Finiteness finiteness_of(const Stack& stack) {
  Finiteness worst = Finiteness::kFinite;
  for_each_tensor(
      stack, [&](const at::Tensor& tensor) { worst = std::max(worst, finiteness_of(tensor)); });
  for (const c10::IValue& value : stack) {
    if (value.isDouble() && std::isinf(value.toDouble()))
      worst = std::max(worst, Finiteness::kInfinity);
  }
  return worst;
}

class NonFiniteSearch : public StepObserver {
 public:
  std::optional<std::pair<size_t, NonFinite>> found;

 private:
  void around_op(size_t node, const c10::OperatorHandle& op, const Stack& stack,
                 c10::function_ref<void()> run) override {
    // A view computes nothing, and may show memory that has not been filled yet.
    const c10::FunctionSchema& schema = op.schema();
    const bool only_views = !schema.is_mutable() && !schema.returns().empty() &&
                            schema.returns()[0].alias_info() != nullptr;
    if (found || only_views || op.operator_name().name.find("empty") != std::string::npos)
      return run();
    const Finiteness given = finiteness_of(
        facts_of(op).has(Fact::kOverwrites) ? Stack(stack.begin() + 1, stack.end()) : stack);
    run();
    note(node, given, finiteness_of(stack), /*in_backward=*/false);
  }

  void after_backward(size_t node, Gradients given, Gradients computed) override {
    if (!found) note(node, finiteness_of(given), finiteness_of(computed), /*in_backward=*/true);
  }

  void note(size_t node, Finiteness given, Finiteness made, bool in_backward) {
    if (made != Finiteness::kNan && made <= given) return;
    found.emplace(node, NonFinite{.in_backward = in_backward,
                                  .is_nan = made == Finiteness::kNan,
                                  .was_given = given == Finiteness::kNan});
  }
};

}  // namespace

std::optional<NonFinite> non_finite_in(const StepCall& call) {
  NonFiniteSearch search;
  const GraphData& graph = search.run(call);
  if (!search.found) return std::nullopt;
  auto& [position, found] = *search.found;
  const NodeData& node = graph.nodes[position];
  found.op = node.name();
  found.block = node.site.scope->path();
  found.location = node.site.location;
  found.placement = node.site.placement;
  return found;
}

}  // namespace detail

std::ostream& operator<<(std::ostream& stream, const NonFinite& found) {
  return stream << fmt::format(
             "{}{} in {}{}{} {}.", found.in_backward ? "The backward of " : "", found.op,
             found.placement == Placement::kGuessed ? "probably " : "",
             found.block.empty() ? "the root" : found.block,
             found.location.line != 0 ? " (" + detail::short_location(found.location) + ")" : "",
             found.was_given ? "is given a NaN that no op of this step has made"
             : found.is_nan  ? "makes a NaN"
                             : "makes an infinity");
}

}  // namespace blockgraph
