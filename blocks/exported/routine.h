#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "blockgraph/blocks/exported/arithmetic.h"
#include "blockgraph/scope/placement/outline.h"
#include "blockgraph/scope/scope.h"

// A graph of an exported program, checked and ready to run.
namespace blockgraph::detail::inline exported {

/// Where an instruction gets one argument from.
struct Operand {
  enum class Kind : uint8_t {
    kConstant,
    /// What an earlier instruction has left in `slot`.
    kSlot,
    /// The number in `slot`, as the tensor that Python makes of a number.
    kWrappedNumber,
    /// The number in `slot`, as a float.
    kAsReal,
    /// The device that the inputs are on in this call.
    kInputDevice,
    /// The `items` in a list whose elements have the type `element`.
    kList,
  };

  Kind kind = Kind::kConstant;
  c10::IValue constant;
  size_t slot = 0;
  std::vector<Operand> items;
  c10::TypePtr element;
};

/// Where an instruction leaves one result. There is no slot for None.
struct Destination {
  std::vector<size_t> slots;
  bool is_list = false;
};

struct Routine;

struct Instruction {
  enum class Kind : uint8_t {
    kOp,
    kArithmetic,
    /// These four ask a tensor about its shape, which C++ does without an op.
    kSize,
    kStride,
    kNumel,
    kStorageOffset,
    /// The operands are a condition and a message.
    kAssert,
    /// The operands are a number, and its least and greatest value, either of which may be None.
    kConstrain,
    /// The operands are the mode, and then the inputs of the body.
    kGradMode,
    /// The operands are a device type, a dtype, two switches, and then the inputs of the body.
    kAutocast,
    /// The operands are a condition, and a list of the inputs of either body.
    kCond,
    /// The operands are lists of what the loop carries and of what it only reads. The bodies are
    /// the condition and the step.
    kWhile,
  };

  Kind kind = Kind::kOp;
  /// What the file calls it, for messages.
  std::string name;
  std::optional<c10::OperatorHandle> op;
  const Arithmetic* arithmetic = nullptr;
  std::vector<Operand> operands;
  std::vector<Destination> results;
  std::vector<Routine> bodies;
  /// The slots that no later instruction reads.
  std::vector<size_t> dead;
  /// The call of a module that it runs in, or kNone to stay in that of the instruction before it.
  int call = kNone;
  const SourceLocation* line = nullptr;
};

/// The inputs of a routine arrive in its first slots.
struct Routine {
  size_t inputs = 0, slots = 0;
  std::vector<Instruction> instructions;
  std::vector<Operand> outputs;
};

}  // namespace blockgraph::detail::inline exported
