#pragma once

#include "blockgraph/lazy/onnx/rules.h"

// What the rules for convolutions, pooling and resizing share.
namespace blockgraph::detail::lowering {

/// The first argument as [batch, channels, spatial axes...], which is all that ONNX takes.
struct Images {
  /// The number of spatial axes is the digit in the op's name, or else that of the weight.
  explicit Images(Call& c) : x(c.self()), results(c.result_sizes()) {
    const size_t digit = c.name().find_first_of("123");
    axes = digit != std::string::npos ? c.name()[digit] - '0' : c.tensor("weight").rank() - 2;
    if (x.rank() <= axes) throw Unsupported("has no rule for an input without channels");
    has_batch = x.rank() == axes + 2;
    results.erase(results.begin(), results.end() - axes);
    if (has_batch) return;
    x.sizes.insert(x.sizes.begin(), 1);
    x = {unsqueeze(x, {0}), x.sizes};
  }

  const Formula& side(int64_t axis) const { return x.size(axis + 2); }
  Sizes sides() const { return x.sizes_between(2, x.rank()); }
  Term finish(const Term& result) const { return has_batch ? result : squeeze(result, {0}); }

  Operand x;
  /// The spatial sizes of the result.
  Sizes results;
  int64_t axes;
  bool has_batch;
};

/// Returns an argument with a number for each spatial axis. One number stands for all.
inline Axes per_axis(Call& c, std::string_view name, int64_t axes, const Axes& usual) {
  const Axes given = c.integers(name);
  const Axes& numbers = given.empty() ? usual : given;
  return numbers.size() == 1 ? Axes(axes, numbers[0]) : numbers;
}

inline Axes twice(const Axes& numbers) {
  Axes both = numbers;
  both.insert(both.end(), numbers.begin(), numbers.end());
  return both;
}

/// Pads the spatial axes of a batch of images.
inline Term pad_images(const Term& x, const Sizes& before, const Sizes& after, double value) {
  Sizes pads{0, 0};
  pads.insert(pads.end(), before.begin(), before.end());
  pads.insert(pads.end(), {0, 0});
  pads.insert(pads.end(), after.begin(), after.end());
  if (std::ranges::count(pads, Formula(0)) == std::ssize(pads)) return x;
  return op("Pad", {x, pads, value});
}

}  // namespace blockgraph::detail::lowering
