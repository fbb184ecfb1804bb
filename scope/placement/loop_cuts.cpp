#include "blockgraph/scope/placement/loop_cuts.h"

#include <c10/util/hash.h>

#include <algorithm>
#include <iterator>
#include <limits>
#include <optional>
#include <tuple>
#include <unordered_set>

namespace blockgraph::detail {
namespace {

/// How control got from one op to the next, at the outermost step where they part.
struct Jump {
  size_t level = std::numeric_limits<size_t>::max();
  /// Lines moved up; negative when moving down, 0 if none or unknown.
  int64_t back = 0;
  int64_t target = 0;

  /// An outer function jumping back is likelier a new call than an inner one, and so is a jump to
  /// an earlier line, since a loop inside the call begins further down.
  bool beats(const Jump& other) const {
    return std::tuple(level, target, -back) < std::tuple(other.level, other.target, -other.back);
  }
};

class LoopCutter {
 public:
  LoopCutter(std::span<const ObservedOp> ops, size_t depth,
             std::span<const std::vector<int>> anchors)
      : ops_(ops), depth_(depth), anchors_(anchors) {
    for (size_t i = 0; i < ops.size(); ++i) {
      uint64_t path = 0;
      for (const Step& step : ops[i].steps.subspan(depth + 1)) {
        path = c10::hash_combine(path, step.site);
      }
      paths_.push_back(path);
      if (!anchors[i].empty()) anchored_.push_back(i);
    }
  }

  std::vector<Run> cut() {
    return anchored_.empty() ? cut_where_first_op_recurs() : cut_by_anchors();
  }

 private:
  std::vector<Run> cut_where_first_op_recurs() const {
    std::vector<Run> runs;
    for (size_t i = 0; i < ops_.size(); ++i) {
      if (paths_[i] == paths_[0]) runs.push_back({.begin = i, .sure_begin = i});
      runs.back().end = runs.back().sure_end = i + 1;
    }
    return runs;
  }

  std::vector<Run> cut_by_anchors() {
    head_ = std::span(paths_).first(anchored_.front());
    tail_ = std::span(paths_).subspan(anchored_.back() + 1);
    in_head_.insert(head_.begin(), head_.end());
    in_tail_.insert(tail_.begin(), tail_.end());

    std::vector<Run> runs{{.blocks = anchors_[anchored_.front()]}};
    size_t first = anchored_.front();
    size_t last = first;
    for (const size_t op : std::span(anchored_).subspan(1)) {
      std::vector<int> common;
      std::ranges::set_intersection(runs.back().blocks, anchors_[op], std::back_inserter(common));
      if (!common.empty() && !repeats_call(runs.back().begin, first, last, op)) {
        runs.back().blocks = std::move(common);
      } else if (common.empty() && borrows_tensor(last, op)) {
        continue;
      } else {
        const auto [cut, earliest, latest] = find_cut(last, op);
        runs.back().end = cut;
        runs.back().sure_end = earliest;
        runs.push_back({.begin = cut, .blocks = anchors_[op], .sure_begin = latest});
        first = op;
      }
      last = op;
    }
    const size_t unfinished = start_of_failed_call(runs.back().begin, last);
    runs.back().end = runs.back().sure_end = unfinished;
    if (unfinished < ops_.size())
      runs.push_back({unfinished, ops_.size(), {}, unfinished, ops_.size()});
    return runs;
  }

  /// A call that threw before it read any tensor shows only by being back at the top of the callee.
  size_t start_of_failed_call(size_t begin, size_t last) const {
    const auto line = [&](size_t op) { return ops_[op].steps[depth_ + 1].line; };
    for (size_t op = last + 1; op < ops_.size() && ops_.back().failed; ++op) {
      if (line(op) <= line(begin) && line(op) < line(op - 1) && line(begin) <= line(op - 1))
        return op;
    }
    return ops_.size();
  }

  /// Whether `op` is the run's first anchor over again, and all that preceded it came again too.
  bool repeats_call(size_t begin, size_t first, size_t last, size_t op) const {
    const auto same = [](auto a, auto b) { return a.data() == b.data(); };
    if (paths_[op] != paths_[first]) return false;
    if (!std::ranges::equal(ops_[op].owners, ops_[first].owners, same)) return false;
    const auto gap = std::span(paths_).subspan(last + 1, op - last);
    return std::ranges::find(gap, paths_[begin]) != gap.end();
  }

  /// Whether the callee itself reads another block's tensor further down its body, as a head
  /// does that is handed the embedding's weight.
  bool borrows_tensor(size_t last, size_t op) const {
    if (ops_[op].steps[depth_ + 1].kind != Step::Kind::kOp) return false;
    for (size_t i = last + 1; i <= op; ++i) {
      const Jump jump = jump_to(i);
      if (jump.level == depth_ + 1 && jump.back >= 0) return false;
    }
    return ops_[op].steps[depth_ + 1].line > ops_[last].steps[depth_ + 1].line;
  }

  Jump jump_to(size_t op) const {
    const auto from = ops_[op - 1].steps;
    const auto to = ops_[op].steps;
    size_t level = depth_ + 1;
    const size_t deepest = std::min(from.size(), to.size()) - 1;
    while (level < deepest && from[level].site == to[level].site) ++level;
    if (from[level].line == 0 || to[level].line == 0) return {.level = level};
    return {level, int64_t{from[level].line} - int64_t{to[level].line}, to[level].line};
  }

  struct Cut {
    size_t at, earliest, latest;
  };

  /// Where the next call begins, between two anchors. The ops before the group's first anchor show
  /// how a call begins, and those after its last how one ends; source lines settle the rest.
  Cut find_cut(size_t last, size_t next) const {
    const auto gap = std::span(paths_).subspan(last + 1, next - last - 1);
    if (gap.size() == tail_.size() + head_.size() &&
        std::ranges::equal(gap.first(tail_.size()), tail_) &&
        std::ranges::equal(gap.last(head_.size()), head_)) {
      const size_t cut = last + 1 + tail_.size();
      return {cut, cut, cut};
    }
    size_t earliest = last + 1;
    size_t latest = earliest;
    int score = 0;
    int best = 0;
    for (size_t op = last + 1; op < next; ++op) {
      score += int{in_tail_.contains(paths_[op])} - int{in_head_.contains(paths_[op])};
      if (score > best) earliest = op + 1;
      if (score >= best) latest = op + 1;
      best = std::max(best, score);
    }
    if (const auto cut = largest_backward_jump(earliest, latest)) return {*cut, *cut, *cut};
    return {latest, earliest, latest};
  }

  std::optional<size_t> largest_backward_jump(size_t earliest, size_t latest) const {
    std::optional<size_t> cut;
    Jump largest;
    for (size_t op = earliest; op <= latest; ++op) {
      const Jump jump = jump_to(op);
      if (jump.back <= 0 || largest.beats(jump)) continue;
      cut = jump.beats(largest) ? std::optional(op) : std::nullopt;
      largest = jump;
    }
    return cut;
  }

  std::span<const ObservedOp> ops_;
  size_t depth_;
  std::span<const std::vector<int>> anchors_;
  /// For each op, a hash of its sites inside the callee.
  std::vector<uint64_t> paths_;
  std::vector<size_t> anchored_;
  std::span<const uint64_t> head_, tail_;
  std::unordered_set<uint64_t> in_head_, in_tail_;
};

}  // namespace

std::vector<Run> cut_into_calls(std::span<const ObservedOp> ops, size_t depth,
                                std::span<const std::vector<int>> anchors) {
  return LoopCutter(ops, depth, anchors).cut();
}

}  // namespace blockgraph::detail
