// What it costs to call a model through net(...), as ratios to eager in one run, on one thread.

#include <blockgraph/blockgraph.h>

#include <iostream>

#include "measure.h"
#include "models/llama.h"
#include "tiny_ops.h"

namespace {

namespace bg = blockgraph;
using torch::Tensor;

void tiny_calls() {
  torch::nn::Sequential model = bench::tiny_ops(1000);
  const auto net = bg::wrap(model);
  const Tensor x = torch::ones(4);
  for (const bool grad : {false, true}) {
    const torch::AutoGradMode mode(grad);
    const auto times = bench::medians({[&] { net(x); }, [&] { model->forward(x); }}, 1001);
    bench::report(
        c10::str("1,000 ops on 4 floats, no config, ", grad ? "with" : "without", " grad"),
        times[0] / times[1], "times eager (target: 1.02)");
  }
  const auto eager_step = [&] { model->forward(x).sum().backward(); };
  for (const bg::Block& layer : net.children()) layer.config().activation_checkpointing(true);
  const auto times = bench::medians({[&] { net(x).sum().backward(); }, eager_step}, 101);
  bench::report("1,000 ops on 4 floats, checkpointed: added to a step, per op", times[0] - times[1],
                "us");
}

struct Cache {
  Tensor keys, values;
};

/// The logits after one more token. Each layer's keys and values grow by it.
Tensor decode(models::LlamaImpl& llama, const Tensor& token, std::vector<Cache>& caches) {
  Tensor x = llama.model->embed_tokens(token);
  const int64_t position = caches[0].keys.defined() ? caches[0].keys.size(2) : 0;
  const Tensor angles = (llama.model->rotary_emb->inv_freq * position).repeat(2);
  const Tensor cos = angles.cos();
  const Tensor sin = angles.sin();
  for (size_t i = 0; i < caches.size(); ++i) {
    auto& layer = *llama.model->layers[i]->as<models::LlamaLayer>();
    auto& attention = *layer.self_attn;
    const Tensor normed = layer.input_layernorm(x);
    const auto heads = [&](torch::nn::Linear& projection) {
      return projection(normed).view({1, 1, -1, attention.head_width}).transpose(1, 2);
    };
    const auto append = [](Tensor& past, const Tensor& next) {
      return past = past.defined() ? torch::cat({past, next}, 2) : next;
    };
    const Tensor mixed = torch::scaled_dot_product_attention(
        models::apply_rotary(heads(attention.q_proj), cos, sin),
        append(caches[i].keys, models::apply_rotary(heads(attention.k_proj), cos, sin)),
        append(caches[i].values, heads(attention.v_proj)), {}, 0.0, /*is_causal=*/false, {},
        /*enable_gqa=*/true);
    x = x + attention.o_proj(mixed.reshape({1, 1, -1}));
    x = x + layer.mlp(layer.post_attention_layernorm(x));
  }
  return llama.lm_head(llama.model->norm(x));
}

void decoding() {
  // The sizes of SmolLM2-135M, which ties its head to its embedding.
  const models::LlamaConfig config{49152, 576, 1536, 30, 9, 3};
  models::Llama model(config);
  model->lm_head->weight = model->model->embed_tokens->weight;
  const auto net = bg::wrap(model);
  const torch::NoGradGuard no_grad;
  const Tensor token = torch::ones({1, 1}, torch::kLong);
  std::vector<Cache> ours(config.layers);
  std::vector<Cache> eager(config.layers);
  const auto times = bench::medians(
      {[&] { net.call_with(decode, token, ours); }, [&] { decode(*model, token, eager); }}, 128);
  bench::report("Decoding a 135M LLaMA with a growing cache", times[0] / times[1],
                "times eager (target: 1.03)");
}

}  // namespace

int main() try {
  torch::set_num_threads(1);
  tiny_calls();
  decoding();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
