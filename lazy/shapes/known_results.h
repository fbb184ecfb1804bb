#pragma once

#include <c10/util/hash.h>

#include <unordered_map>

#include "blockgraph/lazy/shapes/dispatch.h"

namespace blockgraph::detail {

/// Remembers the types that ops have given in one trace, since most models repeat a layer. A
/// remembered result that requires grad has a stand-in for its history, so this serves only traces
/// that are compared with another and then dropped.
class KnownResults {
 public:
  /// Is `run_lazily`, unless the op has made one new tensor from such arguments before.
  Effects run(const c10::OperatorHandle& op, Stack& stack);

 private:
  using Signature = std::vector<int64_t>;
  std::unordered_map<c10::OperatorHandle,
                     std::unordered_map<Signature, TensorType, c10::hash<Signature>>>
      types_;
};

}  // namespace blockgraph::detail
