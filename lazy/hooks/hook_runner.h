#pragma once

#include <torch/csrc/autograd/graph_task.h>

#include "blockgraph/lazy/hooks/borders.h"
#include "blockgraph/lazy/hooks/precisions.h"

namespace blockgraph::detail {

/// Runs the hooks of one forward, live or lazy, and each op in the precision of its block.
///
/// C++ shows neither the arguments of a call nor its result, but the ops do. An input of a call is
/// a tensor from outside that an op inside reads, and an output is one from inside that is read
/// after the call. A hook runs just before the first such read. Forward keeps its own tensor, and
/// ops on the far side of the border get the hook's result in its place.
class HookRunner {
 public:
  /// Returns the blocks that hold a tensor of the model, or null for any other tensor.
  using OwnersOf = std::function<const std::vector<int>*(const at::Tensor&)>;

  /// The hook that is running.
  struct Running {
    int block = 0;
    bool is_before = false;
    /// The number that the host's placer has for the first op of the call.
    int first_op = 0;

    LabelPtr region(const ModuleIndex& index) const {
      return region_label(index.labels[block]->path,
                          is_before ? "forward_pre_hook" : "forward_hook", {});
    }
  };

  HookRunner(const ModuleIndex& index, std::shared_ptr<const HookTable> table, Placer& host,
             OwnersOf owners_of, Precisions& precisions);
  HookRunner(const HookRunner&) = delete;
  HookRunner& operator=(const HookRunner&) = delete;
  ~HookRunner();

  /// Whether a forward on this thread is applying the hooks of `table` already.
  static bool applies(const HookTable* table);
  /// Returns the region for the ops of the hook that this thread is running, or null.
  static LabelPtr running_region();

  /// Says that `tensor` is an argument of the function, even if a member holds it too.
  void add_argument(const at::Tensor& tensor) { entry_of(tensor).is_argument = true; }
  /// Runs the hooks that are due, puts their results on the `stack`, and has `run` run the op. The
  /// ops of those hooks come here too, and set off no hooks.
  void around(const c10::OperatorHandle& op, Stack& stack, c10::function_ref<void()> run);
  /// Runs the hooks on the function's results, as `LiveOptions::results` gives them, and confirms
  /// all borders.
  void finish(c10::function_ref<bool(c10::function_ref<void(at::Tensor&)>)> results);

  const std::optional<Running>& running() const { return running_; }

 private:
  struct Call;
  using CallPtr = std::shared_ptr<Call>;

  /// What is known of a tensor that forward holds.
  struct Entry {
    /// This keeps the tensor's address, which is the entry's key, from being used again.
    WeakTensor tensor;
    /// What ops get in its place, if a hook has replaced it.
    at::Tensor replacement;
    /// The innermost call with hooks that the tensor has not yet left, or null.
    CallPtr home;
    /// The one that it was made in.
    CallPtr maker;
    int op = kNone;
    bool is_argument = false, was_read = false;
  };

  Entry& entry_of(const at::Tensor& tensor);
  /// Does the same for a tensor that may be a copy of an op's result, as a factory's often is.
  Entry& entry_of_read(const at::Tensor& tensor);
  /// Has `run` run an op of forward's or of a hook's in its precision.
  void run_op(const c10::OperatorHandle& op, Stack& stack, c10::function_ref<void()> run);
  /// Opens and closes calls, so that the open ones are those with hooks among `calls`.
  void move_to(std::span<const LivePlacer::Call> calls);
  /// Whether a running module, from the call at `depth` inwards, has `tensor` as a member.
  bool is_member(const at::Tensor& tensor, size_t depth) const;
  /// Whether a block that is running has made `tensor` in an earlier call, and kept it in a member.
  bool is_state(const at::Tensor& tensor, const Entry& entry) const;
  /// Returns `tensor` after the forward hooks of the calls that it has left.
  at::Tensor leave(const at::Tensor& tensor, Entry& entry);
  /// Returns what an op in the open calls gets for `tensor`.
  at::Tensor read(const at::Tensor& tensor);
  at::Tensor run_hooks(Call& call, bool is_before, at::Tensor value);
  void before_write(const at::Tensor& written);
  void require_seen_by_autograd(const at::Tensor& tensor, const at::Tensor& value) const;
  /// Is called for the first op of a backward that forward itself runs.
  void require_replacements_in_backward() const;
  void note_result(const at::Tensor& result, const at::Tensor& replacement = {});
  /// Lets go of the tensors that no hook and no op can ask for any more.
  void release();
  std::string name_of(const Call& call) const;

  const ModuleIndex& index_;
  std::shared_ptr<const HookTable> table_;
  Placer& host_;
  OwnersOf owners_of_;
  Precisions& precisions_;
  const HookRunner* outer_;
  Borders borders_;
  bool has_grad_ = c10::GradMode::is_enabled();
  /// Whether the previous op had grad.
  bool had_grad_ = has_grad_;
  int graph_task_ = torch::autograd::get_current_graph_task_id(), checked_task_ = graph_task_;

  std::unordered_map<const at::TensorImpl*, Entry> entries_;
  /// The first result over each storage that an op in a call with hooks has made.
  std::unordered_map<const at::StorageImpl*,
                     std::pair<c10::weak_intrusive_ptr<at::StorageImpl>, const Entry*>>
      origins_;
  /// The calls around the present op, and those of them that have hooks, the outermost first.
  std::span<const LivePlacer::Call> calls_;
  std::vector<CallPtr> open_;
  /// The calls that have ended, and may have an output whose forward hooks have not run.
  std::vector<CallPtr> waiting_;
  std::vector<Entry*> replaced_;
  size_t ops_since_release_ = 0;
  /// The number of calls so far of each module.
  std::unordered_map<int, int> call_counts_;
  bool is_busy_ = false, is_in_op_ = false;
  std::optional<Running> running_;
};

}  // namespace blockgraph::detail
