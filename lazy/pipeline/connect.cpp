#include "blockgraph/lazy/pipeline/gloo_declarations.h"
#include "blockgraph/lazy/pipeline/options.h"
#include "blockgraph/scope/text.h"

#define USE_C10D_GLOO
#include <atomic>
#include <charconv>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#ifdef USE_C10D_NCCL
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

std::string environment_text(const char* name) {
  const char* text = std::getenv(name);
  return text != nullptr ? text : "";
}

std::string required_text(const char* name) {
  std::string text = environment_text(name);
  if (!text.empty()) return text;
  detail::fail(
      "connect_ranks: {} is not set. Start the program with `torchrun --no-python`, or set RANK, "
      "WORLD_SIZE, MASTER_ADDR and MASTER_PORT.",
      name);
}

int required_number(const char* name, int lowest, int highest) {
  const std::string text = required_text(name);
  int number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error == std::errc() && *end == '\0' && number >= lowest && number <= highest) return number;
  detail::fail("connect_ranks: {} is \"{}\", and must be a number from {} to {}.", name, text,
               lowest, highest);
}

c10::intrusive_ptr<c10d::Backend> make_backend(const c10::intrusive_ptr<c10d::Store>& store,
                                               int rank, int size, const std::string& address,
                                               const ConnectOptions& options) {
#ifdef USE_C10D_NCCL
  if (options.device.is_cuda()) {
    const auto nccl = NcclBackend::Options::create();
    nccl->timeout = options.timeout;
    auto backend = c10::make_intrusive<NcclBackend>(store, rank, size, nccl);
    backend->setBoundDeviceId(at::empty({0}, options.device).device());
    return backend;
  }
#endif
  using Gloo = c10d::ProcessGroupGloo;
  const auto gloo = Gloo::Options::create(options.timeout);
  if (const std::string interface = environment_text("GLOO_SOCKET_IFNAME"); !interface.empty()) {
    gloo->devices = {Gloo::createDeviceForInterface(interface.substr(0, interface.find(',')))};
  } else if (address == "localhost" || address == "127.0.0.1") {
    gloo->devices = {Gloo::createDeviceForHostname("127.0.0.1")};
  } else {
    gloo->devices = {Gloo::createDefaultDevice()};
  }
  return c10::make_intrusive<Gloo>(store, rank, size, gloo);
}

}  // namespace

c10::intrusive_ptr<c10d::Backend> connect_ranks(const ConnectOptions& options) {
  const int size = required_number("WORLD_SIZE", 1, BlockConfig::kMaxStages);
  const int rank = required_number("RANK", 0, size - 1);
  const std::string address = required_text("MASTER_ADDR");
  const int port = required_number("MASTER_PORT", 1, std::numeric_limits<uint16_t>::max());
  c10d::TCPStoreOptions meeting;
  meeting.port = port;
  // torchrun's own process may be serving at that port.
  meeting.isServer = rank == 0 && environment_text("TORCHELASTIC_USE_AGENT_STORE") != "True";
  meeting.waitWorkers = false;
  meeting.timeout = options.timeout;
  meeting.multiTenant = true;
  meeting.useLibUV = false;  // Not every build of libtorch has it.
  static std::atomic<int> connections = 0;
  const std::string prefix = fmt::format(
      "blockgraph/{}/{}", environment_text("TORCHELASTIC_RESTART_COUNT"), connections++);
  try {
    const auto store = c10::make_intrusive<c10d::PrefixStore>(
        prefix, c10::make_intrusive<c10d::TCPStore>(address, meeting));
    const std::string own = std::to_string(size);
    const std::string first = store->c10d::Store::compareSet("size", "", own);
    TORCH_CHECK(first == own, "another rank has a WORLD_SIZE of ", first);
    return make_backend(store, rank, size, address, options);
  } catch (const std::exception& error) {
    detail::fail("connect_ranks: rank {} of {} did not meet the others at {}:{} within {} ms: {}",
                 rank, size, address, port, options.timeout.count(), detail::message_of(error));
  }
}

}  // namespace blockgraph
