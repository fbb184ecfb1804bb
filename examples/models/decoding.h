#pragma once

// Decoding with a LLaMA: each call takes the new tokens, and keeps their keys and values.

#include <vector>

#include "llama.h"

namespace models {

/// SmolLM2-135M, whose head is tied to its embedding.
inline Llama smollm2_135m() {
  Llama llama(LlamaConfig{49152, 576, 1536, 30, 9, 3, 1e-5, 100000});
  llama->lm_head->weight.set_data(llama->model->embed_tokens->weight);
  return llama;
}

/// The keys and values of all layers, kept in one of the three usual ways.
class KeyCache {
 public:
  enum class Kind : uint8_t {
    /// They grow by torch::cat.
    kGrowing,
    /// They lie in tensors of the full length, at a position that is an integer.
    kIndexed,
    /// The position is a tensor, and a mask hides the rest. No shape ever changes.
    kMasked,
  };

  /// `capacity` is the most tokens that kIndexed and kMasked hold.
  KeyCache(Kind kind, int64_t capacity)
      : kind_(kind), capacity_(capacity), always_masks_(kind == Kind::kMasked) {}

  /// Goes on from the slots of a growing cache, which may be empty. It always has a mask, so that
  /// one graph holds for any number of new tokens.
  explicit KeyCache(std::vector<torch::Tensor> slots)
      : kind_(Kind::kGrowing),
        length_(slots.at(0).size(2)),
        always_masks_(true),
        slots_(std::move(slots)) {}

  const std::vector<torch::Tensor>& slots() const { return slots_; }

  /// Moves on by `length` tokens, and returns their positions.
  torch::Tensor advance(int64_t length) {
    positions_ = kind_ == Kind::kMasked ? torch::arange(length) + next_
                                        : torch::arange(length_, length_ + length);
    if (kind_ == Kind::kMasked) next_.add_(length);
    length_ += length;
    const int64_t keys = kind_ == Kind::kMasked ? capacity_ : length_;
    mask_.reset();
    if (always_masks_ || length > 1) mask_ = torch::arange(keys) <= positions_.unsqueeze(1);
    return positions_;
  }

  /// Which keys each of the new tokens may see.
  const std::optional<torch::Tensor>& mask() const { return mask_; }

  /// Adds [batch, heads, length, width] for the new tokens to a slot, and returns all that it has.
  torch::Tensor append(size_t slot, const torch::Tensor& x) {
    if (slot >= slots_.size()) slots_.resize(slot + 1);
    torch::Tensor& kept = slots_[slot];
    if (kind_ == Kind::kGrowing) return kept = kept.defined() ? torch::cat({kept, x}, 2) : x;
    if (!kept.defined()) kept = x.new_zeros({x.size(0), x.size(1), capacity_, x.size(3)});
    if (kind_ == Kind::kMasked) return kept.index_copy_(2, positions_, x);
    kept.narrow(2, length_ - x.size(2), x.size(2)).copy_(x);
    return kept.narrow(2, 0, length_);
  }

 private:
  Kind kind_;
  int64_t capacity_ = 0, length_ = 0;
  bool always_masks_;
  torch::Tensor next_ = torch::zeros({}, torch::kLong), positions_;
  std::optional<torch::Tensor> mask_;
  std::vector<torch::Tensor> slots_;
};

/// [batch, length] new token ids to the [batch, vocabulary] logits after the last of them.
inline torch::Tensor decode(LlamaImpl& llama, const torch::Tensor& tokens, KeyCache& cache) {
  LlamaModelImpl& model = *llama.model;
  torch::Tensor x = model.embed_tokens(tokens);
  const auto positions = cache.advance(tokens.size(1)).to(torch::kFloat);
  const auto angles = torch::outer(positions, model.rotary_emb->inv_freq).repeat({1, 2});
  const auto cos = angles.cos();
  const auto sin = angles.sin();
  for (size_t i = 0; i < model.layers->size(); ++i) {
    auto& layer = *model.layers[i]->as<LlamaLayer>();
    auto& attention = *layer.self_attn;
    const auto normed = layer.input_layernorm(x);
    const auto heads = [&](nn::Linear& projection) {
      return projection(normed)
          .view({x.size(0), x.size(1), -1, attention.head_width})
          .transpose(1, 2);
    };
    const auto q = apply_rotary(heads(attention.q_proj), cos, sin);
    const auto k = cache.append(2 * i, apply_rotary(heads(attention.k_proj), cos, sin));
    const auto v = cache.append(2 * i + 1, heads(attention.v_proj));
    const auto mixed =
        torch::scaled_dot_product_attention(q, k, v, cache.mask(), 0.0, /*is_causal=*/false, {},
                                            /*enable_gqa=*/true);
    x = x + attention.o_proj(mixed.transpose(1, 2).reshape(x.sizes()));
    x = x + layer.mlp(layer.post_attention_layernorm(x));
  }
  return llama.lm_head(model.norm(x.select(1, -1)));
}

/// Decodes with a cache that is nothing but tensors, and so can be the inputs and outputs of a
/// file. `past` has each layer's keys and then its values, as [batch, heads, tokens so far, width].
inline torch::Tensor decode_after(LlamaImpl& llama, const torch::Tensor& tokens,
                                  std::vector<torch::Tensor>& past) {
  KeyCache cache(past);
  torch::Tensor logits = decode(llama, tokens, cache);
  past = cache.slots();
  return logits;
}

}  // namespace models
