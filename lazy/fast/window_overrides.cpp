#include "blockgraph/lazy/fast/overrides.h"

namespace blockgraph::detail {
namespace {

/// Returns the item for one of `dims` dimensions from a list that has one for each, or one for all.
/// For any other list it returns -1.
int64_t item_for(at::IntArrayRef list, size_t dim, size_t dims) {
  return list.size() == 1 || list.size() == dims ? list[dim % list.size()] : -1;
}

bool has_channels_first(const at::Tensor& tensor) {
  return is_plain_float(tensor) && tensor.suggest_memory_format() == at::MemoryFormat::Contiguous;
}

/// A convolution or a transposed one. It lies between a fine side, over which its windows slide,
/// and a coarse side with an element for each window.
struct Convolution {
  static std::optional<Convolution> of(const at::Tensor& x, const at::Tensor& weight,
                                       std::array<c10::SymIntArrayRef, 4> lists, bool is_transposed,
                                       int64_t groups) {
    if (!has_channels_first(x) || !has_channels_first(weight) || x.dim() < 3 || x.dim() > 5 ||
        weight.dim() != x.dim() || groups < 1 || weight.size(0) % groups != 0 ||
        x.size(1) != (is_transposed ? weight.size(0) : groups * weight.size(1)))
      return {};
    const size_t dims = x.dim() - 2;
    const auto item = [&](size_t list, size_t dim) {
      return item_for(C10_AS_INTARRAYREF_SLOW(lists.at(list)), dim, dims);
    };
    const auto slide_of = [&](size_t dim) {
      return kernels::Slide{.kernel = weight.sizes()[dim + 2],
                            .stride = item(0, dim),
                            .padding = item(1, dim),
                            .dilation = item(2, dim)};
    };
    at::DimVector fine(x.sizes());
    fine[1] = groups * weight.size(1);
    for (size_t dim = 0; is_transposed && dim < dims; ++dim) {
      const kernels::Slide slide = slide_of(dim);
      if (item(3, dim) < 0 || item(3, dim) >= slide.stride) return {};
      fine[dim + 2] = (fine[dim + 2] - 1) * slide.stride - 2 * slide.padding +
                      slide.dilation * (slide.kernel - 1) + item(3, dim) + 1;
    }
    const std::optional<kernels::Windows> windows = windows_of(fine, slide_of);
    if (!windows) return {};
    Convolution made{*windows, weight.contiguous(), groups, fine,
                     sizes_after(*windows, weight.size(0), x.dim() - 2)};
    return made.is_faster() ? std::optional(std::move(made)) : std::nullopt;
  }

  /// libtorch's kernels have a lane for each channel, and so are ahead where ours would be empty.
  bool is_faster() const {
    constexpr int64_t kMostPhases = 16;
    const bool is_narrow = groups > 1 && weight.size(0) / groups <= 16;
    const int64_t phases = windows.across.stride * windows.down.stride * windows.deep.stride;
    return phases <= kMostPhases && (!is_narrow || windows.output_plane() >= 12 * phases + 4) &&
           (windows.deep.kernel == 1 || windows.across.output() >= 7);
  }

  /// Computes the coarse side from the fine one if it `coarsens`, and otherwise the reverse.
  at::Tensor apply(bool coarsens, const at::Tensor& from, const at::Tensor& bias = {}) const {
    at::Tensor to = empty_floats(coarsens ? coarse : fine);
    const kernels::Step add{kernels::Step::Kind::kAdd,
                            kernels::Operand::per_channel(floats_in(bias), to.size(1),
                                                          to.numel() / to.size(0) / to.size(1))};
    (coarsens ? kernels::convolve : kernels::convolve_transposed)(
        {floats_in(weight), weight.size(0), weight.numel() / weight.size(0)}, windows,
        floats_in(from.contiguous()), {&add, bias.defined() ? 1U : 0U}, room_in(to));
    return to;
  }

