#pragma once

#include <memory>

namespace blockgraph {

/// Keeps a pipeline's model whole on this rank, from `Pipeline::gather` until it and its copies are
/// destroyed.
class [[nodiscard]] Gathered {
 public:
  explicit Gathered(std::shared_ptr<void> whole) : whole_(std::move(whole)) {}

  /// Lets go of the whole model before this is destroyed.
  void release() { whole_.reset(); }

 private:
  std::shared_ptr<void> whole_;
};

}  // namespace blockgraph
