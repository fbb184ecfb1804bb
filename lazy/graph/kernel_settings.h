#pragma once

#include <optional>
#include <string_view>
#include <vector>

namespace blockgraph::detail {

/// The settings by which libtorch chooses its kernels, and so how results round.
class KernelSettings {
 public:
  KernelSettings();
  /// Names one that is not what it was at construction. Some are the constructing thread's own.
  std::optional<std::string_view> find_change(bool of_this_thread = true) const;

 private:
  std::vector<int> values_;
};

}  // namespace blockgraph::detail
