#include "blockgraph/blocks/recurrent_weights.h"

#include <torch/nn/modules/rnn.h>

#include <algorithm>

#include "blockgraph/blocks/tree.h"
#include "blockgraph/lazy/tensor/lazy_tensor.h"

namespace blockgraph::detail {
namespace {

template <class Layer>
void flatten_if(torch::nn::Module& module) {
  auto* layer = dynamic_cast<Layer*>(&module);
  if (layer == nullptr) return;
  const std::vector<at::Tensor> weights = layer->all_weights();
  const auto is_ready = [&](const at::Tensor& weight) {
    return !is_lazy(weight) && weight.device() == weights.front().device();
  };
  if (std::ranges::all_of(weights, is_ready)) layer->flatten_parameters();
}

}  // namespace

void flatten_recurrent_weights(const Block& block) {
  for (const BlockData& data : Tree::of(block).blocks) {
    if (data.type != BlockType::kModule) continue;
    flatten_if<torch::nn::LSTMImpl>(*data.module);
    flatten_if<torch::nn::GRUImpl>(*data.module);
    flatten_if<torch::nn::RNNImpl>(*data.module);
  }
}

}  // namespace blockgraph::detail
