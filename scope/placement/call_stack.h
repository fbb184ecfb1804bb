#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "blockgraph/scope/platform/stack_walk.h"
#include "blockgraph/scope/scope.h"

namespace blockgraph::detail {

/// A function that is running at some address, perhaps inlined into another.
struct Frame {
  /// The class, without template arguments; empty for a free function, and where debug info gives
  /// a bare name, as it does for classes with internal linkage.
  std::string class_name;
  std::string function;
  SourceLocation location;
  bool bare = false;
  /// Part of libtorch, the standard library or blockgraph.
  bool library = false;
  /// User code without debug info, into which other functions may have been inlined unseen.
  bool opaque = false;
  /// Whether its line lies in a loop of the user's, as far as the source shows.
  bool in_loop = false;
  /// The first line of the user's statement that its line belongs to, or 0 without the source.
  uint32_t statement = 0;
};

/// The frames at `address`, the outermost first. Each address is resolved once in a process.
const std::vector<Frame>& frames_at(uintptr_t address);

/// Whether `frame` is where an op enters libtorch's dispatcher, past which no module runs.
bool enters_dispatcher(const Frame& frame);

/// Whether a function with this class or namespace and this name is on the stack. With "::" at
/// its end, `class_name` stands for all that is inside it.
bool runs_in(const CallStack& stack, std::string_view class_name, std::string_view function);

/// The text of a source line; empty if the file cannot be read.
std::string_view source_line(const SourceLocation& location);

/// `name` without template arguments, parameter lists and anonymous namespaces.
std::string plain_name(std::string_view name);

}  // namespace blockgraph::detail
