#include "blockgraph/blocks/trace/trace.h"

#include <algorithm>
#include <atomic>

#include "blockgraph/lazy/graph/type_checks.h"
#include "blockgraph/scope/logger.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

/// Returns the first name in either list that the other does not have in the same place.
std::optional<std::string> first_difference(auto&& now, auto&& traced, auto name) {
  const auto [a, b] = std::ranges::mismatch(now, traced, {}, name, name);
  if (a != now.end()) return std::invoke(name, *a);
  if (b != traced.end()) return std::invoke(name, *b);
  return std::nullopt;
}

}  // namespace

Trace::Trace(const Block& root, const Invocation& call, const CaptureOptions& options)
    : names_(call.arguments.names),
      constants_(call.arguments.constants),
      recording_(record_call(Tree::of(root), call, options)) {}

Recording Trace::record_call(const Tree& tree, const Invocation& call, CaptureOptions options) {
  std::vector<const torch::nn::Module*> modules;
  for (const BlockData& block : tree.blocks) {
    if (block.type != BlockType::kModule) continue;
    modules.push_back(block.module.get());
    training_.emplace_back(block.scope, block.module->is_training());
  }
  ModelView model = tree.view("trace");
  blind_ = model.blindness.has_value();
  if (static std::atomic_flag warned; blind_ && !warned.test_and_set()) {
    log(LogLevel::kWarnings,
        "trace: {}, so what forward does to the members cannot be undone. A trace may therefore "
        "count as a call.",
        *model.blindness);
  }
  options.others_wait = [&] { return tree.gate->has_waiting_calls(); };
  return record(std::move(model), call, options, /*keeps_results=*/false, [&] {
    // Forward itself may call eval() on a module.
    for (size_t m = 0; m < modules.size(); ++m) training_[m].second &= modules[m]->is_training();
  });
}

std::optional<std::string> Trace::why_single_use() const {
  if (const auto& what = recording_.capture.unrepeatable) return "forward " + *what;
  const auto other = std::ranges::find_if_not(constants_, &Constant::is_comparable);
  if (other == constants_.end()) return std::nullopt;
  return fmt::format("{} has neither operator== nor a specialisation of blockgraph::Flatten",
                     other->name);
}

void Trace::check_arguments(const Leaves& arguments, const NamedDims& named,
                            std::string_view operation) const {
  if (const auto mismatch = find_mismatch(arguments, named))
    fail("{}: {}. Trace again, or call net(...), which takes any arguments.", operation, *mismatch);
  named.point_of(arguments);
}

std::optional<std::string> Trace::find_mismatch(const Leaves& arguments,
                                                const NamedDims& named) const {
  for (size_t i = 0; i < std::min(constants_.size(), arguments.constants.size()); ++i) {
    const Constant& traced = constants_[i];
    const Constant& now = arguments.constants[i];
    if (now.name != traced.name) break;
    if (named.is_named(now.name) || traced.is_same(now) || !traced.is_comparable() ||
        !now.is_comparable())
      continue;
    const std::string text = now.text(now.value);
    if (text.empty()) return fmt::format("{} is not what it was when traced", now.name);
    return fmt::format("{} is {}, but was {} when traced", now.name, text,
                       traced.text(traced.value));
  }
  auto name = first_difference(arguments.names, names_, std::identity());
  // A pointer is a constant if it is null, and otherwise cannot be compared.
  const bool comparable = has_comparable_arguments() &&
                          std::ranges::all_of(arguments.constants, &Constant::is_comparable);
  if (!name && (comparable || arguments.constants.size() != constants_.size()))
    name = first_difference(arguments.constants, constants_, &Constant::name);
  if (name) return fmt::format("the arguments differ from the traced ones at {}", *name);
  const GraphData& graph = recording_.data();
  for (size_t i = 0; i < names_.size(); ++i) {
    const at::Tensor& tensor = arguments.tensors[i];
    TensorType type = graph[graph.inputs[i]].type;
    for (const NamedDims::Use& use : named.sizes()) {
      if (use.tensor != i) continue;
      type.expressions.resize(type.sizes.size());
      type.expressions[use.axis] = named.dims()[use.dim].name();
      if (tensor.dim() == std::ssize(type.sizes)) type.sizes[use.axis] = tensor.sizes()[use.axis];
    }
    if (has_shape(tensor, type)) continue;
    return fmt::format("{} is {}, but was {} when traced", names_[i],
                       TensorType::of(tensor).to_string(), type.to_string());
  }
  return std::nullopt;
}

std::optional<NodeId> Trace::draw_in_training() const {
  std::unordered_map<std::string_view, bool> modes;
  for (const auto& [module, training] : training_) modes[module->path()] = training;
  for (uint32_t n = 0; const NodeData& node : recording_.data().nodes) {
    const NodeId id{n++};
    if (!node.draws()) continue;
    const Scope* scope = node.site.scope.get();
    while (scope != nullptr && !modes.contains(scope->path())) scope = scope->previous().get();
    if (scope != nullptr && modes[scope->path()]) return id;
  }
  return std::nullopt;
}

std::optional<std::string> Trace::module_in_training() const {
  std::unordered_set<std::string_view> ran;
  for (const NodeData& node : recording_.data().nodes) ran.insert(node.site.scope->path());
  for (const auto& [module, training] : training_) {
    if (training && ran.contains(module->path())) return display_path(*module);
  }
  return std::nullopt;
}

}  // namespace blockgraph::detail
