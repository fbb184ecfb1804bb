#include "blockgraph/blocks/exported/interpreter.h"

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>

#include "blockgraph/blocks/exported/cursor.h"
#include "blockgraph/blocks/exported/operands.h"
#include "blockgraph/lazy/graph/modes.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail::inline exported {
namespace {

using Values = std::vector<c10::IValue>;

/// Returns `values` with the items of each list in its place.
Values spread(std::span<const c10::IValue> values) {
  Values flat;
  for (const c10::IValue& value : values) {
    if (!value.isList()) {
      flat.push_back(value);
      continue;
    }
    for (const c10::IValue& item : value.toListRef()) flat.push_back(item);
  }
  return flat;
}

bool holds(const c10::IValue& condition) {
  return condition.isTensor() ? condition.toTensor().item<bool>() : condition.toScalar().toBool();
}

class Interpreter {
 public:
  Interpreter(const ModuleCalls& calls, std::span<torch::nn::Module* const> modules,
              at::Device device)
      : calls_(calls), modules_(modules), device_(device), cursor_(*modules.front()) {}

  Values run(const Routine& routine, Values slots) {
    if (slots.size() != routine.inputs) fail("its graph gets the wrong number of inputs.");
    slots.resize(routine.slots);
    Values stack;
    for (const Instruction& instruction : routine.instructions) {
      arrive(instruction);
      stack.clear();
      for (const Operand& operand : instruction.operands) stack.push_back(value_of(operand, slots));
      if (instruction.kind == Instruction::Kind::kOp) {
        instruction.op->callBoxed(stack);
      } else {
        stack = carry_out(instruction, stack);
      }
      store(stack, instruction.results, slots);
      for (const size_t slot : instruction.dead) slots[slot] = {};
    }
    stack.clear();
    for (const Operand& output : routine.outputs) stack.push_back(value_of(output, slots));
    return stack;
  }

  /// Returns text such as "aten::linear in h.0.fc (model.py:12)" for the last instruction.
  std::string describe_position() const {
    if (last_ == nullptr) return "the program";
    const int module = calls_.calls()[open_.back()].module;
    return fmt::format("{} in {}{}", last_->name,
                       display_path(calls_.modules()[module].path, modules_[module]->name()),
                       last_->line == nullptr ? "" : " (" + short_location(*last_->line) + ")");
  }

 private:
  void arrive(const Instruction& instruction) {
    last_ = &instruction;
    cursor_.move_to(instruction.line);
    if (instruction.call != kNone) enter(instruction.call);
  }

  /// Makes `call` the innermost one, and keeps those around it that are open already.
  void enter(int call) {
    const ModuleCalls::Call& wanted = calls_.calls()[call];
    if (wanted.depth < open_.size() && open_[wanted.depth] == call) {
      for (; open_.back() != call; open_.pop_back()) cursor_.leave();
      return;
    }
    enter(wanted.parent);
    cursor_.enter(*modules_[wanted.module]);
    open_.push_back(call);
  }

  c10::IValue value_of(const Operand& operand, const Values& slots) const {
    switch (operand.kind) {
      case Operand::Kind::kConstant:
        return operand.constant;
      case Operand::Kind::kSlot:
        return slots[operand.slot];
      case Operand::Kind::kWrappedNumber:
        return wrapped_number(slots[operand.slot].toScalar());
      case Operand::Kind::kAsReal:
        return slots[operand.slot].toScalar().toDouble();
      case Operand::Kind::kInputDevice:
        return device_;
      case Operand::Kind::kList:
        break;
    }
    c10::impl::GenericList list(operand.element);
    list.reserve(operand.items.size());
    for (const Operand& item : operand.items) list.push_back(value_of(item, slots));
    return list;
  }

  static void store(Values& results, std::span<const Destination> destinations, Values& slots) {
    // A node names no result of an op that returns nothing, or names a None.
    if (results.empty() && destinations.size() == 1 && destinations[0].slots.empty()) return;
    if (destinations.size() == 1 && destinations[0].is_list) results = {list_of(spread(results))};
    if (results.size() < destinations.size()) fail("it gives fewer results than the file says.");
    for (auto result = results.begin(); const Destination& destination : destinations) {
      c10::IValue value = std::move(*result++);
      if (!destination.is_list) {
        if (!destination.slots.empty()) slots[destination.slots[0]] = std::move(value);
        continue;
      }
      const auto items = value.toListRef();
      if (items.size() != destination.slots.size())
        fail("it gives {} tensors, and gave {} at the export.", items.size(),
             destination.slots.size());
      for (const auto* item = items.begin(); const size_t slot : destination.slots)
        slots[slot] = *item++;
    }
  }

