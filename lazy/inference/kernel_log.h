#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <chrono>

#include "blockgraph/lazy/graph/graph_data.h"

namespace blockgraph::detail {

/// What ran for each op of one call of an engine, and for how long.
class KernelLog {
 public:
  struct Entry {
    c10::OperatorHandle op;
    std::string kernel;
    double seconds = 0;
  };

  /// Gives an op the time until its end, less that of any timer within. It does nothing without a
  /// log.
  class Timer {
   public:
    Timer(KernelLog* log, size_t op, std::string_view kernel);
    Timer(const Timer&) = delete;
    Timer& operator=(const Timer&) = delete;
    ~Timer();

    /// Notes that the kernel does the work of another op too.
    void include(size_t op) const;

   private:
    KernelLog* log_;
    size_t op_;
    std::string_view kernel_;
    double counted_ = 0;
    std::chrono::steady_clock::time_point start_;
  };

  /// Returns the entry of each node of a `graph` of the same call, or null for one that has none.
  std::vector<const Entry*> entries_of(const GraphData& graph) const;

  std::vector<Entry> entries;

 private:
  /// The time that all entries have together.
  double counted_ = 0;
};

}  // namespace blockgraph::detail
