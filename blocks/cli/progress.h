#pragma once

#include <mutex>
#include <string>
#include <thread>

namespace blockgraph::cli {

/// Writes what the command is doing to stderr every two seconds, so that quick work stays silent.
class Progress {
 public:
  explicit Progress(bool is_quiet);
  void set(std::string activity);

 private:
  std::mutex mutex_;
  std::string activity_;
  /// It is the last member, so it stops before the others go.
  std::jthread reporter_;
};

}  // namespace blockgraph::cli
