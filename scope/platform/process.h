#pragma once

#include <chrono>
#include <string>
#include <string_view>
#include <vector>

namespace blockgraph::detail {

struct ProgramResult {
  bool succeeded = false;
  std::string output, errors;
  bool timed_out = false;
};

/// Runs the program that `arguments` begins with, found on PATH and with no shell, on `input`.
/// It is killed once it has run for `limit`. Throws a std::system_error if it cannot be started.
/// It needs POSIX alone.
ProgramResult run_program(std::vector<std::string> arguments, std::string_view input,
                          std::chrono::milliseconds limit);

/// Has a write to a closed socket fail, where SIGPIPE would end the process. A program that handles
/// or ignores that signal keeps its own choice.
void survive_closed_sockets();

/// Returns the number of this process, which differs in a forked child.
int64_t process_id();

}  // namespace blockgraph::detail
