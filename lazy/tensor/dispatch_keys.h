#pragma once

#include <c10/core/TensorImpl.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

// The dispatcher has no keys to give out, so blockgraph borrows two that libtorch itself does not
// use. They are chosen here alone, and are on only for a thread that traces or watches its ops, and
// for deferred tensors, sharded parameters and pending tensors.
namespace blockgraph::detail {

/// This key is above autograd and autocast, and so sees each call as the user wrote it.
inline constexpr auto kUpperKey = c10::DispatchKey::DeferredInit;
/// This key is below autograd and autocast, and stands in for the kernels.
inline constexpr auto kLowerKey = c10::DispatchKey::CustomRNGKeyId;
inline constexpr c10::DispatchKeySet kBothKeys({kUpperKey, kLowerKey});

/// Has every op on `tensor`, or on a view of it, come with the upper key on any thread.
void add_upper_key(c10::TensorImpl& tensor);

/// While one lives, this thread's ops pass by the live sink.
class UnseenOps {
 public:
  UnseenOps();
  UnseenOps(const UnseenOps&) = delete;
  UnseenOps& operator=(const UnseenOps&) = delete;
  ~UnseenOps();

 private:
  bool was_started_;
};

/// While one lives, this thread's ops run for real.
class RealOps {
 public:
  RealOps();

 private:
  c10::impl::ExcludeDispatchKeyGuard keys_;
};

}  // namespace blockgraph::detail
