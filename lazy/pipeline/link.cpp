#include "blockgraph/lazy/pipeline/link.h"

#include "blockgraph/scope/text.h"

namespace blockgraph::detail {

void Link::await(c10::intrusive_ptr<c10d::Work> work) {
  if (device_.is_cpu()) return void(work->wait(timeout_));
  work->wait();
  unconfirmed_.push_back(std::move(work));
  // A work holds its buffer. Waiting for one that has ended throws if it has failed.
  for (; !unconfirmed_.empty() && unconfirmed_.front()->isCompleted(); unconfirmed_.pop_front())
    unconfirmed_.front()->wait(timeout_);
}

const MessageHeader* Link::known_header(const Route& route) const {
  const auto found =
      route.kind ? headers_.find({route.from, route.to, *route.kind}) : headers_.end();
  return found == headers_.end() ? nullptr : &found->second;
}

void Link::remember(const Route& route, const MessageHeader& header) {
  if (route.kind && !device_.is_cpu() && is_sender_well(header))
    headers_[{route.from, route.to, *route.kind}] = header;
}

at::Tensor Link::pack(const Route& route, const Parcel& parcel) {
  const MessageHeader header = header_of(route, parcel);
  const MessageHeader* known = known_header(route);
  if (parcel && known != nullptr && *known != header) {
    fail(
        "pipeline: other tensors have gradients than in an earlier micro-batch with the same ops. "
        "Make this call again.");
  }
  at::Tensor buffer = pack_tensors(route, parcel, device_);
  if (known != nullptr) return buffer;
  write_header(header, buffer);
  remember(route, header);
  return buffer;
}

void Link::expect(const Route& route) {
  at::Tensor buffer;
  try {
    buffer = allocate_message(route, device_);
  } catch (const std::exception&) {
    on_failure();
  }
  attempt(route.from, [&] {
    Pending& pending = receives_[route.tag];
    pending.buffer = {buffer.defined() ? buffer : allocate_message(route, device_)};
    pending.work = backend_.recv(pending.buffer, ranks_.rank_of(route.from), route.tag);
  });
}

Parcel Link::receive(const Route& route) {
  const at::NoGradGuard no_grad;
  Pending pending;
  MessageHeader header;
  attempt(route.from, [&] {
    pending = std::move(receives_.extract(route.tag).mapped());
    if (const MessageHeader* known = known_header(route)) {
      header = *known;
      return await(pending.work);
    }
    pending.work->wait(timeout_);
    header = read_header(route, pending.buffer[0]);
    remember(route, header);
  });
  try {
    return unpack_tensors(route, pending.buffer[0], header);
  } catch (const std::exception&) {
    on_failure();
    return std::nullopt;
  }
}

void Link::send(const Route& route, const Parcel& parcel, int lane) {
  const at::NoGradGuard no_grad;
  Pending& pending = sends_[{route.to, lane}];
  attempt(route.to, [&] {
    if (pending.work) await(pending.work);
    pending = {};
  });
  at::Tensor buffer;
  try {
    buffer = pack(route, parcel);
  } catch (const std::exception&) {
    on_failure();
  }
  attempt(route.to, [&] {
    pending.buffer = {buffer.defined() ? buffer : pack(route, std::nullopt)};
    pending.work = backend_.send(pending.buffer, ranks_.rank_of(route.to), route.tag);
  });
}

void Link::finish_sends() {
  for (const auto& [key, pending] : sends_) attempt(key.first, [&] { await(pending.work); });
  sends_.clear();
}

void Link::confirm_transfers() {
  ranks_.connection().attempt(std::nullopt, [&] {
    for (const auto& work : std::exchange(unconfirmed_, {})) work->wait(timeout_);
  });
}

}  // namespace blockgraph::detail
