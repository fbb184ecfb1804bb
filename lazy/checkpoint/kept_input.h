#pragma once

#include <string>

#include "blockgraph/lazy/tensor/history.h"

namespace blockgraph::detail {

/// A tensor with the dtype, sizes, strides and offset of `tensor`, and no memory.
at::Tensor layout_of(const at::Tensor& tensor);

/// The bytes that a tensor from outside a checkpointed region had when an op of the region read it.
class KeptInput {
 public:
  enum class Way : uint8_t {
    /// Refers to the memory, of which the version shows every change.
    kReference,
    /// Refers to the memory and keeps a checksum, which also shows a change through a pointer.
    kChecksum,
    kCopy,
  };

  /// `name` is for messages, and may be empty.
  KeptInput(const at::Tensor& tensor, Way way, std::string_view name);

  /// For a tensor over the same memory: whether it lies within the bytes kept.
  bool covers(const at::Tensor& tensor) const;
  /// Takes a copy, since the memory is about to be written to.
  void detach();
  /// Drops the checksum, since no pointer to the memory has been handed out.
  void trust() { checksum_.reset(); }

  /// The tensor that was laid out like `layout`, over a copy of its own if `writable`. Throws, with
  /// the name of the `region`, if the bytes have changed.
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
