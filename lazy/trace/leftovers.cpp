#include "blockgraph/lazy/trace/leftovers.h"

#include <algorithm>
#include <unordered_set>

#include "blockgraph/lazy/graph/slice.h"
#include "blockgraph/lazy/run/plan.h"
#include "blockgraph/lazy/trace/lazy_storage.h"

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

void restore_members(Recorder& recorder, const Members& members, Leftovers& result) {
  GraphData& graph = recorder.graph;
  const Members::Changes changes = members.find_changes(
      [&](const void* address) { return recorder.bindings.alive_at(address); });
  result.changed_state = changes.plain;
  std::vector<const Members::Write*> free;
  for (const Members::Write& write : changes.writes) {
    Assignment& assignment = result.assignments.emplace_back(write.slot);
    if (write.after.defined()) {
      assignment.output = graph.outputs.size();
      graph.outputs.push_back(recorder.read(write.after));
    }
  }
  for (const Members::Write& write : changes.writes) {
    // A flag that says "the cache is ready" cannot be put back, so the cache has to be ready.
    if (changes.plain && is_lazy(write.after) && fill_cache(recorder, write.after)) continue;
    *write.slot = write.before;
    const Bindings::Outside* read =
        write.before.defined() ? recorder.bindings.find_outside(write.before) : nullptr;
    if (read != nullptr && write.sole_holder) graph[read->value].source.member = write.slot;
    if (read == nullptr || write.sole_holder) free.push_back(&write);
  }
  result.members = members.guard(free);
}

/// `state = state + x` in a place that cannot be seen: the old tensor, which has lost its last
/// holder, gives its data to the lazy one that took its place.
void repair(Recorder& recorder, std::span<const at::Tensor> escaped) {
  std::unordered_map<ValueId, const at::Tensor*> orphans;
  for (const auto& [impl, outside] : recorder.bindings.outside()) {
    if (outside.original.use_count() == 1 && !recorder.graph[outside.value].source.kept.defined()) {
      orphans[outside.value] = &outside.original;
    }
  }
  for (const at::Tensor& lazy : escaped.first(std::min(escaped.size(), kMaxRepairs))) {
    poison(lazy.storage(),
           "this tensor was stored during a trace, so it has a shape and no data. "
           "Run forward eagerly to give it a value.");
    if (orphans.empty()) continue;
    for (const ValueId source : sources_of(recorder.graph, recorder.bindings.value_of(lazy))) {
      const auto orphan = orphans.find(source);
      if (orphan == orphans.end() || orphan->second->dtype() != lazy.dtype()) continue;
      become(lazy, *orphan->second);
      orphans.erase(orphan);
      break;
    }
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
  // A survivor's history would keep alive all that it was computed from.
  for (const at::Tensor& lazy : survivors(recorder)) {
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
    recorder.refuse(
        "makes a tensor that outlives the call where a replay cannot put it. Return it, or keep it "
        "in a Tensor member of a registered module; if it is in a struct that is returned, "
        "specialise blockgraph::Flatten for that struct.",
        recorder.graph[recorder.bindings.value_of(escaped.front())].producer);
    repair(recorder, escaped);
  }
  settle_sources(recorder);
  return result;
}

}  // namespace blockgraph::detail
