#pragma once

#include <functional>
#include <optional>

#include "blockgraph/blocks/part.h"

namespace blockgraph {

namespace detail {
/// `construct` returns the module that it made, or null if it made something else.
BLOCKGRAPH_API void run_deferred(const std::function<const torch::nn::Module*()>& construct);
}  // namespace detail

/// Returns `construct()`, whose tensors get their shapes and no memory. The generator ends where
/// eager construction would have left it.
template <std::invocable Construct>
auto defer(Construct&& construct) {
  std::optional<std::decay_t<std::invoke_result_t<Construct>>> made;
  detail::run_deferred([&]() -> const torch::nn::Module* {
    made.emplace(std::forward<Construct>(construct)());
    if constexpr (requires {
                    { made->get() } -> std::convertible_to<const torch::nn::Module*>;
                  }) {
      return made->get();
    } else {
      return nullptr;
    }
  });
  return std::move(*made);
}

struct MaterializeOptions {
  /// The device to which the tensors are moved, one at a time. By default they go where the
  /// constructor put them.
  std::optional<at::Device> device = std::nullopt;
};

/// Gives the deferred tensors of `part` the values that eager construction would have given them,
/// in place. Tensors that have data are left alone, and so is the generator. No other thread may
/// draw random numbers meanwhile.
BLOCKGRAPH_API void materialize(const Part& part, const MaterializeOptions& options = {});

}  // namespace blockgraph
