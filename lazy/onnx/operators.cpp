#include "blockgraph/lazy/onnx/operators.h"

#include <algorithm>

#include "blockgraph/lazy/onnx/terms.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail::lowering {
namespace {

/// The dtypes for which ONNX Runtime has kernels on the CPU, of which it has fewer than ONNX
/// allows. It runs float16 wherever it runs float. An operator that is not listed has float alone.
struct Kernels {
  std::string_view operators;
  std::vector<at::ScalarType> dtypes;
};

const std::vector<Kernels>& kernel_table() {
  using namespace at;  // NOLINT(google-build-using-namespace)
  static const std::vector<Kernels> table{
      {"Concat Gather GatherElements GatherND Identity Reshape ScatterElements ScatterND Shape "
       "Size Slice Split Squeeze Transpose Unsqueeze",
       {kDouble, kBFloat16, kLong, kInt, kShort, kChar, kByte, kBool}},
      {"Equal Expand Tile", {kDouble, kLong, kInt, kShort, kChar, kByte, kBool}},
      {"Pad", {kDouble, kLong, kInt, kChar, kByte, kBool}},
      {"Trilu", {kDouble, kLong, kBool}},
      {"And Not Or Xor NonZero", {kBool}},
      {"BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Range", {kLong, kInt}},
      {"Abs Add ArgMax ArgMin Clip CumSum Div Less LessOrEqual MatMul Max Min Mod Mul Neg "
       "ReduceMax ReduceProd ReduceSum Sub TopK Where",
       {kDouble, kLong, kInt}},
      {"BatchNormalization Ceil DFT Exp Floor Gemm IsInf IsNaN LayerNormalization Log MaxPool Pow "
       "ReduceMean Round Sin Softmax Sqrt Tanh",
       {kDouble}},
  };
  return table;
}

bool has_word(std::string_view words, std::string_view word) {
  return fmt::format(" {} ", words).find(fmt::format(" {} ", word)) != std::string::npos;
}

bool has_kernel(std::string_view type, at::ScalarType dtype) {
  if (dtype == at::kFloat || dtype == at::kHalf) return true;
  return std::ranges::any_of(kernel_table(), [&](const Kernels& row) {
    return std::ranges::count(row.dtypes, dtype) > 0 && has_word(row.operators, type);
  });
}

/// Returns a dtype that has a kernel. Integers get one that holds all their values.
at::ScalarType dtype_with_kernel(std::string_view type, at::ScalarType dtype) {
  if (has_kernel(type, dtype)) return dtype;
  if (at::isFloatingType(dtype)) return at::kFloat;
  for (const at::ScalarType wider : {at::kInt, at::kLong}) {
    if (dtype != at::kLong && has_kernel(type, wider)) return wider;
  }
  throw Unsupported(fmt::format("has no rule for {} (convert to float)", c10::toString(dtype)));
}

void require_opset(const Builder& builder, std::string_view type,
                   const OnnxAttributes& attributes) {
  constexpr int64_t kNeeded = 18;
  const auto is_extreme = [](const auto& attribute) {
    return attribute.first == "reduction" &&
           (attribute.second == "max" || attribute.second == "min");
  };
  if (builder.opset() < kNeeded &&
      (type.starts_with("Bitwise") || std::ranges::any_of(attributes, is_extreme)))
    throw Unsupported(fmt::format("needs opset {} (set OnnxOptions::opset)", kNeeded));
}

std::vector<Term> add_complex(std::string_view type, const std::vector<Term>& inputs,
                              const OnnxAttributes& attributes,
                              std::vector<at::ScalarType> dtypes) {
  Builder& builder = *inputs[0].builder;
  for (at::ScalarType& dtype : dtypes) dtype = c10::toRealValueType(dtype);
  // Bit i of `which` chooses the imaginary part of input i. The last bit serves all later inputs.
  const auto on_parts = [&](unsigned which) {
    std::vector<Term> parts = inputs;
    for (size_t i = 0; i < parts.size(); ++i) {
      if (!parts[i] || !is_complex(parts[i])) continue;
      const auto [real, imaginary] = builder.parts(parts[i]);
      parts[i] = ((which >> std::min<size_t>(i, 1)) & 1U) != 0 ? imaginary : real;
    }
    return add_operator(type, parts, attributes, dtypes);
  };
  if (type == "Shape" || type == "Size") return on_parts(0);
  if (type == "Equal") return {on_parts(0)[0] & on_parts(3)[0]};
  if (has_word("Mul MatMul", type))
    return {builder.complex(on_parts(0)[0] - on_parts(3)[0], on_parts(1)[0] + on_parts(2)[0])};
  if (type == "Div") {
    // Dividing by the larger part first keeps the squares from overflowing.
    const auto [a, b] = builder.parts(inputs[0]);
    const auto [c, d] = builder.parts(inputs[1]);
    const Term size = maximum(op("Abs", {c}), op("Abs", {d}));
    const Term across = where(equal(size, 0), 1, c / size);
    const Term up = where(equal(size, 0), 0, d / size);
    const Term norm = c * across + d * up;
    return {builder.complex((a * across + b * up) / norm, (b * across - a * up) / norm)};
  }
  const bool is_linear =
      has_word("Add Sub Neg ReduceSum ReduceMean CumSum Where Pad Trilu Expand Tile", type) ||
      (has_kernel(type, at::kBFloat16) &&
       std::ranges::none_of(attributes,
                            [](const auto& attribute) { return attribute.second == "mul"; }));
  if (!is_linear) throw Unsupported("has no rule for complex numbers (use view_as_real)");
  std::vector<Term> results = on_parts(0);
  const std::vector<Term> imaginary = on_parts(3);
  for (size_t i = 0; i < results.size(); ++i)
    results[i] = builder.complex(results[i], imaginary[i]);
  return results;
}

}  // namespace

std::vector<Term> add_operator(std::string_view type, std::vector<Term> inputs,
                               const OnnxAttributes& attributes,
                               std::vector<at::ScalarType> dtypes) {
  Builder& builder = *inputs[0].builder;
  const at::ScalarType dtype = inputs[type == "Where" ? 1 : 0].dtype;
  if (at::isComplexType(dtype)) return add_complex(type, inputs, attributes, std::move(dtypes));
  require_opset(builder, type, attributes);
  const at::ScalarType used = dtype_with_kernel(type, dtype);
  if (type == "MatMul" && dtype == at::kDouble) {
    // ONNX Runtime fuses a transpose or a factor into a product, and then has no kernel in double
    // or rounds the factor. A running sum of one element changes nothing, and keeps them apart.
    const auto apart = [&](const Term& x) {
      return squeeze(op("CumSum", {unsqueeze(x, {0}), builder.scalar(0)}), {0});
    };
    return {apart(
        builder.node(type, std::array{apart(inputs[0]), apart(inputs[1])}, attributes, dtypes)[0])};
  }
  if (used == dtype) return builder.node(type, inputs, attributes, dtypes);
  for (Term& input : inputs) {
    if (input && input.dtype == dtype) input = cast(input, used);
  }
  const std::vector<at::ScalarType> wanted = dtypes;
  std::ranges::replace(dtypes, dtype, used);
  std::vector<Term> results = builder.node(type, inputs, attributes, dtypes);
  for (size_t i = 0; i < results.size(); ++i) results[i] = cast(results[i], wanted[i]);
  return results;
}

}  // namespace blockgraph::detail::lowering
