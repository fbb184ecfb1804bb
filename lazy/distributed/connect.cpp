#include "blockgraph/lazy/distributed/connect.h"

#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/env.h>

#include "blockgraph/lazy/distributed/gloo_declarations.h"
#include "blockgraph/lazy/distributed/launch.h"
#include "blockgraph/lazy/graph/devices.h"
#include "blockgraph/scope/logger.h"
#include "blockgraph/scope/text.h"

#define USE_C10D_GLOO
#include <numeric>
#include <set>
#include <thread>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#ifdef USE_C10D_NCCL
#include <torch/csrc/cuda/nccl.h>
#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
using NcclBackend = c10d::ProcessGroupNCCL;
#else  // As in libtorch 2.16.
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
using NcclBackend = c10d::nccl2::ProcessGroupNCCL;
#endif
#endif

namespace blockgraph {
namespace {

using detail::environment_text;
using detail::Launch;

/// Makes this rank's device the thread's current one, and returns it.
at::Device take_device(at::Device device, const Launch& launch) {
  if (device.is_cpu()) return device;
  if (detail::is_absent(device))
    detail::fail("connect_ranks: the device is {}, but this libtorch or this machine has no CUDA.",
                 device.str());
  const c10::impl::VirtualGuardImpl driver(device.type());
  if (!device.has_index())
    device.set_index(static_cast<c10::DeviceIndex>(launch.device_index(driver.deviceCount())));
  driver.setDevice(device);
  return device;
}

/// Sets what NCCL's backend reads from the environment as it is made.
void set_nccl_defaults() {
  constexpr const char* kOnError = "TORCH_NCCL_ASYNC_ERROR_HANDLING";
  // With 2, the watchdog frees the device after a timeout and leaves the process to us to throw in.
  // torchrun sets 1 for every worker, with which it would abort the process.
  const std::string given = environment_text(kOnError);
  if (given.empty() || (given == "1" && !environment_text("TORCHELASTIC_RUN_ID").empty()))
    c10::utils::set_env(kOnError, "2");
  // The warning says that sends share one stream, for which the stages' order of messages is made.
  c10::utils::set_env("TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING", "0",
                      /*overwrite=*/false);
}

/// The stores of the backends that `connect_ranks` has made.
struct KnownStores {
  static KnownStores& get() {
    static auto* const known = new KnownStores;  // A pipeline may outlive any static.
    return *known;
  }

