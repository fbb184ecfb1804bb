#pragma once

#include <torch/csrc/jit/runtime/interpreter.h>

#include "blockgraph/blocks/exported/fixed_mode.h"

namespace torch::jit {
struct Function;
}

namespace blockgraph::detail {

/// Is told where the code is, while libtorch's interpreter runs it.
class ScriptListener {
 public:
  virtual ~ScriptListener() = default;
  /// A method of this module begins.
  virtual void enter(const c10::ivalue::Object& module) = 0;
  virtual void leave() = 0;
  /// A node at `line`, which may be null, comes next. `only_sizes` says that it computes with
  /// sizes, which a traced module holds in tensors.
  virtual void arrive(const SourceLocation* line, bool only_sizes) = 0;
};

/// A method with all its calls inlined, and with marks that report each call and line.
class MarkedCode {
 public:
  explicit MarkedCode(torch::jit::Function& method);

  /// Replaces the arguments on `stack` by the result.
  void run(torch::jit::Stack& stack, ScriptListener& listener) const;

  /// Whether the code asks for a module's train mode, as a traced module never does.
  bool reads_train_mode() const { return reads_train_mode_; }
  /// Shows `mode` each of its ops.
  void show_ops(FixedMode& mode) const;

 private:
  std::shared_ptr<torch::jit::Graph> graph_;
  torch::jit::Code code_;
  std::vector<const SourceLocation*> lines_;
  bool reads_train_mode_ = false;
};

}  // namespace blockgraph::detail
