#include "blockgraph/scope/placement/open_stretches.h"

#include <algorithm>
#include <map>
#include <range/v3/action/sort.hpp>
#include <range/v3/action/unique.hpp>
#include <unordered_map>
#include <unordered_set>

namespace blockgraph::detail {
namespace {

using Kind = Outline::Kind;

bool is_collection(const Outline::Block& block) {
  return block.kind == Kind::kSequential || block.kind == Kind::kContainer;
}

/// Finds the blocks that an op could be in, given the tensors that are read before and after it.
class Fitter {
 public:
  Fitter(const Outline& outline, const Candidates& candidates)
      : outline_(outline), candidates_(candidates) {}

  /// Either op is null at an end of the trace. Unless a block may be called `again`, the stretch
  /// stays within the innermost block that holds the tensors of both.
  void begin_stretch(const ObservedOp* before, const ObservedOp* after, bool again) {
    before_ = holders(before);
    after_ = holders(after);
    fits_.clear();
    within_ = 0;
    const auto owner = [](const ObservedOp* op) { return op->owners.front().front(); };
    if (again || before == nullptr || after == nullptr) return;
    for (within_ = owner(before); !outline_.contains(within_, owner(after));)
      within_ = at(within_).parent;
  }

  const std::vector<int>& fit(std::span<const Step> steps) {
    const auto [entry, is_new] = fits_.try_emplace(steps.data());
    if (!is_new) return entry->second;
    std::vector<int> running{0};
    for (size_t depth = 0; depth < steps.size(); ++depth) {
      const Step& step = steps[depth];
      if (step.opaque) add_unseen(running);
      if (step.kind == Step::Kind::kGuard) running.assign(step.blocks.begin(), step.blocks.end());
      if (step.kind != Step::Kind::kMethod) continue;
      // A method is a block's own helper unless that block is already running it.
      bool recurs = false;
      for (size_t outer = depth; outer > 0 && steps[outer - 1].class_id == step.class_id; --outer)
        recurs |= steps[outer - 1].function == step.function;
      std::vector<int> next;
      for (const int block : running) {
        if (candidates_.is_temporary(step) || (!recurs && candidates_.matches(block, step)))
          next.push_back(block);
        add_callees(block, step, next);
      }
      running = std::move(next) | ranges::actions::sort | ranges::actions::unique;
    }
    const bool unseen = std::ranges::any_of(steps, &Step::opaque);
    std::erase_if(running, [&](int b) {
      return (is_collection(at(b)) && !has_own_code(b)) ||
             (unseen && !outline_.contains(within_, b));
    });
    return entry->second = std::move(running);
  }

 private:
  const Outline::Block& at(int block) const { return outline_.blocks[block]; }
  bool has_own_code(int block) const {
    return !outline_.classes[at(block).classes.front()].starts_with("torch::nn::");
  }

  /// The blocks that hold a tensor that `op` reads, and their ancestors, sorted.
  std::vector<int> holders(const ObservedOp* op) const {
    std::vector<int> blocks;
    if (op == nullptr) return blocks;
    for (const auto owners : op->owners) {
      for (const int owner : owners) {
        for (int b = owner; b != kNone; b = at(b).parent) blocks.push_back(b);
      }
    }
    return std::move(blocks) | ranges::actions::sort | ranges::actions::unique;
  }

  /// Adds the children of `parent` that can be running in this stretch.
  void add_children(int parent, std::vector<int>& blocks) {
    const std::vector<int>& all = at(parent).children;
    const bool ordered = at(parent).kind == Kind::kSequential && at(parent).has_tensors;
    const auto add_row = [&](auto child, const auto& end) {
      for (; child != end && !at(*child).has_tensors; ++child) blocks.push_back(*child);
    };
    for (const std::vector<int>* holding : {&before_, &after_}) {
      for (const int holder : *holding) {
        if (at(holder).parent != parent) continue;
        blocks.push_back(holder);
        const auto place = std::ranges::lower_bound(all, holder);
        if (ordered && holding == &before_) add_row(place + 1, all.end());
        if (ordered && holding == &after_) add_row(std::reverse_iterator(place), all.rend());
      }
    }
    if (ordered) return;
    const auto [bare, is_new] = bare_children_.try_emplace(parent);
    if (is_new) {
      std::ranges::copy_if(all, std::back_inserter(bare->second),
                           [&](int child) { return !at(child).has_tensors; });
    }
    blocks.insert(blocks.end(), bare->second.begin(), bare->second.end());
  }

