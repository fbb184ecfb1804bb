// Scaled dot-product attention. The lanes of a vector hold different queries, so the softmax over
// the keys needs no sum across lanes.

HWY_BEFORE_NAMESPACE();
namespace blockgraph::detail::kernels::HWY_NAMESPACE {

/// Scales the scores of one panel of queries and applies the masks. `scores` has a row for each
/// key, and a column for each query from `first` on. `mask` points at this head's mask, or is null.
inline void mask_scores(const Attention& a, const float* mask, int64_t first,
                        const Panels& scores) {
  for (int64_t key = 0; key < scores.depth; ++key) {
    float* row = scores.at(key, 0);
    const float* of_key = mask + key * a.mask.strides[3];
    const float shift = mask != nullptr && a.mask.strides[2] == 0 ? *of_key : 0;
    for (int64_t v = 0; v < kPanel; v += kLanes)
      store(hn::MulAdd(load(row + v), all(a.scale), all(shift)), row + v);
    for (int64_t i = 0; mask != nullptr && a.mask.strides[2] != 0 && i < scores.columns; ++i)
      row[i] += of_key[(first + i) * a.mask.strides[2]];
    if (a.causal && key > first) std::fill_n(row, key - first, -INFINITY);
  }
}

/// Replaces the scores of one vector of queries, from `column` on, with the numerators of their
/// softmax, and returns the denominators. A NaN or a positive infinity among a query's scores makes
/// its denominator NaN.
HWY_INLINE Vector exponentiate(const Panels& scores, int64_t column) {
  float* first = scores.at(0, column);
  Vector most = all(-INFINITY);
  for (int64_t key = 0; key < scores.depth; ++key) most = hn::Max(most, load(first + key * kPanel));
  Vector sum = all(0);
  for (int64_t key = 0; key < scores.depth; ++key) {
    const Vector below = load(first + key * kPanel) - most;
    const Vector weight = keep_nan(below, hn::IfThenElseZero(below > all(-60), exponential(below)));
    store(weight, first + key * kPanel);
    sum += weight;
  }
  return sum;
}

/// Implements `attend`, with a task for each head of each sample. A task takes one panel of queries
/// at a time, so the whole matrix of scores is never stored.
inline bool attend_all(const Attention& a, float* y) {
  const auto nothing = [](int64_t /*row*/, int64_t /*column*/) {};
  std::atomic<bool> finite = true;
  const int64_t work = 2 * a.batch * a.heads * a.queries * a.keys * a.width;
  run_tasks(a.batch * a.heads, threads_for(work), [&](int64_t task) HWY_ATTR {
    const int64_t sample = task / a.heads;
    const int64_t head = task % a.heads;
    const auto start = [&](const Attention::Operand& operand, int64_t group) {
      return operand.data + sample * operand.strides[0] + head / group * operand.strides[1];
    };
    const int64_t room = (std::max(a.keys, a.width) + kTileRows) * kPanel;
    float* queries = scratch(3 * room + a.width * a.keys);
    float* weights = queries + room;
    float* mixed = weights + room;
    float* values = mixed + room;
    transpose(start(a.value, a.group), a.value.strides[2], a.keys, a.width, values, a.keys);
    for (int64_t first = 0; first < a.queries; first += kPanel) {
      const int64_t count = std::min(kPanel, a.queries - first);
      const int64_t keys = a.causal ? std::min(a.keys, first + count) : a.keys;
      const Panels packed{queries, a.width, count};
      const Panels scores{weights, keys, count};
      pack_transposed(start(a.query, 1) + first * a.query.strides[2], a.query.strides[2], packed);
      multiply_block({start(a.key, a.group), keys, a.key.strides[2]}, 0, keys, packed, weights,
                     kPanel, nothing);
      mask_scores(a, a.mask.data != nullptr ? start(a.mask, 1) : nullptr, first, scores);
      Vector sums[2] = {all(1), all(1)};
      for (int64_t v = 0; v < count; v += kLanes) sums[v / kLanes] = exponentiate(scores, v);
      multiply_block({values, a.width, a.keys}, 0, a.width, scores, mixed, kPanel, nothing);
      for (int64_t v = 0; v < count; v += kLanes) {
        const Vector factor = all(1) / sums[v / kLanes];
        Vector zero_if_finite = all(0);
        for (float* at = mixed + v; at < mixed + a.width * kPanel; at += kPanel) {
          store(load(at) * factor, at);
          zero_if_finite = hn::MulAdd(load(at), all(0), zero_if_finite);
        }
        if (!hn::AllFalse(kFloats,
                          hn::And(hn::IsNaN(zero_if_finite), hn::FirstN(kFloats, count - v))))
          finite = false;
      }
      transpose(mixed, kPanel, a.width, count,
                y + ((sample * a.queries + first) * a.heads + head) * a.width, a.heads * a.width);
    }
  });
  return finite;
}

}  // namespace blockgraph::detail::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
