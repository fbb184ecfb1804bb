#include "blockgraph/lazy/distributed/replica_exchange.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>

#include "blockgraph/lazy/distributed/plain_ops.h"

namespace blockgraph::detail {
namespace {

thread_local ReplicaExchange* current_exchange = nullptr;

std::vector<SummedParameter> summed_parameters(const ReplicatedTensors& tensors,
                                               ReplicaExchange::Leaves leaves_of) {
  std::vector<SummedParameter> summed;
  for (const at::Tensor& parameter : tensors.sharded) {
    if (parameter.requires_grad()) summed.push_back({parameter, {parameter}, /*is_sharded=*/true});
  }
  for (const at::Tensor& tensor : tensors.whole_trained)
    summed.push_back({tensor, leaves_of(tensor)});
  return summed;
}

}  // namespace

ReplicaExchange::ReplicaExchange(Ranks& ranks, const ReplicatedTensors& tensors, Leaves leaves_of)
    : group_(ranks.peers()),
      order_(*tensors.order),
      connection_(ranks.connection()),
      weights_(tensors.sharded, group_, order_),
      gradients_(summed_parameters(tensors, leaves_of), group_, order_),
      exchanges_throughout_(tensors.syncs_norms || !tensors.sharded.empty()) {}

ReplicaExchange* ReplicaExchange::current() { return current_exchange; }

void ReplicaExchange::run(const Pass& pass, c10::function_ref<void()> body) {
  if (!exchanges_throughout_ && !pass.is_last) return body();
  const auto leave = c10::make_scope_exit(
      [outer = std::exchange(current_exchange, this)] { current_exchange = outer; });
  weights_.reset(pass.backward);
  {
    const PlainOps plain;
    // A list names units by their numbers, and so holds only for the same units.
    order_.begin(c10::get_hash(pass.kind, pass.backward, pass.is_last),
                 c10::get_hash(weights_.units().members, pass.backward ? gradients_.digest() : 0),
                 *this);
  }
  if (pass.backward) gradients_.begin_backward(pass.is_last);
  std::exception_ptr failure;
  try {
    body();
  } catch (...) {
    failure = std::current_exception();
  }
  weights_.reset(pass.backward);
  if (pass.backward) gradients_.end_backward(failure != nullptr);
  const PlainOps plain;
  order_.end();
  if (failure) std::rethrow_exception(failure);
}

// The others wait for each of these collectives, so a failure to start one breaks the connection.

void ReplicaExchange::start_gather(uint32_t unit) {
  connection_.attempt(std::nullopt, [&] { weights_.start_gather(unit); });
}

void ReplicaExchange::finish_gather(bool wanted) {
  connection_.attempt(std::nullopt, [&] { weights_.finish_gather(wanted); });
}

void ReplicaExchange::reduce(uint32_t unit) {
  connection_.attempt(std::nullopt, [&] { gradients_.reduce(unit); });
}

bool ReplicaExchange::sum(const Exchange& exchange, bool wanted) {
  // The last element counts the replicas that wanted the sum.
  const at::Tensor message = at::zeros({exchange.length + 1}, at::kDouble);
  if (wanted) {
    message.narrow(0, 0, exchange.length).copy_(summand_);
    message.mutable_data_ptr<double>()[exchange.length] = 1;
  }
  const at::Tensor sums = group_.finish_on_host(group_.all_reduce(message));
  sum_ = sums.narrow(0, 0, exchange.length);
  return sums.const_data_ptr<double>()[exchange.length] == group_.size();
}

at::Tensor ReplicaExchange::sum(uint32_t id, const at::Tensor& vector) {
  const PlainOps plain;
  summand_ = vector.cpu();
  order_.reach({Exchange::Kind::kSum, id, static_cast<uint32_t>(vector.numel())});
  return sum_.to(vector.device(), at::kDouble, /*non_blocking=*/false, /*copy=*/true);
}

}  // namespace blockgraph::detail
