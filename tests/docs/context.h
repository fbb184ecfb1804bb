#pragma once

#include <blockgraph/blockgraph.h>
#include <blockgraph/onnx.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/torch.h>

#include "models/gpt2.h"
#include "models/llama.h"

// What the manual's code takes for granted.

namespace bg = blockgraph;
using Gpt = models::Gpt2;
using GptImpl = models::Gpt2Impl;
using models::Llama;
using models::llama_70b;
using Tensors = std::vector<torch::Tensor>;

struct Batch {
  torch::Tensor ids, mask;
};

torch::Tensor cross_entropy(const torch::Tensor& logits, const torch::Tensor& targets);
torch::Tensor match(const torch::Tensor& proposals, const Tensors& boxes);
std::pair<torch::Tensor, torch::Tensor> next_batch(int rank);
torch::Tensor rotate(const torch::Tensor& x);

extern models::Gpt2Config config;
extern Gpt model;
extern bg::Net<GptImpl> net;
extern bg::Traced<torch::Tensor> traced;
extern bg::GraphEditor editor;
extern torch::Tensor tokens, token, x, y;
extern Tensors cache;
torch::Tensor decode(GptImpl& gpt, const torch::Tensor& next, Tensors& past);
extern torch::Tensor (*loss)(GptImpl&, torch::Tensor, torch::Tensor);
extern torch::optim::AdamW optimizer;
