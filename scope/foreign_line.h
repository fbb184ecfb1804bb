#pragma once

#include <cstdint>
#include <string_view>

#include "blockgraph/scope/scope.h"

// A model that was written in Python has no C++ frames of its own. So its interpreter names the
// line that it is at, and a call stack gets that line as one more address at its end.
namespace blockgraph::detail {

/// Returns a location with this file and line that lives as long as the program.
const SourceLocation* lasting_location(std::string_view file, uint32_t line);

/// The line that this thread's interpreter is at, from `lasting_location`, or null if none runs.
const SourceLocation*& foreign_line();

/// Returns the address that stands for `line` in a call stack. No code has such an address.
uintptr_t address_of_foreign_line(const SourceLocation* line);
/// Returns the line for which `address` stands, or null for the address of code.
const SourceLocation* foreign_line_at(uintptr_t address);

}  // namespace blockgraph::detail
