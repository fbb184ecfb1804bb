#pragma once

#include <blockgraph/blockgraph.h>

/// Hugging Face stores GPT-2's projections as [in, out], and each layer's causal mask as a tensor.
inline std::optional<blockgraph::KeyMapping> map_gpt2_key(const std::string& key) {
  if (key.ends_with(".attn.bias")) return std::nullopt;
  return blockgraph::KeyMapping{
      .path = key, .transpose = key.find(".c_") != key.npos && key.ends_with(".weight")};
}
