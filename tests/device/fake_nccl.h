#pragma once

#include <c10/core/Event.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "device/fake_device.h"

namespace fake {

/// A backend that is as strict as NCCL, and carries its bytes over Gloo. It takes only tensors on
/// its card, ignores tags, and works on one stream of its own, on which each send and receive
/// blocks.
class Nccl : public c10d::Backend {
 public:
  Nccl(c10::intrusive_ptr<c10d::Backend> gloo, at::Device card)
      : Backend(gloo->getRank(), gloo->getSize()), gloo_(std::move(gloo)), own_(stream(card, 99)) {
    Backend::setBoundDeviceId(card);
  }

  // NOLINTNEXTLINE(readability-const-return-type): as the base class has it.
  const std::string getBackendName() const override { return "fake-nccl"; }
  void setTimeout(std::chrono::milliseconds timeout) override { watchdog_timeout = timeout; }

  c10::intrusive_ptr<c10d::Work> send(std::vector<at::Tensor>& tensors, int to,
                                      int /*tag*/) override {
    return post(
        [gloo = gloo_, data = on_card(tensors), to]() mutable { gloo->send(data, to, 0)->wait(); });
  }
  c10::intrusive_ptr<c10d::Work> recv(std::vector<at::Tensor>& tensors, int from,
                                      int /*tag*/) override {
    return post([gloo = gloo_, data = on_card(tensors), from]() mutable {
      gloo->recv(data, from, 0)->wait();
    });
  }
  c10::intrusive_ptr<c10d::Work> allgather(std::vector<std::vector<at::Tensor>>& outputs,
                                           std::vector<at::Tensor>& inputs,
                                           const c10d::AllgatherOptions& /*options*/) override {
    return post([gloo = gloo_, all = std::vector<std::vector<at::Tensor>>{on_card(outputs[0])},
                 own = on_card(inputs)]() mutable { gloo->allgather(all, own)->wait(); });
  }

  std::chrono::milliseconds watchdog_timeout{};

 private:
  /// Without a timeout, waiting holds back the current stream and not the host.
  struct Posted : c10d::Work {
    explicit Posted(c10::Stream stream) : card(stream.device()) { end.record(stream); }
    bool isCompleted() override { return end.query(); }
    bool wait(std::chrono::milliseconds timeout) override {
      end.block(current_stream(card));
      if (timeout != kNoTimeout && !end.query()) end.synchronize();
      return true;
    }
    at::Device card;
    c10::Event end{kCard};
  };

  std::vector<at::Tensor> on_card(const std::vector<at::Tensor>& tensors) const {
    std::vector<at::Tensor> memory;
    for (const at::Tensor& tensor : tensors) {
      TORCH_CHECK(tensor.device() == own_.device(), "Tensors must be on ", own_.device());
      memory.push_back(memory_of(tensor));
    }
    return memory;
  }

  c10::intrusive_ptr<c10d::Work> post(std::function<void()> transfer) const {
    c10::Event ready(kCard);
    ready.record(current_stream(own_.device()));
    ready.block(own_);
    enqueue(own_, std::move(transfer));
    return c10::make_intrusive<Posted>(own_);
  }

  c10::intrusive_ptr<c10d::Backend> gloo_;
  c10::Stream own_;
};

}  // namespace fake
