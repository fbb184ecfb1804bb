#include "blockgraph/lazy/graph/kernel_settings.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>

#include <array>
#include <bit>
#include <limits>

namespace blockgraph::detail {
namespace {

/// A bit for each of these flags of libtorch's context.
template <auto... kFlags>
int context_flags() {
  int bits = 0;
  ((bits = 2 * bits + int{(at::globalContext().*kFlags)()}), ...);
  return bits;
}

int float32_precisions() {
  int digits = int{at::NoTF32Guard::should_disable_tf32()};
  for (const auto backend : {at::Float32Backend::CUDA, at::Float32Backend::MKLDNN}) {
    for (const auto op : {at::Float32Op::MATMUL, at::Float32Op::CONV, at::Float32Op::RNN})
      digits = 8 * digits + static_cast<int>(at::globalContext().float32Precision(backend, op));
  }
  return digits;
}

/// Asks by computing one, which works on every processor.
int flushes_denormals() {
  const volatile float smallest_normal = std::numeric_limits<float>::min();
  return int{std::bit_cast<uint32_t>(smallest_normal / 2) == 0};
}

/// The first this many settings are the whole process's, and the rest a thread's.
constexpr size_t kSettingsOfProcess = 4;
constexpr std::array<std::pair<std::string_view, int (*)()>, 6> kKernelSettings{{
    {"whether libtorch uses oneDNN, cuDNN or NNPACK",
     context_flags<&at::Context::userEnabledMkldnn, &at::Context::userEnabledCuDNN,
                   &at::Context::userEnabledNNPACK>},
    {"which attention kernels libtorch may use",
     context_flags<&at::Context::userEnabledFlashSDP, &at::Context::userEnabledMemEfficientSDP,
                   &at::Context::userEnabledMathSDP, &at::Context::userEnabledCuDNNSDP>},
    {"whether kernels are deterministic",
     context_flags<&at::Context::deterministicAlgorithms, &at::Context::deterministicCuDNN,
                   &at::Context::deterministicMkldnn, &at::Context::benchmarkCuDNN>},
    {"the precision of float32 products", float32_precisions},
    {"the number of threads", at::get_num_threads},
    {"whether denormals are flushed", flushes_denormals},
}};

}  // namespace

KernelSettings::KernelSettings() {
  for (const auto& [name, read] : kKernelSettings) values_.push_back(read());
}

std::optional<std::string_view> KernelSettings::find_change(bool of_this_thread) const {
  for (size_t i = 0; i < (of_this_thread ? values_.size() : kSettingsOfProcess); ++i) {
    if (kKernelSettings[i].second() != values_[i]) return kKernelSettings[i].first;
  }
  return std::nullopt;
}

}  // namespace blockgraph::detail
