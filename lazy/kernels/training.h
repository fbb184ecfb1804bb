#pragma once

#include "blockgraph/lazy/kernels/kernels.h"

// The kernels that only training needs. A gradient is named after its tensor, so `dx` is that of
// `x`.
namespace blockgraph::detail::kernels {

/// Computes `dx` for an activation of this `kind`, from kGelu to kTanh. `x` is its input, or for
/// kSigmoid and kTanh its result.
void activation_gradient(Step::Kind kind, const float* x, const float* dy, int64_t count,
                         float* dx);

/// Computes the gradient of a convolution's weights, which are `outputs` rows for so many `groups`.
void filter_gradient(const Windows& windows, int64_t outputs, int64_t groups, const float* x,
                     const float* dy, float* dw);

/// Takes the maximum of windows without depth, and its position in the plane. As in libtorch, the
/// first of equal numbers wins, and the last NaN. Returns false if a window has only -infinity.
bool pool_with_positions(const Windows& windows, const float* x, float* y, int64_t* positions);

/// The input of a norm, and its statistics.
struct Norm {
  /// The input is [batch, channels, plane]. A layer norm's plane is 1.
  const float* x = nullptr;
  int64_t batch = 0, channels = 0, plane = 1;
  /// This has a number for each channel, or is null.
  const float* weight = nullptr;
  /// These have a number for each channel in a batch norm, and for each row in a layer norm. An RMS
  /// norm has no means.
  const float *means = nullptr, *scales = nullptr;
};
/// Where a norm's gradients go. `dx` may be null.
struct NormGradients {
  float *dx = nullptr, *dweight = nullptr, *dbias = nullptr;
};
/// Normalizes each channel by its own mean and variance, and writes those. `bias` may be null.
void batch_norm(const Norm& norm, const float* bias, float epsilon, float* means, float* variances,
                float* y);
void batch_norm_gradient(const Norm& norm, const float* dy, const NormGradients& gradients);
void layer_norm_gradient(const Norm& norm, const float* dy, const NormGradients& gradients);

/// Writes two numbers for each row: its maximum, and the logarithm of the sum of e^(x - maximum).
void log_sums(const Rows& x, float* sums);
/// Computes dx = (softmax(x) - `uniform`) * dy, with a `dy` and two `sums` for each row. `dx` may
/// be the memory of `x`.
void log_sums_gradient(const Rows& x, const float* sums, float uniform, const float* dy, float* dx);

struct AttentionGradients {
  /// The result of attention, and its gradient. Their last strides must be 1.
  Matrices y, dy;
  const float* log_sums = nullptr;
  /// These are [samples, positions, heads, width], with the keys' own number of heads.
  float *queries = nullptr, *keys = nullptr, *values = nullptr;
};
/// The first step must scale the scores, and any other must add to them.
void attention_gradient(const Attention& attention, const AttentionGradients& gradients);

/// What backward through a Recurrence needs. All are [length, batch, any].
struct RecurrenceGradients {
  /// The hidden states and the cells with which each time step began.
  const float *hidden_before = nullptr, *cells_before = nullptr;
  const float* dy = nullptr;
  /// The gradients of the two shares of the gates. For an LSTM they are one and the same.
  float *of_input = nullptr, *of_hidden = nullptr;
};
/// The recurrence must have its `kept_gates`. Its states hold the gradients of the last ones, and
/// get those of the first.
void recurrence_gradient(const Recurrence& recurrence, const RecurrenceGradients& gradients);

}  // namespace blockgraph::detail::kernels
