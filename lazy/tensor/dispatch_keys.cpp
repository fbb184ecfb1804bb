#include "blockgraph/lazy/tensor/dispatch_keys.h"

namespace blockgraph::detail {
namespace {

struct KeyAccess : c10::TensorImpl {
  static auto member() { return &KeyAccess::key_set_; }
};

}  // namespace

void add_upper_key(c10::TensorImpl& tensor) {
  c10::DispatchKeySet& keys = tensor.*KeyAccess::member();
  keys = keys.add(kUpperKey);
}

UnseenOps::UnseenOps() : was_started_(c10::impl::tls_is_dispatch_key_included(kUpperKey)) {
  c10::impl::tls_set_dispatch_key_included(kUpperKey, false);
}

UnseenOps::~UnseenOps() { c10::impl::tls_set_dispatch_key_included(kUpperKey, was_started_); }

RealOps::RealOps() : keys_(kBothKeys) {}

}  // namespace blockgraph::detail
