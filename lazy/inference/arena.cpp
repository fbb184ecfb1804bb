#include "blockgraph/lazy/inference/arena.h"

#include <c10/core/CPUAllocator.h>

#include <algorithm>

namespace blockgraph::detail {

void Arena::begin_call() {
  const std::scoped_lock lock(mutex_);
  in_use_ = 0;
}

at::DataPtr Arena::take(size_t bytes) {
  // malloc keeps smaller blocks by itself.
  constexpr size_t kLeastBytes = size_t{32} << 10;
  if (bytes < kLeastBytes) return c10::GetCPUAllocator()->allocate(bytes);
  const std::scoped_lock lock(mutex_);
  const auto fitting = std::ranges::find_if(
      idle_, [&](const Block& block) { return bytes <= block.bytes && block.bytes <= 2 * bytes; });
  std::unique_ptr<Block> block;
  if (fitting != idle_.end()) {
    block = std::make_unique<Block>(std::move(*fitting));
    idle_.erase(fitting);
    idle_bytes_ -= static_cast<int64_t>(block->bytes);
  } else {
    block =
        std::make_unique<Block>(c10::GetCPUAllocator()->allocate(bytes), bytes, weak_from_this());
  }
  in_use_ += static_cast<int64_t>(block->bytes);
  peak_ = std::max(peak_, in_use_);
  void* data = block->memory.get();
  return {data, block.release(), &give_back, at::kCPU};
}

void Arena::give_back(void* block) {
  const std::unique_ptr<Block> owned(static_cast<Block*>(block));
  const std::shared_ptr<Arena> arena = owned->arena.lock();
  if (!arena) return;
  const std::scoped_lock lock(arena->mutex_);
  const auto bytes = static_cast<int64_t>(owned->bytes);
  arena->in_use_ = std::max<int64_t>(0, arena->in_use_ - bytes);
  arena->idle_bytes_ += bytes;
  arena->idle_.push_front(std::move(*owned));
  for (; arena->idle_bytes_ > 2 * arena->peak_; arena->idle_.pop_back())
    arena->idle_bytes_ -= static_cast<int64_t>(arena->idle_.back().bytes);
}

}  // namespace blockgraph::detail
