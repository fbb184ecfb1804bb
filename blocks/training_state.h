#pragma once

#include <ATen/core/ivalue.h>

#include <concepts>
#include <filesystem>
#include <map>
#include <string>
#include <typeinfo>
#include <vector>

#include "blockgraph/scope/api.h"

namespace torch::optim {
class Optimizer;
class LRScheduler;
class ReduceLROnPlateauScheduler;
}  // namespace torch::optim

namespace blockgraph {

/// Your own values in a checkpoint, such as the step: integers, doubles, bools, strings and
/// tensors.
using SavedValues = std::map<std::string, c10::IValue>;

/// Whether `Pipeline::save` has completed in this folder. Throws if it holds other weights.
BLOCKGRAPH_API bool has_checkpoint(const std::filesystem::path& folder);

/// Refers to an optimizer. It notes the size of its class, which shows whether a class of your own
/// has members that a checkpoint would lose.
struct OptimizerRef {
  template <std::derived_from<torch::optim::Optimizer> Optimizer>
  OptimizerRef(Optimizer& given)  // NOLINT(google-explicit-constructor)
      : optimizer(const_cast<std::remove_const_t<Optimizer>*>(&given)),
        class_bytes(typeid(given) == typeid(Optimizer) ? sizeof(Optimizer) : 0) {}

  torch::optim::Optimizer* optimizer;
  /// It is 0 if the optimizer was passed as one of its base classes.
  size_t class_bytes;
};

/// Refers to a scheduler of the learning rate, of either of libtorch's two kinds.
struct SchedulerRef {
  // NOLINTNEXTLINE(google-explicit-constructor)
  SchedulerRef(torch::optim::LRScheduler& scheduler) : by_steps(&scheduler) {}
  // NOLINTNEXTLINE(google-explicit-constructor)
  SchedulerRef(torch::optim::ReduceLROnPlateauScheduler& scheduler) : on_plateau(&scheduler) {}

  torch::optim::LRScheduler* by_steps = nullptr;
  torch::optim::ReduceLROnPlateauScheduler* on_plateau = nullptr;
};

// NOLINTBEGIN(readability-redundant-member-init): with it, a caller may leave a field out unwarned.
/// All that a checkpoint keeps beside the model. `load` needs the same as `save` had, in the same
/// order.
struct TrainingState {
  std::vector<OptimizerRef> optimizers = {};
  std::vector<SchedulerRef> schedulers = {};
  /// Named lists with a tensor for each of `pipeline.parameters()`, in that order and of its sizes,
  /// such as float32 master weights or a moving average. An entry may be undefined. An optimizer
  /// may train these in place of the parameters.
  std::map<std::string, std::vector<at::Tensor>> copies = {};
};
// NOLINTEND(readability-redundant-member-init)

}  // namespace blockgraph
