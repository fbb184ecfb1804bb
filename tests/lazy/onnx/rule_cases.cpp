#include "lazy/onnx/rule_cases.h"

#include <regex>
#include <sstream>

namespace rule_cases {
namespace {

using namespace coverage;  // NOLINT(google-build-using-namespace)
using torch::indexing::None, torch::indexing::Slice;
using Cases = std::vector<Case>;
using Dims = at::IntArrayRef;

constexpr double kInf = std::numeric_limits<double>::infinity();

void add(std::vector<RuleCase>& all, Kind kind, const Cases& cases) {
  for (const Case& test : cases) {
    const auto call = [test](nn::Module* layer, const Tensors& x) {
      return test.call(layer, x[0], x[1], x[2], x[3]);
    };
    all.push_back({kind, test.name, test.inputs, call, test.make});
  }
}

/// Adds the elementwise ops of these names, with `count` tensors and their other arguments'
/// defaults.
void add_by_name(std::vector<RuleCase>& all, size_t count, const std::string& names) {
  std::istringstream words(names);
  for (std::string name; words >> name;) {
    const size_t dot = std::min(name.find('.'), name.size());
    const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(
        ("aten::" + name.substr(0, dot)).c_str(),
        name.substr(std::min(dot + 1, name.size())).c_str());
    const auto call = [op, count](nn::Module* /*layer*/, const Tensors& x) {
      torch::jit::Stack stack(x.begin(), x.begin() + static_cast<int64_t>(count));
      for (const c10::Argument& formal : std::span(op.schema().arguments()).subspan(count))
        stack.push_back(formal.default_value().value());
      op.callBoxed(stack);
      return Tensors{stack[0].toTensor()};
    };
    all.push_back({Kind::kElementwise, name, Inputs(count, real({1})), call});
  }
}

void add_elementwise(std::vector<RuleCase>& all) {
  add_by_name(
      all, 1,
      "abs acos acosh angle asin asinh atan atanh bitwise_not ceil celu cos cosh deg2rad elu erf "
      "erfc exp exp2 expm1 floor frac hardshrink hardsigmoid hardswish hardtanh isfinite isinf "
      "isnan isneginf isposinf leaky_relu log log10 log1p log2 log_sigmoid logical_not logit mish "
      "nan_to_num neg reciprocal relu relu6 round rrelu rsqrt selu sgn sigmoid sign signbit silu "
      "sin sinc sinh softplus softshrink sqrt square tan tanh trunc conj conj_physical real");
  add_by_name(
      all, 2,
      "add.Tensor sub.Tensor rsub.Tensor mul.Tensor div.Tensor floor_divide remainder.Tensor "
      "fmod.Tensor pow.Tensor_Tensor maximum minimum max.other fmax fmin atan2 hypot xlogy.Tensor "
      "special_xlog1py logaddexp heaviside copysign.Tensor eq.Tensor ne.Tensor lt.Tensor le.Tensor "
      "gt.Tensor ge.Tensor logical_and logical_or logical_xor bitwise_and.Tensor bitwise_or.Tensor "
      "bitwise_xor.Tensor bitwise_left_shift.Tensor bitwise_right_shift.Tensor __lshift__.Tensor "
      "__rshift__.Tensor clamp_min.Tensor clamp_max.Tensor");
  const Inputs one(1, real({1})), two(2, real({1})), three(3, real({1}));
  add(all, Kind::kElementwise,
      {OP(one, x + 3),
       OP(one, x + 0.1),
       OP(one, 1 - x),
       OP(one, x * 0.1),
       OP(one, x * 100000),
       OP(one, x / 3),
       OP(one, x / 1e-6),
       OP(one, x % -3),
       OP(one, x.fmod(7)),
       OP(one, x.floor_divide(-2)),
       OP(one, x.div(3, "trunc")),
       OP(two, x.div(y, "trunc")),
       OP(two, x.div(y, "floor")),
       OP(one, x > 0.1),
       OP(one, x == 0.1),
       OP(one, x <= 3000000000),
       OP(one, x != -1),
       OP(one, x.pow(0)),
       OP(one, x.pow(2)),
       OP(one, x.pow(3)),
       OP(one, x.pow(11)),
       OP(one, x.pow(0.5)),
       OP(one, x.pow(-0.5)),
       OP(one, x.pow(-1)),
       OP(one, x.pow(-2)),
       OP(one, x.pow(1.7)),
       OP(one, torch::pow(3, x)),
       OP(one, x.clamp_min(0)),
       OP(one, x.clamp_max(5)),
       OP(one, x.clip(1, 0)),
       OP(one, x.clamp(-0.3, 2.5)),
       OP(one, x.clamp_min(std::nan(""))),
       OP(three, x.clamp(y, z)),
       OP(one, x.relu().clamp(-1, 6)),
       OP(one, x.__rshift__(31)),
       OP(one, x.__lshift__(5)),
       OP(one, x & 5),
       OP(one, torch::round(x, 2)),
       OP(one, torch::round(x, -2)),
       OP(one, x.logit(1e-3)),
       OP(one, x.nan_to_num(1, 2, 3)),
       OP(one, torch::threshold(x, 1, 7)),
       OP(one, torch::elu(x, 0.5, 2, 3)),
       OP(one, torch::softplus(x, 2, 5)),
       OP(one, torch::leaky_relu(x, -2)),
       OP(one, torch::prelu(x, x.new_full({1}, 0.3))),
       OP(one, torch::glu(torch::stack({x, x.flip(0)}), -2)),
       OP(one, 1 / x * 3),
       OP(three, torch::where(x > 0, y, z)),
       OP(one, torch::where(x > 0, x, 0.1)),
       OP(two, x.masked_fill(y > 0, 3)),
       OP(one, x.to(torch::kBool)),
       OP(one, x.to(torch::kFloat)),
       OP(one, x.to(torch::kDouble)),
       OP(one, x.to(torch::kHalf)),
       OP(one, x.to(torch::kBFloat16)),
       OP(one, x.to(torch::kHalf).to(torch::kFloat)),
       OP(one, x.is_floating_point() ? x.nan_to_num().clamp(-100, 100).to(torch::kInt)
                                     : x.to(torch::kByte)),
       OP(two, x + y.to(torch::kFloat)),
       OP(one, x * torch::scalar_tensor(0.3, torch::kDouble))});
}

Cases moving_cases() {
  const Inputs one = in(real({2, 3, 4, 5})), two = in(one[0], one[0]), single = in(real({}));
  return {OP(one, x.reshape({2, 3, x.size(2) * x.size(3)})),
          OP(one, x.flatten(-3, -2)),
          OP(one, x.permute({-1, 1, 0, -2})),
          OP(one, x.transpose(-1, 1)),
          OP(one, x.unsqueeze(-2).expand({-1, -1, -1, 2, -1})),
          OP(one, x.slice(-1, -4, 100, 2)),
          OP(one, x.slice(1, 2, 1)),
          OP(one, x.narrow(-2, -3, 2)),
          OP(one, x.select(-3, -1)),
          OP(one, x.diagonal(1, -1, -3)),
          OP(one, x.diagonal(-7, 2, 3)),
          OP(one, x.unfold(-1, 2, 2)),
          OP(one, x.as_strided({2, 2}, {1, 3}, 1)),
          OP(one, x.split(2, -1)),
          OP(one, x.split_with_sizes({1, 0, 2}, -3)),
          OP(one, x.unbind(-4)),
          OP(two, torch::cat({x, y.slice(-2, 0, 0), y}, -2)),
          OP(two, torch::stack({x, y}, -1)),
          OP(one, x.repeat({2, 1, 2, 1, 2})),
          OP(one, x.repeat_interleave(2, -2)),
          OP(one, x.flip({-1, 1})),
          OP(one, x.roll({-7, 2}, {-1, 1})),
          OP(one, x.roll(3)),
          OP(one, x.tril(-1)),
          OP(one, x[0][0].clone().fill_diagonal_(7)),
          OP(one, x.triu(1)),
          OP(one, x.diag_embed(-1, -3, 0)),
          OP(two, x.slice_scatter(y.slice(-1, 1), -1, 1)),
          OP(two, x.select_scatter(y.select(-2, 0), -2, -1)),
          OP(two, x.diagonal_scatter(y.diagonal(1, -1, -2), 1, -1, -2)),
          OP(two, x.clone().copy_(y.select(0, 1))),
          OP(one, torch::constant_pad_nd(x, {1, 2, 0, 1}, 3)),
          OP(one, torch::constant_pad_nd(x, {-1, 2, 1, -2}, 1)),
          OP(one, torch::pad(x, {2, 1, 3, 0}, "reflect")),
          OP(one, torch::pad(x, {-2, 3, 1, -1}, "reflect")),
          OP(one, torch::pad(x, {2, 7, 1, 0}, "replicate")),
          OP(one, torch::pad(x, {-1, 2, 2, -1}, "replicate")),
          OP(one, torch::pad(x, {2, 5, 1, 0}, "circular")),
          OP(one, torch::pad(x, {-1, 2, 2, -1}, "circular")),
          OP(in(real({2, 8, 4, 2})), torch::pixel_shuffle(x, 2)),
          OP(in(real({2, 8, 4, 2})), torch::pixel_unshuffle(x, 2)),
          OP(in(real({2, 8, 4, 2})), torch::channel_shuffle(x, 2)),
          OP(one, torch::im2col(x, {2, 3}, {2, 1}, {1, 0}, {1, 2})),
          OP(one, Tensors{torch::zeros_like(x), torch::ones_like(x), torch::full_like(x, 3),
                          torch::eye(2, 3, x.options())}),
          OP(one, torch::linspace(0, 61, 8, x.options())),
          OP(one, torch::linspace(100.7, 3.2, 9, x.options())),
          OP(one, torch::linspace(2, 5, 1, x.options())),
          OP(one, torch::logspace(0, 3, 4, 3, x.options())),
          OP(one, torch::arange(100, 3, -7, x.options())),
          OP(one, torch::arange(0.1, 1, 0.3, x.options())),
          OP(one, Tensors{torch::tril_indices(x.size(2), x.size(3), 1),
                          torch::triu_indices(x.size(2), x.size(3), -1)}),
          OP(single, Tensors{x.flip({0}), x.transpose(0, -1), x.unsqueeze(-1), x.unfold(0, 1, 1),
                             x.expand({2})}),
          OP(two, torch::complex(x, y)),
          OP(one, torch::view_as_real(x)),
          OP(one, torch::imag(x.conj())),
          OP(one, torch::view_as_complex(x.narrow(3, 0, 2).contiguous()))};
}

Cases indexing_cases() {
  const Inputs one = in(real({2, 3, 4, 5}));
  const Inputs indexed = in(one[0], longs({2, 0}), mask({4, 5})), back = in(one[0], longs({-1, 1}));
  const Inputs spread = in(one[0], ids(5, {2, 2, 3, 4}), one[0]);
  return {OP(back, x.index({Slice(), y})),
          OP(back, x.index({Slice(), y, y.unsqueeze(1)})),
          OP(back, x.index({y, Slice(), y})),
          OP(back, x.take(y)),
          OP(indexed, x.index_select(-2, y)),
          OP(indexed, torch::embedding(x[0][0], y.to(torch::kInt))),
          OP(spread, x.gather(-1, y)),
          OP(indexed, x.index({"...", z})),
          OP(one, x.index({x > 0})),
          OP(indexed, x.index({Slice(), y.slice(0, 1), z})),
          OP(indexed, x.masked_select(z)),
          OP(one, x.nonzero()),
          OP(one, x.argwhere()),
          OP(one, torch::where(x > 0)),
          OP(one, torch::nonzero_static(x, 100)),
          OP(in(real({})), x.nonzero()),
          OP(indexed, x.repeat_interleave(y, 0, y.numel())),
          OP(indexed, torch::one_hot(y, 4)),
          OP(back, x.index_fill(-2, y, 2)),
          OP(indexed, x.index_copy(-3, y, x.slice(1, 1))),
          OP(indexed, x.scatter(-1, y.expand({2, 2, 4, 2}), x)),
          OP(spread, x.scatter(-1, y, 1)),
          OP(back, x.put(y, x.take(y).flip(0))),
          OP(indexed, x.masked_scatter(z, x)),
          OP(back, x.clone().index_put_({Slice(), y, y}, x[0][0][0])),
          OP(indexed, x.clone().index_put_({"...", z}, 1)),
          OP(in(one[0], mask({2, 3, 4})), x.clone().index_put_({y}, x[0][0][0])),
          OP(indexed, x.clone().index_put_({"...", z}, x.flip(0).index({"...", z}))),
          OP(spread, x.scatter_reduce(-1, y, z, "amax")),
          OP(spread, x.scatter_reduce(-1, y, z, "amin", false)),
          OP(indexed, x.index_reduce(-3, y, x.slice(1, 1), "amax", false))};
}

Cases ordering_cases() {
  const Inputs one = in(real({2, 3, 4, 5})), single = in(real({})), image = in(real({2, 3, 7, 6}));
  return {
      OP(one, x.max()),
      OP(one, x.min()),
      OP(one, x.amax({-1, 1})),
      OP(one, x.amin(-2, true)),
      OP(one, x.aminmax(-1)),
      OP(one, x.max(-3)),
      OP(one, x.min(-1, true)),
      OP(one, x.argmax()),
      OP(one, x.argmin(-2)),
      OP(one, x.argmax({}, true)),
      OP(one, x.all()),
      OP(one, x.any(-1)),
      OP(one, x.all(Dims{1, -1}, true)),
      OP(one, x.count_nonzero({-1, 1})),
      OP(one, x.sort(std::optional(true), -1, false)),
      OP(one, x.sort(true, -3, true)),
      OP(one, x.cummax(-1)),
      OP(one, x.cummin(-3)),
      OP(one, x.median()),
      OP(one, x.nanmedian()),
      OP(single, std::tuple(x.max(0), x.sort(), x.cummax(-1), x.median(0))),
      OP(in(one[0], real({7})), torch::bucketize(x, std::get<0>(y.sort()))),
      OP(in(one[0], real({2, 3, 4, 6})), torch::searchsorted(std::get<0>(y.sort()), x, true, true)),
      OP(in(one[0], real({3})), torch::isin(x, y)),
      OP(image, torch::max_pool2d(x, 2)),
      OP(image, torch::max_pool2d(x.relu(), 3, 2, 1)),
      OP(image, torch::max_pool2d(x, {3, 2}, {2, 3}, 1, {1, 2}, true)),
      OP(image, torch::max_pool2d(torch::constant_pad_nd(x, {1, 1, 1, 1}), 2)),
      OP(image, torch::max_pool2d_with_indices(x, 3, 2, 1, {2, 1}, true)),
      OP(image, torch::max_pool3d_with_indices(x, 2)),
      OP(image, torch::adaptive_max_pool2d(x, {3, 4})),
      OP(image, torch::max_pool1d(x[0], 3, 1, 1)),
      OP(image, torch::upsample_nearest2d(x, {}, at::ArrayRef{2.0, 4.0})),
      OP(image, torch::upsample_nearest2d(x, {}, at::ArrayRef{0.7, 3.0})),
      OP(image, torch::upsample_nearest2d(x, {23, 5})),
      OP(image, torch::_upsample_nearest_exact2d(x, {}, at::ArrayRef{1.1, 2.1}))};
}

Cases summing_cases() {
  const Inputs one = in(real({2, 3, 4, 5})), single = in(real({})),
               wide = in(real({2, 1, 272, 256}));
  const Inputs tall = in(real({70000, 2})),
               matrices = in(real({2, 3, 4}), real({2, 4, 5}), real({5}));
  const Inputs spread = in(one[0], ids(5, {2, 2, 3, 4}), one[0]), three(3, real({3, 8}));
  return {
      OP(one, x.sum()),
      OP(one, x.sum({-1, 1}, true)),
      OP(one, x.sum(-2, false, x.scalar_type())),
      OP(one, x.mean()),
      OP(one, x.mean(-3)),
      OP(one, x.prod(-3)),
      OP(one, x.nansum(-1)),
      OP(one, x.var(-1, false)),
      OP(one, x.std()),
      OP(one, torch::std_mean(x, Dims{-1, 0})),
      OP(one, x.logsumexp({-1, 1})),
      OP(one, x.norm()),
      OP(one, x.norm(1, {-1})),
      OP(one, torch::linalg_vector_norm(x, kInf, -2)),
      OP(one, torch::linalg_vector_norm(x, 0, -1)),
      OP(one, torch::linalg_vector_norm(x, 1.5, -1)),
      OP(one, x.renorm(2, -3, 1)),
      OP(one, x.cumsum(-1)),
      OP(one, x.cumprod(-2)),
      OP(one, x.logcumsumexp(-1)),
      OP(one, x[0][0].trace()),
      OP(one, x.softmax(-1)),
      OP(one, x.softmax(-3)),
      OP(one, x.log_softmax(-1)),
      OP(one, torch::_safe_softmax(x, -1)),
      OP(single, Tensors{x.sum(0), x.cumsum(-1), x.cumprod(0), x.prod(), x.softmax(0)}),
      OP(wide, x.sum({2, 3})),
      OP(wide, x.mean({2, 3})),
      OP(wide, x.std(Dims{2, 3})),
      OP(wide, x.norm(2, {2, 3})),
      OP(wide, x.logsumexp({2, 3})),
      OP(wide, torch::adaptive_avg_pool2d(x, {1, 1})),
      OP(wide, torch::adaptive_avg_pool2d(x, {2, 1})),
      OP(wide, torch::group_norm(x, 1)),
      OP(wide, torch::layer_norm(x, {272, 256})),
      OP(wide, torch::rms_norm(x, {272, 256})),
      OP(wide, torch::mse_loss(x, x.flip(0))),
      OP(tall, x.sum(0)),
      OP(tall, x.mean(0)),
      OP(tall, x.cumsum(0)),
      OP(tall, x.t().softmax(1)),
      OP(tall, x.count_nonzero(Dims{0})),
      OP(spread, x.scatter_add(-1, y, z)),
      OP(spread, x.scatter_reduce(-1, y, z, "mean")),
      OP(spread, x.scatter_reduce(-1, y, z, "mean", false)),
      OP(spread, x.scatter_reduce(-1, y, z, "prod", false)),
      OP(in(one[0], longs({2, 2})), x.index_add(-3, y, x.slice(1, 1), 2)),
      OP(in(one[0], longs({-1, 2})), x.put(y, x.take(y), true)),
      OP(in(one[0], longs({1, 1})), x.index_put(c10::List<std::optional<Tensor>>({y}), x, true)),
      OP(matrices, x.matmul(y)),
      OP(in(real({2, 4, 5}), real({3, 4})), y.matmul(x)),
      OP(matrices, x.matmul(y[0].t()[0])),
      OP(matrices, x[0].t().mv(x[1].t()[0])),
      OP(matrices, z.dot(z.flip(0))),
      OP(matrices, z.vdot(z.flip(0))),
      OP(matrices, z.addmm(x[0], y[0], 2, 3)),
      OP(matrices, z.baddbmm(x, y, 0)),
      OP(matrices, z.addbmm(x, y)),
      OP(matrices, z.addr(z, z)),
      OP(matrices, z.addmv(y[0].t(), x[0][0])),
      OP(in(real({3, 4}), ids(4, {3})), torch::nll_loss(x, y, {}, at::Reduction::Sum, 1)),
      OP(in(one[0], ids(3, {2, 4, 5})), torch::nll_loss2d(x, y)),
      OP(matrices, torch::linear(x[0], y[0].t(), z)),
      OP(matrices, torch::linalg_cross(x, x.flip(2), -2)),
      OP(matrices, torch::einsum("ac,cD", {x[0], y[0]})),
      OP(matrices, torch::einsum("...ij,...jk->k...", {x, y[0]})),
      OP(matrices, torch::einsum("bij, bjk, k -> ib", {x, y.slice(1, 0, 1), z})),
      OP(in(real({3, 2, 3})), torch::einsum("iji->j", {x})),
      OP(matrices, torch::_weight_norm(x, x.norm(2, at::IntArrayRef{0, 2}, true), -2)),
      OP(matrices, torch::_weight_norm(x, z[0], -1)),
      OP(one, torch::gelu(x)),
      OP(one, torch::gelu(x, "tanh")),
      OP(three, x.lerp(y, z)),
      OP(three, x.lerp(y, 1)),
      OP(three, x.addcmul(y, z, 2)),
      OP(three, x.addcdiv(y, z, 2)),
      OP(three, x.add(y, 3)),
      OP(three, torch::polar(x, y.clamp(-9, 9)))};
}

Cases signal_cases() {
  const Inputs image = in(real({2, 2, 3, 8})), signal = in(real({2, 40})),
               square = in(real({2, 3, 3}), real({2, 3, 2}));
  const Inputs sampled = in(real({2, 2, 4, 5}), ids(300, {2, 3, 4, 2}));
  static constexpr std::array kLarger{1.25, 1.25}, kSmaller{0.8, 0.45};
  return {
      OP(image, torch::upsample_bilinear2d(x, {}, false, kLarger)),
      OP(image, torch::upsample_bilinear2d(x, {}, true, kLarger)),
      OP(image, torch::upsample_bilinear2d(x, {1, 5}, false)),
      OP(image, torch::upsample_bilinear2d(x, {1, 15}, true)),
      OP(image, torch::upsample_bicubic2d(x, {}, false, kSmaller)),
      OP(image, torch::upsample_bicubic2d(x, {}, false, kLarger)),
      OP(image, torch::upsample_bicubic2d(x, {3, 13}, false)),
      OP(image, torch::upsample_linear1d(x[0], {}, false, at::ArrayRef{0.3})),
      OP(image,
         torch::upsample_trilinear3d(x.unsqueeze(0), {}, false, at::ArrayRef{1.3, 2.0, 0.7})),
      OP(image, torch::_upsample_bilinear2d_aa(x, {}, false, kSmaller)),
      OP(image, torch::_upsample_bilinear2d_aa(x, {5, 3}, true)),
      OP(image, torch::_upsample_bicubic2d_aa(x, {}, false, kLarger)),
      OP(image, torch::_upsample_bicubic2d_aa(x, {2, 3}, false)),
      OP(sampled, torch::grid_sampler(x, (y / 97.0 - 1.5).type_as(x), 0, 0, false)),
      OP(sampled, torch::grid_sampler(x, (y / 97.0 - 1.5).type_as(x), 1, 1, true)),
      OP(sampled, torch::grid_sampler(x, (y / 97.0 - 1.5).type_as(x), 0, 2, true)),
      OP(sampled, torch::grid_sampler(x, (y / 97.0 - 1.5).type_as(x), 2, 0, false)),
      OP(sampled, torch::grid_sampler(x, (y / 97.0 - 1.5).type_as(x), 2, 1, false)),
      OP(sampled, torch::grid_sampler(x, (y / 97.0 - 1.5).type_as(x), 2, 2, false)),
      OP(in(real({1, 2, 3, 4, 5}), ids(300, {1, 2, 3, 4, 3})),
         torch::grid_sampler_3d(x, (y / 97.0 - 1.5).type_as(x), 0, 0, false)),
      OP(in(real({2, 2, 3})), torch::affine_grid_generator(x, {x.size(0), 1, 1, 4}, false)),
      OP(image, torch::avg_pool2d(torch::constant_pad_nd(x, {1, 1, 1, 1}), 3, 1, 1, false, false)),
      OP(image, torch::avg_pool2d(x, 3, 2, 1, true, false)),
      OP(image, torch::col2im(x.flatten(1, 2), {3, 4}, {2, 3}, 1, {1, 0}, 1)),
      OP(in(image[0], real({4, 1, 2, 3})),
         torch::_convolution(x, y, {}, {1, 2}, {1, 0}, {2, 1}, false, {0, 0}, 2, false, false, true,
                             true)),
      OP(in(image[0], real({2, 3, 2, 3})),
         torch::conv_transpose2d(x, y, {}, {2, 1}, 1, {1, 1}, 1, {1, 2})),
      OP(signal, torch::fft::rfft(x)),
      OP(signal, torch::fft::rfft(x, 7, -1, "ortho")),
      OP(signal, torch::fft::irfft(x, 9)),
      OP(signal, torch::fft::fft(x, {}, 0)),
      OP(signal, torch::fft::ifft(x)),
      OP(image, torch::fft::rfft2(x)),
      OP(image, torch::fft::irfft2(x)),
      OP(image, torch::fft::fftn(x, {}, Dims{1, -1})),
      OP(in(real({48000})), torch::fft::rfft(x)),
      OP(in(real({2, 2049})), torch::fft::irfft(x)),
      OP(signal, torch::stft(x, 8, 3, 6, torch::hann_window(6, torch::real(x).options()), true,
                             "reflect", true, {}, true)),
      OP(signal,
         torch::stft(x[0], 9, {}, {}, x.new_ones({9}).abs(), false, "reflect", false, false, true)),
      OP(in(real({2, 5, 6})),
         torch::istft(x, 8, 2, 8, torch::hann_window(8, torch::real(x).options()), true, false, {},
                      9)),
      OP(square, x.inverse()),
      OP(square, x.det()),
      OP(square, x.slogdet()),
      OP(square, x.logdet()),
      OP(square, torch::linalg_solve(x, y)),
      OP(square, torch::linalg_solve(x, y[0].t()[0]))};
}

std::vector<RuleCase> collect() {
  std::vector<RuleCase> all;
  add_elementwise(all);
  for (const Cases& cases : {moving_cases(), indexing_cases(), ordering_cases()})
    add(all, Kind::kPicks, cases);
  const Inputs one = in(real({2, 3, 4, 5}));
  add(all, Kind::kPicksAmongEquals,
      {OP(one, x.topk(2, -1)), OP(one, x.topk(3, -2, false)), OP(one, x.kthvalue(2, -1)),
       OP(one, x.median(-1)), OP(one, x.nanmedian(-2, true))});
  for (const Cases& cases : {summing_cases(), signal_cases(), module_cases(), functional_cases()})
    add(all, Kind::kSums, cases);
  return all;
}

}  // namespace

std::shared_ptr<Subject> RuleCase::subject() const {
  torch::manual_seed(1);
  auto made = std::make_shared<Subject>();
  made->call = call;
  if (make != nullptr) made->layer = made->register_module("layer", make());
  // Fresh statistics and scales are zeros and ones, which would hide a mistake.
  for (const Tensors& tensors : {made->parameters(), made->buffers()}) {
    for (const Tensor& tensor : tensors) {
      if (tensor.is_floating_point()) tensor.detach().add_(torch::rand_like(tensor) / 4);
    }
  }
  made->eval();
  return made;
}

bool RuleCase::cancels() const {
  static const std::regex names(
      "gelu|GELU|silu|SiLU|Tanhshrink|sinc|logit|fft|stft|bicubic|grid_sampl|layer_norm|LayerNorm|"
      "LogSoftmax|"
      "LSTM|GRU");
  return std::regex_search(name, names);
}

bool RuleCase::spreads() const {
  static const std::regex names("fft|stft|grid_sampl|scaled_dot_product");
  return std::regex_search(name, names);
}

Tensors RuleCase::draw() const {
  torch::manual_seed(2);
  Tensors drawn;
  for (const Input& input : inputs) drawn.push_back(input());
  return drawn;
}

const std::vector<RuleCase>& all() {
  static const std::vector<RuleCase> cases = collect();
  return cases;
}

}  // namespace rule_cases
