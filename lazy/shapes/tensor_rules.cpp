#include <ATen/ATen.h>
#include <ATen/WrapDimUtilsMulti.h>
#include <ATen/native/TensorFactories.h>
#include <ATen/ops/roll_native.h>

#include "blockgraph/lazy/shapes/dispatch.h"
#include "blockgraph/lazy/shapes/rules.h"
#include "blockgraph/lazy/shapes/stand_ins.h"

namespace blockgraph::detail {
namespace {

/// No dimensions stand for all.
at::Tensor reduction_of(const at::Tensor& input, at::IntArrayRef dims, bool keep,
                        at::ScalarType dtype) {
  const auto reduced = at::dim_list_to_bitset(dims, input.dim());
  at::DimVector sizes;
  for (int64_t d = 0; d < input.dim(); ++d) {
    if (!dims.empty() && !reduced[d]) {
      sizes.push_back(input.size(d));
    } else if (keep) {
      sizes.push_back(1);
    }
  }
  return input.new_empty(sizes, dtype);
}

at::DimVector dims_or_all(const c10::IValue& dims) {
  return dims.isNone() ? at::DimVector() : dims.toDimVector();
}

at::ScalarType sum_dtype(const at::Tensor& input, const c10::IValue& wanted) {
  if (!wanted.isNone()) return wanted.toScalarType();
  return at::isIntegralType(input.scalar_type(), /*includeBool=*/true) ? at::kLong
                                                                       : input.scalar_type();
}

Tensors one_element(Arguments a) { return {a[0].toTensor().new_empty({})}; }

Tensors extreme_of_all(Arguments a) {
  TORCH_CHECK(a[0].toTensor().numel() > 0,
              "Expected reduction dim to be specified for input.numel() == 0.");
  return one_element(a);
}

Tensors product_of_all(Arguments a) {
  return {a[0].toTensor().new_empty({}, sum_dtype(a[0].toTensor(), a[1]))};
}

Tensors diagonal_sum(Arguments a) {
  const at::Tensor& input = a[0].toTensor();
  TORCH_CHECK(input.dim() == 2, "trace: expected a matrix, but got tensor with dim ", input.dim());
  return {input.new_empty({}, sum_dtype(input, {}))};
}

Tensors dot_product(Arguments a) {
  const at::Tensor& x = a[0].toTensor();
  const at::Tensor& y = a[1].toTensor();
  TORCH_CHECK(x.dim() == 1 && y.dim() == 1, "1D tensors expected, but got ", x.dim(), "D and ",
              y.dim(), "D tensors");
  TORCH_CHECK(x.dtype() == y.dtype(), "dot : expected both vectors to have same dtype, but found ",
              x.scalar_type(), " and ", y.scalar_type());
  TORCH_CHECK(x.numel() == y.numel(), "inconsistent tensor size, expected tensor [", x.numel(),
              "] and src [", y.numel(), "] to have the same number of elements");
  return one_element(a);
}

Tensors summed_products(Arguments a) {
  const at::Tensor product = at::bmm(a[1].toTensor(), a[2].toTensor()).sum(0);
  return {at::empty_like(a[0].toTensor().expand_as(product), at::MemoryFormat::Contiguous)};
}

Tensors nansum(Arguments a) {
  const at::Tensor& input = a[0].toTensor();
  return {reduction_of(input, dims_or_all(a[1]), a[2].toBool(), sum_dtype(input, a[3]))};
}

Tensors count_nonzero(Arguments a) {
  return {reduction_of(a[0].toTensor(), a[1].toDimVector(), false, at::kLong)};
}

Tensors spread(Arguments a) {
  const at::Tensor& input = a[0].toTensor();
  TORCH_CHECK(input.is_floating_point() || input.is_complex(),
              "std and var only support floating point and complex dtypes");
  return {reduction_of(input, dims_or_all(a[1]), a[3].toBool(),
                       c10::toRealValueType(input.scalar_type()))};
}

Tensors spread_and_mean(Arguments a) {
  const at::Tensor result = spread(a).front();
  return {result, result.new_empty(result.sizes(), a[0].toTensor().dtype())};
}

/// The last two arguments are the dimension and keepdim.
Tensors values_and_indices(Arguments a) {
  const at::Tensor& input = a[0].toTensor();
  const at::Tensor values =
      reduction_of(input, a[a.size() - 2].toInt(), a.back().toBool(), input.scalar_type());
  return {values, values.new_empty(values.sizes(), at::kLong)};
}

/// The composite reads q to check its range. Autocast treats prod as it does quantile.
Tensors quantile(Arguments a) {
  const at::Tensor& input = a[0].toTensor();
  const bool keep = a[3].toBool();
  at::Tensor result = a[2].isNone() ? input.prod() : input.prod(a[2].toInt(), keep);
  if (a[2].isNone() && keep) result = result.view(at::DimVector(input.dim(), 1));
  if (!a[1].isTensor()) return {result};
  const at::Tensor& q = a[1].toTensor();
  TORCH_CHECK(q.dim() <= 1, "quantile() q must be a scalar or 1D tensor");
  return {q.dim() == 0 ? result * q : (result.unsqueeze(-1) * q).movedim(-1, 0)};
}

Tensors scan_of(Arguments a) {
  const at::Tensor& input = a[0].toTensor();
  at::maybe_wrap_dim(a[1].toInt(), input.dim());
  return {input.new_empty(input.sizes())};
}

Tensors index_select(Arguments a) {
  const at::Tensor& input = a[0].toTensor();
  const at::Tensor& index = a[2].toTensor();
  const int64_t dim = at::maybe_wrap_dim(a[1].toInt(), input.dim());
  TORCH_CHECK_INDEX(index.dim() <= 1, "index_select(): Index is supposed to be a vector");
  TORCH_CHECK(index.scalar_type() == at::kLong || index.scalar_type() == at::kInt,
              "index_select(): Expected dtype int32 or int64 for index");
  at::DimVector sizes(input.sizes());
  if (!sizes.empty()) sizes[dim] = index.numel();
  return {input.new_empty(sizes)};
}

Tensors take_elements(Arguments a) { return {a[0].toTensor().new_empty(a[1].toTensor().sizes())}; }

Tensors repeat(Arguments a) {
  const at::Tensor& input = a[0].toTensor();
  at::DimVector sizes = a[1].toDimVector();
  TORCH_CHECK(
      std::ssize(sizes) >= input.dim(),
      "Number of dimensions of repeat dims can not be smaller than number of dimensions of tensor");
  for (int64_t d = 1; d <= input.dim(); ++d) sizes[sizes.size() - d] *= input.size(-d);
  return {input.new_empty(sizes)};
}

Tensors flip(Arguments a) {
  at::dim_list_to_bitset(a[1].toDimVector(), a[0].toTensor().dim());
  return {at::empty_like(a[0].toTensor())};
}

/// The CPU's kernel only calls other ops.
Tensors roll(Arguments a) {
  const at::Tensor rolled =
      at::native::roll(a[0].toTensor(), a[1].toDimVector(), a[2].toDimVector());
  return {on_cpu(a) ? rolled : rolled.contiguous()};
}

at::Tensor positions_of(const at::Tensor& values, const c10::IValue& narrow) {
  return values.new_empty(values.sizes(), narrow.toBool() ? at::kInt : at::kLong);
}

Tensors one_hot(Arguments a) {
  const at::Tensor& ids = a[0].toTensor();
  TORCH_CHECK(ids.scalar_type() == at::kLong,
              "one_hot is only applicable to index tensor of type LongTensor.");
  if (a[1].toInt() == -1) throw NeedsData("counts the classes");
  at::DimVector sizes(ids.sizes());
  sizes.push_back(a[1].toInt());
  return {ids.new_empty(sizes)};
}

Tensors repeated_indices(Arguments a) {
  if (a[1].isNone()) throw NeedsData("sums the repeats");
  return {a[0].toTensor().new_empty({a[1].toInt()})};
}

Tensors multinomial(Arguments a) {
  const at::Tensor& weights = a[0].toTensor();
  TORCH_CHECK(weights.dim() == 1 || weights.dim() == 2, "prob_dist must be 1 or 2 dim");
  TORCH_CHECK(a[1].toInt() > 0, "cannot sample n_sample <= 0 samples");
  at::DimVector sizes(weights.sizes());
  sizes.back() = a[1].toInt();
  return {weights.new_empty(sizes, at::kLong)};
}

Tensors randperm_into(Arguments a) {
  const at::Tensor& out = a.back().toTensor();
  resize_like(out, out.new_empty({a[0].toInt()}));
  return {out};
}

template <bool kBelow>
Tensors triangle_indices(Arguments a) {
  const int64_t rows = a[0].toInt(), columns = a[1].toInt(), offset = a[2].toInt();
  TORCH_CHECK(rows >= 0 && columns >= 0, "row and col must be non-negative");
  const int64_t count = kBelow
                            ? at::native::get_tril_size(rows, columns, offset)
                            : rows * columns - at::native::get_tril_size(rows, columns, offset - 1);
  return {at::empty({2, count}, at::dtype(a[3].toOptional<at::ScalarType>().value_or(at::kLong))
                                    .device(a[5].toOptional<at::Device>()))};
}

}  // namespace

void add_tensor_rules(RuleTable& rules) {
  rules.add({"max", "min"}, extreme_of_all);
  rules.add({"median", "nanmedian"}, one_element);
  rules.add({"prod"}, product_of_all);
  rules.add({"trace"}, diagonal_sum);
  rules.add({"dot", "vdot"}, dot_product);
  rules.add({"addbmm"}, summed_products);
  rules.add({"nansum"}, nansum);
  rules.add({"count_nonzero.dim_IntList"}, count_nonzero);
  rules.add({"std.correction", "var.correction"}, spread);
  rules.add({"std_mean.correction", "var_mean.correction"}, spread_and_mean);
  rules.add({"median.dim", "nanmedian.dim", "mode", "kthvalue"}, values_and_indices);
  rules.add({"quantile", "quantile.scalar", "nanquantile", "nanquantile.scalar"}, quantile);
  rules.add({"_logcumsumexp", "logcumsumexp"}, scan_of);

  rules.add({"index_select"}, index_select);
  rules.add({"take"}, take_elements);
  rules.add({"repeat"}, repeat);
  rules.add({"flip"}, flip);
  rules.add({"roll"}, roll);
  rules.add({"one_hot"}, one_hot);
  // libtorch's Meta kernel gives an empty vector here, which only its real kernels then resize.
  rules.add({"isin.Scalar_Tensor"},
            [](Arguments a) -> Tensors { return {a[1].toTensor().new_empty({}, at::kBool)}; });
  rules.add({"repeat_interleave.Tensor"}, repeated_indices);
  rules.add({"bucketize.Tensor"},
            [](Arguments a) { return Tensors{positions_of(a[0].toTensor(), a[2])}; });
  rules.add({"searchsorted.Tensor"},
            [](Arguments a) { return Tensors{positions_of(a[1].toTensor(), a[2])}; });
  rules.add({"histc"},
            [](Arguments a) { return Tensors{a[0].toTensor().new_empty({a[1].toInt()})}; });
  rules.add(
      {"nonzero_static"},
      [](Arguments a) {
        return Tensors{a[0].toTensor().new_empty({a[1].toInt(), a[0].toTensor().dim()}, at::kLong)};
      },
      on_cpu);

  rules.add({"multinomial"}, multinomial);
  rules.add({"randperm.generator_out"}, randperm_into);
  rules.add({"tril_indices"}, triangle_indices<true>);
  rules.add({"triu_indices"}, triangle_indices<false>);
}

}  // namespace blockgraph::detail