  static c10::IValue list_of(const Values& items) {
    c10::impl::GenericList list(c10::AnyType::get());
    for (const c10::IValue& item : items) list.push_back(item);
    return list;
  }

  /// Runs a branch or a turn of a loop, in which each call of a module is a new one.
  Values run_body(const Instruction& owner, size_t body, Values inputs) {
    const int call = open_.back();
    Values outputs = run(owner.bodies[body], std::move(inputs));
    arrive(owner);
    enter(call);
    return outputs;
  }

  Values carry_out(const Instruction& instruction, std::span<const c10::IValue> operands) {
    using enum Instruction::Kind;
    switch (instruction.kind) {
      case kSize:
        return {operands[0].toTensor().size(operands[1].toScalar().toLong())};
      case kStride:
        return {operands[0].toTensor().stride(operands[1].toScalar().toLong())};
      case kNumel:
        return {operands[0].toTensor().numel()};
      case kStorageOffset:
        return {operands[0].toTensor().storage_offset()};
      case kAssert:
        if (!holds(operands[0])) fail("{:.300}", operands[1].toStringRef());
        return {};
      case kConstrain:
        require_within(operands[0].toScalar().toLong(), operands[1], operands[2]);
        return {};
      case kGradMode: {
        const at::AutoGradMode mode(holds(operands[0]));
        return run(instruction.bodies[0], spread(operands.subspan(1)));
      }
      case kAutocast:
        return run_in_autocast(instruction.bodies[0], operands);
      case kCond:
        return run_body(instruction, holds(operands[0]) ? 0 : 1, spread(operands.subspan(1)));
      case kWhile:
        return run_loop(instruction, operands);
      default:
        std::vector<c10::Scalar> numbers;
        for (const c10::IValue& operand : operands) numbers.push_back(operand.toScalar());
        return {(*instruction.arithmetic)(numbers)};
    }
  }

  static void require_within(int64_t number, const c10::IValue& min, const c10::IValue& max) {
    if (min.isInt() && number < min.toInt()) fail("{} is less than {}.", number, min.toInt());
    if (max.isInt() && number > max.toInt()) fail("{} is more than {}.", number, max.toInt());
  }

  Values run_in_autocast(const Routine& body, std::span<const c10::IValue> operands) {
    const at::Device device(operands[0].toStringRef());
    const at::ScalarType dtype = operands[1].isNone()
                                     ? at::autocast::get_autocast_dtype(device.type())
                                     : operands[1].toScalarType();
    Modes modes = Modes::current();
    const bool is_on = holds(operands[2]);
    if (is_on && dtype != at::kHalf && dtype != at::kBFloat16 && dtype != at::kFloat)
      fail("autocast cannot use the dtype with the number {}.", static_cast<int>(dtype));
    modes.autocast_on(device) = is_on ? dtype : at::ScalarType::Undefined;
    // Autocast keeps its casts of weights until the outermost region ends.
    const bool is_outermost = !Modes::current().any_autocast();
    const bool was_cached = at::autocast::is_autocast_cache_enabled();
    if (!operands[3].isNone()) at::autocast::set_autocast_cache_enabled(holds(operands[3]));
    const auto forget_casts = c10::make_scope_exit([&] {
      at::autocast::set_autocast_cache_enabled(was_cached);
      if (is_outermost) at::autocast::clear_cache();
    });
    const ModesGuard guard(modes);
    return run(body, spread(operands.subspan(4)));
  }

  Values run_loop(const Instruction& loop, std::span<const c10::IValue> operands) {
    Values carried = spread(operands.first(1));
    const Values shared = spread(operands.subspan(1));
    while (true) {
      Values inputs = carried;
      inputs.insert(inputs.end(), shared.begin(), shared.end());
      if (!holds(run_body(loop, 0, inputs).at(0))) return carried;
      carried = run_body(loop, 1, std::move(inputs));
    }
  }

  const ModuleCalls& calls_;
  std::span<torch::nn::Module* const> modules_;
  at::Device device_;
  Cursor cursor_;
  /// The calls that are open, the root's first.
  std::vector<int> open_{0};
  const Instruction* last_ = nullptr;
};

}  // namespace

Values interpret(const Routine& routine, Values inputs, const ModuleCalls& calls,
                 std::span<torch::nn::Module* const> modules, at::Device device) {
  Interpreter interpreter(calls, modules, device);
  // A trace names the block and the line itself, and goes by the type of the error.
  if (is_lazy_mode()) return interpreter.run(routine, std::move(inputs));
  try {
    return interpreter.run(routine, std::move(inputs));
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const std::exception& error) {
    std::throw_with_nested(
        Error(fmt::format("{}: {}", interpreter.describe_position(), message_of(error))));
  }
}

}  // namespace blockgraph::detail::inline exported
