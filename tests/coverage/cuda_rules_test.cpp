// CUDA's own kernels, traced on lazy CPU tensors so that no GPU is needed. The expected types are
// those that PyTorch 2.16's FakeTensorMode gives for the same calls.

#include "coverage/cases.h"

namespace cuda_rules_test {

using testing::ElementsAre;

Tensor half(at::IntArrayRef sizes) { return torch::empty(sizes, torch::kHalf); }

/// Those of the tensors that `call` returns while tracing.
std::vector<std::string> types_of(const std::function<std::vector<Tensor>()>& call) {
  std::vector<std::string> types;
  support::wrap_lambda([&](const Tensor& x) {
    for (const Tensor& result : call())
      types.push_back(c10::str(bg::TensorType::of(result).to_string(), result.strides()));
    return x;
  }).trace(torch::ones(1));
  return types;
}

TEST(CudaRules, FlashAndCudnnAttentionAreLaidOutLikeTheQuery) {
  const auto types = [](const std::function<Tensor()>& query) {
    return types_of([&] {
      const Tensor key = half({2, 3, 5, 8});
      const auto flash = at::_scaled_dot_product_flash_attention(query(), key, key);
      const auto cudnn =
          at::_scaled_dot_product_cudnn_attention(query(), key, half({2, 3, 5, 16}), {}, true);
      return std::vector{std::get<0>(flash), std::get<1>(flash), std::get<0>(cudnn)};
    });
  };
  EXPECT_THAT(types([] { return half({2, 3, 40, 8}); }),
              ElementsAre("float16[2, 3, 40, 8][960, 320, 8, 1]", "float32[2, 3, 40][120, 40, 1]",
                          "float16[2, 3, 40, 16][1920, 640, 16, 1]"));
  const auto part_of_a_projection = [] {
    return half({2, 40, 72}).slice(2, 0, 24).unflatten(2, {3, 8}).transpose(1, 2);
  };
  EXPECT_THAT(types(part_of_a_projection),
              ElementsAre("float16[2, 3, 40, 8][960, 8, 24, 1]", "float32[2, 3, 40][120, 40, 1]",
                          "float16[2, 3, 40, 16][1920, 16, 48, 1]"));
}

TEST(CudaRules, EfficientAttentionHasItsHeadsInnermost) {
  const auto call = [] {
    const auto results = at::_scaled_dot_product_efficient_attention(
        half({2, 3, 40, 8}), half({2, 3, 5, 8}), half({2, 3, 5, 16}), {}, true);
    return std::vector{std::get<0>(results), std::get<1>(results)};
  };
  EXPECT_THAT(types_of(call), ElementsAre("float16[2, 3, 40, 16][1920, 16, 48, 1]",
                                          "float32[2, 3, 64][192, 64, 1]"));
}

TEST(CudaRules, BatchNormKeepsTheMemoryFormat) {
  const auto call = [] {
    const Tensor images = half({2, 3, 4, 5}).contiguous(at::MemoryFormat::ChannelsLast);
    const Tensor weight = torch::empty(3);
    const auto in_mode = [&](bool training) {
      return at::cudnn_batch_norm(images, weight, weight, weight.clone(), weight.clone(), training,
                                  0.1, 1e-5);
    };
    return std::vector{std::get<0>(in_mode(true)), std::get<1>(in_mode(true)),
                       std::get<1>(in_mode(false))};
  };
  EXPECT_THAT(types_of(call),
              ElementsAre("float16[2, 3, 4, 5][60, 1, 15, 3]", "float32[3][1]", "float32[0][1]"));
}

TEST(CudaRules, FusedCellsReturnTheirStatesAndGates) {
  const auto call = [] {
    const auto [hidden, cell, gates] =
        at::_thnn_fused_lstm_cell(half({2, 20}), half({2, 20}), half({2, 5}));
    const auto [state, workspace] =
        at::_thnn_fused_gru_cell(half({2, 15}), half({2, 15}), half({2, 5}));
    return std::vector{hidden, cell, gates, state, workspace};
  };
  EXPECT_THAT(types_of(call),
              ElementsAre("float16[2, 5][5, 1]", "float16[2, 5][5, 1]", "float16[2, 20][20, 1]",
                          "float16[2, 5][5, 1]", "float16[2, 25][25, 1]"));
}

}  // namespace cuda_rules_test
