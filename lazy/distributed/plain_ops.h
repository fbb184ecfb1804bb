#pragma once

#include <ATen/core/grad_mode.h>
#include <c10/core/InferenceMode.h>

#include "blockgraph/lazy/tensor/dispatch_keys.h"

namespace blockgraph::detail {

/// While one lives, this thread's ops are the library's own, in the middle of the user's forward or
/// backward. Nothing watches them, and they have no history and no autocast.
class PlainOps {
  c10::InferenceMode writable_{false};
  at::NoGradGuard no_grad_;
  RealOps unwatched_;
  c10::impl::ExcludeDispatchKeyGuard uncast_{c10::autocast_dispatch_keyset};
};

}  // namespace blockgraph::detail
