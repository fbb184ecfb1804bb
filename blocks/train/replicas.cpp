#include "blockgraph/blocks/train/replicas.h"

#include <c10/util/hash.h>

namespace blockgraph::detail {
namespace {

/// Calls `visit` with each tensor of which this worker has a whole copy, and with its path if any.
void for_each_copy(const Holdings& holdings,
                   c10::function_ref<void(const at::Tensor&, std::string_view)> visit) {
  std::unordered_set<const at::TensorImpl*> seen;
  const auto take = [&](const at::Tensor& tensor, std::string_view name) {
    if (!is_lazy(tensor) && has_lazy_form(tensor) &&
        seen.insert(tensor.unsafeGetTensorImpl()).second)
      visit(tensor, name);
  };
  for (const Block& block : holdings.part().tensors()) take(block.origin().tensor, block.path());
  for (const Holdings::Unregistered& other : holdings.unregistered()) {
    if (other.is_here && other.tensor.requires_grad()) take(other.tensor, "");
  }
}

bool is_trained(const at::Tensor& tensor) { return tensor.requires_grad() && tensor.is_leaf(); }

}  // namespace

uint64_t Replicas::digest(const Holdings& holdings) const {
  uint64_t digest = 0;
  for_each_copy(holdings, [&](const at::Tensor& tensor, std::string_view name) {
    digest = c10::get_hash(digest, name, tensor.sizes(), tensor.scalar_type(), is_trained(tensor),
                           is_trained(tensor) ? tensor.strides() : at::IntArrayRef());
  });
  for (const Block& block : holdings.part().tensors())
    digest = c10::get_hash(digest, is_trained(block.origin().tensor));
  return digest;
}

void Replicas::start(const Holdings& holdings, Sharding& sharding, const SyncedNorms& norms,
                     bool prepares) {
  Group& peers = ranks_.peers();
  if (!order_) order_.emplace(peers);
  sharding.apply(peers);
  copies_.clear();
  replicated_ = {sharding.parameters(), {}, norms.digest() != 0, &*order_};
  for_each_copy(holdings, [&](const at::Tensor& tensor, std::string_view /*name*/) {
    copies_.push_back(tensor);
    if (is_trained(tensor)) replicated_.whole_trained.push_back(tensor);
  });
  // Copies that the user makes after prepare have to be alike too.
  if (!has_started_) peers.broadcast(copies_);
  has_started_ |= !prepares;
}

at::Tensor Replicas::sum(std::span<const double> numbers, std::span<at::Tensor* const> tensors) {
  std::vector parts{at::tensor(at::ArrayRef(numbers.data(), numbers.size()), at::kDouble)};
  for (const at::Tensor* tensor : tensors)
    parts.push_back(tensor->cpu().to(at::kDouble).reshape({-1}));
  const at::Tensor own = at::cat(parts);
  return own.numel() == 0 ? own : ranks_.peers().finish_on_host(ranks_.peers().all_reduce(own));
}

void Replicas::conclude(c10::function_ref<bool(const at::Tensor&)> is_written,
                        std::span<at::Tensor* const> results) {
  std::vector<double> flags;
  for (const at::Tensor& copy : copies_) flags.push_back(is_written(copy) ? 1 : 0);
  const at::Tensor sums = sum(flags, results);
  int64_t offset = std::ssize(copies_);
  for (at::Tensor* result : results) {
    *result = sums.narrow(0, offset, result->numel())
                  .view(result->sizes())
                  .to(result->options(), /*non_blocking=*/false, /*copy=*/true);
    offset += result->numel();
  }
  std::vector<at::Tensor> changed;
  for (size_t i = 0; i < copies_.size(); ++i) {
    if (sums.const_data_ptr<double>()[i] > 0) changed.push_back(copies_[i]);
  }
  ranks_.peers().broadcast(changed);
}

void Replicas::share_assigned(const BufferMembers& members) {
  using enum BufferMembers::State;
  // For each member, the replicas count who has assigned to it, and who has no such buffer.
  std::vector<double> flags;
  for (size_t m = 0; m < members.size(); ++m)
    flags.insert(flags.end(), {members.state_of(m) == kAssigned ? 1. : 0.,
                               members.state_of(m) == kOther ? 1. : 0.});
  const at::Tensor counts = sum(flags, {});
  members.register_assigned();
  std::vector<at::Tensor> changed;
  for (size_t m = 0; m < members.size(); ++m) {
    const double* count = counts.const_data_ptr<double>() + 2 * m;
    if (count[0] == 0 || count[1] > 0 || is_lazy(members.buffer_of(m))) continue;
    // The member may share its memory with an argument, which must keep its values.
    const at::Tensor& buffer = changed.emplace_back(members.buffer_of(m));
    if (ranks_.replica() > 0) buffer.set_data(buffer.detach().clone());
  }
  ranks_.peers().broadcast(changed);
}

}  // namespace blockgraph::detail
