#include "blockgraph/lazy/draw/output.h"

#include <c10/util/ScopeExit.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>

#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

std::string last_error() { return std::generic_category().message(errno); }

/// A file in memory, for a standard stream of another program. Unlike a pipe it never blocks.
class MemoryFile {
 public:
  explicit MemoryFile(std::string_view contents = {})
      : descriptor_(memfd_create("blockgraph", MFD_CLOEXEC)) {
    if (pwrite(descriptor_, contents.data(), contents.size(), 0) != std::ssize(contents))
      fail("draw: cannot hand the picture to Graphviz: {}.", last_error());
  }
  MemoryFile(const MemoryFile&) = delete;
  MemoryFile& operator=(const MemoryFile&) = delete;
  ~MemoryFile() { close(descriptor_); }

  int descriptor() const { return descriptor_; }
  std::string contents() const {
    std::string text(lseek(descriptor_, 0, SEEK_END), '\0');
    if (pread(descriptor_, text.data(), text.size(), 0) != std::ssize(text))
      fail("draw: cannot read what Graphviz wrote: {}.", last_error());
    return text;
  }

 private:
  int descriptor_;
};

}  // namespace

std::string format_of(std::string_view operation, const std::filesystem::path& file,
                      std::string_view offered) {
  std::string format = file.extension().string();
  format.erase(0, 1);
  if (format.empty())
    fail("{}: {} has no extension to pick the format. Add {}.", operation, file.string(), offered);
  std::ranges::transform(format, format.begin(), [](unsigned char c) { return std::tolower(c); });
  return format;
}

void write_file(std::string_view operation, const std::filesystem::path& file,
                std::string_view contents) {
  namespace fs = std::filesystem;
  const auto refuse = [&](const std::string& cause) {
    fail("{}: cannot write {}: {}.", operation, file.string(), cause);
  };
  try {
    const fs::path folder = fs::absolute(file).parent_path();
    fs::create_directories(folder);
    // Beside the target, so that the rename at the end is atomic.
    std::string scratch = folder / ".blockgraph-XXXXXX";
    if (mkdtemp(scratch.data()) == nullptr) refuse(last_error());
    const auto cleanup = c10::make_scope_exit([&] {
      std::error_code ignored;
      fs::remove_all(scratch, ignored);
    });
    const fs::path whole = fs::path(scratch) / "file";
    std::ofstream stream(whole, std::ios::binary);
    stream << contents;
    stream.close();
    if (!stream) refuse(last_error());
    fs::rename(whole, file);
  } catch (const fs::filesystem_error& error) {
    refuse(error.code().message());
  }
}

// No shell runs, and no path is among the arguments.
std::string run_dot(std::string_view operation, std::string_view format, std::string_view source) {
  const MemoryFile input(source);
  const MemoryFile output;
  const MemoryFile errors;
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  const auto cleanup = c10::make_scope_exit([&] { posix_spawn_file_actions_destroy(&actions); });
  posix_spawn_file_actions_adddup2(&actions, input.descriptor(), STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, output.descriptor(), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, errors.descriptor(), STDERR_FILENO);
  std::string program = "dot";
  std::string flag = fmt::format("-T{}", format);
  const std::array<char*, 3> arguments{program.data(), flag.data(), nullptr};
  pid_t child = 0;
  if (const int error =
          posix_spawnp(&child, program.c_str(), &actions, nullptr, arguments.data(), environ)) {
    fail("{}: this picture needs Graphviz's dot on PATH ({}). Install Graphviz.", operation,
         std::generic_category().message(error));
  }
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  if (errors.contents().starts_with("Format: ")) {
    fail(
        "{}: .{} is no format that Graphviz writes. Take .svg, .png or .pdf, or .html for a traced "
        "graph.",
        operation, format);
  }
  if (status != 0)
    fail("{}: Graphviz could not write .{}: {}", operation, format, errors.contents());
  return output.contents();
}

bool is_dot(std::string_view format) { return format == "dot" || format == "gv"; }

void write_picture(std::string_view operation, const std::filesystem::path& file,
                   std::string_view source) {
  const std::string format = format_of(operation, file, ".svg, .png, .pdf or .dot");
  if (is_dot(format)) return write_file(operation, file, source);
  write_file(operation, file, run_dot(operation, format, source));
}

}  // namespace blockgraph::detail
