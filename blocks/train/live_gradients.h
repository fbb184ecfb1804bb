#pragma once

#include "blockgraph/blocks/train/step_watch.h"
#include "blockgraph/lazy/distributed/agreement.h"

namespace blockgraph::detail {

/// The gradients of one live step. Backward accumulates them in the model's own tensors, with those
/// tensors' earlier gradients set aside, and they join the earlier ones once the step has
/// succeeded.
class LiveGradients {
 public:
  /// If it `holds_back`, the step's gradients still need work at the end, so hooks wait for that.
  /// Otherwise they run in each backward, and the sums are made in eager's order.
  LiveGradients(std::vector<at::Tensor> trained, bool holds_back);

  /// Is called before each forward.
  void before_forward();
  /// Is called after it, with the tensors from outside that it was the first to read. With
  /// `is_split`, it throws if the function has itself added to a gradient.
  void after_forward(std::vector<StepWatch::Outside> found, bool is_split);
  /// Returns what a backward has to run under.
  [[nodiscard]] GradientSlots::InPlace in_place();

  /// Is called after the last backward, with the sums over the replicas if there are any. Returns
  /// the leaves from outside that this step has found and that outlive it.
  std::vector<at::Tensor> collect(std::optional<Gradients> sums);
  /// Returns a digest of the tensors from outside that this step has found, and of their values.
  uint64_t digest_of_found() const;
  /// Sums the gradients of those over the replicas.
  void sum_found(Group& replicas);

  /// Whether `commit` runs hooks, or the backward of an earlier computation.
  bool commits_through_autograd() const;
  /// Adds the step's gradients to the model, and `others` to their tensors, each times `factor`.
  void commit(Gradients others, double factor);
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
