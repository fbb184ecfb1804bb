#include "blockgraph/lazy/trace/capture.h"

#include <algorithm>
#include <cpptrace/from_current.hpp>
#include <unordered_set>

#include "blockgraph/lazy/trace/lazy_storage.h"
#include "blockgraph/lazy/trace/leftovers.h"
#include "blockgraph/scope/lazy_mode.h"
#include "blockgraph/scope/logger.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

/// Lets the modules that hold a tensor in a member count as its owners.
void add_member_owners(ModelView& model, const Members& members) {
  std::vector<std::pair<const at::TensorImpl*, int>> held;
  members.for_each_member([&](const at::Tensor& tensor, int owner) {
    held.emplace_back(tensor.unsafeGetTensorImpl(), owner);
    model.tensors.try_emplace(tensor.unsafeGetTensorImpl(), tensor);
  });
  std::ranges::sort(held);
  // After `b->weight = a->weight`, b no longer holds a tensor that it registered.
  std::unordered_set<int> rebound;
  for (const auto& [impl, facts] : model.tensors) {
    for (const int owner : facts.owners) {
      if (!std::ranges::binary_search(held, std::pair(impl, owner))) rebound.insert(owner);
    }
  }
  for (const auto& [impl, owner] : held) {
    ModelTensor& facts = model.tensors.at(impl);
    if (facts.role != Role::kConstant && !rebound.contains(owner)) continue;
    const auto place = std::ranges::lower_bound(facts.owners, owner);
    if (place == facts.owners.end() || *place != owner) facts.owners.insert(place, owner);
  }
}

struct Failure {
  std::exception_ptr error;
  /// Continues "BLOCK (LINE) ".
  std::string text;
  int op = kNone;
};

std::string describe_data_access(const CallStack& stack) {
  if (runs_in(stack, "c10", "isSharedStorageAlias")) {
    return "calls is_alias_of, which needs tensors with data. Compare their "
           "storage().unsafeGetStorageImpl(). If index_put_ calls it, for a value with no "
           "dimensions, pass value.view({1}).";
  }
  return "takes the data pointer of a tensor, which has no data while tracing. Use tensor ops or "
         "item(), or move that code into a custom op.";
}

Failure describe_failure(const std::exception& error, Recorder& recorder, Placer& placer,
                         size_t outer_frames) {
  const auto& thrown_at = cpptrace::raw_trace_from_current_exception().frames;
  CallStack stack(
      thrown_at.rbegin() + static_cast<ptrdiff_t>(std::min(outer_frames, thrown_at.size())),
      thrown_at.rend());
  Failure failure{std::current_exception(), "failed: " + message_of(error), recorder.failed_op()};
  if (dynamic_cast<const NeedsData*>(&error) != nullptr) {
    failure.text = error.what();
  } else if (is_data_access(error)) {
    failure.text = describe_data_access(stack);
  }
  if (failure.op == kNone) failure.op = placer.observe(std::move(stack), "throw");
  placer.op(failure.op).failed = true;
  return failure;
}

void run_call(Recorder& recorder, std::span<const at::Tensor> inputs,
              std::span<const std::string> names, TracedCall call) {
  GraphData& graph = recorder.graph;
  std::vector<at::Tensor> lazy;
  std::unordered_map<const at::TensorImpl*, at::Tensor> twins;
  for (size_t i = 0; i < inputs.size(); ++i) {
    at::Tensor& twin = twins[inputs[i].unsafeGetTensorImpl()];
    if (!twin.defined()) twin = recorder.add_input(inputs[i], names[i]);
    lazy.push_back(twin);
    graph.inputs.push_back(recorder.bindings.value_of(twin));
  }
  const Interception interception(recorder);
  const std::vector<at::Tensor> results = call(lazy, graph.output_names);
  recorder.autograd().poll();
  for (const at::Tensor& result : results) graph.outputs.push_back(recorder.read(result));
  for (const at::Tensor& input : lazy) recorder.stand_in(input);
  recorder.finish();
}

void set_sites(GraphData& graph, const Site& site) {
  for (NodeData& node : graph.nodes) {
    node.site = site;
    if (node.backward) set_sites(*node.backward, site);
  }
}

