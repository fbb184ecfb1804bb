#include "blockgraph/lazy/graph/effects.h"

#include <algorithm>

namespace blockgraph::detail {
namespace {

const c10::IValue* find_argument(const c10::OperatorHandle& op, const Stack& arguments,
                                 std::string_view name) {
  const auto position = op.schema().argumentIndexWithName(name);
  return position ? &arguments[*position] : nullptr;
}

bool is_switched_off(const c10::OperatorHandle& op, const Stack& arguments) {
  for (const std::string_view name : {"train", "training", "use_input_stats"}) {
    const c10::IValue* flag = find_argument(op, arguments, name);
    if (flag != nullptr && flag->isBool() && !flag->toBool()) return true;
  }
  return std::ranges::any_of(std::array{"dropout_p", "dropout"}, [&](const char* name) {
    const c10::IValue* rate = find_argument(op, arguments, name);
    return rate != nullptr && rate->isDouble() && rate->toDouble() == 0;
  });
}

/// The words that the two ops behind nearly all weight init take from the CPU's generator.
std::optional<uint64_t> count_draws(const c10::OperatorHandle& op, const Stack& arguments) {
  const OpFacts facts = facts_of(op);
  if (!facts.is("uniform_") && !facts.is("normal_")) return std::nullopt;
  const at::Tensor& self = arguments[0].toTensor();
  if (!self.is_cpu() || !self.is_floating_point()) return std::nullopt;
  auto count = static_cast<uint64_t>(self.numel());
  if (facts.is("normal_")) {
    // It works in blocks of 16 and draws a last, partial one over again. Anything smaller or
    // strided goes through a sample that the generator caches.
    constexpr uint64_t kBlock = 16;
    if (count < kBlock || !self.is_contiguous()) return std::nullopt;
    if (count % kBlock != 0) {
      // What half precision draws for that partial block differs between releases.
      if (self.itemsize() < 4) return std::nullopt;
      count += kBlock;
    }
  }
  return self.scalar_type() == at::kDouble ? 2 * count : count;
}

}  // namespace

void note_effects(const c10::OperatorHandle& op, const Stack& arguments, Effects& effects) {
  const auto write = [&](const at::Tensor& tensor) { effects.written.push_back(tensor); };
  const auto& formals = op.schema().arguments();
  const bool norm = facts_of(op).has(Fact::kUpdatesStatistics);
  for (size_t i = 0; i < formals.size(); ++i) {
    const bool declared = formals[i].alias_info() != nullptr && formals[i].alias_info()->isWrite();
    if (declared ||
        (norm && formals[i].name().starts_with("running_") && !is_switched_off(op, arguments))) {
      for_each_tensor(arguments[i], write);
    }
  }
  // Nothing tells whether a custom kernel draws, so assume that it does.
  if (is_aten(op) &&
      (!op.hasTag(at::Tag::nondeterministic_seeded) || is_switched_off(op, arguments)))
    return;
  effects.random = true;
  const auto draws = count_draws(op, arguments);
  effects.draws = effects.draws && draws ? std::optional(*effects.draws + *draws) : std::nullopt;
}

}  // namespace blockgraph::detail
