#pragma once

#include <netinet/in.h>
#include <spawn.h>
#include <sys/wait.h>

#include <csignal>

#include "support/checks.h"

// Starts a test again as several processes, which meet on loopback.
namespace support {

using Backend = c10::intrusive_ptr<c10d::Backend>;

inline int free_port() {
  const int socket = ::socket(AF_INET, SOCK_STREAM, 0);
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof(address);
  EXPECT_EQ(bind(socket, reinterpret_cast<sockaddr*>(&address), size), 0);
  getsockname(socket, reinterpret_cast<sockaddr*>(&address), &size);
  ::close(socket);
  return ntohs(address.sin_port);
}

/// Every rank must pass, but for `killed`, which must end by a signal.
inline void on_ranks(int size, const std::function<void(const Backend&)>& body, int killed = -1) {
  if (std::getenv("BLOCKGRAPH_TEST_FOLDER") != nullptr) {
    alarm(120);  // A hang is a failure.
    torch::set_num_threads(1);
    return body(bg::connect_ranks({.timeout = std::chrono::seconds(60)}));
  }
  const support::Scratch scratch;
  const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
  const int port = free_port();
  std::vector<pid_t> children(size);
  for (int rank = 0; rank < size; ++rank) {
    std::vector<std::string> words{
        "env",
        c10::str("RANK=", rank),
        c10::str("WORLD_SIZE=", size),
        "MASTER_ADDR=127.0.0.1",
        c10::str("MASTER_PORT=", port),
        "BLOCKGRAPH_TEST_FOLDER=" + scratch.path().string(),
        std::filesystem::read_symlink("/proc/self/exe"),
        c10::str("--gtest_filter=", test.test_suite_name(), '.', test.name()),
        "--gtest_brief=1"};
    std::vector<char*> arguments;
    for (std::string& word : words) arguments.push_back(word.data());
    arguments.push_back(nullptr);
    ASSERT_EQ(posix_spawnp(&children[rank], "env", nullptr, nullptr, arguments.data(), environ), 0);
  }
  for (int rank = 0; rank < size; ++rank) {
    int status = 0;
    waitpid(children[rank], &status, 0);
    EXPECT_EQ(status, rank == killed ? SIGKILL : 0) << "rank " << rank;
  }
}

}  // namespace support
