#pragma once

#include <c10/core/Storage.h>

// C++ code can write to a tensor through data_ptr() or an accessor, which no op and no version
// shows. A storage can be marked so that handing out such a pointer takes the mark off.
namespace blockgraph::detail {

/// Marks `storage`. Returns false for one that cannot be marked, such as a copy-on-write one.
/// If `tells_of_pointers`, the thread that takes the mark off first calls `before`.
bool watch_pointers(const at::Storage& storage, void (*before)(at::StorageImpl*) = nullptr);
/// False for libtorch 2.11, which has no hook for that.
bool tells_of_pointers();
/// For a storage that was marked: whether no pointer for writing has been taken since.
bool is_watched(const at::Storage& storage);
void stop_watching(const at::Storage& storage);

}  // namespace blockgraph::detail
