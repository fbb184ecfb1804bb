#include "blockgraph/lazy/trace/leftovers.h"

#include <algorithm>
#include <unordered_set>

#include "blockgraph/lazy/graph/slice.h"
#include "blockgraph/lazy/run/plan.h"
#include "blockgraph/lazy/trace/lazy_storage.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

/// Each costs a walk of the graph, and a model that keeps more is refused all the same.
constexpr size_t kMaxRepairs = 1024;

std::vector<ValueId> sources_of(const GraphData& graph, ValueId value) {
  return Plan(graph, slice(graph, {&value, 1}), {&value, 1}).sources();
}

void become(const at::Tensor& lazy, const at::Tensor& real) {
  lazy.unsafeGetTensorImpl()->shallow_copy_from(real.getIntrusivePtr());
}

/// Computes `lazy` in place if it is a cache: made from shapes and literals alone.
bool fill_cache(Recorder& recorder, const at::Tensor& lazy) {
  const GraphData& graph = recorder.graph;
  const ValueId value = recorder.read(lazy);
  const auto is_literal = [&](ValueId source) { return graph[source].source.kept.defined(); };
  if (graph[value].type.requires_grad || !std::ranges::all_of(sources_of(graph, value), is_literal))
    return false;
  try {
    become(lazy, recorder.evaluate(value).clone());
  } catch (const NeedsData&) {
    return false;
  }
  return true;
}

/// Forward's own tensors, if something still holds them.
std::vector<at::Tensor> survivors(Recorder& recorder) {
  std::vector<at::Tensor> alive = recorder.bindings.alive();
  std::erase_if(alive, [&](const at::Tensor& lazy) {
    return recorder.is_stand_in(lazy) || recorder.bindings.find_outside(lazy) != nullptr;
  });
  return alive;
}

/// Where a replay finds what forward read from a member that it then replaced.
void read_from_member(Recorder& recorder, const at::Tensor* member) {
  if (!member->defined()) return;
  if (const Bindings::Outside* read = recorder.bindings.find_outside(*member))
    recorder.graph[read->value].source.member = member;
}

/// The graph keeps the very hooks of the trace, so what they capture stays as it was then.
void refuse_hooks(Recorder& recorder, std::string_view captured) {
  const auto hooked = std::ranges::find_if(
      recorder.graph.values, [](const ValueData& value) { return !value.hooks.empty(); });
  if (hooked == recorder.graph.values.end()) return;
  recorder.refuse(fmt::format("registers a gradient hook, and something has captured {}. A hook "
                              "cannot follow that; use a custom autograd::Function that saves it.",
                              captured),
                  hooked->producer);
}

void restore_members(Recorder& recorder, const Members& members, Leftovers& result) {
  GraphData& graph = recorder.graph;
  const Members::Changes changes = members.find_changes(
      {[&](const void* address) { return recorder.bindings.alive_at(address); },
       [&](const at::Tensor& tensor) { return recorder.references_to(tensor); }});
  result.changed_state = changes.lasting;
  if (changes.lists.empty() && std::ranges::any_of(changes.writes, &Members::Write::captured))
    refuse_hooks(recorder, "a member that forward replaces");
  const auto add_output = [&](const at::Tensor& tensor) -> Assignments::Output {
    if (!tensor.defined()) return std::nullopt;
    graph.outputs.push_back(recorder.read(tensor));
    return graph.outputs.size() - 1;
  };
  for (const Members::Write& write : changes.writes) {
    result.assignments.tensors.push_back(
        {write.slot, write.owner, add_output(write.after), write.stale.has_value()});
  }
  for (const Members::ListWrite& list : changes.lists) {
    auto& items = result.assignments.lists.emplace_back(list.slot, list.owner).items;
    for (const at::Tensor& tensor : list.after) items.push_back(add_output(tensor));
    *list.slot = list.before;
    if (!list.had_memory) list.slot->shrink_to_fit();
  }
  result.assignments.plain = changes.plain;
  for (const Members::PlainWrite& write : changes.plain) *write.slot = write.before;

  std::vector<const Members::Write*> free;
  for (const Members::Write& write : changes.writes) {
    // A flag that says "the cache is ready" may be among what lasts, so the cache has to be ready.
    if (changes.lasting && is_lazy(write.after) && fill_cache(recorder, write.after)) continue;
    *write.slot = write.before;
    if (write.sole_holder) read_from_member(recorder, write.slot);
    if (write.stale) *reinterpret_cast<Word*>(write.slot) = *write.stale;
    if (write.sole_holder || recorder.bindings.find_outside(write.before) == nullptr)
      free.push_back(&write);
  }
  for (const at::Tensor* gradient : members.gradients()) read_from_member(recorder, gradient);
  result.members = members.guard(free, changes.lists);
}

