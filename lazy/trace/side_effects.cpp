#include "blockgraph/lazy/trace/side_effects.h"

#include <algorithm>
#include <thread>
#include <unordered_set>

#include "blockgraph/lazy/graph/slice.h"
#include "blockgraph/lazy/tensor/history.h"
#include "blockgraph/lazy/tensor/lazy_tensor.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

class Settlement {
 public:
  Settlement(Recorder& recorder, const ModelView& model, const CaptureOptions& options)
      : recorder_(recorder), graph_(recorder.graph), model_(model), options_(options) {}

  SideEffects run(Watch watch) && {
    recorder_.release();
    drop_histories();
    changes_ = watch.members->find_changes(
        {[&](const void* address) { return recorder_.bindings.alive_at(address); },
         [&](const at::Tensor& tensor) { return recorder_.references_to(tensor); }});
    for (MemberChanges::Write& gradient : std::exchange(watch.gradients, {})) {
      gradient.after = *gradient.slot;
      // Any other gradient may be from another thread's backward.
      if (!gradient.after.is_same(gradient.before) &&
          (!gradient.after.defined() || is_lazy(gradient.after)))
        changes_.writes.push_back(std::move(gradient));
    }
    refuse_what_is_no_state();
    describe_changes();

    result_.undone = !options_.counts_as_call && can_undo(*watch.members);
    if (result_.undone) undo(*watch.members);

    // The tensors of changes that are kept outlive the call, and so are filled as survivors.
    const bool is_whole = !changes_.irreversible && !model_.blindness && escaped().empty();
    if (options_.keeps_changes && (options_.counts_as_call ? is_whole : result_.undone))
      result_.changes = std::move(changes_);
    changes_ = {};
    watch.members.reset();
    for (const at::Tensor& lazy : escaped()) {
      const size_t output = add_output(lazy, "kept by forward");
      if (options_.counts_as_call && lazy.requires_grad() && graph_.modes.grad) {
        recorder_.refuse(
            "makes a trainable tensor and keeps it, which has to exist before its first gradient. "
            "It does now, so make this call again.",
            graph_[graph_.outputs[output]].producer);
      }
      result_.survivors.push_back({WeakTensor(lazy.getIntrusivePtr()), output});
    }
    if (recorder_.computes_all) take_computed_values();
    recorder_.forget_examples();
    settle_sources();
    return std::move(result_);
  }

 private:
  std::string title_of(int module) const {
    const BlockLabel& label = *model_.index->labels[module];
    return display_path(label.path, label.class_name);
  }

  /// A history would keep alive all that the tensor was computed from, or written with.
  void drop_histories() {
    for (const at::Tensor& lazy : recorder_.bindings.alive()) {
      if (recorder_.bindings.find_outside(lazy) != nullptr) continue;
      if (!recorder_.is_stand_in(lazy)) made_.emplace_back(lazy.getIntrusivePtr());
      const bool made_trainable =
          asks_for_grad(lazy) && graph_[recorder_.bindings.value_of(lazy)].producer;
      lazy.unsafeGetTensorImpl()->set_autograd_meta(nullptr);
      if (made_trainable) lazy.set_requires_grad(true);
      recorder_.bindings.bind(lazy, recorder_.bindings.value_of(lazy));
    }
  }

  /// Forward's own tensors that something holds besides the members in `changes_`.
  std::vector<at::Tensor> escaped() const {
    // A member and the note of its change each hold one reference.
    std::unordered_map<const at::TensorImpl*, size_t> in_members;
    for (const MemberChanges::Write& write : changes_.writes)
      in_members[write.after.unsafeGetTensorImpl()] += 2;
    for (const MemberChanges::ListWrite& list : changes_.lists) {
      for (const at::Tensor& item : list.after) in_members[item.unsafeGetTensorImpl()] += 2;
    }
    std::vector<at::Tensor> held;
    for (const WeakTensor& weak : made_) {
      at::Tensor lazy(weak.lock());
      if (lazy.defined() && lazy.use_count() > 1 + in_members[lazy.unsafeGetTensorImpl()])
        held.push_back(std::move(lazy));
    }
    return held;
  }

