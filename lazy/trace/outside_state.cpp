#include "blockgraph/lazy/trace/outside_state.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include "blockgraph/lazy/run/generators.h"
#include "blockgraph/lazy/tensor/history.h"
#include "blockgraph/lazy/trace/bindings.h"

namespace blockgraph::detail {
namespace {

size_t count_hooks(const at::Tensor& tensor) {
  const auto* meta = torch::autograd::impl::get_autograd_meta(tensor);
  return meta != nullptr && meta->cpp_hooks_list_ ? meta->cpp_hooks_list_->size() : 0;
}

/// Calls `change` on the default engine's data, under its lock.
at::mt19937 edit_engine(c10::function_ref<void(at::mt19937_data_pod&)> change) {
  at::mt19937 changed;
  change_engine(at::detail::getDefaultCPUGenerator(), [&](at::mt19937& engine) {
    at::mt19937_data_pod data = engine.data();
    change(data);
    engine.set_data(data);
    changed = engine;
  });
  return changed;
}

// Guarded by the generator's lock.
int seed_watches = 0;
std::optional<at::mt19937_data_pod> marked_engine;

}  // namespace

AutogradFlags::AutogradFlags(const at::Tensor& tensor)
    : hooks_(count_hooks(tensor)), retains_grad_(tensor.retains_grad()) {
  if (tensor.is_leaf()) requires_grad_ = asks_for_grad(tensor);
}

bool AutogradFlags::has_more_hooks(const at::Tensor& tensor) const {
  return count_hooks(tensor) > hooks_ || (tensor.retains_grad() && !retains_grad_);
}

void AutogradFlags::restore(const at::Tensor& tensor) const {
  auto* meta = torch::autograd::impl::get_autograd_meta(tensor);
  if (count_hooks(tensor) > hooks_) meta->cpp_hooks_list_->resize(hooks_);
  if (tensor.retains_grad() && !retains_grad_) {
    meta->retains_grad_ = false;
    if (meta->grad_fn_) meta->grad_fn_->pop_retains_grad_hook(meta->output_nr_);
  }
  if (requires_grad_ && *requires_grad_ != asks_for_grad(tensor))
    tensor.set_requires_grad(*requires_grad_);
}

// An engine that has just been seeded ignores its position, so that can mark it. Seeding it again,
// even with the same seed, wipes the mark.
SeedWatch::SeedWatch()
    : before_(edit_engine([](at::mt19937_data_pod& data) {
        ++seed_watches;
        if (data.next_ != 0) return;
        data.next_ = at::MERSENNE_STATE_N;
        marked_engine = data;
      })) {}

SeedWatch::~SeedWatch() {
  edit_engine([](at::mt19937_data_pod& data) {
    if (--seed_watches > 0 || !marked_engine) return;
    if (data.state_ == marked_engine->state_) data.next_ = 0;
    marked_engine.reset();
  });
}

bool SeedWatch::undo_reseeding() const {
  bool reseeded = false;
  edit_engine([&](at::mt19937_data_pod& data) {
    reseeded = data.next_ == 0;
    if (reseeded) data = before_.data();
  });
  return reseeded;
}

std::optional<NodeId> find_local_generator(const GraphData& graph) {
  std::unordered_map<const c10::GeneratorImpl*, std::pair<NodeId, size_t>> uses;
  for (uint32_t n = 0; n < graph.nodes.size(); ++n) {
    for (const Argument& argument : graph.nodes[n].arguments) {
      if (!argument.constant.isGenerator()) continue;
      const at::Generator generator = argument.constant.toGenerator();
      auto& [first, count] =
          uses.try_emplace(generator.unsafeGetGeneratorImpl(), NodeId{n}, 0).first->second;
      if (++count + 1 == generator.getIntrusivePtr().use_count()) return first;
    }
  }
  return std::nullopt;
}

}  // namespace blockgraph::detail
