#include "blockgraph/blocks/train/gather.h"

#include <c10/util/hash.h>
#include <torch/csrc/autograd/variable.h>

#include <bit>

#include "blockgraph/blocks/part_access.h"
#include "blockgraph/blocks/tree.h"
#include "blockgraph/lazy/defer/recipe.h"
#include "blockgraph/lazy/distributed/agreement.h"
#include "blockgraph/lazy/tensor/storage.h"
#include "blockgraph/scope/logger.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

using AutogradState = std::unique_ptr<c10::AutogradMetaInterface>;

// An explicit instantiation may name a private member, and so hands it to this friend.
template <auto kState>
struct AutogradAccess {
  friend AutogradState& autograd_state_of(at::TensorImpl& tensor) { return tensor.*kState; }
};
AutogradState& autograd_state_of(at::TensorImpl& tensor);
template struct AutogradAccess<&at::TensorImpl::autograd_meta_>;

constexpr std::string_view kGathered =
    "the model is gathered, so this gradient has a shape and no data. Take the optimizer's step "
    "before pipeline.gather(), or after its result has been destroyed. For a backward meanwhile, "
    "first call the model's zero_grad().";

void swap_hooks(c10::AutogradMetaInterface& one, c10::AutogradMetaInterface& other) {
  auto& a = static_cast<torch::autograd::AutogradMeta&>(one);
  auto& b = static_cast<torch::autograd::AutogradMeta&>(other);
  std::swap(a.hooks_, b.hooks_);
  std::swap(a.cpp_hooks_list_, b.cpp_hooks_list_);
  std::swap(a.post_acc_grad_hooks_, b.post_acc_grad_hooks_);
}

/// Stops libtorch's optimizers as they ask for the gradient. By the time that they read its data,
/// they have decayed the weight or the moments.
struct GatheredGradient final : torch::autograd::AutogradMeta {
  using AutogradMeta::AutogradMeta;
  const at::Tensor& grad() const override {
    // This many bytes of the stack have the return addresses of the few calls that lead here.
    constexpr uintptr_t kCallersFrames = 256;
    const auto here = std::bit_cast<uintptr_t>(__builtin_frame_address(0));
    if (grad_.defined() && !at::GradMode::is_enabled() &&
        runs_in(capture_stack(std::bit_cast<const void*>(here + kCallersFrames)),
                "torch::optim::", "step"))
      fail("{}", kGathered);
    return grad_;
  }
};

/// The tensors that have been given whole values, with what they had before.
class WholeModel {
 public:
  WholeModel() = default;
  WholeModel(const WholeModel&) = delete;
  WholeModel& operator=(const WholeModel&) = delete;
  ~WholeModel() {
    try {
      restore();
    } catch (const std::exception& error) {
      log(LogLevel::kWarnings, "gather: the model could not be spread out again: {}",
          message_of(error));
    }
  }

  /// Gives tied tensors the data of `whole`. If this rank `holds` them, it keeps what is written to
  /// them meanwhile.
  void replace(const std::vector<at::Tensor>& tied, const at::Tensor& whole, bool holds) {
    replaced_.push_back({tied, tied.front().variable_data(), holds});
    for (const at::Tensor& tensor : tied) tensor.set_data(whole);
  }

  /// Has an optimizer's step throw, which would leave the other ranks' gathered copies stale.
  void hide_gradient(const at::Tensor& trained) {
    if (!trained.is_leaf() || !trained.requires_grad()) return;
    at::TensorImpl& impl = *trained.unsafeGetTensorImpl();
    auto stand_in = std::make_unique<GatheredGradient>(&impl, /*requires_grad=*/true);
    if (trained.grad().defined()) {
      stand_in->grad_ = lazy_like(trained, trained.device());
      poison(stand_in->grad_.storage(), kGathered);
    }
    swap_hooks(*stand_in, *autograd_state_of(impl));
    hidden_.push_back({trained, std::exchange(autograd_state_of(impl), std::move(stand_in))});
  }

 private:
  struct Replaced {
    std::vector<at::Tensor> tied;
    at::Tensor was;
    bool holds;
  };
  struct Hidden {
    at::Tensor trained;
    AutogradState state;
  };

  void restore() {
    const c10::InferenceMode for_training(false);
    const at::NoGradGuard no_grad;
    for (const auto& [tied, was, holds] : replaced_) {
      const at::Tensor now = tied.front().variable_data();
      for (const at::Tensor& tensor : tied) tensor.set_data(was);
      if (!holds || is_lazy(now) || now.sizes() != was.sizes()) continue;
      const Shards* shards = shards_of(was);
      const at::Tensor own = held_part_of(tied.front()).data();
      own.copy_(shards != nullptr ? shards->layout.rows_of(now, shards->layout.replica) : now);
    }
    // What was done meanwhile to the flag and the hooks stays, and so does a zero_grad. A gradient
    // that was computed meanwhile is this rank's alone, and goes.
    std::vector<at::Tensor> zeroed;
    for (auto& [trained, state] : hidden_) {
      const bool requires_grad = trained.requires_grad();
      if (!trained.mutable_grad().defined() || !is_lazy(trained.mutable_grad()))
        zeroed.push_back(trained);
      AutogradState& in_place = autograd_state_of(*trained.unsafeGetTensorImpl());
      swap_hooks(*in_place, *state);
      in_place = std::move(state);
      trained.set_requires_grad(requires_grad);
    }
    for (const at::Tensor& trained : zeroed) trained.mutable_grad().reset();
  }

  std::vector<Replaced> replaced_;
  std::vector<Hidden> hidden_;
};

