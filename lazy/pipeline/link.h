#pragma once

#include <deque>
#include <functional>
#include <map>
#include <string>
#include <unordered_map>

#include "blockgraph/lazy/distributed/ranks.h"
#include "blockgraph/lazy/pipeline/message.h"

namespace blockgraph::detail {

/// Carries messages between the workers of one replica, over any c10d backend. Not all backends
/// heed tags, and some block on a send, so every rank must call `expect` and `send` in one order
/// that all agree on.
///
/// With a backend that works on a device's streams, the host waits only for the first message of
/// each kind. The receiver of a later one does not learn there that the sender has
/// failed, and gets zeros.
class Link {
 public:
  explicit Link(Ranks& ranks) : ranks_(ranks) {}

  Ranks& ranks() const { return ranks_; }
  /// Whether `expect` may come earlier than that order says.
  bool heeds_tags() const { return backend_.getBackendName() == "gloo"; }

  void expect(const Route& route);
  /// Waits for a message that has been expected. Its tensors have the sender's requires_grad.
  Parcel receive(const Route& route);
  /// Returns at once, unless the send before it on the same `lane` is still under way.
  void send(const Route& route, const Parcel& parcel, int lane = 0);
  void finish_sends();

  /// Waits, within the timeout, for the transfers that so far only a device's stream waits for.
  void confirm_transfers();

  /// Every rank has to call this after a step that failed.
  void forget_kinds() { headers_.clear(); }

  /// Is called in a catch block if a message cannot be packed or unpacked. It has to fail the step,
  /// and should free memory, since the message is exchanged all the same.
  std::function<void()> on_failure = [] { throw; };

 private:
  struct Pending {
    std::vector<at::Tensor> buffer;
    c10::intrusive_ptr<c10d::Work> work;
  };

  void attempt(int worker, c10::function_ref<void()> action) {
    ranks_.connection().attempt(ranks_.rank_of(worker), action);
  }
  /// Orders this thread's later work after `work`.
  void await(c10::intrusive_ptr<c10d::Work> work);
  at::Tensor pack(const Route& route, const Parcel& parcel);
  /// The header that both ends remember for messages of this kind, or null.
  const MessageHeader* known_header(const Route& route) const;
  void remember(const Route& route, const MessageHeader& header);

  Ranks& ranks_;
  c10d::Backend& backend_ = ranks_.world().backend();
  std::chrono::milliseconds timeout_ = ranks_.connection().timeout();
  at::Device device_ = ranks_.connection().device();
  std::unordered_map<int, Pending> receives_;
  /// The sends that are under way, by peer and lane.
  std::map<std::pair<int, int>, Pending> sends_;
  /// The transfers that a stream waits for, and that the host has not seen to end.
  std::deque<c10::intrusive_ptr<c10d::Work>> unconfirmed_;
  /// By sender, receiver and kind.
  std::map<std::tuple<int, int, uint64_t>, MessageHeader> headers_;
};

}  // namespace blockgraph::detail
