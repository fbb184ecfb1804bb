// Chooses the method for a convolution.

HWY_BEFORE_NAMESPACE();
namespace blockgraph::detail::kernels::HWY_NAMESPACE {

inline void run_convolve(const Matrix& weights, const Windows& windows, const float* x, Steps steps,
                         float* y) {
  const auto& [batch, channels, across, down, deep] = windows;
  // Windows of one element see a plane as one long row.
  Windows flat =
      windows.is_pointwise() ? Windows{batch, channels, {windows.input_plane()}} : windows;
  if (weights.has_words()) {
    const PackedImages words =
        (weights.element == Matrix::Element::kPairs ? pack_images<2> : pack_images<4>)(windows, x);
    flat.channels = weights.columns / windows.taps();
    return convolve_patches(weights, flat, words.data, steps, y, words);
  }
  const auto covers = [](const Slide& slide) {
    return slide.kernel == slide.input && slide.padding == 0 && slide.dilation == 1 &&
           slide.output() == 1;
  };
  if (weights.columns == channels * windows.taps() && covers(across) && covers(down) &&
      covers(deep))
    return run_linear(weights, x, batch, steps, y);
  if (weights.columns == windows.taps() && channels > 1 && deep.input == 1 && deep.is_point())
    return convolve_planes(weights, windows, x, steps, y);
  if (suits_winograd(weights, windows) && Winograd(weights, windows, steps).run(x, y)) return;
  convolve_patches(weights, flat, x, steps, y);
}

}  // namespace blockgraph::detail::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
