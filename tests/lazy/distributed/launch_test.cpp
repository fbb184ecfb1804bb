#include "blockgraph/lazy/distributed/launch.h"

#include <map>

#include "support/checks.h"

namespace launch_test {

using bg::detail::Launch;
using support::refuses;

/// Sets variables for as long as it lives.
class Variables {
 public:
  explicit Variables(std::map<std::string, std::string> values) : values_(std::move(values)) {
    for (const auto& [name, value] : values_) setenv(name.c_str(), value.c_str(), 1);
  }
  Variables(const Variables&) = delete;
  Variables& operator=(const Variables&) = delete;
  ~Variables() {
    for (const auto& [name, value] : values_) unsetenv(name.c_str());
  }

 private:
  std::map<std::string, std::string> values_;
};

std::string launch_with(int devices) {
  const Launch launch = Launch::from_environment();
  return c10::str(launch.rank, " of ", launch.size, " at ", launch.address, ':', launch.port,
                  " on ", launch.device_index(devices));
}

TEST(Launch, EachLauncherYieldsToTheOneThatItMayHaveStarted) {
  const Variables srun({{"SLURM_PROCID", "5"},
                        {"SLURM_STEP_NUM_TASKS", "8"},
                        {"SLURM_LOCALID", "1"},
                        {"SLURM_STEP_NUM_NODES", "2"},
                        {"PMI_RANK", "5"},
                        {"PMI_SIZE", "8"}});
  EXPECT_TRUE(refuses([] { launch_with(4); }, {"several machines", "MASTER_ADDR"}));
  {
    const Variables address(std::map<std::string, std::string>{{"MASTER_ADDR", "first"}});
    EXPECT_EQ(launch_with(4), "5 of 8 at first:29500 on 1");
    EXPECT_EQ(launch_with(1), "5 of 8 at first:29500 on 0");
    const Variables exported(std::map<std::string, std::string>{{"WORLD_SIZE", "8"}});
    EXPECT_EQ(launch_with(4), "5 of 8 at first:29500 on 1");
  }
  const Variables mpich({{"MPI_LOCALRANKID", "5"}, {"MPI_LOCALNRANKS", "8"}});
  EXPECT_EQ(launch_with(8), "5 of 8 at 127.0.0.1:29500 on 5");
  const Variables open_mpi({{"OMPI_COMM_WORLD_RANK", "2"},
                            {"OMPI_COMM_WORLD_SIZE", "3"},
                            {"OMPI_COMM_WORLD_LOCAL_RANK", "2"},
                            {"OMPI_COMM_WORLD_LOCAL_SIZE", "3"},
                            {"MASTER_PORT", "1234"}});
  EXPECT_EQ(launch_with(4), "2 of 3 at 127.0.0.1:1234 on 2");
  const Variables torchrun(
      {{"RANK", "1"}, {"WORLD_SIZE", "2"}, {"LOCAL_RANK", "1"}, {"MASTER_ADDR", "other"}});
  EXPECT_EQ(launch_with(4), "1 of 2 at other:1234 on 1");
}

}  // namespace launch_test
