#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/autograd/variable.h>

#include "blockgraph/lazy/tensor/history.h"

namespace blockgraph::detail {

/// A tensor as it was, down to its version and its history.
class Backup {
 public:
  explicit Backup(const at::Tensor& original)
      : tensor_(original),
        alias_(original.tensor_data()),
        data_(alias_.clone()),
        version_(original.is_inference() ? 0 : original._version()),
        history_(original.is_view() ? at::Tensor(original._base()) : original) {}

  void restore() const {
    const c10::InferenceMode mode(tensor_.is_inference());
    const at::NoGradGuard no_grad;
    alias_.copy_(data_);
    history_.restore();
    tensor_.set_data(alias_);
    if (tensor_.is_inference()) return;
    c10::VariableVersion counter = tensor_.unsafeGetTensorImpl()->version_counter();
    counter.set_version(version_);
  }

 private:
  /// A write in place gives a tensor, or the base of a view, a new grad_fn.
  class History {
   public:
    explicit History(const at::Tensor& tensor)
        : tensor_(tensor),
          function_(history_of(tensor)),
          output_(tensor.output_nr()),
          trained_leaf_(!function_ && tensor.requires_grad()) {}

    void restore() const {
      auto* meta = torch::autograd::impl::get_autograd_meta(tensor_);
      if (meta == nullptr) return;
      meta->grad_fn_ = function_;
      meta->output_nr_ = output_;
      meta->requires_grad_ = trained_leaf_;
    }

   private:
    at::Tensor tensor_;
    AutogradNode function_;
    uint32_t output_;
    bool trained_leaf_;
  };

  at::Tensor tensor_, alias_, data_;
  int64_t version_;
  History history_;
};

}  // namespace blockgraph::detail
