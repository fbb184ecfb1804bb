#pragma once

#include "blockgraph/blocks/train/shard_writer.h"
#include "blockgraph/blocks/train/training_folder.h"
#include "blockgraph/blocks/training_state.h"

// A user's values in a checkpoint, under the keys "value/TYPE/NAME" of each rank's state file.
namespace blockgraph::detail {

/// Turns each value into a tensor with its key. Throws for a value of a type that cannot be saved.
std::vector<SavedEntry> encode_values(const SavedValues& values);

/// Collects the values of the ranks that saved a checkpoint. Where a rank lacks a value, rank 0's
/// counts as its own.
class ValuesOfRanks {
 public:
  /// Reads `stored` as a value of `rank`, and does nothing if its key is not a value's.
  void read(int rank, const Checkpoint& file, const StoredTensor& stored);
  /// Returns the values for a rank that takes the place of `ranks`. Where those differ in a value,
  /// it is listed for each of them as "NAME@RANK".
  SavedValues in_place_of(std::span<const int> ranks) const;

 private:
  struct Value {
    std::string type;
    at::Tensor tensor;
  };

  /// For each name, the ranks that have it.
  std::map<std::string, std::map<int, Value>> values_;
};

}  // namespace blockgraph::detail
