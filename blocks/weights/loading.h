#pragma once

#include "blockgraph/blocks/weights.h"
#include "blockgraph/blocks/weights/safetensors.h"

namespace blockgraph::detail {

/// A function that is offered the `data` for a deferred `target`, in the target's layout. It
/// returns true to take the data for itself, and the target then stays deferred.
using KeepData = std::function<bool(const at::Tensor& target, const at::Tensor& data)>;

/// Returns this replica's rows of a stored tensor with the sizes of a sharded `parameter`, without
/// reading the others. They are laid out as its shard, and by default have its device and dtype.
at::Tensor read_own_rows(const at::Tensor& parameter, const Checkpoint& checkpoint,
                         const StoredTensor& stored, std::optional<at::Device> device,
                         std::optional<at::ScalarType> dtype = std::nullopt);

/// Implements `load_weights` in two steps, so that a failure while reading changes nothing.
class Loading {
 public:
  /// Reads and checks everything. `keep` may be null.
  Loading(const Part& part, const std::filesystem::path& source, const LoadOptions& options,
          const KeepData& keep = nullptr);
  /// Gives the model the data that has been read.
  LoadReport apply() &&;

 private:
  Part part_;
  std::optional<at::Device> device_;
  /// Each tensor of the model, with its new data.
  std::vector<std::pair<at::Tensor, at::Tensor>> loads_;
  /// The deferred tensors that `apply` has to materialize before it sets any data.
  std::vector<at::Tensor> computed_;
  LoadReport report_;
};

/// Returns the tensors of `part` that a file has to hold, each with the block that it is saved
/// under. A tied weight comes once, under the first of its blocks that `accepts` returns true for.
/// A null `accepts` accepts every block.
std::vector<std::pair<Block, at::Tensor>> weights_to_save(
    const Part& part, const std::function<bool(const Block&)>& accepts);

}  // namespace blockgraph::detail
