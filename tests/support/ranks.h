#pragma once

#include <netinet/in.h>
#include <spawn.h>
#include <sys/wait.h>

#include <csignal>
#include <torch/csrc/distributed/c10d/FileStore.hpp>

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

/// The processes of one run. Every rank must pass, but for `killed`, which must end by a signal.
struct Job {
  int size = 1;
  std::function<void(const Backend&)> body;
  int killed = -1;
};

/// A folder that all ranks of all the test's jobs share.
inline std::filesystem::path shared_folder() { return std::getenv("BLOCKGRAPH_TEST_FOLDER"); }

/// A store in that folder, for splitting a backend that `connect_ranks` has not made.
inline c10::intrusive_ptr<c10d::Store> shared_store() {
  static const auto store = c10::make_intrusive<c10d::FileStore>(
      shared_folder() / c10::str("store", std::getenv("BLOCKGRAPH_TEST_JOB")), -1);
  return store;
}

/// Runs one job after the other.
inline void in_turn(const std::vector<Job>& jobs) {
  if (const char* number = std::getenv("BLOCKGRAPH_TEST_JOB")) {
    alarm(240);  // A hang is a failure.
    torch::set_num_threads(1);
    return jobs[std::stoi(number)].body(bg::connect_ranks({.timeout = std::chrono::seconds(60)}));
  }
  const support::Scratch scratch;
  const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
  for (size_t number = 0; number < jobs.size(); ++number) {
    const Job& job = jobs[number];
    const int port = free_port();
    std::vector<pid_t> children(job.size);
    for (int rank = 0; rank < job.size; ++rank) {
      std::vector<std::string> words{
          "env",
          c10::str("RANK=", rank),
          c10::str("WORLD_SIZE=", job.size),
          "MASTER_ADDR=127.0.0.1",
          c10::str("MASTER_PORT=", port),
          c10::str("BLOCKGRAPH_TEST_JOB=", number),
          "BLOCKGRAPH_TEST_FOLDER=" + scratch.path().string(),
          std::filesystem::read_symlink("/proc/self/exe"),
          c10::str("--gtest_filter=", test.test_suite_name(), '.', test.name()),
          "--gtest_brief=1"};
      std::vector<char*> arguments;
      for (std::string& word : words) arguments.push_back(word.data());
      arguments.push_back(nullptr);
      ASSERT_EQ(posix_spawnp(&children[rank], "env", nullptr, nullptr, arguments.data(), environ),
                0);
    }
    for (int rank = 0; rank < job.size; ++rank) {
      int status = 0;
      waitpid(children[rank], &status, 0);
      EXPECT_EQ(status, rank == job.killed ? SIGKILL : 0)
          << "rank " << rank << " of job " << number;
    }
  }
}

inline void on_ranks(int size, const std::function<void(const Backend&)>& body, int killed = -1) {
  in_turn({{size, body, killed}});
}

/// As NCCL does, it matches a send and a receive by their order alone.
class TaglessBackend : public c10d::Backend {
 public:
  using Work = c10::intrusive_ptr<c10d::Work>;
  explicit TaglessBackend(support::Backend inner)
      : Backend(inner->getRank(), inner->getSize()), inner_(std::move(inner)) {}
  // NOLINTNEXTLINE(readability-const-return-type)
  const std::string getBackendName() const override { return "tagless"; }
  // Every call blocks, which is the worst that a backend may do.
  Work send(std::vector<Tensor>& tensors, int peer, int /*tag*/) override {
    return finish(inner_->send(tensors, peer, 0));
  }
  Work recv(std::vector<Tensor>& tensors, int peer, int /*tag*/) override {
    return finish(inner_->recv(tensors, peer, 0));
  }
  Work broadcast(std::vector<Tensor>& tensors, const c10d::BroadcastOptions& options) override {
    return finish(inner_->broadcast(tensors, options));
  }
  Work allreduce(std::vector<Tensor>& tensors, const c10d::AllreduceOptions& options) override {
    return finish(inner_->allreduce(tensors, options));
  }
  Work _allgather_base(Tensor& all, Tensor& own, const c10d::AllgatherOptions& options) override {
    return finish(inner_->_allgather_base(all, own, options));
  }
  Work _reduce_scatter_base(Tensor& own, Tensor& all,
                            const c10d::ReduceScatterOptions& options) override {
    return finish(inner_->_reduce_scatter_base(own, all, options));
  }
  c10::intrusive_ptr<Options> getBackendOptions() override { return inner_->getBackendOptions(); }
  support::Backend split(const c10::intrusive_ptr<c10d::Store>& store,
                         const std::vector<int>& ranks,
                         const c10::intrusive_ptr<Options>& options) override {
    return c10::make_intrusive<TaglessBackend>(inner_->split(store, ranks, options));
  }

  /// How many sends, receives and collectives it has started.
  int64_t messages = 0;

 private:
  struct Done : c10d::Work {
    bool wait(std::chrono::milliseconds /*timeout*/) override { return true; }
  };
  Work finish(const Work& work) {
    ++messages;
    work->wait();
    return c10::make_intrusive<Done>();
  }
  support::Backend inner_;
};

}  // namespace support
