#pragma once

#include <nlohmann/json.hpp>
#include <unordered_map>

#include "blockgraph/blocks/exported/expression.h"
#include "blockgraph/blocks/imported.h"
#include "blockgraph/lazy/graph/dim.h"

namespace blockgraph::detail::inline exported {

/// The inputs of an exported program, and the sizes for which its graph holds.
class Signature {
 public:
  /// One size of a tensor, or the value of an integer.
  struct Extent {
    /// The value at the export.
    int64_t sample = 0;
    /// For one that may vary: its formula in the symbols, and that formula's text.
    std::optional<Expression> formula;
    std::string text;
  };

  /// A leaf of the arguments.
  struct Input {
    enum class Kind : uint8_t { kTensor, kInteger, kConstant };
    Kind kind = Kind::kConstant;
    std::string name;
    bool is_positional = true;
    c10::IValue constant;
    at::ScalarType dtype = at::kFloat;
    std::vector<Extent> extents;
  };

  /// Reads the schema's `ExportedProgram`.
  explicit Signature(const nlohmann::json& program);

  const std::vector<Input>& inputs() const { return inputs_; }
  /// Returns the device that the first tensor had at the export.
  std::optional<at::Device> device() const { return device_; }

  /// Returns a value for each of `inputs()`. Throws, naming the input, unless the arguments are as
  /// the graph needs them. Floating-point tensors may also have `other_dtype`.
  std::vector<c10::IValue> bind(std::span<const Given> arguments,
                                std::optional<at::ScalarType> other_dtype) const;

  /// See `ExportedModule::lazy_inputs`.
  std::vector<at::Tensor> lazy_inputs(const DimValues& largest, at::Device device,
                                      std::optional<at::ScalarType> other_dtype) const;

 private:
  /// An axis of an input. An integer has the one axis 0.
  struct Place {
    size_t input = 0, axis = 0;
  };
  struct Symbol {
    int64_t min = 0, max = std::numeric_limits<int64_t>::max();
    /// The first place that it stands in.
    Place first;
  };
  /// Something that a condition asks of an input.
  struct Source {
    enum class Kind : uint8_t { kSize, kStride, kOffset, kValue };
    Kind kind = Kind::kValue;
    Place place;
  };
  struct Condition {
    Expression holds;
    std::string text;
  };
  using Sizes = c10::function_ref<int64_t(Place)>;
  using Numbers = std::vector<c10::Scalar>;

  void read_names(const nlohmann::json& module);
  void read_input(const nlohmann::json& spec, const nlohmann::json& program, size_t index);
  Extent read_extent(const nlohmann::json& size, const nlohmann::json& ranges, Place place);
  std::optional<size_t> add_source(std::string_view text);

  void match(const Given& given, const std::string& path, std::vector<c10::IValue>& values,
             std::vector<bool>& seen) const;
  bool is_flat(std::span<const Given> arguments) const;
  static void check_kind(const Input& input, const c10::IValue& value,
                         std::optional<at::ScalarType> other_dtype);
  /// Returns the values of the symbols. Throws unless `sizes` has their ranges and formulas.
  Numbers solve(Sizes sizes) const;
  const Condition* broken_condition(c10::function_ref<c10::Scalar(const Source&)> value_of) const;
  std::string describe(Place place) const;
  std::string listing() const;
  Dim dim_at(Place place, const Numbers& samples, const DimValues& largest) const;

  std::vector<Input> inputs_;
  /// The inputs by each path that a call may give, such as "batch.mask" and "0.mask".
  std::unordered_map<std::string, size_t> by_path_;
  /// The inputs by each way in which a condition may name them, such as "L['batch']['mask']".
  std::map<std::string, size_t, std::less<>> by_source_;
  std::optional<at::Device> device_;
  std::map<std::string, size_t, std::less<>> symbol_numbers_;
  std::vector<Symbol> symbols_;
  std::vector<Source> sources_;
  std::vector<Condition> conditions_;
};

}  // namespace blockgraph::detail::inline exported
