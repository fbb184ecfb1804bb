#pragma once

#include "blockgraph/blocks/train/step_watch.h"
#include "blockgraph/lazy/distributed/agreement.h"

namespace blockgraph::detail {

/// The gradients of one live step. Backward accumulates them in the model's own tensors, with those
/// tensors' earlier gradients set aside, and they join the earlier ones once the step has
/// succeeded.
class LiveGradients {
 public:
  /// Set `holds_back` if the gradients are still to be scaled or summed over replicas after the
  /// last backward. Hooks then wait for the end of the step. Otherwise they run in each backward,
  /// and gradients are added in eager's order.
  LiveGradients(std::vector<at::Tensor> trained, bool holds_back);

  /// Notes the present gradients, so that `after_forward` can tell whether forward changed them.
  void before_forward();
  /// Takes the trainable tensors from outside the model that this forward has `found`. If the batch
  /// `is_split`, it throws if the function has itself added to a gradient.
  void after_forward(std::vector<StepWatch::Outside> found, bool is_split);
  /// Returns the guard under which each backward has to run, so that it adds to this step's
  /// gradients.
  [[nodiscard]] GradientSlots::InPlace in_place();

  /// Takes the gradients after the last backward. With replicas, `sums` has those of the model,
  /// summed over them. Returns the leaves from outside that this step has found and that outlive
  /// it.
  std::vector<at::Tensor> collect(std::optional<Gradients> sums);
  /// Returns a digest of the tensors from outside that this step has found, and of their values.
  uint64_t digest_of_found() const;
  /// Sums the gradients of the tensors from outside over the replicas.
  void sum_found(Group& replicas);

  /// Whether adding the gradients runs hooks, or the backward of an earlier computation.
  bool commits_through_autograd() const;
  /// Gives the model the gradients that were not held back, and returns the rest after the
  /// `others`.
  Gradients release(Gradients others);
  /// Gives the model's tensors the gradients that they had before the step.
  void roll_back() const;

 private:
  struct Seen {
    at::Tensor gradient;
    VersionCheck version;
  };

  bool holds_back_;
  /// The leaves that were known before the step, and their gradients then.
  Gradients earlier_;
  std::vector<Seen> seen_;
  std::vector<StepWatch::Outside> found_;
  GradientSlots slots_;
  /// How many of the known leaves, and of those that were found, have a slot.
  size_t known_slots_ = 0, found_slots_ = 0;
  Gradients of_known_, of_found_;
};

}  // namespace blockgraph::detail
