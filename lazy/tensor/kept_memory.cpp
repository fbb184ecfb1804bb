#include "blockgraph/lazy/tensor/kept_memory.h"

#include <c10/core/CPUAllocator.h>

#include <bit>
#include <list>
#include <mutex>

#include "blockgraph/lazy/tensor/fast_kernels.h"

namespace blockgraph::detail {
namespace {

class KeepingAllocator final : public c10::Allocator {
 public:
  static KeepingAllocator& get() {
    static auto* const allocator = new KeepingAllocator;
    return *allocator;
  }

  void install() {
    inner_ = c10::GetCPUAllocator();
    if (inner_->raw_deleter() != nullptr) c10::SetCPUAllocator(this);
  }

  c10::DataPtr allocate(size_t bytes) override {
    // malloc keeps smaller blocks by itself.
    constexpr size_t kLeastBytes = size_t{32} << 10;
    constexpr size_t kMostBytes = size_t{1} << 40;
    if (bytes < kLeastBytes || bytes > kMostBytes || !FastKernels::are_on())
      return inner_->allocate(bytes);
    const size_t step = std::bit_floor(bytes) / 32;
    void* data = take((bytes + step - 1) / step * step);
    return {data, data, &give_back, at::kCPU};
  }
  /// oneDNN frees all that it has allocated through this, whichever way that went.
  c10::DeleterFnPtr raw_deleter() const override { return &give_back; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    inner_->copy_data(to, from, bytes);
  }

  void release() {
    const std::scoped_lock lock(mutex_);
    peak_ = 0;
    trim(0);
  }

 private:
  struct Block {
    void* data;
    size_t bytes;
  };

  void* take(size_t bytes) {
    const std::scoped_lock lock(mutex_);
    const size_t peak = std::max(peak_, used_bytes_ + bytes);
    void* data = nullptr;
    if (const auto idle = std::ranges::find(idle_, bytes, &Block::bytes); idle != idle_.end()) {
      data = idle->data;
      idle_.erase(idle);
      idle_bytes_ -= bytes;
    } else {
      // What is in use and what is kept stay within a quarter more than the most that was ever in
      // use.
      trim(peak + peak / 4 - used_bytes_ - bytes);
      data = inner_->raw_allocate(bytes);
    }
    used_[data] = bytes;
    used_bytes_ += bytes;
    peak_ = peak;
    return data;
  }

  static void give_back(void* data) {
    KeepingAllocator& self = get();
    const std::scoped_lock lock(self.mutex_);
    const auto used = self.used_.extract(data);
    if (!used) return self.inner_->raw_deallocate(data);
    self.idle_.push_front({data, used.mapped()});
    self.used_bytes_ -= used.mapped();
    self.idle_bytes_ += used.mapped();
    self.trim(self.peak_ > 0 ? self.idle_bytes_ : 0);
  }

  void trim(size_t most_bytes) {
    // This bounds the search for a block.
    constexpr size_t kMostBlocks = 4096;
    for (; idle_bytes_ > most_bytes || idle_.size() > kMostBlocks; idle_.pop_back()) {
      inner_->raw_deallocate(idle_.back().data);
      idle_bytes_ -= idle_.back().bytes;
    }
  }

  c10::Allocator* inner_ = nullptr;
  std::mutex mutex_;
  std::unordered_map<void*, size_t> used_;
  /// The last one to be let go is first, since it is the likeliest to be in a cache.
  std::list<Block> idle_;
  size_t used_bytes_ = 0, idle_bytes_ = 0;
  /// The most that was in use since the last release. While it is zero, nothing is kept.
  size_t peak_ = 0;
};

}  // namespace

void start_keeping_memory() {
  static std::once_flag once;
  std::call_once(once, [] { KeepingAllocator::get().install(); });
}

void release_kept_memory() { KeepingAllocator::get().release(); }

}  // namespace blockgraph::detail