  kernels::Windows windows;
  at::Tensor weight;
  int64_t groups;
  at::DimVector fine, coarse;
};

OptionalTensor fast_convolution(const at::Tensor& x, const at::Tensor& weight,
                                const OptionalTensor& given_bias, c10::SymIntArrayRef stride,
                                c10::SymIntArrayRef padding, c10::SymIntArrayRef dilation,
                                bool is_transposed, c10::SymIntArrayRef output_padding,
                                const c10::SymInt& groups) {
  const auto layer = Convolution::of(x, weight, {stride, padding, dilation, output_padding},
                                     is_transposed, groups.expect_int());
  const at::Tensor bias = given_bias.value_or(at::Tensor());
  if (!layer || !is_absent_or(bias, (is_transposed ? layer->fine : layer->coarse)[1])) return {};
  return layer->apply(!is_transposed, x, bias);
}

std::optional<ThreeTensors> fast_convolution_gradient(
    const at::Tensor& given, const at::Tensor& x, const at::Tensor& weight,
    at::OptionalSymIntArrayRef /*bias_sizes*/, c10::SymIntArrayRef stride,
    c10::SymIntArrayRef padding, c10::SymIntArrayRef dilation, bool is_transposed,
    c10::SymIntArrayRef output_padding, const c10::SymInt& groups, std::array<bool, 3> wanted) {
  const auto layer = Convolution::of(x, weight, {stride, padding, dilation, output_padding},
                                     is_transposed, groups.expect_int());
  if (!layer || !is_plain_float(given) ||
      given.sizes() != at::IntArrayRef(is_transposed ? layer->fine : layer->coarse))
    return {};
  const at::Tensor dy = given.contiguous();
  ThreeTensors gradients;
  auto& [dx, dweight, dbias] = gradients;
  if (wanted[1]) {
    const at::Tensor input = x.contiguous();
    dweight = empty_floats(weight.sizes());
    kernels::filter_gradient(layer->windows, weight.size(0), layer->groups,
                             floats_in(is_transposed ? dy : input),
                             floats_in(is_transposed ? input : dy), room_in(dweight));
  }
  if (wanted[2]) dbias = dy.flatten(2).sum(at::IntArrayRef{0, 2});
  if (wanted[0]) dx = layer->apply(is_transposed, dy);
  return gradients;
}

std::optional<TwoTensors> fast_max_pool(const at::Tensor& given, at::IntArrayRef kernel,
                                        at::IntArrayRef stride, at::IntArrayRef padding,
                                        at::IntArrayRef dilation, bool ceil_mode) {
  constexpr int64_t kMostTaps = 256;
  if (given.dim() != 4 || !given.is_contiguous() || ceil_mode) return {};
  const at::Tensor x = widened(given);
  if (!has_channels_first(x)) return {};
  const auto windows = windows_of(x.sizes(), [&](size_t dim) {
    kernels::Slide slide{.kernel = item_for(kernel, dim, 2),
                         .stride = item_for(stride.empty() ? kernel : stride, dim, 2),
                         .padding = item_for(padding, dim, 2),
                         .dilation = item_for(dilation, dim, 2)};
    if (slide.padding > slide.kernel / 2) slide.padding = -1;
    return slide;
  });
  if (!windows || windows->across.output() < 4 || windows->taps() > kMostTaps ||
      windows->input_plane() > std::numeric_limits<int32_t>::max() / 8)
    return {};
  const at::Tensor y = empty_floats(sizes_after(*windows, windows->channels, 2));
  const at::Tensor positions(at::detail::empty_cpu(y.sizes(), at::kLong));
  if (!kernels::pool_with_positions(*windows, floats_in(x), room_in(y),
                                    positions.mutable_data_ptr<int64_t>()))
    return {};
  return {{y.to(given.scalar_type()), positions}};
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, BackendSelect, library) {
  override_kernel<at::_ops::convolution, fast_convolution>(library);
  override_kernel<at::_ops::convolution_backward, fast_convolution_gradient>(library);
  override_kernel<at::_ops::max_pool2d_with_indices, fast_max_pool>(library);
}

}  // namespace blockgraph::detail
