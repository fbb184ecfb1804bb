#pragma once

#include "blockgraph/blocks/net.h"
#include "blockgraph/blocks/weights.h"

namespace blockgraph {

struct InferenceOptions {
  /// The dtype in which linear layers on the CPU read their float32 matrices: torch::kInt8, with a
  /// scale for each row, or torch::kBFloat16. Both change the results by more than rounding.
  at::ScalarType weights = at::kFloat;
  /// The paths of blocks whose matrices stay in float32 all the same.
  // NOLINTNEXTLINE(readability-redundant-member-init): -Wextra wants a default.
  std::vector<std::string> full_precision = {};
};

namespace detail {

/// All of an optimized model that does not depend on its type.
class BLOCKGRAPH_API Server {
 public:
  Server(const Block& root, const InferenceOptions& options);
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server();

  void run(c10::function_ref<void()> body, ResultTensors results) const;
  /// Returns what `record` traces, with the blocks' precisions as a served call has them.
  static Graph trace(c10::function_ref<Graph()> record);
  /// Runs `body`, of which `graph` is the trace, and times its ops.
  Profile profile(const Graph& graph, c10::function_ref<void()> body, ResultTensors results) const;
  LoadReport load(const std::filesystem::path& source, const LoadOptions& options) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace detail

/// A model that is optimized for inference, and is called like its Net. Copies share everything.
template <class Module>
class Optimized {
 public:
  Optimized(const Net<Module>& net, const InferenceOptions& options)
      : net_(net),
        module_(std::dynamic_pointer_cast<Module>(net.origin().module)),
        server_(std::make_shared<const detail::Server>(net, options)) {}

  /// Runs forward(args...) without gradients, on any shapes. Several threads may do so at once.
  template <class... Args>
  auto operator()(Args&&... args) const {
    return call_with(detail::Forward(), std::forward<Args>(args)...);
  }

  /// Runs function(module, args...) in the same way.
  template <class Function, class... Args>
  auto call_with(Function&& function, Args&&... args) const {
    const auto call = [&] {
      return detail::call_directly(function, *module_, std::forward<Args>(args)...);
    };
    return detail::call_through(call,
                                [&](c10::function_ref<void()> body, detail::ResultTensors results) {
                                  server_->run(body, results);
                                });
  }

  /// Traces forward(args...), and then makes that call once, as any other. Returns which kernel ran
  /// for each op, and for how long.
  template <class... Args>
  Profile profile(Args&&... args) const {
    return profile_with(detail::Forward(), std::forward<Args>(args)...);
  }

  /// Profiles function(module, args...) in the same way.
  template <class Function, class... Args>
  Profile profile_with(Function function, Args&&... args) const {
    const at::NoGradGuard no_grad;
    const Graph graph = detail::Server::trace(
        [&]() -> Graph { return net_.trace_with(function, args...).graph(); });
    const auto call = [&] {
      return detail::call_directly(function, *module_, std::forward<Args>(args)...);
    };
    std::optional<Profile> profile;
    detail::call_through(call, [&](c10::function_ref<void()> body, detail::ResultTensors results) {
      profile = server_->profile(graph, body, results);
    });
    return *std::move(profile);
  }

  /// Does what `Net::precision_to_fit` does, and measures the errors of this optimized model.
  template <class... Args>
  PrecisionReport precision_to_fit(at::ScalarType dtype, double max_error,
                                   const Args&... args) const {
    return detail::fit_precision_of(net_, *this, dtype, max_error, args...);
  }

  /// Loads the whole model, as `load_weights` does. A deferred matrix that is to be stored smaller
  /// is rounded as it is read and stays deferred in the model, so its float32 is never kept.
  LoadReport load_weights(const std::filesystem::path& source,
                          const LoadOptions& options = {}) const {
    return server_->load(source, options);
  }

 private:
  Net<Module> net_;
  std::shared_ptr<Module> module_;
  std::shared_ptr<const detail::Server> server_;
};

/// Returns a faster way to call `net` without gradients. Forward runs on every call, on the model's
/// own weights and state, while its ops go to faster kernels and are fused as they come. Results
/// differ from eager's by rounding.
template <class Module>
Optimized<Module> optimize_for_inference(const Net<Module>& net,
                                         const InferenceOptions& options = {}) {
  return {net, options};
}

}  // namespace blockgraph
