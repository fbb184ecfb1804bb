#pragma once

#include <atomic>

#include "blockgraph/blocks/trace_cache.h"
#include "blockgraph/blocks/tree.h"
#include "blockgraph/lazy/run/replay.h"

namespace blockgraph::detail {

/// Why a trace does not stand for a call.
struct Mismatch {
  /// Whether the call is the traced one in all that the user states, so that tracing it afresh is
  /// no surprise.
  bool incidental = false;
  std::string text;
};

struct TraceOptions {
  /// Whether attention's `equal(query, key)` may be taken as false without computing either.
  bool assume_unequal = true;
  /// Whether the parameters' grad() count among the members.
  bool watch_gradients = false;
};

/// One traced call, with all that must hold for its graph to stand for another.
class Trace {
 public:
  Trace(const Block& root, const Invocation& call, const TraceOptions& options);
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;

  const Graph& graph() const { return capture_.graph; }
  /// Whether it can stand for another call than the traced one.
  bool is_reusable() const;
  /// What makes the next call likely to need a trace of its own, if anything does.
  std::optional<std::string> why_short_lived() const;
  void warn_of_lasting_change() const;

  std::optional<Mismatch> check(const Invocation& call) const;
  /// For a call that passed `check`, or that has just been traced.
  Outcome replay(const Invocation& call) const;

 private:
  Capture record(const Invocation& call, const TraceOptions& options);
  std::string path_of(int module) const;
  std::optional<Mismatch> check_arguments(const Leaves& arguments) const;
  std::optional<Mismatch> check_model() const;
  std::optional<Mismatch> check_details(const Invocation& call) const;

  const Tree& tree_;
  uint64_t revision_;
  std::type_index types_;
  std::vector<std::string> names_;
  std::vector<Constant> constants_;
  std::vector<std::pair<const BlockData*, bool>> training_;
  size_t results_ = 0;
  Outcome shape_;
  Capture capture_;
  const GraphData& data_;
  Replay replay_;
  std::vector<ValueId> sources_;
  /// Whether an op addresses storage directly, so that offsets matter.
  bool uses_offsets_;
  mutable std::atomic<bool> replayed_ = false;
};

}  // namespace blockgraph::detail
