#pragma once

#include "blockgraph/blocks/train/shard_writer.h"
#include "blockgraph/blocks/train/training_folder.h"
#include "blockgraph/blocks/training_state.h"

// A user's values in a checkpoint, under the keys "value/TYPE/NAME" of each rank's state file.
namespace blockgraph::detail {

/// Throws for a value of a type that cannot be saved.
std::vector<SavedEntry> encode_values(const SavedValues& values);

/// The values of all ranks that saved a checkpoint. A rank has rank 0's for any that it lacks.
class ValuesOfRanks {
 public:
  /// Reads `stored` if it is a value.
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
