#include "blockgraph/lazy/draw/activations/tiles.h"

#include <ATen/ATen.h>
#include <ATen/ceil_div.h>

#include <algorithm>
#include <cmath>

#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

/// No eye tells more steps apart, and fewer make a smaller file.
constexpr uint8_t kTopLevel = 63;
constexpr uint8_t kInfinityLevel = 64;
constexpr uint8_t kNanLevel = 65;

constexpr int64_t kTileGap = 2;
constexpr int64_t kStripHeight = 16;
constexpr int64_t kLargestCell = 24;
constexpr int64_t kLargestZoomedTile = 128;
/// Averaging leaves at least this many cells along a side.
constexpr int64_t kFewestCells = 14;

/// As [samples, tiles, rows, columns]. A vector is one tile of one row.
at::Tensor as_tiles(const at::Tensor& batch) {
  std::vector<int64_t> sizes(batch.sizes().begin() + 1, batch.sizes().end());
  while (!sizes.empty() && sizes.back() == 1) sizes.pop_back();
  const auto take = [&] {
    const int64_t size = sizes.empty() ? 1 : sizes.back();
    if (!sizes.empty()) sizes.pop_back();
    return size;
  };
  const int64_t columns = take();
  const int64_t rows = take();
  return batch.reshape({batch.size(0), -1, rows, columns});
}

std::string count_faults(const at::Tensor& sample) {
  std::vector<std::string> parts;
  if (const auto count = sample.isnan().sum().item<int64_t>())
    parts.push_back(with_commas(count) + " NaN");
  if (const auto count = sample.isinf().sum().item<int64_t>())
    parts.push_back(with_commas(count) + " infinite");
  return fmt::to_string(fmt::join(parts, ", "));
}

std::string bound_text(double value) {
  const bool whole =
      std::abs(value) < 1e6 && (value == std::round(value) || std::abs(value) >= 100);
  return whole ? fmt::format("{:.0f}", value + 0.0) : fmt::format("{:.3g}", value);
}

}  // namespace

Rgb shade(Shading shading, double share) {
  const auto mix = [](Rgb a, Rgb b, double t) {
    for (size_t i = 0; i < a.size(); ++i) a[i] = std::lround(std::lerp(a[i], b[i], t));
    return a;
  };
  if (shading != Shading::kVariance) return mix({0, 0, 0}, {255, 255, 255}, share);
  // Ever darker, so that it reads without the hue.
  constexpr Rgb kRed{0xE0, 0x3C, 0x28};
  return share < 0.6 ? mix({0xFD, 0xF0, 0xEA}, kRed, share / 0.6)
                     : mix(kRed, {0x67, 0x00, 0x0D}, (share - 0.6) / 0.4);
}

int64_t Tiles::Layout::height() const {
  return at::ceil_div(tiles, across) * pieces * (rows * cell_height + kTileGap);
}

// Tries ever smaller sizes: cells of several pixels, then of one, then averages of several values.
Tiles::Layout Tiles::fit(int64_t tiles, int64_t rows, int64_t columns, Room room) {
  const auto sized = [&](int64_t zoom, int64_t shrink) {
    const auto cells = [&](int64_t size) {
      return at::ceil_div(size, std::clamp<int64_t>(size / kFewestCells, 1, shrink));
    };
    Layout layout{cells(rows), cells(columns), zoom, rows == 1 ? kStripHeight : zoom, tiles};
    layout.across =
        std::max<int64_t>(1, (room.width + kTileGap) / (layout.columns * zoom + kTileGap));
    layout.pieces = at::ceil_div(layout.columns * zoom, room.width);
    // A lone flat matrix, such as a few tokens by their features, gets rows that one can tell
    // apart.
    if (tiles == 1 && columns >= 8 * rows) {
      const int64_t spare = (room.height / layout.pieces - kTileGap) / layout.rows;
      layout.cell_height = std::max(layout.cell_height, std::min<int64_t>(spare, 4));
    }
    // A tall one, such as many tokens by a few features, is widened into the room beside it.
    if (rows >= 3 * columns && tiles <= layout.across) {
      const int64_t spare =
          std::min((room.width + kTileGap) / tiles - kTileGap, layout.rows * layout.cell_height);
      layout.columns = std::clamp(spare, layout.columns, columns);
      layout.cell_width = std::clamp(spare / layout.columns, zoom, kLargestCell);
    }
    return layout;
  };
  for (int64_t zoom = kLargestCell; zoom > 1; --zoom) {
    const Layout layout = sized(zoom, 1);
    if (layout.pieces == 1 && layout.height() <= room.height && rows * zoom <= kLargestZoomedTile)
      return layout;
  }
  for (int64_t shrink = 1;; shrink += 1 + shrink / 8) {
    Layout layout = sized(1, shrink);
    if (layout.height() <= room.height) return layout;
    if (shrink < std::max(rows, columns) / kFewestCells) continue;
    const int64_t lines = 4 * room.height / (layout.rows * layout.cell_height + kTileGap);
    layout.tiles = std::min(tiles, lines * layout.across);
    return layout;
  }
}

