#include "blockgraph/lazy/distributed/exchange_order.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <set>

#include "blockgraph/lazy/distributed/units.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

using List = std::vector<Exchange>;

/// An exchange travels as a number that is not negative.
int64_t encode(const Exchange& exchange) {
  return int64_t{exchange.id} << 30 | int64_t{exchange.length} << 2 |
         static_cast<int64_t>(exchange.kind);
}

Exchange decode(int64_t code) {
  return {static_cast<Exchange::Kind>(code & 3), static_cast<uint32_t>(code >> 30),
          static_cast<uint32_t>(code >> 2 & ((1 << 28) - 1))};
}

bool has_in_order(const List& list, const List& part) {
  auto next = part.begin();
  for (const Exchange& exchange : list) {
    if (next != part.end() && *next == exchange) ++next;
  }
  return next == part.end();
}

/// Returns a short list that has both of these in their order. It is the shortest, unless finding
/// that would take a table of more than 64 MiB.
List merge(const List& a, const List& b) {
  if (has_in_order(a, b)) return a;
  const size_t width = b.size() + 1;
  if ((a.size() + 1) * width > (size_t{1} << 24)) return b;
  // The entry for i and j is the length of the longest common part of what follows them.
  std::vector<uint32_t> common((a.size() + 1) * width);
  for (size_t i = a.size(); i-- > 0;) {
    for (size_t j = b.size(); j-- > 0;) {
      common[i * width + j] =
          a[i] == b[j] ? common[(i + 1) * width + j + 1] + 1
                       : std::max(common[(i + 1) * width + j], common[i * width + j + 1]);
    }
  }
  List merged;
  size_t i = 0;
  size_t j = 0;
  while (i < a.size() && j < b.size()) {
    const bool is_shared = a[i] == b[j];
    const bool takes_a = is_shared || common[(i + 1) * width + j] >= common[i * width + j + 1];
    merged.push_back(takes_a ? a[i++] : b[j++]);
    if (is_shared) ++j;
  }
  merged.insert(merged.end(), a.begin() + static_cast<ptrdiff_t>(i), a.end());
  merged.insert(merged.end(), b.begin() + static_cast<ptrdiff_t>(j), b.end());
  return merged;
}

}  // namespace

void ExchangeOrder::begin(uint64_t kind, uint64_t units, Performer& performer) {
  auto& [known_units, list] = lists_[kind];
  if (std::exchange(known_units, units) != units) list.clear();
  performer_ = &performer;
  list_ = &list;
  next_ = started_ = 0;
  bytes_ahead_ = 0;
  needs_.clear();
  has_missed_ = false;
  start_gathers();
}

// This depends on the list alone, so all replicas start each gather at the same place.
void ExchangeOrder::start_gathers() {
  for (; started_ < list_->size(); ++started_) {
    const Exchange& exchange = (*list_)[started_];
    if (exchange.kind != Exchange::Kind::kGather) continue;
    const int64_t bytes = performer_->bytes_to_gather(exchange.id);
    if (bytes_ahead_ > 0 && bytes_ahead_ + bytes > kShardWindowBytes) return;
    bytes_ahead_ += bytes;
    performer_->start_gather(exchange.id);
  }
}

bool ExchangeOrder::advance(const std::optional<Exchange>& wanted) {
  const Exchange exchange = (*list_)[next_++];
  const bool is_wanted = exchange == wanted;
  switch (exchange.kind) {
    case Exchange::Kind::kGather:
      bytes_ahead_ -= performer_->bytes_to_gather(exchange.id);
      // On a device, a collective waits for the work before it. So the next ones start now, and
      // run beside the ops that read this unit.
      start_gathers();
      performer_->finish_gather(is_wanted);
      return is_wanted;
    case Exchange::Kind::kReduce:
      performer_->reduce(exchange.id);
      return is_wanted;
    default:
      // A replica that passes by may yet come to this norm, so a sum without it does not count.
      return performer_->sum(exchange, is_wanted);
  }
}

bool ExchangeOrder::negotiate(const std::optional<Exchange>& wanted) {
  const at::Tensor rows = at::empty({group_.size(), 1}, at::kLong);
  // A replica that has ended says how many needs it had.
  rows.mutable_data_ptr<int64_t>()[group_.rank()] =
      wanted ? encode(*wanted) : -1 - std::ssize(needs_);
  const at::Tensor all = group_.finish_on_host(group_.all_gather(rows));
  std::set<Exchange> requests;
  longest_ = 0;
  for (const int64_t code : std::span(all.const_data_ptr<int64_t>(), group_.size()))
    code >= 0 ? void(requests.insert(decode(code)))
              : void(longest_ = std::max(longest_, -1 - code));
  if (requests.empty()) return true;
  has_missed_ = true;

  // A sum waits until every replica that goes on has come to it.
  if (requests.begin()->kind == Exchange::Kind::kSum) {
    if (requests.size() == 1) {
      performer_->sum(*requests.begin(), wanted.has_value());
    } else if (wanted) {
      fail(
          "the replicas have come to different batch norms, which are to share their statistics. "
          "Have every replica call those in the same order, or set sync_batch_norm(false).");
    }
    return wanted.has_value();
  }
  for (const Exchange& request : requests) {
    if (request.kind == Exchange::Kind::kReduce) performer_->reduce(request.id);
    if (request.kind != Exchange::Kind::kGather) continue;
    performer_->start_gather(request.id);
    performer_->finish_gather(request == wanted);
  }
  return wanted && wanted->kind != Exchange::Kind::kSum;
}

void ExchangeOrder::reach(const Exchange& exchange) {
  needs_.push_back(exchange);
  while (next_ < list_->size()) {
    if (advance(exchange)) return;
  }
  while (!negotiate(exchange)) {
  }
}

void ExchangeOrder::end() {
  const auto close = c10::make_scope_exit([&] { performer_ = nullptr; });
  while (next_ < list_->size()) advance(std::nullopt);
  while (!negotiate(std::nullopt)) {
  }
  if (has_missed_) learn();
}

void ExchangeOrder::learn() {
  const at::Tensor rows = at::full({group_.size(), longest_}, -1, at::kLong);
  std::ranges::transform(needs_, rows[group_.rank()].mutable_data_ptr<int64_t>(), encode);
  const at::Tensor all = group_.finish_on_host(group_.all_gather(rows));
  List fresh;
  for (int replica = 0; replica < group_.size(); ++replica) {
    List needs;
    for (const int64_t code : std::span(all[replica].const_data_ptr<int64_t>(), longest_)) {
      if (code >= 0) needs.push_back(decode(code));
    }
    fresh = merge(fresh, needs);
  }
  // The earlier list keeps the experts that no replica chose this time. If the order is new in
  // every pass, it would grow without end, and so is dropped once it mostly repeats itself.
  const List merged = merge(*list_, fresh);
  const size_t distinct = std::set(merged.begin(), merged.end()).size();
  *list_ = merged.size() <= 2 * std::max(distinct, fresh.size()) ? merged : fresh;
}

}  // namespace blockgraph::detail
