// Chooses the method for a convolution.

HWY_BEFORE_NAMESPACE();
namespace blockgraph::detail::kernels::HWY_NAMESPACE {

inline void run_convolve(const Matrix& weights, const Windows& windows, const float* x, Steps steps,
                         float* y) {
  const auto& [batch, channels, across, down, deep] = windows;
  if (weights.columns == channels * windows.input_plane() && windows.output_plane() == 1 &&
      windows.taps() == windows.input_plane() &&
      across.padding + down.padding + deep.padding == 0 &&
      across.dilation * down.dilation * deep.dilation == 1)
    return run_linear(weights, x, batch, steps, y);
  if (weights.columns == windows.taps() && channels > 1 && deep.input == 1 && deep.is_point())
    return convolve_planes(weights, windows, x, steps, y);
  if (suits_winograd(weights, windows) && Winograd(weights, windows, steps).run(x, y)) return;
  // Windows of one element see a plane as one long row.
  const bool points = windows.is_pointwise();
  convolve_patches(weights, points ? Windows{batch, channels, {windows.input_plane()}} : windows, x,
                   steps, y);
}

}  // namespace blockgraph::detail::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
