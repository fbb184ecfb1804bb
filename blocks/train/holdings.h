#pragma once

#include <unordered_set>

#include "blockgraph/blocks/part.h"
#include "blockgraph/lazy/pipeline/step.h"

namespace blockgraph::detail {

/// Which of a model's tensors this process holds for a pipeline, and for which of them it answers.
class Holdings {
 public:
  /// A tensor that forward trains or changes, and that no module registers.
  struct Unregistered {
    at::Tensor tensor;
    /// Whether a stage of this process reads it, and whether this is the first worker that does.
    bool is_here = true, is_first_holder = true;
  };

  /// Returns those of a process that runs the whole model, on `device` or else where it is.
  explicit Holdings(const Block& root, std::optional<at::Device> device = std::nullopt)
      : part_(root), only_home_(device) {}
  /// Returns those for the stages of the step's last micro-batch.
  Holdings(const Block& root, const PipelineStep& step);

  const Part& part() const { return part_; }
  /// Returns the model's parameters and buffers that other workers hold and this one does not.
  std::vector<Block> held_elsewhere() const;
  /// Returns those that are still alive, in the order in which forward first read them.
  std::vector<Unregistered> unregistered() const;
  void add_unregistered(const Unregistered& other);

  /// Whether this is the first worker that holds the tensor. Of each replica, one is.
  bool is_first_holder(const Block& tensor) const;
  /// Returns the device to which the pipeline moves the tensor, if it moves it.
  std::optional<at::Device> home_of(const Block& tensor) const;
  /// Returns the device to which the pipeline moves all of them, if there is such a one.
  std::optional<at::Device> only_home() const { return only_home_; }

  /// Drops the values of the tensors that other workers hold and that `has_changed` there, so that
  /// nothing can use the stale ones.
  void drop_stale(c10::function_ref<bool(const at::Tensor&)> has_changed) const;

 private:
  struct WeakUnregistered {
    WeakTensor tensor;
    bool is_here, is_first_holder;
  };

  Part part_;
  std::vector<WeakUnregistered> unregistered_;
  /// The blocks that earlier workers hold, by their index in the tree.
  std::unordered_set<int> held_earlier_;
  std::unordered_map<std::string, at::Device> homes_;
  std::optional<at::Device> only_home_;
};

/// Throws unless this process has the data of `tensor`, or of its shard.
void require_held_data(const at::Tensor& tensor, std::string_view name);

}  // namespace blockgraph::detail
