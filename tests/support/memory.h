#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <mutex>
#include <unordered_map>

namespace support {

/// Counts the bytes that libtorch allocates on the CPU, once it has first been asked for.
class TensorMemory : public c10::Allocator {
 public:
  static TensorMemory& get() {
    static auto* const memory = new TensorMemory;
    return *memory;
  }

  int64_t live() {
    const std::scoped_lock lock(mutex_);
    return live_;
  }

  /// How far the bytes peak above what they are now.
  template <class Action>
  int64_t peak_of(Action action) {
    const int64_t before = peak_ = live();
    action();
    return peak_ - before;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    const std::scoped_lock lock(mutex_);
    live_ += sizes_[data] = static_cast<int64_t>(bytes);
    peak_ = std::max(peak_, live_);
    return {data, data, &release, at::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  TensorMemory() { c10::SetCPUAllocator(this, /*priority=*/1); }
  static void release(void* data) {
    const std::scoped_lock lock(get().mutex_);
    if (const auto entry = get().sizes_.extract(data)) get().live_ -= entry.mapped();
    c10::free_cpu(data);
  }

  std::mutex mutex_;
  std::unordered_map<void*, int64_t> sizes_;
  int64_t live_ = 0, peak_ = 0;
};

/// The bytes that a forward leaves allocated, but for its result.
template <class Forward>
int64_t held_by(Forward forward) {
  const int64_t before = TensorMemory::get().live();
  const auto result = forward();
  return TensorMemory::get().live() - before - static_cast<int64_t>(result.nbytes());
}

}  // namespace support