std::pair<double, double> Tiles::choose_scale(const at::Tensor& finite, bool vector) {
  if (finite.numel() == 0) {
    caption_ = "no finite value";
    return {0, 0};
  }
  auto low = finite.min().item<double>();
  auto high = finite.max().item<double>();
  if (low == high) {
    caption_ = "all " + bound_text(low);
    return {low, high};
  }
  caption_ = fmt::format("{} to {}", bound_text(low), bound_text(high));
  const std::pair whole(low, high);
  if (shading_ != Shading::kOwnRange && !vector) {
    const auto mean = finite.mean().item<double>();
    const double reach = 3 * finite.std().item<double>();
    if (std::isfinite(reach) && mean - reach < mean + reach) {
      low = std::max(low, mean - reach);
      high = std::min(high, mean + reach);
    }
  }
  if (shading_ == Shading::kVariance) low = 0;
  if (std::pair(low, high) != whole)
    caption_ += fmt::format(", shaded {} to {}", bound_text(low), bound_text(high));
  return {low, high};
}

Tiles::Tiles(const at::Tensor& batch, int64_t samples, Shading shading, Room room)
    : shading_(shading), room_(room), caption_("empty"), peaks_(samples), faults_(samples) {
  if (batch.numel() == 0) return;
  const at::Tensor all = as_tiles(batch);
  const int64_t channels = all.size(1);
  const bool vector = channels == 1 && all.size(2) == 1;
  const at::Tensor is_finite = all.isfinite();
  const bool sound = is_finite.all().item<bool>();
  const auto [low, high] = choose_scale(sound ? all : all.masked_select(is_finite), vector);

  const bool in_colour =
      shading == Shading::kOwnRange && batch.dim() == 4 && batch.size(1) == 3 && channels == 3;
  layout_ = fit(channels + (in_colour ? 1 : 0), all.size(2), all.size(3), room);
  if (in_colour) caption_ += " · last as RGB";
  if (layout_.rows * layout_.columns < all.size(2) * all.size(3)) {
    caption_ += vector ? fmt::format(" · averaged to {}", layout_.columns)
                       : fmt::format(" · averaged to {}×{}", layout_.rows, layout_.columns);
  }
  if (layout_.tiles < channels)
    caption_ += fmt::format(" · the first {} channels", with_commas(layout_.tiles));

  const at::Tensor shown = all.slice(0, 0, samples).slice(1, 0, layout_.tiles);
  const std::array cells{layout_.rows, layout_.columns};
  // By halves, since the range of finite doubles may itself be infinite.
  const double range = high / 2 - low / 2;
  const at::Tensor shares = range > 0 ? ((shown / 2 - low / 2) / range).clamp_(0, 1).nan_to_num_(0)
                                      : at::full_like(shown, low == 0 ? 0 : 0.5);
  levels_ = at::adaptive_avg_pool2d(shares, cells).mul_(kTopLevel).round_().to(at::kByte);
  if (!sound) {
    // One such value colours its whole cell, so that no averaging hides it.
    const auto anywhere = [&](const at::Tensor& mask) {
      return at::adaptive_avg_pool2d(mask.to(at::kFloat), cells) > 0;
    };
    levels_.masked_fill_(anywhere(shown.isinf()), kInfinityLevel);
    levels_.masked_fill_(anywhere(shown.isnan()), kNanLevel);
  }
  levels_ = levels_.contiguous();

  for (int64_t sample = 0; sample < samples; ++sample) {
    if (!sound) faults_[sample] = count_faults(all[sample]);
    if (vector && faults_[sample].empty() && all[sample].min().less(all[sample].max()).item<bool>())
      peaks_[sample] = fmt::format(" · largest at {}", all[sample].argmax().item<int64_t>());
  }
}

int64_t Tiles::height() const { return layout_.height(); }

std::string Tiles::caption(int64_t sample) const { return caption_ + peaks_[sample]; }

void Tiles::paint(Raster& raster, int64_t x, int64_t y, int64_t sample) const {
  if (!levels_.defined()) return;
  std::array<Rgb, kNanLevel + 1> palette{};
  for (int level = 0; level <= kTopLevel; ++level)
    palette[level] = shade(shading_, static_cast<double>(level) / kTopLevel);
  palette[kInfinityLevel] = kInfinityColour;
  palette[kNanLevel] = kNanColour;

  const auto levels = levels_.accessor<uint8_t, 4>()[sample];
  const auto colour_at = [&](int64_t tile, int64_t row, int64_t column) -> Rgb {
    if (tile < levels.size(0)) return palette[levels[tile][row][column]];
    const std::array rgb{levels[0][row][column], levels[1][row][column], levels[2][row][column]};
    if (const uint8_t top = std::ranges::max(rgb); top > kTopLevel) return palette[top];
    return {palette[rgb[0]][0], palette[rgb[1]][1], palette[rgb[2]][2]};
  };
  const auto& [rows, columns, cell_width, cell_height, tiles, across, pieces] = layout_;
  for (int64_t tile = 0; tile < tiles; ++tile) {
    const int64_t left = x + tile % across * (columns * cell_width + kTileGap);
    for (int64_t piece = 0; piece < pieces; ++piece) {
      const int64_t top =
          y + 1 + (tile / across * pieces + piece) * (rows * cell_height + kTileGap);
      const int64_t first = piece * room_.width;  // Only cells of one pixel wrap.
      const int64_t count = std::min(columns - first, room_.width);
      raster.fill(left - 1, top - 1, count * cell_width + 2, rows * cell_height + 2, kFrameColour);
      for (int64_t row = 0; row < rows; ++row) {
        for (int64_t column = 0; column < count; ++column) {
          raster.fill(left + column * cell_width, top + row * cell_height, cell_width, cell_height,
                      colour_at(tile, row, first + column));
        }
      }
    }
  }
}

}  // namespace blockgraph::detail
