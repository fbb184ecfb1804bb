#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <array>
#include <string_view>

// All that blockgraph knows about ops by their names, beyond what their schemas and tags say. Shape
// rules are the one exception, and have their own table.
namespace blockgraph::detail {

enum class Fact : uint8_t {
  /// It writes to its running statistics, though its schema may not say so.
  kUpdatesStatistics,
  /// It writes all of its first argument and reads none of it.
  kOverwrites,
  /// The op's result may hold any bits.
  kUninitialised,
  /// It changes the size of its first argument's memory.
  kResizes,
  /// It addresses a storage directly, so a tensor's offset matters to it.
  kReadsOffsets,
  /// It changes only what autograd knows of its argument.
  kSetsAutogradFlag,
  /// The op's result has the values of its argument and no history.
  kCutsHistory,
  /// The op's backward hands the gradient on without a copy.
  kPassesGradient,

  /// The sizes of its results depend on values, though libtorch has not tagged it so.
  kUntaggedDynamicShape,
  /// The sizes of its results follow from masks, counts and lengths alone, whatever its first
  /// argument and its floating-point ones hold.
  kSizedByIndices,
  /// The op's last result follows from the lengths of sequences alone.
  kGivesLengths,
  /// It returns a row for each element that it finds.
  kListsPositions,
  /// Its result has the sizes of its first argument, whatever it scatters into that.
  kScatters,
  /// It answers a question about the entries of a sparse tensor.
  kInspectsSparse,
  /// It asks whether a library's kernel will be used, which changes no result's type.
  kChoosesKernel,
  /// Its result is quantized or in oneDNN's layout, and so cannot be lazy.
  kGivesOpaque,
  /// It is elementwise and gives booleans.
  kGivesBool,

  /// It is elementwise, though not every libtorch has tagged it pointwise.
  kUntaggedElementwise,
  /// It is not elementwise, but aligns the dimensions of its operands from the right as if it were.
  kBroadcasts,
  /// It keeps the elements in their row-major order, as a view or as a copy.
  kReshapes,
  /// It works in place, and leaves every element's value as it is.
  kRearrangesInPlace,
  /// Its result is a view with other numbers than its argument: their parts, or their conjugates.
  kViewsOtherNumbers,
  kConcatenates,
  /// It may return its argument, and never returns other values of the same type as a view.
  kMayReturnInput,

  /// Its arguments begin with an input and a weight of [out channels, in channels, ...].
  kConvolution,
  /// Its arguments begin with an input and a weight of [in channels, out channels, ...].
  kTransposedConvolution,
  /// It sums over the last dimension of its first argument, against a weight or a vector.
  kProduct,
  /// It is the matrix product of its two arguments.
  kMatrixProduct,
  /// It adds its first argument to the matrix product of the next two.
  kAddedMatrixProduct,
  /// It is a convolution of either kind, and says which in an argument.
  kAnyConvolution,
  /// It multiplies the matrices in a list, in the cheapest order.
  kMatrixChain,
  /// Its arguments begin with a query, a key and a value, whose last dimensions are the sequence
  /// and the features.
  kAttention,
  /// It may take as long as a product, and its multiply-adds are not counted.
  kHeavy,
  kRecurrentLayer,
  kRecurrentCell,
  /// Without a `dim`, it reduces over all elements.
  kReduces,
  /// It is a loss with the arguments `target`, `weight`, `reduction` and `ignore_index`.
  kIgnoresTargets,
  /// It adds, subtracts, negates, converts or copies its tensors, and so is linear in each.
  kLinear,
  /// It picks elements of its first argument by indices or a mask, or finds such indices.
  kSelects,
  /// It makes a tensor, and takes no more than the type of its argument.
  kTakesOptions,
  /// These two are the product and the quotient of the first two arguments, under any name.
  kMultiplies,
  kDivides,
  /// It exchanges values with other ranks, and so must never be run a second time.
  kCommunicates,

