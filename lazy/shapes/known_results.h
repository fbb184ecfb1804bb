#pragma once

#include <c10/util/hash.h>

#include <unordered_map>

#include "blockgraph/lazy/graph/kernel_settings.h"
#include "blockgraph/lazy/shapes/dispatch.h"

namespace blockgraph::detail {

/// Remembers the types that ops have given, since most models repeat a layer and a pipeline repeats
/// forward. A remembered result that requires grad has a stand-in for its history, which throws if
/// it is run.
class KnownResults {
 public:
  /// Is `run_lazily`, unless the op has made one new tensor from such arguments before.
  Effects run(const c10::OperatorHandle& op, Stack& stack);
  /// Forgets all if the choice of kernels has changed, or if it has grown large.
  void refresh();

 private:
  using Signature = std::vector<int64_t>;
  std::unordered_map<c10::OperatorHandle,
                     std::unordered_map<Signature, TensorType, c10::hash<Signature>>>
      types_;
  size_t size_ = 0;
  KernelSettings settings_;
  /// It is kept from op to op, for its memory.
  Signature signature_;
};

}  // namespace blockgraph::detail
