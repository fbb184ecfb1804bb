#pragma once

#include <memory_resource>
#include <unordered_map>

#include "blockgraph/lazy/graph/graph_data.h"

namespace blockgraph::detail {

/// Which value of a growing graph each tensor stands for.
class Bindings {
 public:
  /// A lazy tensor of this recording. It is held weakly: a second owner would make torch::zeros
  /// return another TensorImpl, and only a weak hold shows what outlives the trace.
  struct Lazy {
    WeakTensor tensor;
    ValueId value = kNoValue;
    /// As last seen, since set_requires_grad, retain_grad and set_data bypass the dispatcher.
    bool requires_grad = false;
    bool retains_grad = false;
  };

  /// A tensor from outside the recording, and the lazy proxy that ops get in its place.
  struct Outside {
    at::Tensor original;
    at::Tensor proxy;
    ValueId value = kNoValue;
  };

  explicit Bindings(GraphData& graph) : graph_(graph) {}

  /// If set, the proxies of inputs, and of all tensors that are not on the CPU, are on it.
  std::optional<at::Device> device;

  /// Null if unknown, or if set_data has since given the tensor another storage.
  Lazy* find_lazy(const at::Tensor& tensor);
  Outside* find_outside(const at::Tensor& tensor);
  /// The outside tensor that `proxy` stands for, or null.
  Outside* find_original(const at::Tensor& proxy);
  ValueId value_of(const at::Tensor& lazy) const;

  /// Adds a value for `lazy` as it is now, and lets `lazy` stand for it from here on if `rebind`.
  ValueId define(const at::Tensor& lazy, Role role = Role::kActivation, bool rebind = true);
  /// Defines a value that no op made, with a proxy that shares storage as `original` does.
  at::Tensor define_proxy(const at::Tensor& original, Role role, std::string name);
  Outside& add_outside(const at::Tensor& original, Role role, std::string name);

  /// Lets `lazy` stand for a value that exists.
  void bind(const at::Tensor& lazy, ValueId value);

  /// A known tensor with the memory and layout of `tensor`, which is then a shallow copy such as
  /// data() makes: its latest value. Works for outside tensors too.
  std::optional<ValueId> find_proxy_of_copy(const at::Tensor& tensor) const;
  /// The graph's number for the memory of a lazy or an outside tensor, if some value has it.
  std::optional<uint32_t> storage_id(const at::Tensor& tensor) const;
  /// Whether `tensor` is over a lazy storage that some value has.
  bool knows_storage(const at::Tensor& tensor) const;
  /// Whether a lazy tensor over the memory with this number may still be alive.
  bool is_alive(uint32_t storage) const;
  /// The lazy storage that stands for the storage of `original`, which has this role.
  at::Storage proxy_storage(const at::Tensor& original, Role role = Role::kConstant);

  /// The lazy tensors that something still holds, oldest first.
  std::vector<at::Tensor> alive() const;
  /// The lazy storages that something still holds, each with its latest value.
  std::vector<std::pair<at::Storage, ValueId>> live_storages() const;
  /// The lazy tensor at this address, if there is one and something still holds it.
  at::Tensor alive_at(const void* address) const;
  std::pmr::unordered_map<const at::TensorImpl*, Outside>& outside() { return outside_; }

 private:
  using WeakStorage = c10::weak_intrusive_ptr<at::StorageImpl>;
  struct Memory {
    /// Keeps the address, which is the key, from being reused.
    WeakStorage storage;
    uint32_t id = 0;
    ValueIds values;
  };

  const Memory* find_memory(const at::Tensor& tensor) const;

  GraphData& graph_;
  /// No entry is ever erased, so the maps need no allocator that frees.
  std::pmr::monotonic_buffer_resource arena_;
  std::pmr::unordered_map<const at::TensorImpl*, Lazy> lazy_{&arena_};
  std::pmr::unordered_map<const at::TensorImpl*, Outside> outside_{&arena_};
  std::pmr::unordered_map<const at::TensorImpl*, const at::TensorImpl*> originals_{&arena_};
  std::pmr::unordered_map<const at::StorageImpl*, Memory> memories_{&arena_};
  /// The entries of `memories_` by their numbers; null for a value that has no storage.
  std::vector<const Memory*> numbered_;
  std::pmr::unordered_map<const at::StorageImpl*, std::pair<WeakStorage, at::Storage>>
      proxy_storages_{&arena_};
};

}  // namespace blockgraph::detail
