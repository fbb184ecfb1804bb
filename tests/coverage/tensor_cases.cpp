#include "coverage/cases.h"

namespace coverage {
namespace {

/// An empty tensor like `x`, after `fill` has had it.
Tensor into(const Tensor& x, c10::function_ref<void(Tensor&)> fill) {
  Tensor out = torch::empty({0}, x.options());
  fill(out);
  return out;
}

Tensors parts(const Tensor& z) {
  return {torch::real(z), torch::imag(z.conj()), z.abs(),
          z.angle(),      z * z.conj(),          z.conj_physical()};
}

}  // namespace

std::vector<Case> tensor_cases() {
  using torch::indexing::None, torch::indexing::Slice;
  const Inputs one = in(unit({2, 3, 4, 5})), two = in(one[0], unit({3, 1, 5}));
  const Inputs indexed = in(one[0], longs({2, 0}), mask({4, 5}));
  const Inputs matrices = in(real({2, 3, 4}), real({2, 4, 5}), real({5}));
  return {
      OP(one, Tensors{x.abs(), -x, x.exp(), x.expm1(), x.log(), x.log1p(), x.log2(), x.sqrt(),
                      x.rsqrt()}),
      OP(one, Tensors{x.sin(), x.cos(), x.tan(), x.asin(), x.atan(), x.sinh(), x.erf(), x.erfinv(),
                      x.sinc()}),
      OP(one,
         Tensors{x.floor(), x.ceil(), x.round(), x.trunc(), x.frac(), x.sign(), x.reciprocal()}),
      OP(one, Tensors{x.square(), x.pow(3), torch::pow(2, x), x.logit(), x.angle(), x.nan_to_num(),
                      x.deg2rad()}),
      OP(one, Tensors{x.lgamma(), x.digamma(), (x + 1).mvlgamma(2)}),
      OP(one, Tensors{x.isnan(), x.isinf(), x.isfinite(), x.signbit(), x.logical_not()}),
      OP(one, Tensors{x + 1, 1 - x, x * 2, 2 / x, x % 0.3, torch::remainder(2, x), x.fmod(0.3),
                      x.floor_divide(0.3)}),
      OP(one, Tensors{x.clamp(0.2, 0.5), x.clamp_min(0.2), x > 0.5, x == 1}),
      OP(one, x.frexp()),
      OP(one, x.clone().abs_().clamp_(0, 1).logit_(0.1).nan_to_num_().relu_()),
      OP(two,
         Tensors{x + y, x - y, x * y, x / y, x.pow(y), x.atan2(y), x.hypot(y), torch::rsub(x, y)}),
      OP(two, Tensors{x.maximum(y), x.fmin(y), x.remainder(y), x.floor_divide(y), x.div(y, "trunc"),
                      x.xlogy(y)}),
      OP(two, Tensors{x.lerp(y, 0.3), x.addcmul(x, y), x.addcdiv(x, y), x.logaddexp(y),
                      x.copysign(y), x.clamp(y, y * 2)}),
      OP(two,
         Tensors{x < y, x != y, x.isclose(y), x.logical_and(y), x.logical_or(y), x.logical_xor(y)}),
      OP(two, Tensors{y + x, x + y.to(torch::kDouble), x * y.sum().to(torch::kDouble), x.dist(y)}),
      OP(two, Tensors{torch::where(x > y, x, y), torch::where(x > y, x, 0),
                      torch::where(y > 0.5, 1, 0.5)}),
      OP(in(ids(9, {2, 3, 4}), ids(3, {3, 4})), Tensors{x & y, x | 1, x ^ y, ~x, x.__lshift__(y),
                                                        x.__rshift__(1), x.bitwise_left_shift(y)}),
      OP(in(ids(9, {2, 3, 4}), ids(3, {3, 4})),
         Tensors{x / 2, x * 0.5, x.floor_divide(y + 1), x % 2, x.abs(), x.relu(), x.sqrt(),
                 x.logit(), x.angle()}),
      OP(in(ids(9, {2, 3, 4}), ids(3, {3, 4})),
         Tensors{x.sum(), x.prod(), x.cumsum(1), x.max(), y.trace(), (x > 1).sum(1),
                 torch::isin(x, y)}),

      OP(one, Tensors{x.sum(), x.sum({1, 2}, true), x.mean(), x.mean(1), x.prod(), x.prod(1),
                      x.nansum(1), x.nanmean()}),
      OP(one, Tensors{x.max(), x.min(), x.amax(1), x.amin(), x.argmax(), x.argmin(1), x.median(),
                      x.nanmedian()}),
      OP(one, Tensors{x.var(), x.std(), x.var({1, 2}, false, true), x.std(at::IntArrayRef{-1}),
                      x.logsumexp(1)}),
      OP(one, std::tuple(torch::var_mean(x, {1, 2}), torch::std_mean(x), x.aminmax(1))),
      OP(one, std::tuple(x.max(1), x.min(-1, true), x.median(1), x.nanmedian(1, true), x.mode(1),
                         x.kthvalue(2, 1))),
      OP(one, Tensors{x.norm(), x.norm(1, {1}), torch::linalg_vector_norm(x, 2, {1}),
                      x.renorm(2, 0, 1)}),
      OP(one,
         Tensors{(x > 0.5).all(), (x > 0.5).any(1), x.count_nonzero(), x.count_nonzero({1, 2})}),
      OP(one, std::tuple(x.cumsum(1), x.cumprod(1), x.logcumsumexp(1), x.cummax(1), x.cummin(2),
                         x.diff())),
      OP(one, std::tuple(x.sort(1), x.argsort(), x.topk(2, 1), x.msort())),
      OP(one, Tensors{x.softmax(1), x.log_softmax(1, torch::kDouble)}),
      OP(one, x.histc(4)),
      OP(one, Tensors{x.quantile(0.3), x.nanquantile(0.3, 1, true)}),
      OP(in(unit({2, 3, 4})),
         Tensors{torch::bucketize(x.contiguous(), torch::linspace(0, 1, 4)),
                 torch::searchsorted(torch::linspace(0, 1, 4), x.contiguous(), true)}),

      OP(one, Tensors{x.reshape({6, -1}), x.flatten(1), x.unflatten(2, {2, 2}),
                      x.contiguous().view(-1), x.ravel()}),
      OP(one,
         Tensors{x.permute({3, 1, 0, 2}), x.transpose(1, 2), x.mT(), x.movedim(0, 2), x[0][0].t()}),
      OP(one, Tensors{x.unsqueeze(1).expand({-1, 2, -1, -1, -1}), x.narrow(0, 0, 1).squeeze(),
                      x.slice(3, 1, 5, 2)}),
      OP(one, Tensors{x.diagonal(0, 2, 3), x.unfold(3, 2, 2), x.as_strided({2, 2}, {1, 3}, 1),
                      x.detach()}),
      OP(one, std::tuple(x.chunk(2, 1), x.split(2, 3), x.split_with_sizes({1, 2}, 1), x.unbind(1),
                         x.tensor_split(2, 3))),
      OP(one, Tensors{torch::cat({x, x}, 1), torch::cat({x, x.contiguous()}),
                      torch::stack({x, x}, 2), torch::vstack({x, x})}),
      OP(one, Tensors{x.repeat({1, 2, 1, 2}), x.tile({2}), x.repeat_interleave(2, 1),
                      x.repeat_interleave(2)}),
      OP(one, Tensors{x.flip({1, 3}), x.roll(1, 1), x.roll({1, 2}, {2, 3}), x.roll(3),
                      x.rot90(1, {2, 3})}),
      OP(one, Tensors{x.tril(), x.triu(1), x.diag_embed(), x[0][0].diag(), x[0][0][0].diag(),
                      x.narrow_copy(1, 0, 2)}),
      OP(one, Tensors{x.clone(), x.contiguous(), x.contiguous(at::MemoryFormat::ChannelsLast),
                      x.to(torch::kHalf), x.to(torch::kLong), x.type_as(x)}),
      OP(one, Tensors{x.slice_scatter(x.slice(1, 1), 1, 1), x.select_scatter(x[0], 0, 1),
                      x.detach().contiguous().view(torch::kShort)}),
      OP(one,
         std::tuple(torch::meshgrid({x[0][0][0], x[0][1][0]}, "ij"),
                    torch::broadcast_tensors({x, x[0]}), torch::block_diag({x[0][0], x[1][0]}))),

      OP(indexed, Tensors{x.index({Slice(), y}), x.index({Slice(), y, y}),
                          x.index({Slice(), y, Slice(), y}), x.index({"...", None, 1})}),
      OP(indexed, Tensors{x.index_select(1, y), x.take(y), x.gather(3, y.expand({2, 3, 4, 2})),
                          x.take_along_dim(y.view({1, 1, 1, 2}), 3)}),
      OP(indexed, Tensors{x.index_fill(1, y, 2), x.index_add(1, y, x.slice(1, 1)),
                          x.index_copy(1, y, x.slice(1, 1))}),
      OP(indexed,
         Tensors{x.scatter(3, y.expand({2, 3, 4, 2}), x), x.scatter(3, y.expand({2, 3, 4, 2}), 1),
                 x.scatter_add(3, y.expand({2, 3, 4, 2}), x),
                 x.scatter_reduce(3, y.expand({2, 3, 4, 2}), x, "amax")}),
      OP(indexed, x.clone().index_put_({Slice(), y}, 1)),
#if TORCH_VERSION_MINOR < 16  // 2.16 calls is_alias_of here; the next case is the remedy.
      OP(indexed, x.clone().index_put_({Slice(), 0, Slice(1, 3)}, x.sum())),
#endif
      OP(indexed, x.clone()
                      .index_put_({Slice(), 0, Slice(1, 3)}, x.sum().view({1}))
                      .index_put_({0, 1, 2, 3}, x.mean().view({1}))),
      OP(indexed, x.clone().index_put_({x > 0.5}, 0)),
      OP(indexed, Tensors{x.masked_fill(z, 1), x.masked_fill(z, x.sum()), x.masked_scatter(z, x),
                          x.put(y, x.take(y))}),
      OP(indexed, Tensors{x.repeat_interleave(y, 0, 2), torch::nonzero_static(z, 3)}),

      OP(matrices, Tensors{x.matmul(y), x.bmm(y), x[0].mm(y[0]), x.matmul(y[0]), x[0].mv(x[0][0]),
                           x.matmul(x[0][0])}),
      OP(matrices, Tensors{x[0][0].dot(x[0][1]), x[0][0].vdot(x[0][1]), x[0][0].outer(y[0][0]),
                           x.inner(x), x.kron(x)}),
      OP(matrices, Tensors{z.addmm(x[0], y[0]), z.baddbmm(x, y), z.addbmm(x, y),
                           z.addmv(y[0].t(), x[0][0]), z.addr(z, z)}),
      OP(matrices, Tensors{torch::einsum("bij,bjk->bik", {x, y}),
                           torch::tensordot(x, y, {0, 2}, {0, 1}), torch::linalg_cross(x, x, 1)}),
      OP(in(real({4, 4})), Tensors{x.trace(), x.matrix_power(3)}),
      OP(in(real({4, 4})),
         std::tuple(x.inverse(), x.det(), x.slogdet(), torch::linalg_solve(x, x.t()))),
      OP(in(real({4, 4})),
         std::tuple(torch::linalg_svd(x), torch::linalg_qr(x), torch::linalg_eigh(x))),
      OP(in(real({4, 4})), torch::linalg_cholesky(x.mm(x.t()) + torch::eye(4))),

      OP(one, Tensors{torch::zeros_like(x), torch::ones_like(x), torch::full_like(x, 2),
                      x.new_zeros({2}), x.new_full({2}, 1)}),
      OP(one, Tensors{torch::arange(5), torch::arange(0, 1, 0.3, x.options()),
                      torch::linspace(0, 1, 3), torch::logspace(0, 1, 3), torch::eye(3),
                      torch::full({2}, 1.5), torch::hann_window(4)}),
      OP(one, Tensors{torch::tril_indices(3, 4, 1), torch::triu_indices(3, 4, -1),
                      x * torch::tensor({1, 2, 3, 4, 5}), x * torch::scalar_tensor(2)}),
      OP(one, Tensors{torch::rand({3}), torch::randn({3}), torch::randint(5, {3}),
                      torch::randperm(5), torch::rand_like(x), torch::randn_like(x)}),
      OP(one, Tensors{x.bernoulli(), x.flatten(1).multinomial(2), at::normal(x, x),
                      at::normal(x, 2), torch::poisson(x)}),
      OP(one, Tensors{torch::empty_like(x).uniform_(), torch::empty_like(x).exponential_(),
                      torch::empty_like(x).random_(5)}),

      OP(one, into(x, [&](Tensor& out) { torch::add_out(out, x, x); })),
      OP(one, into(x, [&](Tensor& out) { torch::abs_out(out, x); })),
      OP(one, into(x, [&](Tensor& out) { torch::flip_out(out, x.contiguous(), {1}); }).view(-1)),
      OP(one, into(x, [&](Tensor& out) { torch::where_out(out, x > 0.5, x, x[0]); })),
      OP(one, into(x, [&](Tensor& out) { torch::cat_out(out, {x, x}, 1); })),
      OP(one, into(x, [&](Tensor& out) { torch::stack_out(out, {x, x}, 1); })),
      OP(one, into(x, [&](Tensor& out) { torch::matmul_out(out, x, x.mT()); })),
      OP(one, into(x, [&](Tensor& out) { torch::index_select_out(out, x, 1, torch::arange(2)); })),
      OP(one, into(x, [&](Tensor& out) { torch::var_out(out, x, {1, 2}); })),
      OP(one, into(x, [&](Tensor& out) { torch::logsumexp_out(out, x, 1); })),
      OP(one, into(x, [&](Tensor& out) { torch::randn_out(out, {2, 3}); })),
      OP(one, into(x, [&](Tensor& out) { out.resize_({3, 2}).fill_(1); })),
      OP(one, into(x, [&](Tensor& out) { out.resize_as_(x).copy_(x); })),
      OP(one, x.clone().transpose_(0, 1).unsqueeze_(0).squeeze_()),
      OP(one, std::tuple(torch::_foreach_add({x, x[0]}, 1), torch::_foreach_mul({x}, Tensors{x}),
                         torch::_foreach_norm({x, x[0]}))),
      OP(one, into(x, [&](Tensor& out) { torch::_foreach_mul_({out = x.clone()}, 2); })),

      OP(two, torch::view_as_real(torch::view_as_complex(x.narrow(3, 0, 2).contiguous()) *
                                  torch::polar(y, y).select(-1, 0))),
      OP(two, parts(torch::complex(x, y))),
      OP(two, Tensors{torch::fft::fft(x), torch::fft::rfft(x, {}, 1),
                      torch::fft::ifft(torch::complex(x, y), 4, 2)}),
      OP(two, Tensors{torch::fft::fft2(x), torch::fft::irfft2(torch::fft::rfft2(x)),
                      torch::fft::irfftn(torch::fft::rfftn(x)), torch::fft::fftshift(x)}),
      OP(two, torch::stft(x.flatten(1), 8, 4, 8, torch::hann_window(8), false, true, true)),
      OP(two, torch::istft(torch::complex(x, y)[0].mT(), 8, 4, 8, torch::hann_window(8))),
  };
}

}  // namespace coverage
