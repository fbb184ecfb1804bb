#pragma once

#include <map>
#include <string_view>
#include <vector>

#include "blockgraph/scope/placement/outline.h"

namespace blockgraph::detail {

/// Answers which blocks a method on the stack could belong to.
class Candidates {
 public:
  /// `named[c]`: some frame showed class c by name, so a bare name is not of that class.
  Candidates(const Outline& outline, std::vector<bool> named)
      : outline_(outline), named_(std::move(named)) {}

  bool matches(int block, const Step& method) const;

  /// The blocks below `parent` that could run `method` and hold all that `op` reads, sorted.
  std::vector<int> holding(int parent, const Step& method, const ObservedOp& op) const;

  /// The nearest matches below `parent`: children, and the items of containers. With `deep`, every
  /// match that lies in no other match.
  std::vector<int> below(int parent, const Step& method, bool deep) const;

  /// Whether `block` has blocks, one within the other, of the classes that the `inner` steps show.
  bool could_run(int block, std::span<const Step> inner) const;
  /// `first` and the siblings right after it that have its class and no tensors, past any Identity.
  std::vector<int> row_from(int first) const;

  /// The matches below `parent` whose path the calling line spells out best, as in `a->act(x)`.
  std::vector<int> spelled_out(int parent, const Step& method) const;

  /// Whether the calling line constructs the method's class, as in `nn::ReLU()(x)`.
  bool is_temporary(const Step& method) const;

  /// Adds the user's blocks below `parent` that could run without any sign: no tensor, no frame.
  void add_invisible(int parent, std::vector<int>& blocks) const;

 private:
  const Outline& outline_;
  std::vector<bool> named_;
  mutable std::map<std::pair<int, const Step*>, bool> could_run_;
};

}  // namespace blockgraph::detail
