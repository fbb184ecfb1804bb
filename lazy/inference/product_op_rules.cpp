#include <ATen/Context.h>
#include <ATen/ops/where.h>
#include <c10/util/strides.h>

#include <cmath>

#include "blockgraph/lazy/inference/op_rules.h"
#include "blockgraph/lazy/kernels/tasks.h"

namespace blockgraph::detail {
namespace {

/// Returns x * transpose(weight) + bias, for a `weight` whose outputs are in dimension `out` and
/// lie in its rows.
at::Tensor emit_linear(OpContext& c, const at::Tensor& x, const at::Tensor& weight, int64_t out,
                       const at::Tensor& bias) {
  const int64_t outputs = weight.size(out);
  const int64_t depth = weight.size(1 - out);
  if (x.dim() == 0 || x.size(-1) != depth || !c.can_read_optional(bias, outputs)) return {};
  at::DimVector sizes(x.sizes());
  sizes.back() = outputs;
  const PendingValue::Ptr computed = c.pending.value_of(weight);
  const bool is_dense = !computed && weight.stride(1 - out) == 1 && weight.stride(out) == depth;
  std::optional<SmallRows> small =
      is_dense ? c.weights.small(weight, outputs, c.precision) : std::nullopt;
  if (!small && !c.can_read(weight)) return {};
  if (!small && is_for_blas(x.numel() / depth, depth, outputs))
    return c.decline("its BLAS is faster on such large matrices");
  PendingValue::Inputs inputs{c.pending.read(x)};
  if (!small) inputs.push_back(is_dense ? PendingValue::borrow(weight) : c.pending.read(weight));
  // With few rows, all the time goes to reading the weights, and the arithmetic can stay in
  // float32.
  constexpr int64_t kLeastRows = 4;
  const bool is_int8 = small && small->matrix.scales != nullptr;
  if (small && small->owner.values.scalar_type() == c.precision && depth % 4 == 0 &&
      depth <= kMostTerms && x.numel() / depth >= kLeastRows)
    small->to_words();
  const char* name = !small ? "linear"
                     : small->matrix.has_words()
                         ? (is_int8 ? "linear in int8" : "linear in bfloat16")
                     : is_int8 ? "linear, int8"
                               : "linear, bfloat16";
  auto kernel = [small = std::move(small), outputs, depth](const PendingValue& value,
                                                           kernels::Steps steps, float* y) {
    kernels::linear(small ? small->matrix : kernels::Matrix{value.input(1), outputs, depth},
                    value.input(0), value.numel / outputs, steps, y);
  };
  // Each value is made in a statement of its own, so that no temporary counts as a reader of it.
  PendingValue::Ptr value = c.make(name, sizes, std::move(inputs), std::move(kernel));
  value = c.after_per_channel(std::move(value), x.dim() - 1, kernels::Step::Kind::kAdd, bias);
  return c.emit(value);
}

at::Tensor linear_rule(OpContext& c) {
  const at::Tensor& weight = c.tensor(1);
  if (!c.can_read(c.tensor(0)) || !OpContext::is_float(weight) || weight.dim() != 2) return {};
  if (!weight.is_contiguous()) return c.decline("its weight is not stored as [outputs, inputs]");
  return emit_linear(c, c.tensor(0), weight, 0, c.tensor(2));
}

kernels::Matrices matrices_in(const PendingValue& value) {
  return matrices_of(value.data(), value.sizes, c10::contiguous_strides(value.sizes));
}

/// An operand of a kernel that runs at once. An ordinary tensor is read where it lies, if its rows
/// are contiguous or, for one that `may_transpose`, its columns.
struct Strided {
  Strided(OpContext& c, const at::Tensor& tensor, bool may_transpose = false) {
    if (!c.pending.value_of(tensor) &&
        (tensor.stride(-1) == 1 || (may_transpose && tensor.stride(-2) == 1))) {
      matrices = matrices_of(tensor.const_data_ptr<float>(), tensor.sizes(), tensor.strides());
      return;
    }
    value = c.pending.read(tensor);
    c.pending.computer.compute(*value);
    matrices = matrices_in(*value);
  }

