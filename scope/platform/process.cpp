#include "blockgraph/scope/platform/process.h"

#include <c10/util/ScopeExit.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <memory>
#include <system_error>
#include <thread>
#include <utility>

#include "blockgraph/scope/platform/system.h"

namespace blockgraph::detail {
namespace {

void require_success(bool succeeded, const char* action) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), action);
}

int open_nameless_file() {
#if BLOCKGRAPH_GNU_LINUX
  return memfd_create("blockgraph", MFD_CLOEXEC);
#else
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::tmpfile(), &std::fclose);
  return file ? fcntl(fileno(file.get()), F_DUPFD_CLOEXEC, 0) : -1;
#endif
}

/// A file for a standard stream of another program. Unlike a pipe it never blocks.
class StreamFile {
 public:
  explicit StreamFile(std::string_view contents = {}) : descriptor_(open_nameless_file()) {
    require_success(
        pwrite(descriptor_, contents.data(), contents.size(), 0) == std::ssize(contents),
        "writing its input");
  }
  StreamFile(const StreamFile&) = delete;
  StreamFile& operator=(const StreamFile&) = delete;
  ~StreamFile() { close(descriptor_); }

  int descriptor() const { return descriptor_; }
  std::string contents() const {
    std::string text(lseek(descriptor_, 0, SEEK_END), '\0');
    require_success(pread(descriptor_, text.data(), text.size(), 0) == std::ssize(text),
                    "reading its output");
    return text;
  }

 private:
  int descriptor_;
};

}  // namespace

ProgramResult run_program(std::vector<std::string> arguments, std::string_view input,
                          std::chrono::milliseconds limit) {
  const StreamFile given(input);
  const StreamFile output;
  const StreamFile errors;
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  const auto cleanup = c10::make_scope_exit([&] { posix_spawn_file_actions_destroy(&actions); });
  posix_spawn_file_actions_adddup2(&actions, given.descriptor(), STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, output.descriptor(), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, errors.descriptor(), STDERR_FILENO);
  std::vector<char*> pointers;
  for (std::string& argument : arguments) pointers.push_back(argument.data());
  pointers.push_back(nullptr);
  pid_t child = 0;
  if (const int error =
          posix_spawnp(&child, pointers[0], &actions, nullptr, pointers.data(), environ))
    throw std::system_error(error, std::generic_category());
  int status = 0;
  const auto start = std::chrono::steady_clock::now();
  bool timed_out = false;
  while (waitpid(child, &status, WNOHANG) == 0) {
    const auto taken = std::chrono::steady_clock::now() - start;
    if (taken > limit && !std::exchange(timed_out, true)) kill(child, SIGKILL);
    std::this_thread::sleep_for(
        std::min<std::chrono::nanoseconds>(taken / 16, std::chrono::milliseconds(20)));
  }
  return {status == 0, output.contents(), errors.contents(), timed_out};
}

void survive_closed_sockets() {
  struct sigaction action = {};
  if (::sigaction(SIGPIPE, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) return;
  // Unlike SIG_IGN, a handler does not pass on to the programs that this one starts.
  action.sa_handler = [](int /*signal*/) {};
  action.sa_flags = SA_RESTART;
  ::sigaction(SIGPIPE, &action, nullptr);
}

int64_t process_id() { return getpid(); }

}  // namespace blockgraph::detail
