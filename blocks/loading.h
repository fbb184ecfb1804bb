#pragma once

#include "blockgraph/blocks/weights.h"

namespace blockgraph::detail {

/// Is offered the `data` for a deferred `target`, in the target's layout. If it returns true, the
/// target stays deferred.
using KeepData = std::function<bool(const at::Tensor& target, const at::Tensor& data)>;

/// Does what `load_weights` does. `keep` may be null.
LoadReport load_into(const Part& part, const std::filesystem::path& source,
                     const LoadOptions& options, const KeepData& keep);

}  // namespace blockgraph::detail
