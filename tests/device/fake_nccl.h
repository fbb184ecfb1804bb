#pragma once

#include <c10/core/Event.h>
#include <c10/util/env.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "device/fake_device.h"
#include "support/ranks.h"

namespace fake {

/// A backend that is as strict as ProcessGroupNCCL, and carries its bytes over Gloo.
///
/// - It takes only contiguous tensors on its card, and ignores tags.
/// - It works on one stream of its own, on which each transfer blocks.
/// - A work holds its tensors until it is dropped.
/// - Unless it was connected eagerly, each pair of ranks that sends gets a communicator.
/// - A failed transfer aborts the process, unless TORCH_NCCL_ASYNC_ERROR_HANDLING was 0 or 2.
class Nccl : public c10d::Backend {
 public:
  using Tensors = std::vector<at::Tensor>;
  using Work = c10::intrusive_ptr<c10d::Work>;

  Nccl(support::Backend gloo, at::Device card, int64_t stream_id = 99)
      : Backend(gloo->getRank(), gloo->getSize()),
        gloo_(std::move(gloo)),
        own_(stream(card, stream_id)) {
    Backend::setBoundDeviceId(card);
  }

  // NOLINTNEXTLINE(readability-const-return-type): as the base class has it.
  const std::string getBackendName() const override { return "fake-nccl"; }
  void setTimeout(std::chrono::milliseconds timeout) override { watchdog_timeout = timeout; }
  void eagerConnectSingleDevice(at::Device /*card*/) override { is_eager_ = true; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return gloo_->getBackendOptions(); }
  support::Backend split(const c10::intrusive_ptr<c10d::Store>& store,
                         const std::vector<int>& ranks,
                         const c10::intrusive_ptr<Options>& options) override {
    return c10::make_intrusive<Nccl>(gloo_->split(store, ranks, options), own_.device(),
                                     own_.id() + 1);
  }

  Work send(Tensors& tensors, int to, int /*tag*/) override {
    if (!is_eager_) pairs_.insert(to);
    return post(tensors, [gloo = gloo_, to](Tensors& data) { return gloo->send(data, to, 0); });
  }
  Work recv(Tensors& tensors, int from, int /*tag*/) override {
    if (!is_eager_) pairs_.insert(from);
    return post(tensors, [gloo = gloo_, from](Tensors& data) { return gloo->recv(data, from, 0); });
  }
  Work broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return post(tensors,
                [=, gloo = gloo_](Tensors& data) { return gloo->broadcast(data, options); });
  }
  Work allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return post(tensors,
                [=, gloo = gloo_](Tensors& data) { return gloo->allreduce(data, options); });
  }
  Work _allgather_base(at::Tensor& all, at::Tensor& own,
                       const c10d::AllgatherOptions& options) override {
    return post({all, own}, [=, gloo = gloo_](Tensors& data) {
      return gloo->_allgather_base(data[0], data[1], options);
    });
  }
  Work _reduce_scatter_base(at::Tensor& own, at::Tensor& all,
                            const c10d::ReduceScatterOptions& options) override {
    return post({own, all}, [=, gloo = gloo_](Tensors& data) {
      return gloo->_reduce_scatter_base(data[0], data[1], options);
    });
  }

  size_t communicators() const { return 1 + pairs_.size(); }

  std::chrono::milliseconds watchdog_timeout{};

 private:
  /// Without a timeout, waiting holds back the current stream and not the host.
  struct Posted : c10d::Work {
    Posted(c10::Stream stream, Tensors tensors) : card(stream.device()), held(std::move(tensors)) {
      end.record(stream);
    }
    bool isCompleted() override { return end.query(); }
    bool wait(std::chrono::milliseconds timeout) override {
      end.block(current_stream(card));
      if (timeout != kNoTimeout && !end.query()) end.synchronize();
      return true;
    }
    at::Device card;
    Tensors held;
    c10::Event end{kCard};
  };

  Work post(const Tensors& tensors, std::function<Work(Tensors&)> transfer) const {
    Tensors memory;
    for (const at::Tensor& tensor : tensors) {
      TORCH_CHECK(tensor.device() == own_.device(), "Tensors must be on ", own_.device());
      TORCH_CHECK(tensor.is_contiguous(), "Tensors must be contiguous");
      memory.push_back(memory_of(tensor));
    }
    c10::Event ready(kCard);
    ready.record(current_stream(own_.device()));
    ready.block(own_);
    enqueue(own_, [transfer = std::move(transfer), memory, aborts = aborts_]() mutable {
      try {
        transfer(memory)->wait();
      } catch (const std::exception&) {
        if (aborts) std::abort();
        throw;
      }
    });
    return c10::make_intrusive<Posted>(own_, tensors);
  }

  support::Backend gloo_;
  c10::Stream own_;
  bool is_eager_ = false;
  std::set<int> pairs_;
  bool aborts_ =
      std::stoi(c10::utils::get_env("TORCH_NCCL_ASYNC_ERROR_HANDLING").value_or("3")) % 2 == 1;
};

}  // namespace fake
