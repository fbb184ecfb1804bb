#include "blockgraph/lazy/onnx/einsum.h"

#include <algorithm>

namespace blockgraph::detail::lowering {
namespace {

/// An equation of einsum with a number for each letter. The axes that "..." stands for have
/// negative numbers, counted from the last of them.
struct Equation {
  Equation(std::string text, const std::vector<Operand>& operands) {
    std::erase(text, ' ');
    const size_t arrow = text.find("->");
    int64_t widest = 0;
    std::map<int64_t, int> uses;
    for (size_t start = 0; const Operand& operand : operands) {
      const size_t end = std::min({text.find(',', start), arrow, text.size()});
      const std::string_view labels = std::string_view(text).substr(start, end - start);
      const int64_t hidden = operand.rank() - std::ssize(labels) + std::ranges::count(labels, '.');
      widest = std::max(widest, hidden);
      for (const int64_t label : inputs.emplace_back(numbers(labels, hidden))) ++uses[label];
      start = end + 1;
    }
    if (arrow != std::string::npos) {
      output = numbers(std::string_view(text).substr(arrow + 2), widest);
      return;
    }
    for (const auto& [label, count] : uses) {
      if (label < 0 || count == 1) output.push_back(label);
    }
  }

  static Axes numbers(std::string_view labels, int64_t hidden) {
    Axes all;
    for (const char label : labels) {
      if (label != '.') all.push_back(label);
      for (; label == '.' && hidden > 0; --hidden) all.push_back(-hidden);
    }
    return all;
  }

  std::vector<Axes> inputs;
  Axes output;
};

/// One factor of an einsum, with a label for each of its axes.
struct Factor {
  bool has(int64_t label) const { return std::ranges::count(labels, label) > 0; }
  int64_t axis(int64_t label) const { return std::ranges::find(labels, label) - labels.begin(); }

  /// Returns it with the axes of `order`, which may add some of size 1.
  Operand arranged(const Axes& order) const {
    Axes present;
    Axes added;
    Sizes sizes;
    for (const int64_t label : order) {
      has(label) ? present.push_back(axis(label)) : added.push_back(std::ssize(sizes));
      sizes.push_back(has(label) ? x.size(axis(label)) : 1);
    }
    return {unsqueeze(permute(x, present), added), sizes};
  }

  /// Takes the diagonal of the axes that have one label.
  void merge_repeated() {
    for (int64_t second = std::ssize(labels) - 1; second > 0; --second) {
      const int64_t first = axis(labels[second]);
      if (first == second) continue;
      const Formula size = x.size(first);
      const Term moved = move_axis(x, x.rank(), second, first + 1);
      x.sizes.erase(x.sizes.begin() + second);
      labels.erase(labels.begin() + second);
      Sizes merged = x.sizes;
      merged[first] = size * size;
      x = {gather(reshape(moved, merged), first, arange(*x.builder, size) * (size + 1)), x.sizes};
    }
  }

  void sum_unless(c10::function_ref<bool(int64_t)> is_needed) {
    for (int64_t at = std::ssize(labels) - 1; at >= 0; --at) {
      if (is_needed(labels[at])) continue;
      const Term sum = cast(total_over(x.to(widened(x.dtype)), x.span({at})), x.dtype);
      x.sizes.erase(x.sizes.begin() + at);
      labels.erase(labels.begin() + at);
      x = {sum, x.sizes};
    }
  }

  Operand x;
  Axes labels;
};

/// Returns the size to which two sizes broadcast.
Formula broadcast_size(const Formula& a, const Formula& b) {
  if (a == b || b == 1) return a;
  return a == 1 ? b : max(a, b) * min(min(a, b), 1);
}

/// Multiplies two factors as batches of matrices, and sums over the labels that are not needed
/// later.
Factor contract(const Factor& a, const Factor& b, c10::function_ref<bool(int64_t)> is_needed) {
  Axes batch;
  Axes rows;
  Axes inner;
  Axes columns;
  for (const int64_t label : a.labels)
    (!b.has(label) ? rows : is_needed(label) ? batch : inner).push_back(label);
  std::ranges::copy_if(b.labels, std::back_inserter(columns),
                       [&](int64_t label) { return !a.has(label); });
  const auto sizes_of = [&](const Axes& labels) {
    Sizes sizes;
    for (const int64_t label : labels) {
      sizes.push_back(broadcast_size(a.has(label) ? a.x.size(a.axis(label)) : 1,
                                     b.has(label) ? b.x.size(b.axis(label)) : 1));
    }
    return sizes;
  };
  const auto after_batch = [&](const Axes& first, const Axes& second) {
    Axes labels = batch;
    labels.insert(labels.end(), first.begin(), first.end());
    labels.insert(labels.end(), second.begin(), second.end());
    return labels;
  };
  const auto matrices = [&](const Factor& factor, const Axes& first, const Axes& second) {
    const Operand x = factor.arranged(after_batch(first, second));
    const Sizes whole = sizes_of(after_batch(first, second));
    Sizes sizes = sizes_of(batch);
    sizes.insert(sizes.end(), {product(sizes_of(first)), product(sizes_of(second))});
    return Operand{reshape(x.sizes == whole ? Term(x) : expand(x, whole), sizes), sizes};
  };
  const Axes labels = after_batch(rows, columns);
  const Term result = matrix_product(matrices(a, rows, inner), matrices(b, inner, columns));
  return {{reshape(result, sizes_of(labels)), sizes_of(labels)}, labels};
}

}  // namespace

Term sum_products(const std::string& text, const std::vector<Operand>& operands) {
  const Equation equation(text, operands);
  Factor result;
  for (size_t i = 0; i < operands.size(); ++i) {
    const auto is_needed = [&](int64_t label) {
      const auto has_it = [&](const Axes& labels) { return std::ranges::count(labels, label) > 0; };
      return has_it(equation.output) ||
             std::ranges::any_of(std::span(equation.inputs).subspan(i + 1), has_it);
    };
    Factor factor{operands[i], equation.inputs[i]};
    factor.merge_repeated();
    factor.sum_unless([&](int64_t label) { return is_needed(label) || result.has(label); });
    result = i == 0 ? factor : contract(result, factor, is_needed);
  }
  return result.arranged(equation.output);
}

}  // namespace blockgraph::detail::lowering
