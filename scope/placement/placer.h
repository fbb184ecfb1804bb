#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "blockgraph/scope/placement/call_stack.h"
#include "blockgraph/scope/placement/outline.h"
#include "blockgraph/scope/recent.h"
#include "blockgraph/scope/root_scope.h"

namespace blockgraph::detail {

/// A tree of modules as the placer needs it.
struct ModuleIndex {
  Outline outline;
  /// Parallel to `outline.blocks`.
  std::vector<LabelPtr> labels;
  /// The paths of each module, by its address.
  std::unordered_map<const void*, std::vector<int>> paths;
};

/// Where one op ran.
struct Site {
  ScopePtr scope;
  SourceLocation location;
  /// Whether the user's code lacks debug info here, as opposed to there being no such code.
  bool opaque = false;
  Placement placement = Placement::kInferred;
  /// The blocks that a guess was among.
  std::shared_ptr<const std::vector<LabelPtr>> candidates;
};

/// "h.3.attn (gpt.cpp:88)"
std::string where(const Site& site);

/// The sites that `Placer::place` has found for the last few calls of one model. Placing follows
/// from what was observed alone, so a call that is observed to be the same gets them from here.
class KnownSites {
  friend class Placer;
  struct Key {
    uint64_t digest = 0;
    ScopePtr outer;
    std::vector<std::pair<BlockConfig, LabelPtr>> guards;
    bool operator==(const Key&) const = default;
  };
  Recent<std::pair<Key, std::vector<Site>>> calls_{8};
};

/// Notes the stack and the guards at each op of one call of a model, and afterwards says where each
/// ran.
class Placer final : public GuardListener {
 public:
  /// `entry` is an address in the frame from which the traced function is called.
  Placer(const ModuleIndex& index, const void* entry) : index_(index), entry_(entry) {}

  const void* entry() const { return entry_; }
  CallStack stack() const { return capture_stack(entry_); }
  /// Notes an op and returns its number. The caller fills in all of `op(number)` but the steps.
  int observe(CallStack stack, std::string_view op_name);
  ObservedOp& op(int number) { return ops_[number]; }
  int op_count() const { return static_cast<int>(ops_.size()); }
  const CallStack& stack_of(int number) const { return std::get<0>(*paths_[number]->key); }
  /// Fills in the steps of one op ahead of `place`, and returns a site that lacks only its scope.
  Site resolve(int number);
  /// The label of the region that a step of the kind kRegion enters from the scope `outer`.
  LabelPtr label_of_region(int region, const Scope& outer) const;

  ScopePtr enter_module(const void* module, const ScopePtr& current) override;
  void enter_block(const LabelPtr& block) override;
  void enter_region(std::string_view name, const BlockConfig& config) override;
  void leave() override;

  /// Returns a hash of all that has been observed.
  uint64_t digest() const;
  /// Returns the innermost line of the user's on a `stack`.
  static SourceLocation location_of(const CallStack& stack);
  /// A site for each op so far. The root's scope inherits from `outer`.
  std::vector<Site> place(const ScopePtr& outer);
  /// Does the same, unless `known` has a call with the same observations.
  const std::vector<Site>& place(const ScopePtr& outer, KnownSites& known);

  /// Whether guards note their call stack, which only the placing of ops needs.
  bool walks_at_guards = true;
  /// Another placer of the same call that is to hear of its guards, or null.
  Placer* twin = nullptr;

 private:
  struct Guard {
    CallStack stack;
    std::span<const int> blocks;
    bool in_own_method = false;
    /// A region has a name and a config, a parameter's scope a label.
    std::string name;
    BlockConfig config;
    LabelPtr label;
  };
  using PathKey = std::tuple<CallStack, std::vector<int>, std::string_view>;
  struct PathHash {
    size_t operator()(const PathKey& key) const;
  };
  struct Path {
    const PathKey* key = nullptr;
    std::vector<Step> steps;
    SourceLocation location;
    uint64_t hash = 0;
  };

  void push(Guard guard);
  Path trace_back(const CallStack& stack, std::string_view op_name) const;
  void find_steps(Path& path);

  const ModuleIndex& index_;
  const void* entry_;
  std::unordered_map<std::string_view, int> class_ids_;
  std::unordered_map<const BlockLabel*, int> blocks_by_label_;
  std::deque<Guard> all_guards_;
  /// The guards in force, as indices into `all_guards_`.
  std::vector<int> guards_;
  std::unordered_map<PathKey, Path, PathHash> distinct_;
  std::vector<Path*> paths_;
  std::vector<ObservedOp> ops_;
};

}  // namespace blockgraph::detail