  /// Nothing general is known, but some code asks for the op by its name.
  kNamed,
};

struct FactRow {
  Fact fact;
  /// The names, separated by spaces. Those without a namespace are aten's.
  std::string_view ops;
};

inline constexpr auto kOpFacts = std::to_array<FactRow>({
    {Fact::kUpdatesStatistics,
     "batch_norm instance_norm native_batch_norm cudnn_batch_norm miopen_batch_norm "
     "_batch_norm_impl_index _batch_norm_with_update _native_batch_norm_legit "
     "batch_norm_update_stats batch_norm_gather_stats batch_norm_gather_stats_with_counts "
     "blockgraph::sync_batch_norm"},
    {Fact::kOverwrites, "fill_ zero_ copy_ uniform_ normal_ random_ bernoulli_"},
    {Fact::kUninitialised,
     "empty empty_like empty_strided empty_permuted empty_quantized new_empty new_empty_strided "
     "resize resize_ resize_as resize_as_"},
    {Fact::kResizes, "resize_ resize_as_ resize_as_sparse_"},
    {Fact::kReadsOffsets, "as_strided as_strided_ as_strided_copy as_strided_scatter"},
    {Fact::kSetsAutogradFlag, "requires_grad_ retain_grad"},
    {Fact::kCutsHistory, "detach data"},
    {Fact::kPassesGradient, "add add_ clone contiguous reshape"},

    {Fact::kUntaggedDynamicShape,
     "_pack_padded_sequence _nested_tensor_from_mask _to_sparse _to_sparse_csr _to_sparse_csc "
     "_to_sparse_bsr _to_sparse_bsc _to_sparse_semi_structured _unique"},
    {Fact::kSizedByIndices,
     "index masked_select tensor_split narrow _pack_padded_sequence _pad_packed_sequence lstm gru "
     "rnn_tanh rnn_relu"},
    {Fact::kGivesLengths, "_pack_padded_sequence _pad_packed_sequence"},
    {Fact::kListsPositions, "nonzero argwhere"},
    {Fact::kScatters,
     "scatter scatter_add scatter_reduce index_add index_put index_copy index_fill"},
    {Fact::kInspectsSparse, "_nnz is_coalesced"},
    {Fact::kChoosesKernel, "_use_cudnn_ctc_loss _use_miopen_ctc_loss"},
    {Fact::kGivesOpaque,
     "quantize_per_tensor quantize_per_tensor_dynamic quantize_per_channel to_mkldnn"},
    {Fact::kGivesBool, "isnan logical_and logical_or logical_xor logical_not"},

    {Fact::kUntaggedElementwise, "gelu leaky_relu hardswish hardtanh"},
    {Fact::kBroadcasts, "where masked_fill copy_ repeat tile"},
    {Fact::kReshapes,
     "view view_as _unsafe_view reshape reshape_as flatten unflatten ravel squeeze squeeze_ "
     "unsqueeze unsqueeze_ contiguous clone"},
    {Fact::kRearrangesInPlace, "transpose_ t_ detach_"},
    {Fact::kViewsOtherNumbers, "view_as_real view_as_complex real imag conj _conj _neg_view"},
    {Fact::kConcatenates, "cat concat concatenate"},
    {Fact::kMayReturnInput,
     "dropout dropout_ feature_dropout feature_dropout_ alpha_dropout alpha_dropout_ "
     "feature_alpha_dropout feature_alpha_dropout_ contiguous to view reshape detach"},

    {Fact::kConvolution,
     "conv1d conv2d conv3d cudnn_convolution mkldnn_convolution thnn_conv2d _slow_conv2d_forward"},
    {Fact::kTransposedConvolution, "conv_transpose1d conv_transpose2d conv_transpose3d"},
    {Fact::kProduct, "linear dot vdot inner _int_mm _scaled_mm _weight_int8pack_mm"},
    {Fact::kMatrixProduct, "matmul linalg_matmul mm bmm mv"},
    {Fact::kAddedMatrixProduct, "addmm addmm_ addmv baddbmm baddbmm_"},
    {Fact::kAnyConvolution, "convolution _convolution convolution_overrideable"},
    {Fact::kMatrixChain, "linalg_multi_dot chain_matmul"},
    {Fact::kAttention,
     "scaled_dot_product_attention _scaled_dot_product_attention_math "
     "_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu "
     "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention"},
    {Fact::kHeavy,
     "cdist pdist cov corrcoef stft istft fft_fft fft_ifft fft_rfft fft_irfft fft_fft2 fft_ifft2 "
     "fft_rfft2 fft_irfft2 fft_fftn fft_ifftn fft_rfftn fft_irfftn inverse linalg_inv linalg_pinv "
     "linalg_solve linalg_solve_triangular linalg_lstsq linalg_cholesky cholesky_solve linalg_svd "
     "linalg_svdvals svd linalg_qr linalg_eig linalg_eigh linalg_det linalg_slogdet "
     "linalg_matrix_exp _sparse_mm _grouped_mm _native_multi_head_attention "
     "_transformer_encoder_layer_fwd _flash_attention_forward _efficient_attention_forward"},
    {Fact::kRecurrentLayer, "lstm gru rnn_tanh rnn_relu"},
    {Fact::kRecurrentCell, "lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell"},
    {Fact::kReduces,
     "sum mean prod max min amax amin std var std_mean var_mean median norm linalg_vector_norm"},
    {Fact::kIgnoresTargets, "cross_entropy_loss nll_loss nll_loss2d nll_loss_nd"},
    {Fact::kLinear, "add add_ sub sub_ rsub neg to _to_copy type_as copy_ stack cat"},
    {Fact::kSelects,
     "index index_select masked_select gather take take_along_dim nonzero argwhere"},
    {Fact::kTakesOptions,
     "new_zeros new_ones new_full new_empty zeros_like ones_like full_like empty_like rand_like "
     "randn_like randint_like"},
    {Fact::kMultiplies, "mul mul_ multiply multiply_"},
    {Fact::kDivides, "div div_ divide divide_ true_divide true_divide_"},
    {Fact::kCommunicates, "blockgraph::sync_batch_norm"},

    {Fact::kNamed,
     "_has_compatible_shallow_copy_type _neg_view _to_copy addbmm addbmm_ alias allclose angle "
     "batch_norm where nonzero_numpy cosine_similarity norm linalg_vector_norm pdist cov corrcoef "
     "narrow slice stack select unbind nansum nanmean bilinear conv_tbc convolution einsum "
     "embedding equal gelu_ hardswish_ hardtanh_ layer_norm leaky_relu_ linalg_matrix_power logit "
     "matrix_power max_pool2d mean mul mul_ neg one_hot pow relu relu_ relu6 relu6_ "
     "repeat_interleave rsqrt scaled_dot_product_attention set_ set_data sigmoid sigmoid_ silu "
     "silu_ tanh tanh_ tensordot zeros _pack_padded_sequence _pad_packed_sequence expand expand_as "
     "broadcast_to logical_not bitwise_not item _local_scalar_dense adaptive_avg_pool1d "
     "adaptive_avg_pool2d avg_pool1d avg_pool2d group_norm hardsigmoid hardsigmoid_ masked_fill_ "
     "max_pool1d rms_norm softmax _fused_adam_ _fused_adamw_ _fused_adagrad_ _fused_sgd_"},
});

/// Calls `visit` with each name of `row`.
constexpr void for_each_name(const FactRow& row, auto visit) {
  for (std::string_view rest = row.ops; !rest.empty();) {
    const size_t end = std::min(rest.find(' '), rest.size());
    visit(rest.substr(0, end));
    rest.remove_prefix(std::min(end + 1, rest.size()));
  }
}

/// The name of an op as the table has it. Any other name does not compile.
class KnownOp {
 public:
  // NOLINTNEXTLINE(google-explicit-constructor)
  consteval KnownOp(const char* name) : name_(name) {
    const auto has_it = [&](const FactRow& row) {
      for (size_t at = row.ops.find(name_); at != row.ops.npos; at = row.ops.find(name_, at + 1)) {
        const size_t end = at + name_.size();
        if ((at == 0 || row.ops[at - 1] == ' ') && (end == row.ops.size() || row.ops[end] == ' '))
          return true;
      }
      return false;
    };
    if (std::ranges::none_of(kOpFacts, has_it)) throw "Add this op to kOpFacts.";
  }

