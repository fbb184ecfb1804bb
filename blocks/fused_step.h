#pragma once

#include "blockgraph/scope/api.h"

namespace torch::optim {
class Optimizer;
}

namespace blockgraph {

/// Does what `optimizer.step()` does, up to rounding, in one pass over each parameter. It works on
/// the optimizer's own groups and state, through ATen's fused ops for Adam, AdamW, SGD and Adagrad.
/// Any other optimizer gets its own `step()`, and so does one with tensors that those ops do not
/// take.
BLOCKGRAPH_API void fused_step(torch::optim::Optimizer& optimizer);

}  // namespace blockgraph
