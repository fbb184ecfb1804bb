#pragma once

#include <c10/util/FunctionRef.h>

#include <memory>
#include <span>
#include <typeindex>

#include "blockgraph/blocks/block.h"
#include "blockgraph/blocks/leaves.h"

namespace blockgraph::detail {

class LiveWatcher;

/// Runs functions of one model for real, with its blocks' config applied. For each type of call, it
/// remembers which blocks the ops ran in. Safe to call from several threads.
class BLOCKGRAPH_API LiveRunner {
 public:
  explicit LiveRunner(const Block& root);
  LiveRunner(const LiveRunner&) = delete;
  LiveRunner& operator=(const LiveRunner&) = delete;
  ~LiveRunner();

  /// `type` stands for the types of the function and its arguments. `arguments` has, for each of
  /// those, the tensor that it is, or null.
  void run(std::type_index type, std::span<const at::Tensor* const> arguments,
           c10::function_ref<void()> body, ResultTensors results, LiveWatcher* watcher = nullptr);

  size_t size() const;
  void set_capacity(size_t capacity);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// Calls `body`, a call of the model of `tree`, as a part of this thread's trace. Throws if that
/// trace would pass over the model's hooks.
void run_in_trace(const Tree& tree, c10::function_ref<void()> body);

}  // namespace blockgraph::detail
