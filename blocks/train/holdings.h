#pragma once

#include <unordered_set>

#include "blockgraph/blocks/part.h"
#include "blockgraph/lazy/pipeline/step.h"

namespace blockgraph::detail {

/// Says which of a model's tensors this process holds for a pipeline. Where several workers hold a
/// tensor, the first is the one that saves it and counts it in a gradient's norm.
class Holdings {
 public:
  /// A tensor that forward trains or changes, and that no module registers.
  struct Unregistered {
    at::Tensor tensor;
    /// Whether a stage of this process reads it, and whether this is the first worker that does.
    bool is_here = true, is_first_holder = true;
  };

  /// Describes a process that runs the whole model, on `device` or else where the model is.
  explicit Holdings(const Block& root, std::optional<at::Device> device = std::nullopt)
      : part_(root), only_home_(device) {}
  /// Describes this process's stages, as the graph of the step's last micro-batch has them.
  Holdings(const Block& root, const PipelineStep& step);

  const Part& part() const { return part_; }
  /// Returns the model's parameters and buffers that other workers hold and this one does not.
  std::vector<Block> held_elsewhere() const;
  /// Returns the unregistered tensors that are still alive, in the order in which forward first
  /// read them.
  std::vector<Unregistered> unregistered() const;
  void add_unregistered(const Unregistered& other);

  /// Whether no earlier worker of this replica holds the tensor.
  bool is_first_holder(const Block& tensor) const;
  /// Returns the device to which the pipeline moves the tensor, if it moves it.
  std::optional<at::Device> home_of(const Block& tensor) const;
  /// Returns the device to which the pipeline moves this process's tensors, if they all go to one.
  std::optional<at::Device> only_home() const { return only_home_; }

  /// Drops the data of each tensor that only other workers hold and for which `has_changed` is
  /// true, so that nothing here can use its stale values.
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
