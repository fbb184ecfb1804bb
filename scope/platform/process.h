#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace blockgraph::detail {

struct ProgramResult {
  bool succeeded = false;
  std::string output, errors;
};

/// Runs the program that `arguments` begins with, found on PATH and with no shell, on `input`.
/// Throws a std::system_error if it cannot be started. It needs POSIX alone.
ProgramResult run_program(std::vector<std::string> arguments, std::string_view input);

}  // namespace blockgraph::detail