std::vector<UnreadTensor> unread_tensors(const ModelView& model, const Members& members,
                                         Bindings& bindings) {
  std::unordered_set<const at::TensorImpl*> of_users;
  members.for_each_member([&](const at::Tensor& tensor, int owner) {
    if (model.index->outline.blocks[owner].kind == Outline::Kind::kUser)
      of_users.insert(tensor.unsafeGetTensorImpl());
  });
  std::vector<UnreadTensor> unread;
  for (const auto& [impl, facts] : model.tensors) {
    const at::Tensor tensor(facts.tensor.lock());
    if (tensor.defined() && !tensor.is_nested() && bindings.find_outside(tensor) == nullptr)
      unread.emplace_back(tensor, of_users.contains(impl) && !tensor.requires_grad());
  }
  return unread;
}

std::string title_of(const ModuleIndex& index, int module) {
  return display_path(index.labels[module]->path, index.labels[module]->class_name);
}

void name_assigned_outputs(GraphData& graph, const Assignments& assignments,
                           const ModuleIndex& index) {
  graph.output_names.resize(graph.outputs.size());
  const auto name = [&](Assignments::Output output, int owner) {
    if (output) graph.output_names[*output] = "member of " + title_of(index, owner);
  };
  for (const Assignments::Member& member : assignments.tensors) name(member.output, member.owner);
  for (const Assignments::List& list : assignments.lists) {
    for (const Assignments::Output item : list.items) name(item, list.owner);
  }
}

}  // namespace

Capture capture(ModelView model, std::span<const at::Tensor> inputs,
                std::span<const std::string> names, TracedCall call,
                const CaptureOptions& options) {
  const LabelPtr& root = model.index->labels.front();
  log(LogLevel::kPhases, "tracing {} on {} tensors", root->class_name, inputs.size());
  Members members(std::move(model.regions), std::move(model.registered));
  add_member_owners(model, members);

  const void* entry = __builtin_frame_address(0);
  Placer placer(*model.index, entry);
  Recorder recorder(entry, &placer, model.tensors);
  recorder.assume_unequal = options.assume_unequal;
  recorder.bindings.device = options.device;
  GraphData& graph = recorder.graph;
  graph.root = std::make_shared<Scope>(model.outer, root);
  const SeedWatch seed;
  std::optional<Failure> failure;
  CPPTRACE_TRY {
    const LazyMode lazy(&placer, graph.root);
    run_call(recorder, inputs, names, call);
  }
  CPPTRACE_CATCH(const std::exception& error) {
    failure =
        describe_failure(error, recorder, placer, cpptrace::generate_raw_trace().frames.size());
  }
  catch (...) {
    clear_leftovers(recorder, std::move(members));
    throw;
  }
  if (std::ranges::any_of(graph.nodes, &NodeData::random) && seed.undo_reseeding()) {
    recorder.refuse("calls manual_seed, which a replay would not repeat. Seed before the call.");
  }
  if (const auto node = failure ? std::nullopt : find_local_generator(graph)) {
    recorder.refuse(
        "draws from a generator of its own making, which a replay would not make anew. Keep the "
        "generator in a member, or pass it in.",
        node);
  }
  std::vector<UnreadTensor> unread = unread_tensors(model, members, recorder.bindings);
  Leftovers leftovers = clear_leftovers(recorder, std::move(members));

  log(LogLevel::kPhases, "placing {} ops", graph.nodes.size());
  const std::vector<Site> sites = placer.place(model.outer);
  if (failure) {
    try {
      std::rethrow_exception(failure->error);
    } catch (const std::exception&) {
      std::throw_with_nested(
          Error(fmt::format("trace: {} {}", where(sites[failure->op]), failure->text)));
    }
  }
  for (uint32_t n = 0; n < graph.nodes.size(); ++n) {
    NodeData& node = graph.nodes[n];
    node.site = sites[recorder.op_of(NodeId{n})];
    if (node.backward) set_sites(*node.backward, node.site);
    if (logs(LogLevel::kOps))
      write_log(LogLevel::kOps, fmt::format("op {} in {}", node.name(), where(node.site)));
  }
  for (const ValueId output : graph.outputs) {
    if (graph[output].role == Role::kActivation) graph[output].role = Role::kOutput;
  }
  name_assigned_outputs(graph, leftovers.assignments, *model.index);

  if (const auto& why = recorder.refusal()) {
    graph.refusal = fmt::format("replay: {} {}", where(sites[why->op]), why->text);
  }
  std::optional<std::string> changed_state;
  if (leftovers.changed_state) changed_state = title_of(*model.index, *leftovers.changed_state);
  return {GraphAccess::make(std::move(graph)), std::move(leftovers.assignments),
          std::move(leftovers.members), std::move(unread), std::move(changed_state)};
}

}  // namespace blockgraph::detail