  /// Adds the blocks below those `running` whose methods the compiler may have inlined.
  void add_unseen(std::vector<int>& running) {
    for (std::vector<int> todo = running; !todo.empty();) {
      std::vector<int> children;
      for (const int block : todo) add_children(block, children);
      std::erase_if(children,
                    [&](int b) { return at(b).kind != Kind::kUser && !is_collection(at(b)); });
      todo = std::move(children) | ranges::actions::sort | ranges::actions::unique;
      running.insert(running.end(), todo.begin(), todo.end());
    }
    running |= ranges::actions::sort | ranges::actions::unique;
  }

  void add_callees(int parent, const Step& method, std::vector<int>& blocks) {
    const auto [entry, is_new] =
        spelled_.try_emplace({parent, method.class_id, method.source.data()});
    std::vector<int>& spelled = entry->second;
    if (is_new && !is_collection(at(parent))) spelled = candidates_.spelled_out(parent, method);
    if (spelled.size() == 1) return blocks.push_back(spelled.front());
    std::vector<int> children;
    add_children(parent, children);
    for (size_t i = 0; i < children.size(); ++i) {
      const int child = children[i];
      const bool is_named = spelled.empty() || std::ranges::binary_search(spelled, child);
      if (candidates_.matches(child, method) && is_named) {
        blocks.push_back(child);
      } else if (at(child).kind == Kind::kContainer || !spelled.empty()) {
        add_children(child, children);
      }
    }
  }

  const Outline& outline_;
  const Candidates& candidates_;
  std::vector<int> before_, after_;
  int within_ = 0;
  std::unordered_map<const Step*, std::vector<int>> fits_;
  std::unordered_map<int, std::vector<int>> bare_children_;
  std::map<std::tuple<int, int, const char*>, std::vector<int>> spelled_;
};

class Checker {
 public:
  Checker(const Outline& outline, const Candidates& candidates, std::span<const ObservedOp> ops,
          Attribution& attribution)
      : outline_(outline), ops_(ops), attribution_(attribution), fitter_(outline, candidates) {
    for (int b = 0; b < std::ssize(outline.blocks); ++b) {
      any_bare_item_ |= is_in_bare_item(b);
      any_sequential_ |= at(b).kind == Kind::kSequential;
    }
  }

  /// The op at `end`, if there is one, reads a block's tensor, and so does the one before `begin`.
  void check(size_t begin, size_t end) {
    const ObservedOp* after = end < ops_.size() ? &ops_[end] : nullptr;
    const ObservedOp* before = begin > 0 ? &ops_[begin - 1] : nullptr;
    bool again = false;
    if (after != nullptr) {
      for (const auto owners : after->owners) again |= !read_.insert(owners.data()).second;
      doubt_unseen_owner(end);
    }
    const auto is_shared = [](const ObservedOp* op) {
      return op != nullptr && op->owners.front().size() > 1;
    };
    const bool shared_tensor = is_shared(before) || is_shared(after);
    if (begin == end ||
        (!any_bare_item_ && !any_sequential_ && !shared_tensor && !is_opaque(begin)))
      return;
    fitter_.begin_stretch(before, after, again || shared_tensor);
    calls_.clear();
    for (size_t op = begin; op < end; ++op) calls_[chosen(op)].insert(attribution_.ops[op].call);
    bool open = false;
    for (size_t op = begin; op < end && !open; ++op)
      open = !is_certain(op) && ((shared_tensor && !is_in_order(op)) || is_open(op, again));

    std::map<std::tuple<const Step*, int, const void*>, Doubt> shared;
    for (size_t op = begin; op < end && open; ++op) {
      if (is_certain(op)) continue;
      Doubt& doubt = attribution_.ops[op].doubt;
      Doubt& wider = shared[{ops_[op].steps.data(), chosen(op), doubt.get()}];
      if (!wider) wider = widened(op, fitter_.fit(ops_[op].steps));
      doubt = wider;
    }
  }