  std::vector<ValueId> escaped_values() const {
    std::vector<ValueId> values;
    for (const at::Tensor& lazy : escaped()) values.push_back(recorder_.bindings.value_of(lazy));
    return values;
  }

  /// The graph keeps the very hooks of the trace, so what they capture stays as it was then.
  void refuse_hooks() {
    const auto hooked = std::ranges::find_if(
        graph_.values, [](const ValueData& value) { return !value.hooks.empty(); });
    if (hooked == graph_.values.end()) return;
    recorder_.refuse(
        "registers a gradient hook, and something has captured a tensor that forward makes or is "
        "given. A hook cannot follow that; use a custom autograd::Function that saves it, or call "
        "net(...).",
        hooked->producer);
  }

  /// A tensor may outlive the call in a hook, or hidden in a result, and be no state of the model.
  /// Letting go of those shows which it is.
  void refuse_what_is_no_state() {
    std::vector<ValueId> before = escaped_values();
    if (before.empty()) return;
    if (!options_.counts_as_call) {
      refuse_hooks();
      for (ValueData& value : graph_.values) value.hooks.clear();
      before = escaped_values();
    }
    if (before.empty() || !options_.drop_results) return;
    options_.drop_results();
    const std::vector<ValueId> after = escaped_values();
    const auto hidden = std::ranges::mismatch(before, after).in1;
    if (hidden == before.end()) return;
    recorder_.refuse(
        "makes a tensor that outlives the call, inside a result or an argument that tracing cannot "
        "see into. Specialise blockgraph::Flatten for that type, or call net(...).",
        graph_[*hidden].producer);
  }

  void describe_changes() {
    for (const auto& write : changes_.writes) result_.changed.push_back(write.slot);
    for (const auto& list : changes_.lists) result_.changed.push_back(list.slot);
    for (const auto& plain : changes_.plain) result_.changed.push_back(plain.slot);
    std::optional<int> owner = changes_.irreversible;
    if (!owner && !changes_.plain.empty()) owner = changes_.plain.front().owner;
    if (!owner && !changes_.lists.empty()) owner = changes_.lists.front().owner;
    if (owner) {
      result_.unrepeatable =
          fmt::format("changes a member of {} that is no tensor", title_of(*owner));
    } else if (!escaped().empty()) {
      result_.unrepeatable = "keeps a tensor elsewhere than in a Tensor member";
    }
  }

  bool writes_state_of_users() const {
    return std::ranges::any_of(recorder_.bindings.outside(), [&](const auto& entry) {
      const ValueData& value = graph_[entry.second.value];
      return !graph_.writers[value.storage].empty() && !is_statistic(value) &&
             std::cmp_greater(entry.second.original.use_count(),
                              recorder_.references_to(entry.second.original));
    });
  }

  /// Whether putting back the changes that were found is known to put back all there are.
  bool can_undo(const Members& members) const {
    if (changes_.irreversible) return false;
    // Memory that cannot be seen may hold a flag that says "done".
    if (model_.blindness)
      return !recorder_.has_real_inputs() && !writes_state_of_users() && only_caches_escape();
    if (!escaped().empty() && (writes_state_of_users() || !only_caches_escape())) return false;
    if (changes_.plain.empty()) return true;
    // Words that do not stay still for a moment are another thread's.
    const auto words = members.read_all();
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
    return members.read_all() == words && !(options_.others_wait && options_.others_wait());
  }

  /// Such as a static mask, which can be filled whether or not the call has happened.
  bool only_caches_escape() const {
    const std::vector<ValueId> values = escaped_values();
    const auto is_constant = [&](ValueId id) {
      return graph_[id].producer || graph_[id].source.literal;
    };
    return std::ranges::all_of(values, is_constant) &&
           std::ranges::all_of(slice(graph_, values), [&](NodeId node) {
             return !graph_[node].random && std::ranges::all_of(graph_[node].inputs, is_constant);
           });
  }

  size_t add_output(const at::Tensor& tensor, std::string name) {
    graph_.output_names.resize(graph_.outputs.size());
    graph_.output_names.push_back(std::move(name));
    graph_.outputs.push_back(recorder_.read(tensor));
    return graph_.outputs.size() - 1;
  }

