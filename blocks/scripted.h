#pragma once

#include "blockgraph/blocks/imported.h"
#include "blockgraph/blocks/net.h"

namespace torch::jit {
struct Module;
}

namespace blockgraph {

/// A TorchScript module, scripted or traced, as a module with the same tree and class names. The
/// two share their parameters, buffers and train mode.
class BLOCKGRAPH_API ScriptedModule : public ImportedModule {
 public:
  explicit ScriptedModule(const torch::jit::Module& script);
  ScriptedModule(const ScriptedModule&) = delete;
  ScriptedModule& operator=(const ScriptedModule&) = delete;
  ~ScriptedModule() override;

  /// Runs the module's forward, without TorchScript's optimisations. Arguments come in Python's
  /// order or from `named`, and one vector of tensors may stand for all of them. Returns the leaves
  /// of the result in order, with an undefined tensor for None and a tensor without dimensions for
  /// a number.
  template <class... Args>
  [[gnu::noinline]] std::vector<at::Tensor> forward(Args... args) {
    return run("forward", detail::all_given(args...));
  }

  /// Runs another method in the same way.
  template <class... Args>
  [[gnu::noinline]] std::vector<at::Tensor> run_method(const std::string& method, Args... args) {
    return run(method, detail::all_given(args...));
  }

 private:
  struct State;
  ScriptedModule(const torch::jit::Module& script, std::unique_ptr<State> state);
  std::vector<at::Tensor> run(const std::string& method, std::span<const detail::Given> arguments);

  std::unique_ptr<State> state_;
};

/// Mirrors a TorchScript module in a tree of blocks.
template <std::same_as<torch::jit::Module> Script>
auto wrap(const Script& script) {
  return wrap(std::make_shared<ScriptedModule>(script));
}

}  // namespace blockgraph
