// The backward of attention. It computes the weights again, for a block of queries at a time.

HWY_BEFORE_NAMESPACE();
namespace blockgraph::detail::kernels::HWY_NAMESPACE {

/// The work for one head of the keys, and for all heads of the queries that share it.
class AttentionBackward {
 public:
  AttentionBackward(const Attention& attention, const AttentionGradients& gradients)
      : a_(attention), s_(attention.scores), g_(gradients) {}

  void run(int64_t sample, int64_t key_head) {
    const int64_t group = s_.right.group;
    const float* keys = s_.right.at(sample, key_head * group);
    pack_rows(keys, s_.right.strides[2], s_.right.strides[3], width_, s_.columns, turned_keys_,
              long_);
    pack_rows(keys, s_.right.strides[3], s_.right.strides[2], s_.columns, width_, keys_, short_);
    pack_rows(a_.values.at(sample, key_head * group), 1, a_.values.strides[2], width_, s_.columns,
              turned_values_, long_);
    std::fill_n(of_keys_, 2 * s_.columns * short_, 0.0F);
    for (int64_t head = key_head * group; head < (key_head + 1) * group; ++head) {
      for (int64_t row = 0; row < s_.rows; row += kBlock)
        run_block(sample, head, row, std::min(kBlock, s_.rows - row));
    }
    for (int64_t key = 0; key < s_.columns; ++key) {
      const int64_t at = ((sample * s_.columns + key) * (s_.heads / group) + key_head) * width_;
      copy_floats(of_keys_ + key * short_, width_, g_.keys + at);
      copy_floats(of_values_ + key * short_, width_, g_.values + at);
    }
  }

 private:
  static constexpr int64_t kBlock = 48;

  void run_block(int64_t sample, int64_t head, int64_t row, int64_t height) {
    const int64_t seen = a_.causal ? std::min(s_.columns, row + height) : s_.columns;
    pack_rows(s_.left.at(sample, head) + row * s_.left.strides[2], s_.left.strides[2], 1, height,
              width_, queries_, short_);
    pack_rows(g_.dy.at(sample, head) + row * g_.dy.strides[2], g_.dy.strides[2], 1, height, width_,
              dy_, short_);
    multiply_block({queries_, short_, height},
                   {turned_keys_, long_offsets_.data(), width_, round_up(seen, kLanes)},
                   {weights_, long_, false, nullptr});
    multiply_block({dy_, short_, height},
                   {turned_values_, long_offsets_.data(), width_, round_up(seen, kLanes)},
                   {of_scores_, long_, false, nullptr});
    const Vector scale = all(a_.steps[0].a);
    for (int64_t r = 0; r < height; ++r) {
      float* weights = weights_ + r * long_;
      float* of_scores = of_scores_ + r * long_;
      run_steps(a_.steps, ((sample * s_.heads + head) * s_.rows + row + r) * s_.columns, weights,
                seen, weights);
      if (a_.causal) std::fill(weights + std::min(seen, row + r + 1), weights + seen, -INFINITY);
      const float* y = g_.y.at(sample, head) + (row + r) * g_.y.strides[2];
      Vector dot = all(0);
      for (int64_t i = 0; i < width_; i += kLanes)
        dot = hn::MulAdd(load(y + i, width_ - i), load(dy_ + r * short_ + i), dot);
      dot = hn::SumOfLanes(kFloats, dot);
      const Vector log_sum = all(g_.log_sums[(sample * s_.rows + row + r) * s_.heads + head]);
      for (int64_t i = 0; i < seen; i += kLanes) {
        const Vector weight = exponential_above(load(weights + i) - log_sum, kLeastExponent);
        store(weight, weights + i);
        store(weight * scale * (load(of_scores + i) - dot), of_scores + i);
      }
    }
    multiply_block({of_scores_, long_, height}, {keys_, short_offsets_.data(), seen, width_},
                   {g_.queries + ((sample * s_.rows + row) * s_.heads + head) * width_,
                    s_.heads * width_, false, nullptr});
    multiply_block({of_scores_, long_, seen, Form::kColumns},
                   {queries_, short_offsets_.data(), height, width_},
                   {of_keys_, short_, true, nullptr});
    multiply_block({weights_, long_, seen, Form::kColumns},
                   {dy_, short_offsets_.data(), height, width_},
                   {of_values_, short_, true, nullptr});
  }

  const Attention& a_;
  const Products& s_;
  const AttentionGradients& g_;
  int64_t width_ = a_.width;
  /// The strides of rows with a number for each key, and of rows of a head's width.
  int64_t long_ = pitch_for(s_.columns), short_ = round_up(width_, kLanes);
  std::vector<int32_t> long_offsets_ = even_offsets(width_, long_);
  std::vector<int32_t> short_offsets_ = even_offsets(std::max(kBlock, s_.columns), short_);
  float* turned_keys_ = scratch(Scratch::kRight, 2 * width_ * long_ + s_.columns * short_);
  float* turned_values_ = turned_keys_ + width_ * long_;
  float* keys_ = turned_values_ + width_ * long_;
  float* weights_ = scratch(Scratch::kLeft, 2 * kBlock * (long_ + short_));
  float* of_scores_ = weights_ + kBlock * long_;
  float* queries_ = of_scores_ + kBlock * long_;
  float* dy_ = queries_ + kBlock * short_;
  float* of_keys_ = scratch(Scratch::kResult, 2 * s_.columns * short_);
  float* of_values_ = of_keys_ + s_.columns * short_;
};

inline void run_attention_gradient(const Attention& attention,
                                   const AttentionGradients& gradients) {
  const Products& s = attention.scores;
  const int64_t heads = s.heads / s.right.group;
  run_ranges(s.samples * heads, 1, s.samples * s.heads * s.rows * s.columns * s.depth / 4,
             [&](int64_t begin, int64_t end) {
               AttentionBackward backward(attention, gradients);
               for (int64_t i = begin; i < end; ++i) backward.run(i / heads, i % heads);
             });
}

}  // namespace blockgraph::detail::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
