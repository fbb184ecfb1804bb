#include "blockgraph/lazy/distributed/launch.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "blockgraph/scope/config.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

/// The names of a launcher's variables.
struct Launcher {
  const char *rank, *size, *local_rank;
  /// These count the ranks on this machine, and the machines. Each launcher has one of them.
  const char *local_size = nullptr, *machines = nullptr;
};

// mpirun comes before srun, since it may be started inside one of Slurm's jobs.
constexpr std::array<Launcher, 4> kLaunchers{{
    {"RANK", "WORLD_SIZE", "LOCAL_RANK"},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
     "OMPI_COMM_WORLD_LOCAL_SIZE"},
    {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", nullptr, "SLURM_STEP_NUM_NODES"},
}};

bool is_set(const char* name) { return name != nullptr && !environment_text(name).empty(); }

std::string required_text(const char* name) {
  if (is_set(name)) return environment_text(name);
  fail(
      "connect_ranks: {} is not set. Start the program with `torchrun --no-python`, mpirun or "
      "srun, or set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT.",
      name);
}

int required_number(const char* name, int lowest, int highest) {
  const std::string text = required_text(name);
  int number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error == std::errc() && *end == '\0' && number >= lowest && number <= highest) return number;
  fail("connect_ranks: {} is \"{}\", and must be a number from {} to {}.", name, text, lowest,
       highest);
}

const Launcher& find_launcher() {
  const Launcher& torchrun = kLaunchers.front();
  // Scripts for Slurm often export WORLD_SIZE, and leave each process to find its rank.
  if (is_set(torchrun.rank)) return torchrun;
  // srun sets MPICH's rank and size too, but not its local rank.
  const auto* found = std::ranges::find_if(kLaunchers, [](const Launcher& launcher) {
    return is_set(launcher.size) && is_set(launcher.local_rank);
  });
  return found == kLaunchers.end() ? torchrun : *found;
}

bool is_on_one_machine(const Launcher& launcher, int size) {
  return launcher.machines != nullptr
             ? environment_text(launcher.machines) == "1"
             : environment_text(launcher.local_size) == std::to_string(size);
}

}  // namespace

std::string environment_text(const char* name) {
  const char* text = std::getenv(name);
  return text != nullptr ? text : "";
}

Launch Launch::from_environment() {
  constexpr int kUsualPort = 29500;
  const Launcher& launcher = find_launcher();
  const bool is_torchrun = &launcher == kLaunchers.data();
  Launch launch{.local_rank_variable = launcher.local_rank};
  launch.size = required_number(launcher.size, 1, BlockConfig::kMaxStages);
  launch.rank = required_number(launcher.rank, 0, launch.size - 1);
  if (is_torchrun || is_set("MASTER_ADDR")) {
    launch.address = required_text("MASTER_ADDR");
  } else if (is_on_one_machine(launcher, launch.size)) {
    launch.address = "127.0.0.1";
  } else {
    fail(
        "connect_ranks: the ranks are on several machines, and MASTER_ADDR is not set. Set it to "
        "the name of rank 0's machine.");
  }
  launch.port = is_torchrun || is_set("MASTER_PORT")
                    ? required_number("MASTER_PORT", 1, std::numeric_limits<uint16_t>::max())
                    : kUsualPort;
  return launch;
}

int Launch::device_index(int count) const {
  // A launcher may show each process only its own device.
  if (count == 1 || (size == 1 && !is_set(local_rank_variable))) return 0;
  if (!is_set(local_rank_variable)) {
    fail(
        "connect_ranks: {} is not set, so this rank cannot choose among {} devices. Set it, or "
        "give the device an index.",
        local_rank_variable, count);
  }
  const int local_rank = required_number(local_rank_variable, 0, size - 1);
  if (local_rank < count) return local_rank;
  fail(
      "connect_ranks: the local rank is {}, but this machine has {} devices. Start fewer ranks on "
      "it, or give the device an index.",
      local_rank, count);
}

}  // namespace blockgraph::detail
