#pragma once

#include <string>

#include "blockgraph/lazy/tensor/history.h"

namespace blockgraph::detail {

/// Returns a tensor with the dtype, sizes, strides and offset of `tensor`, and no memory.
at::Tensor layout_of(const at::Tensor& tensor);

/// The bytes that a tensor from outside a checkpointed region had when an op of the region read it.
class KeptInput {
 public:
  enum class Way : uint8_t {
    /// Refers to the memory, and relies on the tensor's version to show a change.
    kReference,
    /// Refers to the memory and keeps a checksum, which also shows a change through a pointer.
    kChecksum,
    kCopy,
  };

  /// `name` is for messages, and may be empty.
  KeptInput(const at::Tensor& tensor, Way way, std::string_view name);

  /// Whether `tensor`, which must be over the same storage, lies within the kept bytes, and their
  /// version shows no change.
  bool covers(const at::Tensor& tensor) const;
  /// Replaces the reference with a copy. It must be called before an op writes to the memory.
  void detach();
  /// Drops the checksum. That is safe if no pointer to the memory has been handed out.
  void trust() { checksum_.reset(); }

  /// Returns a tensor with `layout` over the kept bytes, or over a copy of them if `writable` is
  /// set. Throws an error that names `region` if the bytes have changed since forward.
  at::Tensor get(const at::Tensor& layout, bool writable, std::string_view region) const;

 private:
  /// Where `bytes_` begin in the original storage.
  int64_t begin_;
  at::Tensor bytes_;
  at::Tensor checksum_;
  VersionCheck version_;
  bool copied_ = false;
  bool changed_before_copy_ = false;
  std::string name_;
};

}  // namespace blockgraph::detail
