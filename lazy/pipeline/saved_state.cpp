#include "blockgraph/lazy/pipeline/saved_state.h"

#include <algorithm>

#include "blockgraph/lazy/checkpoint/saved_tensors.h"
#include "blockgraph/lazy/tensor/history.h"
#include "blockgraph/lazy/tensor/storage.h"

namespace blockgraph::detail {
namespace {

struct Copied : torch::autograd::SavedVariableHooks {
  void call_pack_hook(const at::Tensor& tensor) override { copy = copy_with_storage(tensor); }
  at::Tensor call_unpack_hook() override { return copy; }
  at::Tensor copy;
};

}  // namespace

bool SavedState::is_state(const at::Tensor& tensor) const {
  return tensor.has_storage() && std::ranges::any_of(written_, [&](const at::Tensor& state) {
           return state.has_storage() &&
                  state.storage().unsafeGetStorageImpl() == tensor.storage().unsafeGetStorageImpl();
         });
}

Around SavedState::watch(Around outer) {
  if (written_.empty()) return outer;
  return [this, outer = std::move(outer)](NodeId id, std::span<const at::Tensor> inputs,
                                          RunNode run) {
    const auto watched = [&] {
      const AutogradMark mark;
      const std::span<const at::Tensor> outputs = run();
      if (std::ranges::none_of(inputs, [&](const at::Tensor& input) { return is_state(input); }))
        return outputs;
      const std::vector<AutogradNode> made = mark.nodes_since(inputs, outputs);
      nodes_.insert(nodes_.end(), made.begin(), made.end());
      for (const SavedTensor& saved : saved_tensors(made, inputs, outputs, /*with_scalars=*/true)) {
        if (is_state(saved.tensor)) saved_.emplace_back(saved.variable, saved.tensor);
      }
      return outputs;
    };
    outer ? outer(id, inputs, watched) : void(watched());
  };
}

void SavedState::copy() const {
  for (const auto& [variable, version] : saved_) {
    // What this very forward overwrote fails in backward, as in eager.
    if (!version.is_stale() && !variable->has_hooks())
      variable->register_hooks(std::make_unique<Copied>());
  }
}

}  // namespace blockgraph::detail
