#pragma once

#include <c10/core/Storage.h>

// C++ code can write to a tensor through data_ptr() or an accessor, which no op and no version
// shows. A storage can be marked so that handing out such a pointer takes the mark off.
namespace blockgraph::detail {

/// Marks `storage`. Returns false for one that cannot be marked, such as a copy-on-write one.
bool watch_pointers(const at::Storage& storage);
/// Marks `storage` unless it has a mark, in a way that lets it be cloned lazily meanwhile. Returns
/// whether it now has one.
bool watch_pointers_for_long(const at::Storage& storage);
/// For a storage that was marked: whether no pointer for writing has been taken since.
bool is_watched(const at::Storage& storage);
void stop_watching(const at::Storage& storage);

}  // namespace blockgraph::detail
