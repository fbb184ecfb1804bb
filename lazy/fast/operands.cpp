#include "blockgraph/lazy/fast/operands.h"

#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>

#include "blockgraph/lazy/kernels/tasks.h"
#include "blockgraph/lazy/tensor/dispatch_keys.h"

namespace blockgraph::detail {

bool is_plain_float(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kOrdinary({c10::DispatchKey::CPU, c10::DispatchKey::AutogradCPU,
                                           c10::DispatchKey::ADInplaceOrView,
                                           c10::DispatchKey::AutocastCPU, kUpperKey});
  return tensor.defined() && kOrdinary.isSupersetOf(tensor.key_set()) &&
         tensor.scalar_type() == at::kFloat && tensor.numel() > 0;
}

std::optional<kernels::Operand> broadcast(at::IntArrayRef own, at::IntArrayRef sizes) {
  if (!at::is_expandable_to(own, sizes)) return std::nullopt;
  // Neighbouring dimensions are merged if both are broadcast or neither is. The innermost is first.
  c10::SmallVector<kernels::Operand::Axis, 6> axes;
  int64_t stride = 1;
  for (size_t back = 1; back <= sizes.size(); ++back) {
    const int64_t size = sizes[sizes.size() - back];
    if (size == 1) continue;
    const bool repeats = back > own.size() || own[own.size() - back] == 1;
    if (axes.empty() || (axes.back().stride == 0) != repeats)
      axes.push_back({1, repeats ? 0 : stride});
    axes.back().size *= size;
    if (!repeats) stride *= size;
  }
  if (axes.empty()) return kernels::Operand();
  if (axes.size() > 1 && axes.back().stride == 0) axes.pop_back();
  kernels::Operand operand{.run = axes[0].size, .repeats = axes[0].stride == 0};
  if (axes.size() > 1 + operand.axes.size()) return std::nullopt;
  std::copy(axes.begin() + 1, axes.end(), operand.axes.begin());
  return operand;
}

kernels::Matrices matrices_of(const float* data, at::IntArrayRef sizes, at::IntArrayRef strides) {
  kernels::Matrices matrices{data};
  for (size_t back = 1; back <= sizes.size(); ++back) {
    const bool is_broadcast = back > 2 && sizes[sizes.size() - back] == 1;
    matrices.strides[4 - back] = is_broadcast ? 0 : strides[sizes.size() - back];
  }
  return matrices;
}

std::optional<kernels::Windows> windows_of(at::IntArrayRef sizes,
                                           c10::function_ref<kernels::Slide(size_t)> slide) {
  // The kernels count the elements of some padded rows in 32 bits.
  constexpr int64_t kMost = int64_t{1} << 24;
  std::array<kernels::Slide, 3> slides;
  for (size_t dim = 0; dim + 2 < sizes.size(); ++dim) {
    kernels::Slide& own = slides.at(sizes.size() - 3 - dim) = slide(dim);
    own.input = sizes[dim + 2];
    if (std::min({own.input, own.kernel, own.stride, own.padding + 1, own.dilation}) < 1 ||
        std::max({own.input, own.kernel, own.stride, own.padding, own.dilation}) > kMost ||
        own.input + 2 * own.padding <= own.dilation * (own.kernel - 1))
      return std::nullopt;
  }
  const kernels::Windows windows{sizes[0], sizes[1], slides[0], slides[1], slides[2]};
  // The padded rows under one window must not be much larger than a plane.
  const int64_t rows = slides[1].dilation * (slides[1].kernel - 1) + 1;
  const int64_t room = std::max(kMost / 64, 4 * windows.input_plane());
  const bool fits = slides[0].kernel * slides[1].kernel < kMost / 256 &&
                    rows <= room / (slides[0].input + 2 * slides[0].padding);
  return fits ? std::optional(windows) : std::nullopt;
}

at::DimVector sizes_after(const kernels::Windows& windows, int64_t channels, int64_t dims) {
  at::DimVector sizes{windows.batch, channels, windows.deep.output(), windows.down.output(),
                      windows.across.output()};
  sizes.erase(sizes.begin() + 2, sizes.end() - dims);
  return sizes;
}

bool has_tuned_blas() { return at::hasMKL() && kernels::is_intel(); }

bool is_for_blas(int64_t rows, int64_t depth, int64_t columns) {
  constexpr int64_t kLarge = 800;
  return 3 * rows >= 2 * kLarge && std::min(depth, columns) >= kLarge && has_tuned_blas();
}

}  // namespace blockgraph::detail