  struct Entry {
    c10::weak_intrusive_ptr<c10d::Backend> backend;
    c10::intrusive_ptr<c10d::Store> store;
  };
  std::mutex mutex;
  std::vector<Entry> entries;
};

/// Splitting writes to the options that it is given, which must therefore not be the backend's own.
template <class Options>
c10::intrusive_ptr<Options> copy_of(const c10::intrusive_ptr<Options>& options) {
  if constexpr (requires { options->clone(); }) {
    return options->clone();
  } else {
    using Gloo = c10d::ProcessGroupGloo::Options;
    if (const auto* gloo = dynamic_cast<const Gloo*>(options.get()))
      return c10::make_intrusive<Gloo>(*gloo);
#ifdef USE_C10D_NCCL
    if (const auto* nccl = dynamic_cast<const NcclBackend::Options*>(options.get()))
      return c10::make_intrusive<NcclBackend::Options>(*nccl);
#endif
    return options;
  }
}

#ifdef USE_C10D_NCCL
/// The backend's options hold a struct of NCCL's, whose size differs between its versions.
void check_nccl_header() {
  constexpr uint64_t kField = 0xFFFF;
  const uint64_t version = torch::cuda::nccl::version();
  const uint64_t major = version >> 32;
  const uint64_t minor = (version >> 16) & kField;
  if (major == NCCL_MAJOR && minor == NCCL_MINOR) return;
  detail::fail(
      "connect_ranks: blockgraph was built with the nccl.h of NCCL {}.{}, but libtorch with that "
      "of {}.{}. Build blockgraph again with libtorch's version, or with -Dnccl=disabled.",
      NCCL_MAJOR, NCCL_MINOR, major, minor);
}

c10::intrusive_ptr<c10d::Backend> make_nccl(const c10::intrusive_ptr<c10d::Store>& store,
                                            const Launch& launch, const ConnectOptions& options) {
  const auto nccl = NcclBackend::Options::create();
  nccl->timeout = options.timeout;
  auto backend = c10::make_intrusive<NcclBackend>(store, launch.rank, launch.size, nccl);
  backend->setBoundDeviceId(options.device);
  // Otherwise each pair of ranks that sends would get a communicator of its own, at 100 MB or more.
  backend->eagerConnectSingleDevice(options.device);
  return backend;
}
#endif

c10::intrusive_ptr<c10d::Backend> make_backend(const c10::intrusive_ptr<c10d::Store>& store,
                                               const Launch& launch,
                                               const ConnectOptions& options) {
#ifdef USE_C10D_NCCL
  if (options.device.is_cuda()) return make_nccl(store, launch, options);
#endif
  if (!options.device.is_cpu()) {
    detail::log(LogLevel::kWarnings,
                "connect_ranks: tensors on {} will travel through the host's memory, over Gloo. {}",
                options.device.str(),
                options.device.is_cuda()
                    ? "For NCCL, build blockgraph with -Dnccl=enabled."
                    : "To avoid that, give the pipeline that device's own c10d backend.");
  }
  using Gloo = c10d::ProcessGroupGloo;
  const auto gloo = Gloo::Options::create(options.timeout);
  if (const std::string interface = environment_text("GLOO_SOCKET_IFNAME"); !interface.empty()) {
    gloo->devices = {Gloo::createDeviceForInterface(interface.substr(0, interface.find(',')))};
  } else if (launch.address == "localhost" || launch.address == "127.0.0.1") {
    gloo->devices = {Gloo::createDeviceForHostname("127.0.0.1")};
  } else {
    gloo->devices = {Gloo::createDefaultDevice()};
  }
  return c10::make_intrusive<Gloo>(store, launch.rank, launch.size, gloo);
}

/// Returns a prefix for keys that all ranks have and no earlier meeting had. torchrun's store keeps
/// the keys of processes that it has since restarted, and its agents count restarts differently. So
/// each rank shows a new ticket, and rank 0 answers tickets until it has heard that from every
/// rank.
std::string agree_on_prefix(c10d::Store& store, const Launch& launch,
                            std::chrono::milliseconds timeout) {
  const auto key = [](std::string_view kind, const auto& of) {
    return fmt::format("blockgraph/{}/{}", kind, of);
  };
  const std::string ticket = std::to_string(store.add("blockgraph/tickets", 1));
  if (launch.rank != 0) {
    store.set(key("shows", launch.rank), ticket);
    std::string prefix = store.get_to_str(key("answer", ticket));
    const std::string first = store.get_to_str(prefix + "/size");
    store.set(fmt::format("{}/heard/{}", prefix, launch.rank), std::to_string(launch.size));
    TORCH_CHECK(first == std::to_string(launch.size), "another rank has a WORLD_SIZE of ", first);
    return prefix;
  }
  std::string prefix = key("meeting", ticket);
  store.set(prefix + "/size", std::to_string(launch.size));
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  std::set<int> absent;
  for (int rank = 1; rank < launch.size; ++rank) absent.insert(rank);
  while (!absent.empty()) {
    TORCH_CHECK(std::chrono::steady_clock::now() < deadline, "rank ", *absent.begin(),
                " has not come");
    std::erase_if(absent, [&](int rank) {
      const std::string heard = fmt::format("{}/heard/{}", prefix, rank);
      if (store.check({heard})) {
        const std::string size = store.get_to_str(heard);
        TORCH_CHECK(size == std::to_string(launch.size), "another rank has a WORLD_SIZE of ", size);
        return true;
      }
      if (!store.check({key("shows", rank)})) return false;
      const std::string answer = key("answer", store.get_to_str(key("shows", rank)));
      if (!store.check({answer})) store.set(answer, prefix);
      return false;
    });
    std::this_thread::sleep_for(std::chrono::milliseconds(absent.empty() ? 0 : 5));
  }
  return prefix;
}

}  // namespace

c10::intrusive_ptr<c10d::Backend> connect_ranks(const ConnectOptions& options) {
  const Launch launch = Launch::from_environment();
  const auto& [rank, size, address, port, local_rank_variable] = launch;
  const at::Device device = take_device(options.device, launch);
  if (!device.is_cpu()) set_nccl_defaults();
#ifdef USE_C10D_NCCL
  if (device.is_cuda()) check_nccl_header();
#endif
  c10d::TCPStoreOptions meeting;
  meeting.port = port;
  // torchrun's own process may be serving at that port.
  meeting.isServer = rank == 0 && environment_text("TORCHELASTIC_USE_AGENT_STORE") != "True";
  meeting.waitWorkers = false;
  meeting.timeout = options.timeout;
  meeting.multiTenant = true;
  meeting.useLibUV = false;  // Not every build of libtorch has it.
  try {
    const auto shared = c10::make_intrusive<c10d::TCPStore>(address, meeting);
    const auto store = c10::make_intrusive<c10d::PrefixStore>(
        agree_on_prefix(*shared, launch, options.timeout), shared);
    auto backend = make_backend(store, launch, {device, options.timeout});
    KnownStores& known = KnownStores::get();
    const std::scoped_lock lock(known.mutex);
    std::erase_if(known.entries, [](const auto& entry) { return entry.backend.expired(); });
    known.entries.push_back({c10::weak_intrusive_ptr<c10d::Backend>(backend), store});
    return backend;
  } catch (const std::exception& error) {
    detail::fail("connect_ranks: rank {} of {} did not meet the others at {}:{} within {} ms: {}",
                 rank, size, address, port, options.timeout.count(), detail::message_of(error));
  }
}

c10::intrusive_ptr<c10d::Store> detail::store_of(const c10::intrusive_ptr<c10d::Backend>& backend) {
  KnownStores& known = KnownStores::get();
  const std::scoped_lock lock(known.mutex);
  for (const auto& entry : known.entries) {
    if (entry.backend.lock() == backend) return entry.store;
  }
  return nullptr;
}

c10::intrusive_ptr<c10d::Backend> detail::split_backend(
    c10d::Backend& backend, const c10::intrusive_ptr<c10d::Store>& store,
    const std::vector<int>& ranks) {
  // Splitting looks the ranks up in this list, which only a process's first backend may leave
  // empty.
  const auto options = backend.getBackendOptions();
  if (std::vector<uint64_t>& all = options->global_ranks_in_group; all.empty()) {
    all.resize(backend.getSize());
    std::iota(all.begin(), all.end(), 0);
  }
  return backend.split(store, ranks, copy_of(options));
}

}  // namespace blockgraph
