#include "blockgraph/lazy/tensor/pointer_watch.h"

#include <c10/core/impl/COW.h>

namespace blockgraph::detail {
namespace {

// A storage calls its materializer, and drops it, before it hands out a pointer for writing. Where
// libtorch has only the one for copy-on-write, a storage that shares with nobody serves as the
// mark.
template <class Impl>
concept HasMaterializer = requires(Impl& impl) { impl.has_materializer(); };

template <class Impl>
bool has_mark(Impl& impl) {
  if constexpr (HasMaterializer<Impl>) {
    return impl.has_materializer();
  } else {
    return c10::impl::cow::is_cow_data_ptr(impl.data_ptr());
  }
}

template <class Impl>
bool set_mark(Impl& impl) {
  if (has_mark(impl)) return false;
  if constexpr (HasMaterializer<Impl>) {
    impl.set_materializer([](at::StorageImpl* /*storage*/) {});
    return true;
  } else {
    return static_cast<bool>(c10::impl::cow::lazy_clone_storage(impl));
  }
}

}  // namespace

bool watch_pointers(const at::Storage& storage) {
  return storage.allocator() != nullptr && set_mark(*storage.unsafeGetStorageImpl());
}

bool watch_pointers_for_long(const at::Storage& storage) {
  return is_watched(storage) ||
         (storage.allocator() != nullptr &&
          c10::impl::cow::lazy_clone_storage(*storage.unsafeGetStorageImpl()));
}

bool is_watched(const at::Storage& storage) { return has_mark(*storage.unsafeGetStorageImpl()); }

void stop_watching(const at::Storage& storage) { storage.mutable_data(); }

}  // namespace blockgraph::detail
