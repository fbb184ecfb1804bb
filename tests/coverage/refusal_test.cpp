#include <iterator>
#include <random>
#include <set>

#include "coverage/cases.h"

namespace refusal_test {

namespace F = nn::functional;

struct Use {
  /// A part of the error.
  std::string text;
  int line;
  std::function<Tensor(Tensor)> body;
};

#define USE(text, ...)                                                    \
  Use {                                                                   \
    text, __LINE__, [](const Tensor& x) -> Tensor { return __VA_ARGS__; } \
  }

struct Outer : nn::Module {
  explicit Outer(const Use& use)
      : inner(register_module("inner", std::make_shared<support::Lambda>(use.body))) {}
  Tensor forward(const Tensor& x) const { return inner->forward(x); }
  std::shared_ptr<support::Lambda> inner;
};

/// Traces `use` as the block "inner".
testing::AssertionResult is_refused(const Use& use, const Tensor& x = torch::ones({2, 4})) {
  const auto net = bg::wrap(std::make_shared<Outer>(use));
  return support::refuses(
      [&] { net.trace(x); },
      {"trace: inner", "refusal_test.cpp:" + std::to_string(use.line), use.text});
}

Tensor ids(const Tensor& x) { return x[0].to(torch::kLong); }
Tensor lengths(const Tensor& x) { return x.sum(0).to(torch::kLong); }

TEST(Refusal, AnOpWhoseShapeDependsOnValuesTakesARealInput) {
  using nn::utils::rnn::pack_padded_sequence;
  coverage::ProbeLog probes;
  const std::vector<Use> uses{
      USE("calls nonzero,", x.nonzero()),
      USE("calls argwhere,", x.argwhere()),
      USE("calls where,", torch::where(x > 0)[0]),
      USE("calls masked_select,", x.masked_select(x > 0)),
      USE("calls index,", x.index({x > 0})),
      USE("calls _unique2,", std::get<0>(torch::_unique2(x))),
      USE("calls unique_dim,", std::get<0>(torch::unique_dim(x, 0))),
      USE("calls unique_consecutive,", std::get<0>(torch::unique_consecutive(x))),
      USE("calls bincount,", ids(x).bincount()),
      USE("calls one_hot,", F::one_hot(ids(x))),
      USE("Pass the number of classes", F::one_hot(ids(x))),
      USE("calls repeat_interleave,", x.repeat_interleave(ids(x), 1)),
      USE("Pass output_size", torch::repeat_interleave(ids(x))),
      USE("calls tensor_split,", x.tensor_split(ids(x), 1)[0]),
      USE("calls narrow,", x.narrow(1, ids(x)[0], 1)),
      USE("calls _pack_padded_sequence,", pack_padded_sequence(x, lengths(x)).data()),
      USE("calls to_sparse,", x.to_sparse()),
      USE("calls linalg_lstsq,", std::get<0>(torch::linalg_lstsq(x, x))),
  };
  for (const Use& use : uses) {
    EXPECT_TRUE(is_refused(use, bg::lazy_tensor({2, 4})));
    const Tensor x = torch::tensor({{1.F, 1.F, 0.F, 1.F}, {1.F, 1.F, 1.F, 0.F}});
    EXPECT_TRUE(support::same_bits(support::replayed(support::wrap_lambda(use.body), x).to_dense(),
                                   use.body(x).to_dense()))
        << use.text;
    EXPECT_EQ(probes.take(), "") << use.text;
  }
}

TEST(Refusal, AResultThatCannotBeLazyTakesARealInput) {
  const std::vector<Use> uses{
      USE("calls quantize_per_tensor,",
          torch::quantize_per_tensor(x, 0.1, 0, at::kQInt8).relu_().t().dequantize() + 1),
      USE("calls to_mkldnn,", x.to_mkldnn().relu_().to_dense() + 1),
  };
  for (const Use& use : uses) {
    EXPECT_TRUE(is_refused(use, bg::lazy_tensor({2, 4})));
    const auto traced = support::wrap_lambda(use.body).trace(torch::randn({2, 4}));
    const Tensor x = torch::randn({2, 4});
    EXPECT_TRUE(support::same_bits(support::frozen(traced)(x), use.body(x))) << use.text;
  }
  EXPECT_TRUE(is_refused(USE("Use copy_", x.clone().set_(x))));
}

TEST(Refusal, TracingLeavesASparseTensorThatForwardWritesTo) {
  const Tensor table = torch::eye(2).to_sparse();
  const auto body = [&](const Tensor& x) { return table.mul_(2).mm(x); };
  const auto traced = support::wrap_lambda(body).trace(torch::ones({2, 4}));
  EXPECT_TRUE(table.to_dense().equal(torch::eye(2)));
  EXPECT_TRUE(support::frozen(traced)(torch::ones({2, 4})).equal(torch::full({2, 4}, 2.F)));
}

Tensor ones(at::IntArrayRef sizes) { return torch::ones(sizes); }
Tensor image(const Tensor& x) { return x.view({1, 2, 2, 2}); }
Tensor doubled(const Tensor& x) { return x.to(torch::kDouble); }

TEST(Refusal, AMistakeFailsAtTraceTimeWithEagersMessage) {
  const std::vector<Use> uses{
      USE("to have 3 channels, but got 2", torch::conv2d(image(x), ones({1, 3, 1, 1}))),
      USE("Kernel size can't be greater", torch::conv2d(image(x), ones({1, 2, 3, 3}))),
      USE("non-positive stride", torch::conv2d(image(x), ones({1, 2, 1, 1}), {}, 0)),
      USE("at least three dimensions", torch::conv2d(image(x), x)),
      USE("should be the same", torch::conv2d(image(x), ones({1, 2, 1, 1}), doubled(ones(1)))),
      USE("cannot be multiplied (2x4 and 2x4)", x.mm(x)),
      USE("to have the same dtype", torch::linear(x, doubled(x))),
      USE("must have the same dtype", torch::linear(x, doubled(x), doubled(ones(2)))),
      USE("expected scalar type Float but found Double",
          x.unsqueeze(2).bmm(doubled(x).unsqueeze(1))),
      USE("Given normalized_shape=[3]", torch::layer_norm(x, {3})),
      USE("Given normalized_shape=[1, 2, 4]", torch::layer_norm(x, {1, 2, 4})),
      USE("mixed dtype (CPU)", torch::layer_norm(x, {4}, doubled(x[0]))),
      USE("should contain 4 elements not 3", F::batch_norm(x, ones(3), ones(3))),
      USE("divisible by num_groups", torch::group_norm(x, 3)),
      USE("must match the size of tensor b", torch::where(x > 0, x, x.t())),
      USE("to be a boolean tensor", torch::where(x, x, x)),
      USE("scalar types: Long, Int", torch::embedding(x, x)),
      USE("Dimension out of range", x.index_select(2, ids(x))),
      USE("Dimension out of range", x.var(at::IntArrayRef{5})),
      USE("Padding size should be less", torch::reflection_pad2d(image(x), {2, 2, 0, 0})),
      USE("Output size is too small", torch::max_pool3d(image(x), 3)),
      USE("stride must be greater than zero", torch::max_pool1d(x, 2, 0)),
      USE("stride should be greater than zero",
          torch::im2col(image(x), {1, 1}, {1, 1}, {0, 0}, {0, 0})),
      USE("inconsistent tensor size", x[0].dot(x.flatten())),
      USE("can't be cast to the desired output type", ids(x).mul_(0.5)),
      USE("can't be cast to the desired output type", ids(x).div_(x[0])),
  };
  for (const Use& use : uses) {
    EXPECT_THAT([&] { use.body(torch::ones({2, 4})); },
                testing::ThrowsMessage<c10::Error>(testing::HasSubstr(use.text)));
    EXPECT_TRUE(is_refused(use));
  }
  // From 2.16, libtorch's Meta kernel words this one otherwise than its CPU kernel.
  const Use add =
      USE(TORCH_VERSION_MINOR < 16 ? "can't be cast" : "Promotion of int", ids(x).add_(0.5));
  EXPECT_TRUE(is_refused(add));
}

/// Calls each op that has a rule with arguments of the right types and random, mostly wrong, shapes
/// and values. Tracing may accept or refuse them.
TEST(Refusal, NoArgumentCrashesARule) {
  std::istringstream names(
      "convolution native_batch_norm native_layer_norm native_group_norm _weight_norm_interface "
      "_scaled_dot_product_flash_attention_for_cpu mkldnn_rnn_layer _embedding_bag "
      "_embedding_bag_forward_only mm bmm binary_cross_entropy huber_loss nll_loss2d_forward "
      "multi_margin_loss multilabel_margin_loss_forward cross_entropy_loss ctc_loss _cdist_forward "
      "_pdist_forward floor_divide complex _prelu_kernel where relu logit log_sigmoid_forward "
      "frexp _adaptive_avg_pool2d _adaptive_avg_pool3d max_pool1d max_pool3d_with_indices "
      "max_unpool2d max_unpool3d reflection_pad2d replication_pad3d grid_sampler_2d "
      "grid_sampler_3d im2col col2im channel_shuffle median trace dot addbmm nansum count_nonzero "
      "var_mean mode kthvalue quantile logcumsumexp index_select take repeat pixel_unshuffle flip "
      "roll one_hot bucketize histc multinomial randperm tril_indices triu_indices _fft_c2c "
      "_fft_r2c _fft_c2r istft");
  const std::set<std::string> wanted(std::istream_iterator<std::string>(names), {});
  std::mt19937 engine(0);
  const auto pick = [&](int low, int high) -> int64_t {
    return low + static_cast<int>(engine() % (high - low + 1));
  };
  const auto list = [&](int low) {
    std::vector<int64_t> values(pick(0, 5));
    for (int64_t& value : values) value = pick(low, 3);
    return values;
  };
  const auto draw = [&](const c10::Argument& formal) -> c10::IValue {
    const std::string type = formal.real_type()->str();
    if (type.ends_with('?') && pick(0, 2) == 0) return {};
    if (type.starts_with("Tensor"))
      return torch::ones(list(0), pick(0, 3) == 0 ? at::kLong : at::kFloat);
    if (type.find("[]") != type.npos) return list(-1);
    if (type.starts_with("bool")) return pick(0, 1) == 1;
    if (type.starts_with("float")) return 0.5 * static_cast<double>(pick(-1, 2));
    if (type.starts_with("int") || type.starts_with("SymInt") || type == "Scalar")
      return pick(-1, 3);
    return formal.default_value().value_or(c10::IValue());
  };
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::") || !wanted.contains(name.name.substr(6))) continue;
    if (!op->hasComputedKernelForDispatchKey(c10::DispatchKey::CPU) ||
        name.overload_name.starts_with("Scalar"))
      continue;
    // An out= variant shares its rule, or is left to a kernel that is not under test.
    if (op->schema().is_mutable()) continue;
    const auto net = support::wrap_lambda([&](const Tensor& x) {
      for (int attempt = 0; attempt < 40; ++attempt) {
        torch::jit::Stack stack;
        for (const c10::Argument& formal : op->schema().arguments()) stack.push_back(draw(formal));
        try {
          op->callBoxed(stack);
        } catch (const std::exception&) {
          continue;  // Most random arguments are invalid.
        }
      }
      return x;
    });
    EXPECT_NO_THROW(net.trace(torch::ones(1))) << name;
  }
}

}  // namespace refusal_test
