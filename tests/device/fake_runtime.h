#pragma once

#include "device/fake_device.h"

// What the fake accelerator's kernels need from its runtime.
namespace fake {

c10::Allocator* allocator();
/// Takes a seed for one op from `generator`, or else from the card's default generator.
uint64_t next_seed(const c10::IValue& generator, at::Device card);
void note_op_on(c10::Stream stream);
/// Runs all that is on the stream, and counts as a wait of the host.
void synchronize(c10::Stream stream);

void register_kernels();

/// While one lives, this thread's ops run on the CPU as they are, whatever was intercepting them.
class Plain {
 public:
  Plain() : keys_(c10::default_included_set, c10::default_excluded_set) {}

 private:
  c10::InferenceMode inference_{false};
  at::NoGradGuard no_grad_;
  c10::impl::ForceDispatchKeyGuard keys_;
};

}  // namespace fake
