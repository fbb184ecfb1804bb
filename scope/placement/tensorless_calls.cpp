#include "blockgraph/scope/placement/tensorless_calls.h"

#include <algorithm>

namespace blockgraph::detail {
namespace {

class GapFiller {
 public:
  GapFiller(const Candidates& candidates, std::span<const ObservedOp> ops, size_t depth,
            std::span<const int> tensorless)
      : candidates_(candidates), ops_(ops), depth_(depth), tensorless_(tensorless) {}

  std::vector<int> able(std::span<const int> blocks, size_t op) const {
    std::vector<int> found;
    std::ranges::copy_if(blocks, std::back_inserter(found), [&](int b) {
      return candidates_.could_run(b, ops_[op].steps.subspan(depth_ + 1));
    });
    return found;
  }

  /// Shares out the ops from `begin` to `end`, which read no tensor: first to the last run so far,
  /// if there is one, then to blocks without tensors, and last to `next`, which may be null.
  void fill(size_t begin, size_t end, Run* next) {
    Run* last = calls.runs.empty() ? nullptr : &calls.runs.back();
    size_t last_until = begin;
    while (last != nullptr && last_until < end && !able(last->blocks, last_until).empty())
      ++last_until;
    size_t next_from = end;
    while (next != nullptr && next_from > begin && !able(next->blocks, next_from - 1).empty())
      --next_from;

    bool any = false;
    for (size_t op = begin; op < end; ++op) any |= !able(tensorless_, op).empty();
    // What none of the blocks could have run is that of a module outside the tree.
    if (!any && (last == nullptr || next == nullptr || next_from > last_until)) return;
    const size_t cut = last == nullptr ? begin : last->end;
    const size_t first =
        next_from <= last_until ? std::clamp(cut, next_from, last_until) : last_until;
    const size_t until = std::max(first, next_from);
    for (size_t op = begin; op < end && any; ++op) {
      std::vector<int> rivals = able(tensorless_, op);
      if (op < last_until) rivals.push_back(last->blocks.front());
      if (op >= next_from) rivals.push_back(next->blocks.front());
      if (rivals.size() > 1) calls.rivals[op] = std::move(rivals);
    }
    if (last != nullptr) {
      last->end = first;
      last->sure_end = any ? first : std::clamp(last->sure_end, next_from, first);
    }
    if (next != nullptr) {
      next->begin = until;
      next->sure_begin = any ? until : std::clamp(next->sure_begin, until, last_until);
    }
    add_runs(first, until);
  }

  LoopCalls calls;

 private:
  /// A call goes on until no block could have made all its ops, or its first op comes again.
  void add_runs(size_t begin, size_t end) {
    for (size_t op = begin; op < end; ++op) {
      Run* run = op == begin ? nullptr : &calls.runs.back();
      std::vector<int> fitting = run != nullptr ? able(run->fitting, op) : std::vector<int>();
      if (fitting.empty() || ops_[op].steps.data() == ops_[run->begin].steps.data()) {
        run = &calls.runs.emplace_back(Run{.begin = op, .sure_begin = op});
        fitting = able(tensorless_, op);
      }
      run->end = run->sure_end = op + 1;
      run->fitting = std::move(fitting);
    }
  }

  const Candidates& candidates_;
  std::span<const ObservedOp> ops_;
  size_t depth_;
  std::span<const int> tensorless_;
};

}  // namespace

LoopCalls find_tensorless_calls(const Candidates& candidates, std::span<const ObservedOp> ops,
                                size_t depth, std::span<const std::vector<int>> anchors,
                                std::vector<Run> runs, std::span<const int> tensorless) {
  GapFiller filler(candidates, ops, depth, tensorless);
  if (runs.back().blocks.empty()) {
    // The classes have to tell some blocks apart. If a call has thrown, its run stays as it is.
    bool telling = false;
    for (size_t op = 0; op < ops.size() && runs.front().blocks.empty(); ++op) {
      const size_t count = filler.able(tensorless, op).size();
      telling |= count > 0 && count < tensorless.size();
    }
    if (!telling) return {std::move(runs)};
    runs.clear();
  }
  size_t begin = 0;
  for (Run& run : runs) {
    size_t first = run.begin;
    size_t end = run.end;
    while (anchors[first].empty()) ++first;
    while (anchors[end - 1].empty()) --end;
    filler.fill(std::exchange(begin, end), first, &run);
    filler.calls.runs.push_back(std::move(run));
  }
  filler.fill(begin, ops.size(), nullptr);
  return std::move(filler.calls);
}

}  // namespace blockgraph::detail
