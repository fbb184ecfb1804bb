#pragma once

#include <c10/core/Allocator.h>

#include <list>
#include <memory>
#include <mutex>

namespace blockgraph::detail {

/// The memory for the results of one call at a time. A block that is let go is used again, which
/// spares the page faults of new memory. A block may outlive the call and the arena.
class Arena : public std::enable_shared_from_this<Arena> {
 public:
  void begin_call();
  at::DataPtr take(size_t bytes);

 private:
  struct Block {
    at::DataPtr memory;
    size_t bytes = 0;
    std::weak_ptr<Arena> arena;
  };

  static void give_back(void* block);

  std::mutex mutex_;
  /// The last one to be let go is first. Together they stay within twice `peak_`.
  std::list<Block> idle_;
  int64_t idle_bytes_ = 0;
  /// How much more is in use than when the call began, and the most that this has been in any call.
  int64_t in_use_ = 0, peak_ = 0;
};

}  // namespace blockgraph::detail