  /// Puts the members back, and makes an output of each tensor that forward stored in one.
  void undo(const Members& members) {
    const auto stored = [&](const at::Tensor& tensor, int owner) -> std::optional<size_t> {
      if (!tensor.defined()) return std::nullopt;
      return add_output(tensor, "member of " + title_of(owner));
    };
    std::unordered_map<Word, int> holders;
    if (!changes_.writes.empty())
      members.for_each_member(
          [&](const at::Tensor& tensor, int /*owner*/) { ++holders[word_of(tensor)]; });
    for (const MemberChanges::Write& write : changes_.writes) {
      result_.assignments.push_back(
          {write.slot, title_of(write.owner), stored(write.after, write.owner)});
      // Where no other member held the tensor, any read of it was a read of this one.
      const Bindings::Outside* read = recorder_.bindings.find_outside(write.before);
      if (read != nullptr && holders[word_of(write.before)] <= 1)
        graph_[read->value].source.member = write.slot;
    }
    for (const MemberChanges::ListWrite& list : changes_.lists) {
      for (const at::Tensor& item : list.after) stored(item, list.owner);
    }
    changes_.undo();
  }

  /// The graph lacks what forward did through pointers, so it is not the one to complete the call.
  void take_computed_values() {
    for (const Survivor& survivor : std::exchange(result_.survivors, {}))
      fill(survivor, recorder_.evaluate(graph_.outputs[survivor.output]).clone());
    if (result_.undone) return;
    std::vector<std::pair<at::Tensor, at::Tensor>> writes;
    for (const auto& [impl, outside] : recorder_.bindings.outside()) {
      if (graph_.writers[graph_[outside.value].storage].empty()) continue;
      writes.emplace_back(outside.original,
                          recorder_.evaluate(recorder_.read(outside.proxy)).clone());
    }
    for (const auto& [tensor, values] : writes)
      tensor.sizes() == values.sizes() ? void(tensor.data().copy_(values))
                                       : tensor.set_data(values);
  }

  void settle_sources() {
    std::unordered_set<uint32_t> returned;
    for (const ValueId output : graph_.outputs) returned.insert(graph_[output].storage);
    for (const auto& [impl, outside] : recorder_.bindings.outside()) {
      const at::Tensor& original = outside.original;
      Source& source = graph_[outside.value].source;
      if (original.use_count() > 1) {
        source = {.live = WeakTensor(original.getIntrusivePtr()), .member = source.member};
      } else if (original.grad_fn() ||
                 (original.has_storage() && original.storage().use_count() > 1)) {
        // Its history or its memory is shared with tensors that live on.
        source = {.kept = original};
      } else {
        const uint32_t storage = graph_[outside.value].storage;
        if (recorder_.host_memory.was_written_by_an_op(outside.value)) {
          recorder_.refuse(
              "writes to memory that from_blob borrowed, which its graph cannot reach. Call "
              "clone() on the result of from_blob.",
              graph_.writers[storage].back());
        }
        if (!source.kept.defined()) source.kept = original;
        source.literal = true;
        source.temporary =
            original.has_storage() && (!graph_.writers[storage].empty() ||
                                       returned.contains(storage) || original.requires_grad());
      }
    }
  }

  Recorder& recorder_;
  GraphData& graph_;
  const ModelView& model_;
  const CaptureOptions& options_;
  /// Forward's own tensors that were alive when it returned, oldest first.
  std::vector<WeakTensor> made_;
  MemberChanges changes_;
  SideEffects result_;
};

}  // namespace

Watch::Watch(ModelView& model) {
  if (model.modules.empty()) model.registered.clear();
  for (const at::Tensor& tensor : model.registered) {
    if (tensor.is_leaf() && (tensor.requires_grad() || tensor.grad().defined()))
      gradients.push_back({.slot = &tensor.mutable_grad(), .before = tensor.grad()});
  }
  members.emplace(model.modules, std::exchange(model.registered, {}), /*follows=*/!model.blindness);
}

SideEffects settle_side_effects(Recorder& recorder, Watch watch, const ModelView& model,
                                const CaptureOptions& options) {
  return Settlement(recorder, model, options).run(std::move(watch));
}

}  // namespace blockgraph::detail
