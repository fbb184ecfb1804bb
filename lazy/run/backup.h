#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>
#include <c10/core/InferenceMode.h>

namespace blockgraph::detail {

/// A tensor as it was, down to its version.
class Backup {
 public:
  explicit Backup(const at::Tensor& original)
      : tensor_(original),
        alias_(original.tensor_data()),
        data_(alias_.clone()),
        version_(original.is_inference() ? 0 : original._version()) {}

  void restore() const {
    const c10::InferenceMode mode(tensor_.is_inference());
    const at::NoGradGuard no_grad;
    alias_.copy_(data_);
    tensor_.set_data(alias_);
    if (tensor_.is_inference()) return;
    c10::VariableVersion counter = tensor_.unsafeGetTensorImpl()->version_counter();
    counter.set_version(version_);
  }

 private:
  at::Tensor tensor_, alias_, data_;
  int64_t version_;
};

}  // namespace blockgraph::detail
