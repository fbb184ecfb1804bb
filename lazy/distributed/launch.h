#pragma once

#include <optional>
#include <string>

namespace blockgraph::detail {

/// What a launcher has told this process of itself and the others.
struct Launch {
  int rank = 0, size = 1;
  /// Where rank 0 listens.
  std::string address;
  int port = 0;
  /// The launcher's variable for the process's number on its own machine.
  const char* local_rank_variable = nullptr;

  /// Reads the variables of torchrun, or else those of mpirun or srun. Throws if one is missing.
  static Launch from_environment();
  /// The index of this process's device, among `count` that it can see.
  int device_index(int count) const;
};

/// The value of an environment variable, which is empty if it is not set.
std::string environment_text(const char* name);

}  // namespace blockgraph::detail
