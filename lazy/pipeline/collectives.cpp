#include "blockgraph/lazy/pipeline/collectives.h"

namespace blockgraph::detail {

std::vector<at::Tensor> even_parts(const Link& link, const at::Tensor& vector) {
  return vector.tensor_split(link.replicas());
}

Link::Swap start_all_gather(Link& link, const std::vector<at::Tensor>& parts) {
  return link.start_swap(std::vector(parts.size(), parts[link.replica()]), parts);
}

ReduceScatter::ReduceScatter(Link& link, const std::vector<at::Tensor>& parts)
    : link_(&link), own_(parts[link.replica()]), others_(parts.size()) {
  for (int other = 0; other < link.replicas(); ++other) {
    if (other != link.replica()) others_[other] = at::empty_like(own_);
  }
  swap_ = link.start_swap(parts, others_);
}

at::Tensor ReduceScatter::finish() && {
  link_->finish_swap(std::move(swap_));
  for (const at::Tensor& other : std::exchange(others_, {})) {
    if (other.defined()) own_.add_(other);
  }
  return std::move(own_);
}

void all_reduce(Link& link, const at::Tensor& vector) {
  const std::vector<at::Tensor> parts = even_parts(link, vector);
  ReduceScatter(link, parts).finish();
  link.finish_swap(start_all_gather(link, parts));
}

void broadcast(Link& link, std::span<const at::Tensor> tensors) {
  const at::NoGradGuard no_grad;
  for (const at::Tensor& tensor : tensors) {
    const at::Tensor dense = tensor.detach().contiguous();
    std::vector<at::Tensor> outgoing(link.replicas());
    std::vector<at::Tensor> incoming(link.replicas());
    if (link.replica() == 0) std::ranges::fill(outgoing, dense);
    incoming[0] = dense;
    link.finish_swap(link.start_swap(outgoing, incoming));
    if (link.replica() == 0) continue;
    // An expanded tensor cannot be written to, and is usually the same already.
    if (!tensor.is_contiguous() && !tensor.equal(dense)) tensor.detach().copy_(dense);
    if (!tensor.is_inference()) torch::autograd::impl::bump_version(tensor);
  }
}

}  // namespace blockgraph::detail
