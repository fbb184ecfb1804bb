#pragma once

#include <map>
#include <string>
#include <unordered_map>

#include "blockgraph/lazy/graph/tensor_type.h"
#include "blockgraph/lazy/pipeline/options.h"
#include "blockgraph/scope/error.h"

namespace blockgraph::detail {

/// The tensors of one message, any of which may be undefined; nullopt if the sender has failed.
using Parcel = std::optional<std::vector<at::Tensor>>;

/// What both ends know of a message before it is sent.
struct Route {
  int tag = 0;
  int from = 0, to = 0;
  /// nullopt for a tensor that is always undefined.
  std::vector<std::optional<TensorType>> types;
};

/// Another rank is gone or silent, and the backend is of no further use.
class LinkError : public Error {
 public:
  using Error::Error;
};

/// Messages between ranks, over any c10d backend. Not all backends heed tags, and some block on a
/// send, so every rank must call `expect` and `send` in one order that all agree on.
class Link {
 public:
  Link(c10::intrusive_ptr<c10d::Backend> backend, std::chrono::milliseconds timeout,
       std::optional<at::Device> device);

  int rank() const { return backend_->getRank(); }
  int size() const { return backend_->getSize(); }
  /// Whether `expect` may come earlier than that order says.
  bool heeds_tags() const { return backend_->getBackendName() == "gloo"; }

  void expect(const Route& route);
  /// Once expected. The tensors have the route's strides, and the sender's requires_grad.
  Parcel receive(const Route& route);
  /// Returns at once, unless the send before it on the same `lane` is still under way.
  void send(const Route& route, const Parcel& parcel, int lane = 0);
  void finish_sends();

  /// Every rank's text, cut to `bytes`, on which all must agree.
  std::vector<std::string> gather(const std::string& text, int64_t bytes = 2000);

 private:
  struct Pending {
    std::vector<at::Tensor> buffer;
    c10::intrusive_ptr<c10d::Work> work;
  };

  void attempt(std::optional<int> peer, c10::function_ref<void()> action);

  c10::intrusive_ptr<c10d::Backend> backend_;
  std::chrono::milliseconds timeout_;
  at::Device device_ = at::kCPU;
  std::unordered_map<int, Pending> receives_;
  /// The sends that are under way, by peer and lane.
  std::map<std::pair<int, int>, Pending> sends_;
  std::optional<std::string> broken_;
};

}  // namespace blockgraph::detail
