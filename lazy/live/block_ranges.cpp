#include "blockgraph/lazy/live/block_ranges.h"

#include <torch/csrc/profiler/orchestration/observer.h>

#include "blockgraph/scope/text.h"

namespace blockgraph::detail {

bool BlockRanges::are_wanted() { return torch::profiler::impl::profilerEnabled(); }

void BlockRanges::move_to(const ScopePtr& innermost) {
  std::vector<ScopePtr> chain;
  for (ScopePtr scope = innermost; scope; scope = scope->previous()) chain.push_back(scope);
  std::ranges::reverse(chain);
  while (!open_.empty() &&
         (open_.size() > chain.size() || open_.back().first != chain[open_.size() - 1]))
    open_.pop_back();
  for (const ScopePtr& scope : std::span(chain).subspan(open_.size())) {
    const auto& [kept, range] = open_.emplace_back(
        scope, std::make_unique<at::RecordFunction>(at::RecordScope::USER_SCOPE));
    if (range->isActive()) range->before(display_path(*scope));
  }
}

}  // namespace blockgraph::detail