 private:
  const Outline::Block& at(int block) const { return outline_.blocks[block]; }
  int chosen(size_t op) const { return attribution_.calls[attribution_.ops[op].call].block; }
  bool is_opaque(size_t op) const { return std::ranges::any_of(ops_[op].steps, &Step::opaque); }

  template <class Predicate>
  bool all_fits(size_t op, Predicate predicate) {
    return std::ranges::all_of(fitter_.fit(ops_[op].steps), predicate);
  }
  bool is_certain(size_t op) {
    return all_fits(op, [&](int b) { return at(b).module == at(chosen(op)).module; });
  }

  /// Whether the blocks that fit `op` lie in different items of the root, which is a Sequential and
  /// so runs each of them once and in order.
  bool is_in_order(size_t op) {
    std::unordered_set<int> items;
    return at(0).kind == Kind::kSequential && all_fits(op, [&](int b) {
             while (at(b).parent > 0) b = at(b).parent;
             return at(b).has_tensors && items.insert(b).second;
           });
  }

  /// Whether the block lies in, or is, an item without tensors of a Sequential or a list.
  bool is_in_bare_item(int block) const {
    for (; at(block).parent != kNone && !at(block).has_tensors; block = at(block).parent) {
      if (is_collection(at(at(block).parent))) return true;
    }
    return false;
  }

  /// Whether neither the code nor counting can have told apart the blocks that fit `op`.
  bool is_open(size_t op, bool again) {
    const Outline::Block& block = at(chosen(op));
    if (!std::ranges::binary_search(fitter_.fit(ops_[op].steps), chosen(op))) return true;
    const auto is_several = [](const Doubt& doubt) { return doubt && doubt->size() > 1; };
    const Attribution::Op& placed = attribution_.ops[op];
    const bool doubted =
        is_several(placed.doubt) || is_several(attribution_.calls[placed.call].doubt);
    const bool regular = !again && !doubted;
    if (is_opaque(op) &&
        (!regular || !all_fits(op, [&](int b) { return at(b).classes == block.classes; })))
      return true;
    if (all_fits(op, [&](int b) { return !is_in_bare_item(b); }))
      return any_bare_item_ && (is_opaque(op) || (again && doubted));
    if (ops_[op].steps.back().opaque) return true;
    const auto had_to_run_and_ran_once = [&](int b) {
      const Outline::Block& parent = at(at(b).parent);
      return parent.kind == Kind::kSequential && parent.has_tensors && calls_[b].size() == 1;
    };
    return !all_fits(op, [&](int b) {
      return at(b).parent == block.parent && !at(b).has_tensors;
    }) && !all_fits(op, [&](int b) { return b != 0 && had_to_run_and_ran_once(b); });
  }

  Doubt widened(size_t op, std::vector<int> blocks) const {
    blocks.push_back(chosen(op));
    if (const Doubt& doubt = attribution_.ops[op].doubt)
      blocks.insert(blocks.end(), doubt->begin(), doubt->end());
    return doubt_of(std::move(blocks));
  }

  /// A block that reads a tensor from outside itself may be hiding the inlined method of its owner.
  void doubt_unseen_owner(size_t op) {
    if (!ops_[op].steps.back().opaque) return;
    std::vector<int> blocks;
    for (const auto owners : ops_[op].owners)
      blocks.insert(blocks.end(), owners.begin(), owners.end());
    if (std::ranges::none_of(blocks, [&](int b) { return outline_.contains(chosen(op), b); }))
      attribution_.ops[op].doubt = widened(op, std::move(blocks));
  }

  const Outline& outline_;
  std::span<const ObservedOp> ops_;
  Attribution& attribution_;
  Fitter fitter_;
  bool any_bare_item_ = false, any_sequential_ = false;
  /// The owners of the tensors that were read so far.
  std::unordered_set<const int*> read_;
  /// The calls of each block in this stretch.
  std::unordered_map<int, std::unordered_set<int>> calls_;
};

}  // namespace

void doubt_open_stretches(const Outline& outline, const Candidates& candidates,
                          std::span<const ObservedOp> ops, Attribution& attribution) {
  Checker checker(outline, candidates, ops, attribution);
  for (size_t begin = 0, end = 0; begin < ops.size(); begin = ++end) {
    while (end < ops.size() && ops[end].owners.empty()) ++end;
    checker.check(begin, end);
  }
}

}  // namespace blockgraph::detail
