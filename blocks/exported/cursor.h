#pragma once

#include <deque>

#include "blockgraph/scope/foreign_line.h"

namespace blockgraph::detail::inline exported {

/// Where an interpreter is in a model from Python: in which calls of its modules, and at which
/// line. While it lives, this thread's ops are placed there exactly.
class Cursor {
 public:
  explicit Cursor(const torch::nn::Module& root)
      : root_(root), line_(foreign_line()), outer_line_(line_) {
    move_to(nullptr);
  }
  Cursor(const Cursor&) = delete;
  Cursor& operator=(const Cursor&) = delete;
  ~Cursor() {
    while (!calls_.empty()) leave();
    line_ = outer_line_;
  }

  /// Begins a call of `module` inside the present one.
  void enter(const torch::nn::Module& module) { calls_.emplace_back(module); }
  void leave() { calls_.pop_back(); }

  /// `line` is from `lasting_location`, or is null where the line is unknown.
  void move_to(const SourceLocation* line) {
    static constexpr SourceLocation kUnknown;
    line_ = line != nullptr ? line : &kUnknown;
  }

 private:
  ScopeGuard root_;
  std::deque<ScopeGuard> calls_;
  const SourceLocation*& line_;
  const SourceLocation* outer_line_;
};

}  // namespace blockgraph::detail::inline exported
