#include "blockgraph/lazy/draw/draw.h"

#include <c10/util/ScopeExit.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <sstream>

#include "blockgraph/scope/text.h"

namespace blockgraph {
namespace {

namespace fs = std::filesystem;

std::string last_error() { return std::generic_category().message(errno); }

/// Runs Graphviz with no shell, and with the paths as redirections, so that none is taken for code.
void run_dot(const std::string& format, const fs::path& source, const fs::path& picture,
             const fs::path& errors) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  const auto cleanup = c10::make_scope_exit([&] { posix_spawn_file_actions_destroy(&actions); });
  constexpr mode_t kReadWrite = 0666;
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, source.c_str(), O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, picture.c_str(), O_WRONLY | O_CREAT,
                                   kReadWrite);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, errors.c_str(), O_WRONLY | O_CREAT,
                                   kReadWrite);
  std::string program = "dot";
  std::string flag = "-T" + format;
  const std::array<char*, 3> arguments{program.data(), flag.data(), nullptr};
  pid_t child = 0;
  if (const int error =
          posix_spawnp(&child, program.c_str(), &actions, nullptr, arguments.data(), environ)) {
    detail::fail(
        "draw: .{} needs Graphviz's dot on PATH ({}). Install Graphviz, or draw to a .dot file.",
        format, std::generic_category().message(error));
  }
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  if (status == 0) return;
  std::ostringstream message;
  message << std::ifstream(errors).rdbuf();
  detail::fail("draw: Graphviz could not write .{}: {}", format, message.str());
}

}  // namespace

void draw(const Graph& graph, const fs::path& file, const DrawOptions& options) {
  std::string format = file.extension().string();
  format.erase(0, 1);
  if (format.empty()) {
    detail::fail("draw: {} has no extension to pick the format. Add .svg, .png, .pdf or .dot.",
                 file.string());
  }
  std::ranges::transform(format, format.begin(), [](unsigned char c) { return std::tolower(c); });
  try {
    const fs::path folder = fs::absolute(file).parent_path();
    fs::create_directories(folder);
    // Beside the target, so that the rename at the end is atomic.
    std::string pattern = folder / ".blockgraph-XXXXXX";
    if (mkdtemp(pattern.data()) == nullptr)
      detail::fail("draw: cannot write {}: {}.", file.string(), last_error());
    const fs::path scratch = pattern;
    const auto cleanup = c10::make_scope_exit([&] {
      std::error_code ignored;
      fs::remove_all(scratch, ignored);
    });
    fs::path result = scratch / "source";
    std::ofstream source(result);
    write_dot(graph, source, options);
    source.close();
    if (!source) detail::fail("draw: cannot write {}: {}.", file.string(), last_error());
    if (format != "dot" && format != "gv") {
      run_dot(format, result, scratch / "picture", scratch / "errors");
      result = scratch / "picture";
    }
    fs::rename(result, file);
  } catch (const fs::filesystem_error& error) {
    detail::fail("draw: cannot write {}: {}.", file.string(), error.code().message());
  }
}

}  // namespace blockgraph
