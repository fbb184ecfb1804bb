#pragma once

#include <deque>
#include <functional>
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
  /// The types as the receiver wants them, with nullopt for a tensor that is always undefined.
  std::vector<std::optional<TensorType>> types;
  /// Equal for messages that agree in which tensors are defined and require grad, if that is known.
  std::optional<uint64_t> kind = std::nullopt;
};

/// Another rank is gone or silent, and the backend is of no further use.
class LinkError : public Error {
 public:
  using Error::Error;
};

/// Messages between ranks, over any c10d backend. Not all backends heed tags, and some block on a
/// send, so every rank must call `expect` and `send` in one order that all agree on.
///
/// With a backend that works on a device's streams, the host waits only for the first message of
/// each kind and in `gather`. The receiver of a later one does not learn there that the sender has
/// failed, and gets zeros.
class Link {
 public:
  struct Pending {
    std::vector<at::Tensor> buffer;
    c10::intrusive_ptr<c10d::Work> work;
    /// Where the buffer goes once it has arrived, if that is on another device than the backend's.
    at::Tensor destination = {};
  };
  using Swap = std::vector<Pending>;

  Link(c10::intrusive_ptr<c10d::Backend> backend, std::chrono::milliseconds timeout,
       std::optional<at::Device> device, int replicas);

  /// Returns this rank's number among the workers of its replica. Routes go by these numbers.
  int rank() const { return world_rank() % size(); }
  int size() const { return backend_->getSize() / replicas_; }
  int replica() const { return world_rank() / size(); }
  int replicas() const { return replicas_; }
  int world_rank() const { return backend_->getRank(); }
  /// Whether `expect` may come earlier than that order says.
  bool heeds_tags() const { return backend_->getBackendName() == "gloo"; }

  void expect(const Route& route);
  /// Once expected. The tensors have the route's strides, and the sender's requires_grad.
  Parcel receive(const Route& route);
  /// Returns at once, unless the send before it on the same `lane` is still under way.
  void send(const Route& route, const Parcel& parcel, int lane = 0);
  void finish_sends();

  /// Starts to send `outgoing[r]` to this worker of replica r, and to receive `incoming[r]` from
  /// it. The tensors are contiguous. Undefined ones and this replica's own are left out. All
  /// replicas have to start their swaps in one order.
  Swap start_swap(std::span<const at::Tensor> outgoing, std::span<const at::Tensor> incoming);
  void finish_swap(Swap swap);
  /// Waits, within the timeout, for the transfers that so far only a device's stream waits for.
  void confirm_transfers();

  /// Returns the text of every rank of all replicas, cut to `bytes`, on which all must agree.
  std::vector<std::string> gather(const std::string& text, int64_t bytes = 2000);
  /// Returns the texts of this replica's ranks among those.
  std::vector<std::string> of_this_replica(const std::vector<std::string>& texts) const;
  /// Every rank has to call this after a step that failed.
  void forget_kinds() { headers_.clear(); }

  /// Is called in a catch block if a message cannot be packed or unpacked. It has to fail the step,
  /// and should free memory, since the message is exchanged all the same.
  std::function<void()> on_failure = [] { throw; };

 private:
  /// A byte that says whether the sender is well, and then a byte for each tensor.
  using Header = std::vector<uint8_t>;

  int world_rank_of(int worker) const { return replica() * size() + worker; }
  void attempt(std::optional<int> peer, c10::function_ref<void()> action);
  /// Orders this thread's later work after `work`.
  void await(c10::intrusive_ptr<c10d::Work> work);
  at::Tensor allocate(const Route& route) const;
  at::Tensor pack(const Route& route, const Parcel& parcel);
  /// The header that both ends remember for messages of this kind, or null.
  const Header* known_header(const Route& route) const;
  void remember(const Route& route, const Header& header);

  c10::intrusive_ptr<c10d::Backend> backend_;
  std::chrono::milliseconds timeout_;
  int replicas_;
  int swaps_ = 0;
  at::Device device_ = at::kCPU;
  std::unordered_map<int, Pending> receives_;
  /// The sends that are under way, by peer and lane.
  std::map<std::pair<int, int>, Pending> sends_;
  /// The transfers that a stream waits for, and that the host has not seen to end.
  std::deque<c10::intrusive_ptr<c10d::Work>> unconfirmed_;
  /// By sender, receiver and kind.
  std::map<std::tuple<int, int, uint64_t>, Header> headers_;
  /// Is kept, so that a rank which has run out of memory can still say so.
  at::Tensor gather_buffer_;
  std::optional<std::string> broken_;
};

}  // namespace blockgraph::detail
