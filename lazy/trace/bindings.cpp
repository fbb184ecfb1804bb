#include "blockgraph/lazy/trace/bindings.h"

#include <torch/csrc/autograd/variable.h>

#include <algorithm>

#include "blockgraph/lazy/tensor/history.h"
#include "blockgraph/lazy/tensor/lazy_storage.h"
#include "blockgraph/lazy/tensor/storage.h"

namespace blockgraph::detail {
namespace {

template <class Map>
auto* find_in(Map& map, const typename Map::key_type& key) {
  const auto found = map.find(key);
  return found == map.end() ? nullptr : &found->second;
}

}  // namespace

Bindings::Lazy* Bindings::find_lazy(const at::Tensor& tensor) {
  Lazy* lazy = find_in(lazy_, tensor.unsafeGetTensorImpl());
  if (lazy == nullptr || !tensor.has_storage()) return lazy;
  const Memory* memory = find_in(memories_, storage_of(tensor));
  return memory != nullptr && memory->id == graph_[lazy->value].storage ? lazy : nullptr;
}

Bindings::Outside* Bindings::find_outside(const at::Tensor& tensor) {
  return find_in(outside_, tensor.unsafeGetTensorImpl());
}

Bindings::Outside* Bindings::find_original(const at::Tensor& proxy) {
  const auto* original = find_in(originals_, proxy.unsafeGetTensorImpl());
  return original == nullptr ? nullptr : find_in(outside_, *original);
}

ValueId Bindings::value_of(const at::Tensor& lazy) const {
  return lazy.defined() ? lazy_.at(lazy.unsafeGetTensorImpl()).value : kNoValue;
}

ValueId Bindings::define(const at::Tensor& lazy, Role role, bool rebind) {
  const ValueId id{static_cast<uint32_t>(graph_.values.size())};
  ValueData& value =
      graph_.values.emplace_back(ValueData{.type = TensorType::of(lazy), .role = role});
  value.storage = graph_.writers.size();
  if (lazy.has_storage()) {
    value.storage_offset = lazy.storage_offset();
    Memory& memory =
        memories_.try_emplace(storage_of(lazy), lazy.storage().getWeakStorageImpl(), value.storage)
            .first->second;
    value.storage = memory.id;
    if (!memory.values.empty()) value.view_of = memory.values.front();
    memory.values.push_back(id);
    numbered_.resize(graph_.writers.size() + 1);
    numbered_[memory.id] = &memory;
  }
  if (value.storage == graph_.writers.size()) graph_.writers.emplace_back();
  if (rebind) bind(lazy, id);
  return id;
}

void Bindings::bind(const at::Tensor& lazy, ValueId value) {
  lazy_.insert_or_assign(
      lazy.unsafeGetTensorImpl(),
      Lazy{WeakTensor(lazy.getIntrusivePtr()), value, asks_for_grad(lazy), lazy.retains_grad()});
}

at::Storage Bindings::proxy_storage(const at::Tensor& original, Role role) {
  if (const auto* known = find_in(proxy_storages_, storage_of(original))) return known->second;
  const bool moves = device && (role == Role::kInput || !original.is_cpu());
  at::Storage proxy =
      make_lazy_storage(original.storage().nbytes(), moves ? *device : original.device());
  proxy_storages_.try_emplace(storage_of(original), original.storage().getWeakStorageImpl(), proxy);
  return proxy;
}

at::Tensor Bindings::define_proxy(const at::Tensor& original, Role role, std::string name) {
  TORCH_CHECK(!original.is_nested(), name.empty() ? "a tensor" : name,
              " is nested, and cannot be traced. Pad it, or call net(...).");
  at::Tensor proxy = original;
  if (has_lazy_form(original)) {
    const c10::InferenceMode mode(original.is_inference());
    proxy = over_storage(original, proxy_storage(original, role));
    if (original.requires_grad() && !original.is_leaf()) {
      require_grad_as_non_leaf(proxy);
    } else if (original.requires_grad()) {
      proxy.set_requires_grad(true);
    }
  }
  graph_[define(proxy, role)].name = std::move(name);
  return proxy;
}

Bindings::Outside& Bindings::add_outside(const at::Tensor& original, Role role, std::string name) {
  const at::Tensor proxy = define_proxy(original, role, std::move(name));
  originals_[proxy.unsafeGetTensorImpl()] = original.unsafeGetTensorImpl();
  return outside_[original.unsafeGetTensorImpl()] = {original, proxy, value_of(proxy)};
}

const Bindings::Memory* Bindings::find_memory(const at::Tensor& tensor) const {
  const auto* proxy = find_in(proxy_storages_, storage_of(tensor));
  return find_in(memories_,
                 proxy != nullptr ? proxy->second.unsafeGetStorageImpl() : storage_of(tensor));
}

std::optional<uint32_t> Bindings::storage_id(const at::Tensor& tensor) const {
  const Memory* memory = find_memory(tensor);
  return memory != nullptr ? std::optional(memory->id) : std::nullopt;
}

std::optional<ValueId> Bindings::find_proxy_of_copy(const at::Tensor& tensor) const {
  const Memory* memory = find_memory(tensor);
  if (memory == nullptr || tensor.is_conj() || tensor.is_neg()) return std::nullopt;
  const auto found = std::find_if(memory->values.rbegin(), memory->values.rend(), [&](ValueId id) {
    const ValueData& value = graph_[id];
    return tensor.sizes().equals(value.type.sizes) && tensor.strides().equals(value.type.strides) &&
           tensor.scalar_type() == value.type.dtype &&
           tensor.storage_offset() == value.storage_offset;
  });
  return found == memory->values.rend() ? std::nullopt : std::optional(*found);
}

bool Bindings::knows_storage(const at::Tensor& tensor) const {
  return memories_.contains(storage_of(tensor));
}

bool Bindings::is_alive(uint32_t storage) const {
  return storage >= numbered_.size() || numbered_[storage] == nullptr ||
         !numbered_[storage]->storage.expired();
}

std::vector<at::Tensor> Bindings::alive() const {
  std::vector<const Lazy*> held;
  for (const auto& [impl, lazy] : lazy_) {
    if (!lazy.tensor.expired()) held.push_back(&lazy);
  }
  std::ranges::sort(held, {}, &Lazy::value);
  std::vector<at::Tensor> tensors;
  for (const Lazy* lazy : held) {
    at::Tensor tensor(lazy->tensor.lock());
    if (tensor.defined() && knows_storage(tensor)) tensors.push_back(std::move(tensor));
  }
  return tensors;
}

std::vector<std::pair<at::Storage, ValueId>> Bindings::live_storages() const {
  std::vector<std::pair<at::Storage, ValueId>> storages;
  for (const auto& [impl, memory] : memories_) {
    if (auto storage = memory.storage.lock())
      storages.emplace_back(std::move(storage), memory.values.back());
  }
  return storages;
}

at::Tensor Bindings::alive_at(const void* address) const {
  const Lazy* lazy = find_in(lazy_, static_cast<const at::TensorImpl*>(address));
  return lazy == nullptr ? at::Tensor() : at::Tensor(lazy->tensor.lock());
}

}  // namespace blockgraph::detail