/// Returns memory for the values of `like`, with its strides where those leave no gaps.
at::Tensor room_for(const at::Tensor& like, at::Device device) {
  const at::TensorOptions options = at::dtype(like.dtype()).device(device);
  return like.is_non_overlapping_and_dense()
             ? at::empty_strided(like.sizes(), like.strides(), options)
             : at::empty(like.sizes(), options);
}

/// One tensor of the model, or several that are tied.
struct Item {
  std::vector<at::Tensor> tied;
  bool is_here = false, is_registered = true;
};

std::vector<Item> items_of(const Holdings& holdings,
                           const std::function<bool(const Block&)>& filter, uint64_t& digest) {
  std::unordered_set<const at::TensorImpl*> here;
  for (const Block& block : holdings.part().tensors()) {
    here.insert(block.origin().tensor.unsafeGetTensorImpl());
    if (!filter || filter(block)) require_held_data(block.origin().tensor, block.path());
  }
  std::vector<at::Tensor> tensors;
  std::unordered_set<const at::TensorImpl*> wanted;
  for (const Block& block : Part(PartAccess::block(holdings.part())).tensors()) {
    const at::Tensor tensor = block.origin().tensor;
    if (!has_lazy_form(tensor)) continue;
    tensors.push_back(tensor);
    if (filter && !filter(block)) continue;
    wanted.insert(tensor.unsafeGetTensorImpl());
    digest = c10::get_hash(digest, block.path(), tensor.sizes(), tensor.scalar_type());
  }
  std::vector<Item> items;
  for (std::vector<at::Tensor>& tied : group_tied(tensors)) {
    const auto any_in = [&](const auto& set) {
      return std::ranges::any_of(tied, [&](const at::Tensor& tensor) {
        return set.contains(tensor.unsafeGetTensorImpl());
      });
    };
    const bool is_here = any_in(here);
    if (any_in(wanted)) items.push_back({std::move(tied), is_here});
  }
  for (const Holdings::Unregistered& other : holdings.unregistered()) {
    if (filter) break;
    items.push_back({{other.tensor}, other.is_here, /*is_registered=*/false});
    digest = c10::get_hash(digest, other.tensor.sizes(), other.tensor.scalar_type());
  }
  digest = c10::get_hash(digest, items.size());
  return items;
}

/// Returns for each item the first worker that holds it.
std::vector<int> find_holders(std::span<const Item> items, Ranks& ranks) {
  std::string own;
  for (const Item& item : items) own += item.is_here ? '1' : '0';
  const std::vector<std::string> all = ranks.gather(own, std::ssize(own));
  std::vector<int> holders;
  for (size_t i = 0; i < items.size(); ++i) {
    const auto holds = [&](const std::string& flags) { return flags[i] == '1'; };
    holders.push_back(
        static_cast<int>((std::ranges::find_if(all, holds) - all.begin()) % ranks.workers()));
  }
  return holders;
}

}  // namespace

std::shared_ptr<void> gather_model(const Holdings& holdings, Ranks* ranks,
                                   std::optional<at::Device> device,
                                   const std::function<bool(const Block&)>& filter) {
  const c10::InferenceMode for_training(false);
  const at::NoGradGuard no_grad;
  const bool has_workers = ranks != nullptr && ranks->workers() > 1;
  std::vector<Item> items;
  std::vector<at::Tensor> wholes;
  agree(ranks, "gather", [&] {
    uint64_t digest = 0;
    items = items_of(holdings, filter, digest);
    // All memory is taken here, where a rank that lacks it can still tell the others.
    for (const auto& [tied, is_here, is_registered] : items) {
      const at::Tensor& first = tied.front();
      const at::Device home = device.value_or(held_part_of(first).device());
      const bool is_ready =
          is_here && !is_lazy(first) && (first.device() == home || !is_registered);
      wholes.push_back(is_ready ? first : room_for(first, home));
      if (!is_ready && is_here && !is_lazy(first)) wholes.back().copy_(first);
    }
    return Statements{{digest, Statement::Among::kAll, "the tensors to gather"}};
  });
  const std::vector<int> holders = has_workers ? find_holders(items, *ranks) : std::vector<int>();
  const bool is_spread = has_workers || std::ranges::any_of(items, [](const Item& item) {
                           return shards_of(item.tied.front()) != nullptr;
                         });
  auto model = std::make_shared<WholeModel>();
  for (size_t i = 0; i < items.size(); ++i) {
    const at::Tensor& first = items[i].tied.front();
    if (shards_of(first) != nullptr) {
      ranks->connection().attempt(std::nullopt, [&] {
        wholes[i].copy_(gather_whole(ranks->peers(), held_part_of(first), first.size(0)));
      });
    }
  }
  for (int worker = 0; has_workers && worker < ranks->workers(); ++worker) {
    std::vector<at::Tensor> of_worker;
    for (size_t i = 0; i < items.size(); ++i) {
      if (holders[i] == worker) of_worker.push_back(wholes[i].data());
    }
    ranks->world().broadcast(of_worker, /*root=*/worker);
  }
  for (size_t i = 0; i < items.size(); ++i) {
    const auto& [tied, is_here, is_registered] = items[i];
    for (const at::Tensor& tensor : tied) {
      if (!is_spread) break;
      if (shards_of(tensor) != nullptr) model->hide_gradient(held_part_of(tensor));
      model->hide_gradient(tensor);
    }
    if (!wholes[i].is_same(tied.front())) model->replace(tied, wholes[i], is_here);
  }
  // A constructor may have left a mask in a plain member of another rank's stage.
  if (has_workers && !filter)
    fill_deferred(PartAccess::all_tensors(PartAccess::block(holdings.part())), nullptr, device);
  return model;
}

}  // namespace blockgraph::detail
