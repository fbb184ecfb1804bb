#pragma once

#include "blockgraph/lazy/graph/arguments.h"
#include "blockgraph/lazy/hooks/hook_table.h"
#include "blockgraph/scope/error.h"
#include "blockgraph/scope/placement/live_placer.h"

namespace blockgraph::detail {

/// An error whose message names a hook's block, and not the op at which the hook was due.
class HookError : public Error {
 public:
  using Error::Error;
};

/// Says in which calls of blocks each op of one forward runs, and throws where that is a guess for
/// a block with hooks or between two precisions. A hook has to act before the ops to come are
/// known, so its borders are checked twice: as each op comes, and with hindsight at the end.
class Borders {
 public:
  /// What a refusal says of a block whose precision makes its borders matter.
  static constexpr std::string_view kOtherPrecision = "has another precision than a neighbour";

  /// Hears of guards through `host`, which places the same forward for other purposes.
  Borders(const ModuleIndex& index, const HookTable& table, Placer& host);
  Borders(const Borders&) = delete;
  Borders& operator=(const Borders&) = delete;
  ~Borders() { host_.twin = nullptr; }

  /// Notes an op, of which the caller then fills in what it reads.
  ObservedOp& observe(const c10::OperatorHandle& op);
  /// Returns the calls around that op, the outermost first.
  std::span<const LivePlacer::Call> place();
  int last_op() const { return placer_.op_count() - 1; }
  const CallStack& last_stack() const { return placer_.stack_of(last_op()); }
  bool lacks_debug_info() const { return last_.opaque; }
  /// Returns the precision of the block in which the last op was placed.
  std::optional<at::ScalarType> precision() const { return last_.scope->precision(); }
  void confirm();

 private:
  /// Returns the blocks with hooks around `scope`, other than the root.
  std::vector<int> hooked_around(const Scope* scope) const;
  /// Returns a block with hooks that an op with this guessed `site` may or may not be in, or kNone.
  int find_doubted(const Site& site) const;
  int block_of(const Scope& innermost) const;
  /// Throws unless an op that was placed in the scope `chosen` has that one's precision at this
  /// `site`.
  void confirm_precision(const Scope& chosen, const Site& site) const;
  /// The block is `what` the message says, and `otherwise` is the remedy where no guard can be
  /// added.
  [[noreturn]] void refuse(int block, const Site& site, std::string_view what = "has a hook",
                           std::string_view otherwise = "Hook the block before or after it") const;
  [[noreturn]] void refuse_precision(int block, const Site& site) const;

  const ModuleIndex& index_;
  const HookTable& table_;
  Placer& host_;
  Placer placer_;
  LivePlacer live_;
  Site last_;
  /// The scope of each op as it came, and a digest of their blocks.
  std::vector<ScopePtr> scopes_;
  uint64_t digest_ = 0;
};

}  // namespace blockgraph::detail
