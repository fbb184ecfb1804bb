#include "blockgraph/lazy/tensor/dispatch_keys.h"

namespace blockgraph::detail {

UnseenOps::UnseenOps() : was_started_(c10::impl::tls_is_dispatch_key_included(kUpperKey)) {
  c10::impl::tls_set_dispatch_key_included(kUpperKey, false);
}

UnseenOps::~UnseenOps() { c10::impl::tls_set_dispatch_key_included(kUpperKey, was_started_); }

RealOps::RealOps() : keys_(kBothKeys) {}

}  // namespace blockgraph::detail
