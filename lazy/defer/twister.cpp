#include "blockgraph/lazy/defer/twister.h"

#include <algorithm>
#include <array>
#include <bit>
#include <bitset>
#include <cstddef>
#include <vector>

// The twister's state is a window of 624 words on a sequence that is linear over GF(2). Moving the
// window by one word is a matrix F, and by Cayley-Hamilton F^n = g(F), where g is t^n modulo F's
// characteristic polynomial. So a far window is a sum of some of the 19,937 nearest ones.

namespace blockgraph::detail {
namespace {

constexpr size_t kWindow = at::MERSENNE_STATE_N;
constexpr size_t kMiddle = at::MERSENNE_STATE_M;
/// The low bits of a window's first word, which no later word depends on.
constexpr size_t kDeadBits = std::popcount(at::LMASK);
constexpr size_t kDegree = 32 * kWindow - kDeadBits;
constexpr size_t kLimbs = (kDegree + 63) / 64;

using EngineState = std::array<uint32_t, kWindow>;
/// Bit i is the coefficient of t^i. A reduced one fills kLimbs; the rest is room for its square.
using Polynomial = std::array<uint64_t, 2 * kLimbs>;

/// Appends the next window to the one that starts at `x`.
void extend(uint32_t* x) {
  for (size_t i = 0; i < kWindow; ++i) {
    const uint32_t mixed = (x[i] & at::UMASK) | (x[i + 1] & at::LMASK);
    x[i + kWindow] = x[i + kMiddle] ^ (mixed >> 1) ^ (-(mixed & 1) & at::MATRIX_A);
  }
}

void step(EngineState& window, uint64_t blocks) {
  std::array<uint32_t, 2 * kWindow> x{};
  std::ranges::copy(window, x.begin());
  for (; blocks > 0; --blocks) {
    extend(x.data());
    std::copy_n(x.begin() + kWindow, kWindow, x.begin());
  }
  std::copy_n(x.begin(), kWindow, window.begin());
}

/// The exponents in the characteristic polynomial, without the leading one.
/// Each bit of a word follows the next higher bit through a delay, plus the lowest bit where
/// MATRIX_A says so. Eliminating the 32 bits in turn is Horner's rule over those delays.
std::vector<size_t> characteristic_exponents() {
  std::bitset<kDegree + 1> polynomial = 1;
  for (size_t bit = 0; bit < 32; ++bit) {
    const size_t early = bit < kDeadBits ? 1 : 0;  // These bits come from the following word.
    polynomial = (polynomial << (kWindow - early)) ^ (polynomial << (kMiddle - early));
    if (((at::MATRIX_A >> bit) & 1) != 0) polynomial.flip(0);
  }
  std::vector<size_t> exponents;
  for (size_t i = 0; i < kDegree; ++i) {
    if (polynomial[i]) exponents.push_back(i);
  }
  return exponents;
}

void add_at(Polynomial& polynomial, size_t position, uint64_t bits) {
  const size_t limb = position / 64, shift = position % 64;
  polynomial[limb] ^= bits << shift;
  if (shift != 0) polynomial[limb + 1] ^= bits >> (64 - shift);
}

/// The second exponent is over 64 below the first, so a whole limb folds down at once without
/// landing on itself.
void reduce(Polynomial& polynomial) {
  static const std::vector<size_t> exponents = characteristic_exponents();
  for (size_t limb = polynomial.size() - 1; limb >= kDegree / 64; --limb) {
    const size_t position = std::max(64 * limb, kDegree);
    const uint64_t excess = polynomial[limb] >> (position % 64);
    if (excess == 0) continue;
    add_at(polynomial, position, excess);
    for (const size_t exponent : exponents) {
      add_at(polynomial, position - kDegree + exponent, excess);
    }
  }
}

/// Moves bit i to bit 2i, which is all that squaring does over GF(2).
uint64_t spread(uint32_t half) {
  uint64_t bits = half;
  bits = (bits | bits << 16) & 0x0000ffff0000ffff;
  bits = (bits | bits << 8) & 0x00ff00ff00ff00ff;
  bits = (bits | bits << 4) & 0x0f0f0f0f0f0f0f0f;
  bits = (bits | bits << 2) & 0x3333333333333333;
  return (bits | bits << 1) & 0x5555555555555555;
}

/// t^exponent modulo the characteristic polynomial.
Polynomial power_of_t(uint64_t exponent) {
  Polynomial power{1};
  for (uint64_t bit = std::bit_floor(exponent); bit != 0; bit >>= 1) {
    // A square has only even bits, so multiplying it by t carries nothing between limbs.
    const int times_t = (exponent & bit) != 0 ? 1 : 0;
    for (size_t limb = kLimbs; limb-- > 0;) {
      const uint64_t bits = power[limb];
      power[2 * limb + 1] = spread(static_cast<uint32_t>(bits >> 32)) << times_t;
      power[2 * limb] = spread(static_cast<uint32_t>(bits)) << times_t;
    }
    reduce(power);
  }
  return power;
}

/// Moves `window` on by `words`. Its dead bits come out arbitrary.
void jump(EngineState& window, uint64_t words) {
  std::vector<uint32_t> x((kDegree / kWindow + 2) * kWindow);
  std::ranges::copy(window, x.begin());
  for (size_t start = 0; start + kWindow < x.size(); start += kWindow) extend(&x[start]);

  const Polynomial power = power_of_t(words);
  EngineState sum{};
  for (size_t i = 0; i < kDegree; ++i) {
    if (((power[i / 64] >> (i % 64)) & 1) == 0) continue;
    for (size_t j = 0; j < kWindow; ++j) sum[j] ^= x[i + j];
  }
  window = sum;
}

}  // namespace

void discard(at::mt19937& engine, uint64_t count) {
  at::mt19937_data_pod data = engine.data();
  // The engine refills on the call that takes left_ to zero, and no sooner.
  const auto until_refill = static_cast<uint64_t>(data.left_);
  if (count < until_refill) {
    data.left_ -= static_cast<int>(count);
    data.next_ += static_cast<uint32_t>(count);
  } else {
    const uint64_t skipped_blocks = (count - until_refill) / kWindow;
    const uint64_t after_refill = (count - until_refill) % kWindow;
    if (count < kJumpThreshold) {
      step(data.state_, skipped_blocks);
    } else {
      jump(data.state_, skipped_blocks * kWindow);
    }
    // The last block is always stepped, which shifts a jump's dead bits out.
    step(data.state_, 1);
    data.left_ = static_cast<int>(kWindow - after_refill);
    data.next_ = static_cast<uint32_t>(after_refill + 1);
  }
  engine.set_data(data);
}

}  // namespace blockgraph::detail
