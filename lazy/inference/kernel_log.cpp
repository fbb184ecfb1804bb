#include "blockgraph/lazy/inference/kernel_log.h"

#include <fmt/format.h>

#include <algorithm>

namespace blockgraph::detail {

KernelLog::Timer::Timer(KernelLog* log, size_t op, std::string_view kernel)
    : log_(log), op_(op), kernel_(kernel) {
  if (log == nullptr) return;
  log->entries[op].kernel = kernel;
  counted_ = log->counted_;
  start_ = std::chrono::steady_clock::now();
}

KernelLog::Timer::~Timer() {
  if (log_ == nullptr) return;
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start_;
  const double own = std::max(0.0, time.count() - (log_->counted_ - counted_));
  log_->entries[op_].seconds += own;
  log_->counted_ += own;
}

void KernelLog::Timer::include(size_t op) const {
  if (log_ != nullptr && op != op_)
    log_->entries[op].kernel = fmt::format("fused into {}", kernel_);
}

// A graph has a few nodes that are no calls of ops, and lacks a few calls, such as those that make
// a literal. So each node takes the next call of its op, if that is near.
std::vector<const KernelLog::Entry*> KernelLog::entries_of(const GraphData& graph) const {
  constexpr std::ptrdiff_t kMostSkipped = 16;
  std::vector<const Entry*> found;
  auto next = entries.begin();
  for (const NodeData& node : graph.nodes) {
    const auto end = next + std::min(kMostSkipped, entries.end() - next);
    const auto match =
        std::find_if(next, end, [&](const Entry& each) { return each.op == node.op; });
    found.push_back(match != end ? &*match : nullptr);
    if (match != end) next = match + 1;
  }
  return found;
}

}  // namespace blockgraph::detail
