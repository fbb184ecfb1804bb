#pragma once

#include <unordered_set>

#include "blockgraph/blocks/part.h"
#include "blockgraph/lazy/pipeline/step.h"

namespace blockgraph::detail {

/// Which of a model's tensors this process holds for a pipeline, and for which of them it answers.
class Holdings {
 public:
  /// Returns those of a process that runs all stages where the model is.
  explicit Holdings(const Block& root) : part_(root) {}
  /// Returns those for the stages of the step's last micro-batch.
  Holdings(const Block& root, const PipelineStep& step);

  const Part& part() const { return part_; }
  /// Whether this is the first worker that holds the tensor. Of each replica, one is.
  bool is_first_holder(const Block& tensor) const;
  /// Returns the device to which the pipeline moves the tensor, if it moves it.
  std::optional<at::Device> home_of(const Block& tensor) const;
  /// Returns the device to which the pipeline moves all of them, if there is such a one.
  std::optional<at::Device> only_home() const;

 private:
  Part part_;
  /// The blocks that earlier workers hold, by their index in the tree.
  std::unordered_set<int> held_earlier_;
  std::unordered_map<std::string, at::Device> homes_;
};

}  // namespace blockgraph::detail
