#include "blockgraph/lazy/distributed/ranks.h"

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "blockgraph/lazy/distributed/connect.h"
#include "blockgraph/lazy/graph/devices.h"
#include "blockgraph/scope/platform/process.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

/// Returns the device whose tensors a backend takes.
at::Device device_of(c10d::Backend& backend, std::optional<at::Device> stage_device) {
  const std::string name = backend.getBackendName();
  if (name == "gloo" || !(name.starts_with("nccl") || backend.getBoundDeviceId())) return at::kCPU;
  return resolved(backend.getBoundDeviceId().value_or(stage_device.value_or(at::kCUDA)));
}

}  // namespace

Ranks::Ranks(const c10::intrusive_ptr<c10d::Backend>& backend,
             c10::intrusive_ptr<c10d::Store> store, std::chrono::milliseconds timeout,
             std::optional<at::Device> device, int replicas)
    : replicas_(replicas),
      connection_(backend->getRank(), device_of(*backend, device), timeout),
      world_(backend, connection_),
      store_(store ? std::move(store) : store_of(backend)) {
  // Gloo may write to a rank that has died, which has to come out as an error.
  survive_closed_sockets();
  if (store_ || workers() == 1 || replicas == 1) return;
  fail(
      "pipeline: with both stages and replicas the backend is split into groups, which needs a "
      "store. Set the option store to the c10d::Store that you made the backend with.");
}

Group& Ranks::peers() {
  if (workers() == 1) return world_;
  if (peers_) return *peers_;
  connection_.attempt(std::nullopt, [&] {
    // The store outlives pipelines and restarts, so each split takes a number that is new to it.
    const std::string ticket =
        gather(rank() == 0 ? std::to_string(store_->add("blockgraph/splits", 1)) : "").front();
    std::vector<int> members;
    for (int member = worker(); member < size(); member += workers()) members.push_back(member);
    const auto store = c10::make_intrusive<c10d::PrefixStore>(
        fmt::format("blockgraph/split/{}/{}", ticket, worker()), store_);
    peers_.emplace(split_backend(world_.backend(), store, members), connection_);
  });
  return *peers_;
}

std::vector<std::string> Ranks::gather(const std::string& text, int64_t bytes) {
  std::vector<std::string> texts;
  connection_.attempt(std::nullopt, [&] {
    const c10::InferenceMode writable(false);
    const int64_t total = size() * (bytes + 1);
    if (!rows_.defined() || rows_.numel() < total)
      rows_ = at::empty({total}, at::dtype(at::kByte).device(connection_.device()));
    const at::Tensor rows = rows_.narrow(0, 0, total).view({size(), bytes + 1});
    const at::Tensor own = at::zeros({bytes + 1}, at::kByte);
    text.copy(static_cast<char*>(own.mutable_data_ptr()), bytes);
    // A blocking copy would wait, with no timeout, for the transfers that the stream waits for.
    rows[rank()].copy_(own, /*non_blocking=*/true);
    const at::Tensor all = world_.finish_on_host(world_.all_gather(rows));
    for (int r = 0; r < size(); ++r)
      texts.emplace_back(static_cast<const char*>(all.const_data_ptr()) + r * (bytes + 1));
  });
  return texts;
}

}  // namespace blockgraph::detail
