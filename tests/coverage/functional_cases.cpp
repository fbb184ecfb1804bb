#include "coverage/cases.h"

namespace coverage {
namespace {

constexpr int64_t kEach = at::Reduction::None;

F::InterpolateFuncOptions resizing() {
  return F::InterpolateFuncOptions().size(std::vector<int64_t>{4, 5});
}

}  // namespace

// A module's forward is a call of its functional, so these are the rest, and other options.
std::vector<Case> functional_cases() {
  const Inputs line = in(real({2, 4, 8})), image = in(real({2, 4, 6, 8}));
  const Inputs images(2, unit({2, 4, 6, 8}));
  const Inputs affine = in(real({2, 4, 6, 8}), real({4}), unit({4}));
  const Inputs heads = in(image[0], image[0], image[0], mask({6, 6}));
  return {
      OP(in(real({2, 4, 6, 8}), real({3, 4, 2, 2}), real({3})),
         F::conv2d(x, y, F::Conv2dFuncOptions().bias(z).stride(2))),
      OP(in(real({2, 4, 6, 8}), real({3, 4, 2, 2}), real({3})),
         F::conv2d(x, y, F::Conv2dFuncOptions().padding(torch::kValid))),
      OP(in(real({2, 4, 8}), real({3, 4, 2})), F::conv1d(x, y)),
      OP(in(real({2, 4, 8}), real({3, 4, 2})), F::conv_transpose1d(x, y.transpose(0, 1))),
      OP(in(real({2, 4, 4, 5, 6}), real({4, 4, 2, 2, 2})), F::conv3d(x, y)),
      OP(in(real({2, 4, 4, 5, 6}), real({4, 4, 2, 2, 2})), F::conv_transpose3d(x, y)),
      OP(affine, torch::native_batch_norm(x, y, z, {}, {}, true, 0.1, 1e-5)),
      OP(affine, torch::native_batch_norm(x.to(torch::kBFloat16), y, z, y.detach(), z.detach(),
                                          false, 0.1, 1e-5)),
      OP(affine, torch::native_layer_norm(x.movedim(1, -1), {4}, y, z, 1e-5)),
      OP(affine, torch::native_layer_norm(x.movedim(1, -1).to(torch::kBFloat16), {4}, y, z, 1e-5)),
      OP(affine, torch::native_group_norm(x, y, z, 2, 4, 48, 2, 1e-5)),
      OP(affine, torch::rms_norm(x.movedim(1, -1), {4}, y)),
      OP(affine, F::instance_norm(x, F::InstanceNormFuncOptions().weight(y).bias(z))),
      OP(in(real({3, 8}), unit({3, 1})), torch::_weight_norm(x, y, 0)),
      OP(image, F::normalize(x)),
      OP(image, torch::_upsample_nearest_exact2d(x, {4, 5})),
      OP(image, F::gumbel_softmax(x)),
      OP(image, F::gumbel_softmax(x, F::GumbelSoftmaxFuncOptions().hard(true))),
      OP(image, torch::hardswish(x)),
      OP(image, torch::hardsigmoid(x)),
      OP(image, torch::native_dropout(x, 0.3, true)),
      OP(image, F::dropout(x)),
      OP(image, F::rrelu(x, F::RReLUFuncOptions().training(true))),
      OP(image, torch::channel_shuffle(x, 2)),

      OP(line, F::max_pool1d_with_indices(x, F::MaxPool1dFuncOptions(2))),
      OP(line, F::adaptive_max_pool1d_with_indices(x, F::AdaptiveMaxPool1dFuncOptions(3))),
      OP(line, F::pad(x, F::PadFuncOptions({1, 2}).mode(torch::kCircular))),
      OP(image, F::max_pool2d_with_indices(x, F::MaxPool2dFuncOptions(2))),
      OP(image, F::adaptive_max_pool2d_with_indices(x, F::AdaptiveMaxPool2dFuncOptions(3))),
      OP(image, F::pad(x, F::PadFuncOptions({1, 2, 1, 0}).mode(torch::kCircular))),
      OP(image, F::interpolate(x, resizing().mode(torch::kArea))),
      OP(image, F::interpolate(x, resizing().mode(torch::kNearest))),
      OP(image,
         F::interpolate(x, resizing().mode(torch::kBilinear).align_corners(false).antialias(true))),
      OP(image,
         F::interpolate(x, resizing().mode(torch::kBicubic).align_corners(false).antialias(true))),
      OP(in(real({2, 4, 4, 5, 6})), F::max_pool3d_with_indices(x, F::MaxPool3dFuncOptions(2))),
      OP(in(real({2, 4, 4, 5, 6})), F::max_pool3d_with_indices(x[0], F::MaxPool3dFuncOptions(2))),
      OP(in(real({2, 4, 4, 5, 6})),
         F::adaptive_max_pool3d_with_indices(x, F::AdaptiveMaxPool3dFuncOptions(2))),
      OP(in(real({2, 4, 6, 8}), real({2, 2, 3})),
         F::grid_sample(x, F::affine_grid(y, {2, 4, 3, 5}),
                        F::GridSampleFuncOptions().align_corners(false))),
      OP(in(real({2, 4, 4, 5, 6}), real({2, 3, 4})),
         F::grid_sample(x, F::affine_grid(y, {2, 4, 2, 3, 5}),
                        F::GridSampleFuncOptions().align_corners(true))),

      OP(heads, torch::scaled_dot_product_attention(x, y, z)),
      OP(heads, torch::scaled_dot_product_attention(x, y, z, {}, 0, true)),
      OP(heads, torch::scaled_dot_product_attention(x, y, z, {}, 0.3, true)),
      OP(heads, torch::scaled_dot_product_attention(x, y, z, w)),
      OP(heads, torch::scaled_dot_product_attention(x.transpose(1, 2), y.transpose(1, 2),
                                                    z.transpose(1, 2))),
      OP(heads, torch::scaled_dot_product_attention(x, y.narrow(1, 0, 2), z.narrow(1, 0, 2), {}, 0,
                                                    true, {}, true)),
      OP(heads, torch::scaled_dot_product_attention(x[0], y[0], z[0], w, 0.3)),
      OP(heads, torch::_scaled_dot_product_flash_attention_for_cpu(x.contiguous(), y.contiguous(),
                                                                   z.contiguous())),
      OP(in(ids(5, {2})), F::one_hot(x, 5)),
      OP(in(real({9, 4}), ids(9, {5}), longs({0, 2})), torch::embedding_bag(x, y, z)),
      OP(in(real({9, 4}), ids(9, {5}), longs({0, 2})),
         torch::embedding_bag(x, y.to(torch::kInt), z.to(torch::kInt), false, 2)),
      OP(in(real({3, 8}), real({30, 8})), F::pdist(x)),
      OP(in(real({3, 8}), real({30, 8})), torch::cdist(x, x, 1)),
      OP(in(real({3, 8}), real({30, 8})), torch::cdist(x, y)),

      OP(images, torch::l1_loss(x, y, kEach)),
      OP(images, torch::mse_loss(x, y, kEach)),
      OP(images, torch::smooth_l1_loss(x, y, kEach)),
      OP(images, torch::huber_loss(x, y, kEach)),
      OP(images, torch::soft_margin_loss(x, y.detach(), kEach)),
      OP(images, torch::kl_div(x, y, kEach)),
      OP(images, torch::binary_cross_entropy(x, y, {}, kEach)),
      OP(images, torch::binary_cross_entropy_with_logits(x, y, y.detach(), y.detach(), kEach)),
      OP(images, torch::poisson_nll_loss(x, y, true, true, 1e-8, kEach)),
      OP(images, torch::cross_entropy_loss(x, y, {}, kEach, -100, 0.1)),
      OP(in(real({2, 4, 6, 8}), ids(4, {2, 6, 8}), unit({4})), F::nll_loss(x, y)),
      OP(in(real({2, 4, 6, 8}), ids(4, {2, 6, 8}), unit({4})), F::cross_entropy(x, y)),
      OP(in(real({2, 4, 6, 8}), ids(4, {2, 6, 8}), unit({4})),
         torch::cross_entropy_loss(x, y, z.detach(), kEach, 1, 0.1)),
      OP(in(real({2, 4, 6, 8}), ids(4, {2, 6, 8}), unit({4})),
         F::cross_entropy(x.flatten(2), y.flatten(1))),
      OP(in(real({3, 8}), ids(8, {3, 8})),
         torch::multi_margin_loss(x, y.select(1, 0), 2, 1, {}, kEach)),
      OP(in(real({3, 8}), ids(8, {3, 8})),
         torch::multi_margin_loss(x[0], y[0][0], 1, 1, {}, kEach)),
      OP(in(real({3, 8}), ids(8, {3, 8})), torch::multilabel_margin_loss(x, y, kEach)),
      OP(in(real({3, 8}), ids(8, {3, 8})), torch::multilabel_margin_loss(x[0], y[0], kEach)),
      OP(in(real({6, 2, 4}), longs({1, 2, 3, 1, 2}), longs({6, 5}), longs({3, 2})),
         torch::ctc_loss(x, y, z, w)),
      OP(in(real({6, 2, 4}), longs({1, 2, 3, 1, 2}), longs({6, 5}), longs({3, 2})),
         torch::ctc_loss(x, y, at::IntArrayRef{6, 5}, at::IntArrayRef{3, 2})),
  };
}

}  // namespace coverage