  PendingValue::Ptr value;
  kernels::Matrices matrices;
};

/// Returns the shape of the products that give a result of these `sizes`.
kernels::Products products_for(at::IntArrayRef sizes, int64_t depth) {
  const auto size = [&](size_t back) {
    return back <= sizes.size() ? sizes[sizes.size() - back] : 1;
  };
  return {size(4), size(3), size(2), depth, size(1)};
}

kernels::Products products_of(const PendingValue& value) {
  kernels::Products products = products_for(value.sizes, value.inputs[0]->sizes.back());
  products.left = matrices_in(*value.inputs[0]);
  products.right = matrices_in(*value.inputs[1]);
  return products;
}

/// Returns `weights * values` if the weights are a softmax of products that has not been computed.
/// Their scores are then never stored.
at::Tensor attend_by_hand(OpContext& c, const at::Tensor& weights, const at::Tensor& values,
                          at::IntArrayRef sizes) {
  const PendingValue::Ptr softmax = c.pending.value_of(weights);
  if (!softmax || softmax->kind != PendingValue::Kind::kSoftmax ||
      weights.sizes().slice(0, weights.dim() - 1) != sizes.slice(0, sizes.size() - 1))
    return {};
  const Strided mixed(c, values);
  if (softmax->is_done()) return {};
  ValueComputer& computer = c.pending.computer;
  const ValueComputer::Chain chain = computer.chain_of(*softmax->inputs[0]);
  const PendingValue& scores = *chain.base;
  if (scores.kind != PendingValue::Kind::kProducts) return {};
  for (const PendingValue::Ptr& input : scores.inputs) computer.compute(*input);

  const KernelLog::Timer timer(computer.log, c.number, "attention");
  for (const size_t op : {scores.op, softmax->op}) timer.include(op);
  for (const PendingValue* link : chain.links) timer.include(link->op);
  const auto steps = chain.steps();
  const kernels::Products products = products_of(scores);
  const int64_t width = sizes.back();
  const PendingValue::Ptr result = computer.empty(sizes);
  const bool finite = kernels::attend(
      {.scores = products,
       .steps = steps,
       .values = mixed.matrices,
       .width = width,
       .strides = {products.heads * products.rows * width, products.rows * width, width}},
      result->mutable_data());
  return finite ? c.pending.add(result) : at::Tensor();
}

at::Tensor emit_products(OpContext& c, const at::Tensor& a, const at::Tensor& b,
                         const at::Tensor& bias) {
  constexpr int64_t kLeastRows = 8;
  constexpr int64_t kLeastColumns = 8;
  // Products that can be no part of attention gain nothing from fusion.
  constexpr int64_t kLeastColumnsAlone = 48;
  constexpr std::string_view kSmallMatrices = "its matrices are too small for the kernel's tiles";
  constexpr int64_t kLeastWork = 4096;
  if (!c.can_read(b) || a.dim() < 2 || a.dim() > 4 || b.dim() < 2 || a.size(-1) != b.size(-2) ||
      (b.dim() != 2 && b.dim() != a.dim()) || !c.can_read_optional(bias, b.size(-1)))
    return {};
  at::DimVector sizes(a.sizes());
  sizes.back() = b.size(-1);
  for (int64_t dim = 0; dim < b.dim() - 2; ++dim) {
    if (b.size(dim) != 1 && b.size(dim) != a.size(dim)) return {};
  }
  kernels::Products products = products_for(sizes, a.size(-1));
  if (products.rows < kLeastRows || products.columns < kLeastColumns ||
      products.rows * products.depth * products.columns < kLeastWork)
    return c.decline(kSmallMatrices);
  if (!bias.defined()) {
    if (at::Tensor attended = attend_by_hand(c, a, b, sizes); attended.defined()) return attended;
  }
  if (!bias.defined() && a.numel() + b.numel() <= c10::multiply_integers(sizes)) {
    const auto kernel = [](const PendingValue& value, kernels::Steps steps, float* y) {
      kernels::multiply(products_of(value), steps, y);
    };
    const PendingValue::Ptr value =
        c.make("products", sizes, {c.pending.read(a), c.pending.read(b)}, kernel,
               PendingValue::Kind::kProducts);
    return c.emit(value);
  }
  if (products.columns < kLeastColumnsAlone) return c.decline(kSmallMatrices);
  const Strided left(c, a);
  const Strided right(c, b, /*may_transpose=*/true);
  products.left = left.matrices;
  products.right = right.matrices;
  PendingValue::Ptr value = c.make(
      "products", sizes, {}, [&](const PendingValue& /*value*/, kernels::Steps steps, float* y) {
        kernels::multiply(products, steps, y);
      });
  value = c.after_per_channel(std::move(value), a.dim() - 1, kernels::Step::Kind::kAdd, bias);
  c.pending.computer.compute(*value);
  return c.emit(value);
}

at::Tensor emit_matmul(OpContext& c, const at::Tensor& a, const at::Tensor& b,
                       const at::Tensor& bias = {}) {
  if (!c.can_read(a) || !OpContext::is_float(b)) return {};
  const bool is_layer =
      b.dim() == 2 && !c.pending.value_of(b) && b.stride(0) == 1 && b.stride(1) == b.size(0);
  return is_layer ? emit_linear(c, a, b, 1, bias) : emit_products(c, a, b, bias);
}

bool has_dims(const at::Tensor& tensor, int64_t dims) {
  return OpContext::is_float(tensor) && tensor.dim() == dims;
}

at::Tensor matmul_rule(OpContext& c) { return emit_matmul(c, c.tensor(0), c.tensor(1)); }

at::Tensor mm_rule(OpContext& c) {
  return has_dims(c.tensor(0), 2) && has_dims(c.tensor(1), 2) ? matmul_rule(c) : at::Tensor();
}

at::Tensor bmm_rule(OpContext& c) {
  const bool fits = has_dims(c.tensor(0), 3) && has_dims(c.tensor(1), 3) &&
                    c.tensor(0).size(0) == c.tensor(1).size(0);
  return fits ? matmul_rule(c) : at::Tensor();
}

at::Tensor addmm_rule(OpContext& c) {
  if (!c.can_read(c.tensor(0)) || !has_dims(c.tensor(1), 2) || !has_dims(c.tensor(2), 2) ||
      !c.arguments[3].toScalar().equal(1) || !c.arguments[4].toScalar().equal(1))
    return {};
  return emit_matmul(c, c.tensor(1), c.tensor(2), c.tensor(0));
}

at::Tensor attention_rule(OpContext& c) {
  using Kind = kernels::Step::Kind;
  constexpr int64_t kLeastQueries = 4;
  const at::Tensor& query = c.tensor(0);
  const at::Tensor& key = c.tensor(1);
  const at::Tensor& value = c.tensor(2);
  at::Tensor mask = c.tensor(3);
  for (const at::Tensor* each : {&query, &key, &value}) {
    if (!c.can_read(*each) || each->dim() != 4 || each->stride(3) != 1 ||
        each->size(0) != query.size(0) || each->size(3) != query.size(3))
      return {};
  }
  const int64_t heads = query.size(1);
  const int64_t queries = query.size(2);
  const int64_t width = query.size(3);
  const int64_t group = heads / key.size(1);
  if (queries < kLeastQueries) return c.decline("it has fewer than four queries");
  kernels::Attention attention{.scores = {query.size(0), heads, queries, width, key.size(2)},
                               .causal = c.arguments[5].toBool(),
                               .width = width};
  // Eager's result has its heads side by side if it takes its flash kernel on such a query.
  const bool side_by_side = at::globalContext().userEnabledFlashSDP() && heads > 1 &&
                            !(mask.defined() && mask.requires_grad()) && query.stride(1) == width &&
                            query.stride(2) > width && query.stride(0) >= query.stride(2) * queries;
  if ((!side_by_side &&
       query.strides() != at::IntArrayRef(c10::contiguous_strides(query.sizes()))) ||
      key.sizes() != value.sizes() || group * key.size(1) != heads ||
      (group > 1 && !c.arguments[7].toBool()) || c.arguments[4].toDouble() != 0 ||
      (attention.causal && mask.defined()))
    return {};

  const auto scale = c.arguments[6].toOptional<double>().value_or(1 / std::sqrt(width));
  c10::SmallVector<kernels::Step, 2> steps{{.a = static_cast<float>(scale)}};
  PendingValue::Ptr shifts;
  if (mask.defined()) {
    if (!mask.is_cpu() || mask.layout() != at::kStrided || mask.is_nested() ||
        (mask.dim() != 2 && mask.dim() != 4))
      return {};
    if (mask.scalar_type() == at::kBool) mask = at::where(mask, 0.0, -INFINITY);
    const auto operand = broadcast(mask.sizes(), {query.size(0), heads, queries, key.size(2)});
    if (!operand || !c.can_read(mask)) return {};
    c.pending.computer.compute(*(shifts = c.pending.read(mask)));
    steps.push_back({Kind::kAdd, *operand});
    steps.back().operand.data = shifts->data();
  }
  attention.steps = steps;
  const std::array<Strided, 3> operands{{{c, query}, {c, key}, {c, value}}};
  attention.scores.left = operands[0].matrices;
  attention.scores.right = operands[1].matrices;
  std::swap(attention.scores.right.strides[2], attention.scores.right.strides[3]);
  attention.values = operands[2].matrices;
  attention.scores.right.group = attention.values.group = group;
  attention.strides = {heads * queries * width, (side_by_side ? 1 : queries) * width,
                       (side_by_side ? heads : 1) * width};

  const KernelLog::Timer timer(c.pending.computer.log, c.number, "attention");
  at::Tensor result = c.pending.add(c.pending.computer.empty(query.sizes()));
  if (!kernels::attend(attention, result.mutable_data_ptr<float>()))
    return c.decline("a result is not finite");
  const auto [sample, head, row] = attention.strides;
  result.unsafeGetTensorImpl()->set_sizes_and_strides(query.sizes(), {sample, head, row, 1});
  return result;
}

}  // namespace

std::span<const NamedRule> product_rules() {
  static constexpr auto kRules =
      std::to_array<NamedRule>({{"linear", "", linear_rule},
                                {"matmul", "", matmul_rule},
                                {"mm", "", mm_rule},
                                {"bmm", "", bmm_rule},
                                {"addmm", "", addmm_rule},
                                {"scaled_dot_product_attention", "", attention_rule}});
  return kRules;
}

}  // namespace blockgraph::detail
