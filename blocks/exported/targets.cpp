#include "blockgraph/blocks/exported/targets.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "blockgraph/blocks/exported/module_calls.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail::inline exported {
namespace {

constexpr std::string_view kOpsPrefix = "torch.ops.";
constexpr int kMaxGraphDepth = 32;

/// The targets that the interpreter carries out itself.
const std::map<std::string_view, Instruction::Kind> kOwnTargets{
    {"aten.sym_size.int", Instruction::Kind::kSize},
    {"aten.size.int", Instruction::Kind::kSize},
    {"aten.sym_stride.int", Instruction::Kind::kStride},
    {"aten.sym_numel.default", Instruction::Kind::kNumel},
    {"aten.sym_storage_offset.default", Instruction::Kind::kStorageOffset},
    {"aten._assert_scalar.default", Instruction::Kind::kAssert},
    {"aten.sym_constrain_range.default", Instruction::Kind::kConstrain},
    {"aten.sym_constrain_range_for_size.default", Instruction::Kind::kConstrain},
    {"higher_order.wrap_with_set_grad_enabled", Instruction::Kind::kGradMode},
    {"higher_order.wrap_with_autocast", Instruction::Kind::kAutocast},
    {"higher_order.cond", Instruction::Kind::kCond},
    {"higher_order.while_loop", Instruction::Kind::kWhile},
};

/// Whether an op of libtorch touches files, the terminal, the network, the process's settings or
/// memory that it does not check.
bool reaches_outside(std::string_view target) {
  constexpr std::array kStarts{
      "aten.from_file.",  "aten._print.",    "aten.save.",          "aten.set_data.",
      "aten._backward.",  "aten._cufft_",    "aten._reshape_alias", "c10d.",
      "_c10d_functional", "c10d_functional", "_dtensor.",           "symm_mem.",
      "profiler.",        "inductor.",       "debugprims.",         "higher_order.print"};
  return target.starts_with(kOpsPrefix) && std::ranges::any_of(kStarts, [&](const char* start) {
           return target.substr(kOpsPrefix.size()).starts_with(start);
         });
}

/// For each target, the first node that has it.
using FirstUses = std::map<std::string, const nlohmann::json*>;

void collect_targets(const nlohmann::json& graph, int depth, FirstUses& uses) {
  if (depth > kMaxGraphDepth) fail("its graphs are nested more than {} deep.", kMaxGraphDepth);
  for (const nlohmann::json& node : graph.at("nodes")) {
    uses.try_emplace(node.at("target").get<std::string>(), &node);
    for (const nlohmann::json& input : node.at("inputs")) {
      const nlohmann::json& argument = input.at("arg");
      if (argument.contains("as_graph"))
        collect_targets(argument.at("as_graph").at("graph"), depth + 1, uses);
    }
  }
}

}  // namespace

std::optional<Instruction> instruction_for(std::string_view target) {
  if (!target.starts_with(kOpsPrefix)) {
    const Arithmetic* arithmetic = Arithmetic::named(target);
    if (arithmetic == nullptr) return std::nullopt;
    return Instruction{Instruction::Kind::kArithmetic, std::string(target), {}, arithmetic};
  }
  target.remove_prefix(kOpsPrefix.size());
  Instruction instruction{.name = std::string(target)};
  const auto own = kOwnTargets.find(target);
  if (own != kOwnTargets.end()) instruction.kind = own->second;
  const size_t first = target.find('.'), last = target.rfind('.');
  if (first != last) {
    const std::string_view overload = target.substr(last + 1);
    instruction.name =
        fmt::format("{}::{}", target.substr(0, first), target.substr(first + 1, last - first - 1));
    instruction.op = c10::Dispatcher::singleton().findSchema(
        {instruction.name, std::string(overload == "default" ? "" : overload)});
  }
  if (!instruction.op && own == kOwnTargets.end()) return std::nullopt;
  return instruction;
}

void require_runnable_targets(const nlohmann::json& graph) {
  FirstUses uses;
  collect_targets(graph, 0, uses);
  std::vector<std::string> unknown, forbidden;
  for (const auto& [target, node] : uses) {
    if (!reaches_outside(target) && instruction_for(target)) continue;
    const SourceLocation* line = users_line_in(node->at("metadata").value("stack_trace", ""));
    (reaches_outside(target) ? forbidden : unknown)
        .push_back(fmt::format("{:.200}{}", target,
                               line == nullptr ? "" : " (" + short_location(*line) + ")"));
  }
  std::vector<std::string> faults;
  if (!forbidden.empty()) {
    faults.push_back(
        fmt::format("it has ops that reach beyond their tensors, to files or the process, which a "
                    "file may not do: {}. Take them out of forward, and export again.",
                    fmt::join(forbidden, ", ")));
  }
  if (!unknown.empty()) {
    faults.push_back(fmt::format(
        "it has ops that are unknown here: {}. Link or load the library that registers a custom op "
        "in C++. For an op of aten, export with the PyTorch of this libtorch's version. Of the "
        "higher-order ops, only cond, while_loop and regions of grad mode or autocast can run.",
        fmt::join(unknown, ", ")));
  }
  if (!faults.empty()) fail("{}", fmt::join(faults, " Also, "));
}

}  // namespace blockgraph::detail::inline exported