  std::string_view name() const { return name_; }
  std::optional<c10::OperatorHandle> find(const char* overload = "") const;
  /// Throws if libtorch lacks this overload.
  c10::OperatorHandle handle(const char* overload = "") const;

 private:
  std::string_view name_;
};

/// "conv2d" for "aten::conv2d". Other namespaces stay.
std::string_view short_op(std::string_view name);
/// The dispatcher's name for one of the table's.
std::string qualified_op(std::string_view name);

/// Answers questions about an op by its qualified name, such as "aten::conv2d", which it refers to.
class OpFacts {
 public:
  explicit OpFacts(std::string_view name) : name_(name) {}

  bool has(Fact fact) const;
  bool is(KnownOp op) const;
  /// Whether it is one of libtorch's own, and so no custom op.
  bool is_aten() const { return name_.starts_with("aten::"); }

 private:
  std::string_view name_;
};

inline OpFacts facts_of(const c10::OperatorHandle& op) { return OpFacts(op.operator_name().name); }
inline bool is_aten(const c10::OperatorHandle& op) { return facts_of(op).is_aten(); }
inline bool is_elementwise(const c10::OperatorHandle& op) {
  return op.hasTag(at::Tag::pointwise) || facts_of(op).has(Fact::kUntaggedElementwise);
}
/// Tensor::set_data is not dispatched, but it first asks this op about its two tensors.
inline bool is_set_data(const c10::OperatorHandle& op) {
  return facts_of(op).is("_has_compatible_shallow_copy_type");
}

}  // namespace blockgraph::detail
