#include "blockgraph/lazy/tensor/fast_kernels.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>

#include <atomic>
#include <map>
#include <mutex>

#include "blockgraph/lazy/tensor/kept_memory.h"

namespace blockgraph::detail {
namespace {

/// The nodes that were made with the fast kernels on. A thread numbers its nodes in order, so they
/// are a few ranges, and no node has to be visited or changed.
class FastNodes {
 public:
  static FastNodes& get() {
    static auto* const nodes = new FastNodes;
    return *nodes;
  }

  /// Says whether this thread's nodes from this `number` on are among them.
  void turn(uint64_t number, bool on) {
    const Key key(at::RecordFunction::currentThreadId(), number);
    const std::scoped_lock lock(mutex_);
    auto last = find(key);
    if (on && last != ranges_.end() && last->second.end >= number) {
      last->second = {kOpen, ++stamp_};
    } else if (on) {
      ranges_[key] = {kOpen, ++stamp_};
    } else if (last != ranges_.end() && last->second.end == kOpen) {
      last->first == key ? void(ranges_.erase(last)) : void(last->second.end = number);
    }
    has_any_ = !ranges_.empty();
    if (ranges_.size() < 2 * kKept) return;
    // Should one of these ever run, it gets libtorch's kernels.
    std::erase_if(ranges_, [&](const auto& range) {
      return range.second.end != kOpen && range.second.stamp + kKept < stamp_;
    });
  }

  bool contains(const torch::autograd::Node& node) {
    if (!has_any_) return false;
    const std::scoped_lock lock(mutex_);
    const auto range = find({node.thread_id(), node.sequence_nr()});
    return range != ranges_.end() && node.sequence_nr() < range->second.end;
  }

 private:
  /// A thread, and the number of a node.
  using Key = std::pair<uint64_t, uint64_t>;
  struct Range {
    uint64_t end, stamp;
  };
  static constexpr uint64_t kOpen = std::numeric_limits<uint64_t>::max();
  static constexpr size_t kKept = 32768;

  /// Returns the last range of the key's thread that does not begin after it.
  std::map<Key, Range>::iterator find(const Key& key) {
    const auto next = ranges_.upper_bound(key);
    const bool has_one = next != ranges_.begin() && std::prev(next)->first.first == key.first;
    return has_one ? std::prev(next) : ranges_.end();
  }

  std::mutex mutex_;
  std::map<Key, Range> ranges_;
  uint64_t stamp_ = 0;
  std::atomic<bool> has_any_ = false;
};

struct KernelChoice {
  bool is_on = false, is_banned = false;
  /// The node that was running when `is_on` was set. Under any other, that node's own choice holds.
  const torch::autograd::Node* node = nullptr;
};
thread_local KernelChoice kernel_choice;

void turn_fast_kernels(bool on) {
  if (on) start_keeping_memory();
  if (std::exchange(kernel_choice.is_on, on) != on)
    FastNodes::get().turn(at::sequence_number::peek(), on);
}

}  // namespace

FastKernels::FastKernels(bool on)
    : was_on_(kernel_choice.is_on),
      outer_node_(std::exchange(kernel_choice.node, torch::autograd::get_current_node().get())) {
  turn_fast_kernels(on && !kernel_choice.is_banned);
}

FastKernels::~FastKernels() {
  turn_fast_kernels(was_on_);
  kernel_choice.node = outer_node_;
}

bool FastKernels::are_on() {
  if (kernel_choice.is_banned) return false;
  const auto node = torch::autograd::get_current_node();
  return !node || node.get() == kernel_choice.node ? kernel_choice.is_on : are_for(*node);
}

bool FastKernels::are_for(const torch::autograd::Node& node) {
  return FastNodes::get().contains(node);
}

void FastKernels::extend_to_last_node() {
  if (kernel_choice.is_on) return;
  FastNodes::get().turn(at::sequence_number::peek() - 1, true);
  FastNodes::get().turn(at::sequence_number::peek(), false);
}

FastKernels::Ban::Ban() : was_banned_(std::exchange(kernel_choice.is_banned, true)) {}
FastKernels::Ban::~Ban() { kernel_choice.is_banned = was_banned_; }

}  // namespace blockgraph::detail
