#pragma once

#include <ATen/ATen.h>

#include <functional>
#include <set>

// An accelerator with two cards, on libtorch's PrivateUse1, that is strict in the ways in which a
// GPU is. The host cannot read its memory, and ops refuse tensors on different devices. Each thread
// has a current card and a current stream on each card, and each card has a generator.
//
// A stream does nothing until something waits for it, and new memory is full of NaN. So a missing
// synchronisation always gives a wrong value.
namespace fake {

inline constexpr at::DeviceType kCard = at::kPrivateUse1;
inline const at::Device card0(kCard, 0);
inline const at::Device card1(kCard, 1);

/// Has to be called once, before any use of a card and before the first backward.
void install();

/// Seeds the CPU's generator and those of the cards.
void seed(uint64_t seed);
/// Stream 0 is a card's default one.
c10::Stream stream(at::Device card, int64_t id);
c10::Stream current_stream(at::Device card);

/// From now on, each piece of work on `first` is followed by the next one on `second`.
void interleave(c10::Stream first, c10::Stream second);

/// Adds `work` to the end of a stream.
void enqueue(c10::Stream stream, std::function<void()> work);
/// The memory of a card's tensor, for work on a stream. A tensor on the CPU is copied.
at::Tensor memory_of(const at::Tensor& tensor);

/// How often the host has waited for a card so far.
int64_t host_waits();
/// The bytes that tensors on the cards have now, and the most that they had during `work`.
int64_t bytes_in_use();
int64_t peak_bytes_of(const std::function<void()>& work);
/// Makes the allocation on a card that comes after `skipped` others run out of memory.
void fail_allocation_after(int64_t skipped);
/// The cards and streams on which ops have run since the last call of this function.
std::set<std::pair<int, int64_t>> take_streams_used();

}  // namespace fake
