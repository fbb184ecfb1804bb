#pragma once

#include <nlohmann/json.hpp>
#include <unordered_map>

#include "blockgraph/blocks/exported/routine.h"

namespace blockgraph::detail::inline exported {

/// One alternative of a union in the export's schema, such as {"as_int": 3}.
struct Alternative {
  /// Throws unless `json` is an object with one entry.
  explicit Alternative(const nlohmann::json& json);
  /// Whether it is a number, which may be a constant or be computed from sizes.
  bool is_number() const;

  const std::string& kind;
  const nlohmann::json& value;
};

/// Returns the device that the schema's struct of that name describes.
at::Device exported_device(const nlohmann::json& device);

/// Gives the values of one graph their slots, and turns the arguments of its nodes into operands.
class Operands {
 public:
  /// An argument that is `input_device` will follow the inputs to wherever they are.
  explicit Operands(std::optional<at::Device> input_device) : input_device_(input_device) {}

  size_t slots() const { return slots_; }
  /// Returns the slots of a node's output. An input of the graph takes one even if it has no name.
  Destination define(const nlohmann::json& output, bool is_input = false);

  /// Returns the operand for an argument as it stands. Throws if it names an unknown value.
  Operand read(const nlohmann::json& argument) const;
  /// Returns the operand for an argument of an op, converted as Python would convert it. Throws if
  /// it cannot have the type of `formal`.
  Operand read_for(const c10::Argument& formal, const nlohmann::json& argument) const;

 private:
  /// What the file says that a value is.
  enum class Sort : uint8_t { kTensor, kInteger, kReal, kBool };

  Operand read_item(std::string_view kind, const nlohmann::json& value) const;
  Operand read_name(const nlohmann::json& name) const;
  std::optional<Sort> sort_of(const Operand& operand) const;
  /// Converts `operand` to `type`, and returns false if it cannot.
  bool convert(Operand& operand, const c10::TypePtr& type) const;

  std::optional<at::Device> input_device_;
  std::unordered_map<std::string, size_t> by_name_;
  std::vector<Sort> sorts_;
  size_t slots_ = 0;
};

/// Returns the tensor that Python passes for a number. It takes part in type promotion as one.
at::Tensor wrapped_number(const c10::Scalar& number);

}  // namespace blockgraph::detail::inline exported