/// `state = state + x` in a place that cannot be seen: the old tensor, which has lost its last
/// holder, gives its data to the lazy one that took its place, if only one fits.
void repair(Recorder& recorder, std::span<const at::Tensor> escaped) {
  std::unordered_map<ValueId, const at::Tensor*> orphans;
  for (const auto& [impl, outside] : recorder.bindings.outside()) {
    if (outside.original.use_count() == 1 && !recorder.graph[outside.value].source.kept.defined()) {
      orphans[outside.value] = &outside.original;
    }
  }
  for (const at::Tensor& lazy : escaped.first(std::min(escaped.size(), kMaxRepairs))) {
    poison(lazy.storage(),
           "this tensor was stored during a trace, where it could not be taken back, so it has a "
           "shape and no data. Assign or clear what holds it.");
    if (orphans.empty()) continue;
    std::vector<ValueId> fits = sources_of(recorder.graph, recorder.bindings.value_of(lazy));
    std::erase_if(fits, [&](ValueId source) {
      const auto orphan = orphans.find(source);
      return orphan == orphans.end() || orphan->second->dtype() != lazy.dtype();
    });
    if (fits.size() != 1) continue;
    become(lazy, *orphans[fits.front()]);
    orphans.erase(fits.front());
  }
}

void settle_sources(Recorder& recorder) {
  GraphData& graph = recorder.graph;
  std::unordered_set<uint32_t> returned;
  for (const ValueId output : graph.outputs) returned.insert(graph[output].storage);
  for (const auto& [impl, outside] : recorder.bindings.outside()) {
    const at::Tensor& original = outside.original;
    Source& source = graph[outside.value].source;
    if (source.member != nullptr) continue;
    if (original.use_count() > 1) {
      source = {.live = WeakTensor(original.getIntrusivePtr())};
    } else if (original.has_storage() && original.storage().use_count() > 1) {
      source = {.kept = original};  // A shallow copy of a tensor that lives on.
    } else {
      if (recorder.host_memory.was_written_by_an_op(outside.value)) {
        const NodeId writer = graph.writers[graph[outside.value].storage].back();
        recorder.refuse(
            "writes to memory that from_blob borrowed, which a replay cannot reach. "
            "Call clone() on the result of from_blob.",
            writer);
      }
      if (!source.kept.defined()) source.kept = original;
      source.literal = true;
      const uint32_t storage = graph[outside.value].storage;
      source.temporary =
          original.has_storage() && (!graph.writers[storage].empty() ||
                                     returned.contains(storage) || original.requires_grad());
    }
  }
}

}  // namespace

Leftovers clear_leftovers(Recorder& recorder, Members members) {
  recorder.release();
  // A history would keep alive all that the tensor was computed from, or written with.
  for (const at::Tensor& lazy : recorder.bindings.alive()) {
    if (recorder.bindings.find_outside(lazy) != nullptr) continue;
    lazy.unsafeGetTensorImpl()->set_autograd_meta(nullptr);
    recorder.bindings.bind(lazy, recorder.bindings.value_of(lazy));
  }
  Leftovers result;
  restore_members(recorder, Members(std::move(members)), result);

  std::vector<at::Tensor> escaped = survivors(recorder);
  const size_t count = escaped.size();
  if (count <= kMaxRepairs)
    std::erase_if(escaped, [&](const at::Tensor& lazy) { return fill_cache(recorder, lazy); });
  if (escaped.size() != count) result.changed_state = result.changed_state.value_or(0);
  recorder.forget_examples();
  if (!escaped.empty()) {
    refuse_hooks(recorder, "a tensor that forward makes or is given");
    recorder.refuse(
        "makes a tensor that outlives the call where a replay cannot put it. Return it, or keep it "
        "in a Tensor, optional or vector member, and reset what holds it now. If that is a struct "
        "that is passed or returned, specialise blockgraph::Flatten for it.",
        recorder.graph[recorder.bindings.value_of(escaped.front())].producer);
    repair(recorder, escaped);
  }
  settle_sources(recorder);
  return result;
}

}  // namespace blockgraph::detail
