#include "blockgraph/lazy/distributed/group.h"

#include <torch/csrc/autograd/variable.h>

#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

/// Tensors are packed for a broadcast until they have this size, and a larger one goes alone.
constexpr size_t kBroadcastBytes = 8 << 20;
/// From this size on, copying a row costs more than a message of its own.
constexpr int64_t kLargeRowBytes = 256 << 10;

template <class Options>
Options within(std::chrono::milliseconds timeout) {
  Options options;
  options.timeout = timeout;
  return options;
}

/// Backends add real numbers only.
at::Tensor as_real(const at::Tensor& tensor) {
  return tensor.is_complex() ? at::view_as_real(tensor) : tensor;
}

}  // namespace

at::Tensor as_vector(const at::Tensor& dense) {
  return dense.detach().as_strided({dense.numel()}, {1});
}

void Connection::attempt(std::optional<int> peer, c10::function_ref<void()> action) {
  if (broken_) throw LinkError(*broken_);
  try {
    action();
  } catch (const LinkError&) {
    throw;
  } catch (const c10::OutOfMemoryError&) {
    broken_ = fmt::format(
        "pipeline: rank {} ran out of memory for a message that others wait for. Restart every "
        "rank, with smaller micro-batches.",
        rank_);
    throw;
  } catch (const std::exception& error) {
    broken_ = fmt::format(
        "pipeline: rank {} lost {}, or heard nothing within the timeout of {} ms. Restart every "
        "rank. The backend says: {}",
        rank_, peer ? fmt::format("rank {}", *peer) : "another rank", timeout_.count(),
        message_of(error));
    throw LinkError(*broken_);
  }
}

Group::Group(c10::intrusive_ptr<c10d::Backend> backend, Connection& connection)
    : backend_(std::move(backend)), connection_(connection) {
  // Its watchdog would otherwise give up after the time that was allowed for connecting.
  if (!connection.device().is_cpu()) backend_->setTimeout(connection.timeout());
}

Group::Pending Group::carry(const at::Tensor& tensor) const {
  const at::Device device = connection_.device();
  if (tensor.device() == device) return {.output = tensor, .home = device};
  // A blocking copy to a device would wait, with no timeout, for all that its stream waits for.
  return {.output = tensor.to(device, /*non_blocking=*/tensor.is_cpu()),
          .destination = tensor,
          .home = tensor.device()};
}

Group::Pending Group::all_reduce(const at::Tensor& tensor) {
  Pending pending;
  connection_.attempt(std::nullopt, [&] {
    pending = carry(tensor);
    std::vector tensors{as_real(pending.output)};
    pending.works = {
        backend_->allreduce(tensors, within<c10d::AllreduceOptions>(connection_.timeout()))};
  });
  return pending;
}

Group::Pending Group::all_gather(const at::Tensor& rows) {
  Pending pending;
  connection_.attempt(std::nullopt, [&] {
    pending = carry(rows);
    at::Tensor all = as_vector(pending.output).view(at::kByte);
    // Gloo gathers into a buffer of its own and copies from that, whereas it broadcasts in place.
    if (backend_->getBackendName() == "gloo" && all.numel() >= size() * kLargeRowBytes) {
      auto options = within<c10d::BroadcastOptions>(connection_.timeout());
      for (const at::Tensor& row : all.chunk(size())) {
        std::vector tensors{row};
        pending.works.push_back(backend_->broadcast(tensors, options));
        ++options.rootRank;
      }
      return;
    }
    at::Tensor own = all.view({size(), -1})[rank()];
    pending.works = {
        backend_->_allgather_base(all, own, within<c10d::AllgatherOptions>(connection_.timeout()))};
  });
  return pending;
}

Group::Pending Group::reduce_scatter(const at::Tensor& rows) {
  Pending pending;
  connection_.attempt(std::nullopt, [&] {
    pending = {.input = rows.to(connection_.device()), .home = rows.device()};
    // Gloo's own reduce_scatter copies all rows and sums all of them on every rank.
    pending.has_summands = backend_->getBackendName() == "gloo";
    pending.output = at::empty_like(pending.has_summands ? pending.input : pending.input[0]);
    at::Tensor from = as_vector(as_real(pending.input));
    at::Tensor to = as_vector(as_real(pending.output));
    std::vector<int64_t> even;
    pending.works = {
        pending.has_summands
            ? backend_->alltoall_base(to, from, even, even,
                                      within<c10d::AllToAllOptions>(connection_.timeout()))
            : backend_->_reduce_scatter_base(
                  to, from, within<c10d::ReduceScatterOptions>(connection_.timeout()))};
  });
  return pending;
}

at::Tensor Group::finish(Pending pending) {
  at::Tensor result;
  connection_.attempt(std::nullopt, [&] {
    // A copy to the host would wait for the stream with no timeout.
    const bool host_waits = connection_.device().is_cpu() || pending.home.is_cpu();
    for (const auto& work : pending.works)
      work->wait(host_waits ? connection_.timeout() : kNoTimeout);
    pending.works.clear();
    pending.input.reset();
    result = pending.output;
    if (pending.has_summands) {
      result = pending.output[0] + pending.output[1];
      for (int row = 2; row < size(); ++row) result += pending.output[row];
    }
    result =
        pending.destination.defined() ? pending.destination.copy_(result) : result.to(pending.home);
  });
  return result;
}

at::Tensor Group::finish_on_host(Pending pending) {
  pending.destination.reset();
  pending.home = at::kCPU;
  return finish(std::move(pending));
}

void Group::broadcast_bytes(const at::Tensor& bytes, int root) {
  Pending pending = carry(bytes);
  auto options = within<c10d::BroadcastOptions>(connection_.timeout());
  options.rootRank = root;
  std::vector tensors{pending.output};
  pending.works = {backend_->broadcast(tensors, options)};
  finish(std::move(pending));
}

void Group::broadcast(std::span<const at::Tensor> tensors, int root) {
  const at::NoGradGuard no_grad;
  for (size_t first = 0, end = 0; first < tensors.size(); first = end) {
    size_t total = tensors[first].nbytes();
    for (end = first + 1; end < tensors.size() && total + tensors[end].nbytes() <= kBroadcastBytes;)
      total += tensors[end++].nbytes();
    if (total == 0) continue;
    const std::span<const at::Tensor> pack = tensors.subspan(first, end - first);
    connection_.attempt(std::nullopt, [&] {
      const c10::InferenceMode mode(std::ranges::any_of(pack, &at::Tensor::is_inference));
      std::vector<at::Tensor> dense;
      std::vector<at::Tensor> bytes;
      for (const at::Tensor& tensor : pack) {
        dense.push_back(tensor.detach().contiguous().to(pack[0].device()));
        bytes.push_back(as_vector(dense.back()).view(at::kByte));
      }
      const at::Tensor message = pack.size() == 1 ? bytes[0] : at::cat(bytes);
      broadcast_bytes(message, root);
      for (int64_t offset = 0, i = 0; i < std::ssize(pack) && rank() != root; ++i) {
        const at::Tensor& tensor = pack[i];
        if (pack.size() > 1) bytes[i].copy_(message.narrow(0, offset, bytes[i].numel()));
        offset += bytes[i].numel();
        // An expanded tensor cannot be written to, and is usually the same already.
        const bool was_copied = !tensor.is_contiguous() || tensor.device() != pack[0].device();
        if (was_copied && !tensor.equal(dense[i].to(tensor.device())))
          tensor.detach().copy_(dense[i]);
        if (!tensor.is_inference()) torch::autograd::impl::bump_version(tensor);
      }
    });
  }
}

}  // namespace blockgraph::detail
