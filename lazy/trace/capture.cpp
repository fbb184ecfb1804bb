#include "blockgraph/lazy/trace/capture.h"

#include <algorithm>
#include <unordered_set>

#include "blockgraph/lazy/shapes/dispatch.h"
#include "blockgraph/lazy/tensor/fast_kernels.h"
#include "blockgraph/lazy/tensor/lazy_storage.h"
#include "blockgraph/lazy/tensor/storage.h"
#include "blockgraph/lazy/trace/hooked_recording.h"
#include "blockgraph/lazy/trace/outside_state.h"
#include "blockgraph/lazy/trace/side_effects.h"
#include "blockgraph/scope/logger.h"
#include "blockgraph/scope/platform/throw_site.h"
#include "blockgraph/scope/root_scope.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

struct Failure {
  std::exception_ptr error;
  /// Continues "BLOCK (LINE) ".
  std::string text;
  int op = kNone;
  bool wants_pointer = false;
};

std::string describe_data_access(const CallStack& stack) {
  if (runs_in(stack, "c10", "isSharedStorageAlias")) {
    return "calls is_alias_of, which needs tensors with data. Compare their "
           "storage().unsafeGetStorageImpl(). If index_put_ calls it, for a value with no "
           "dimensions, pass value.view({1}).";
  }
  return "takes the data pointer of a tensor, which has no data while tracing. Trace with real "
         "tensors, use tensor ops or item(), move that code into a custom op, or call net(...).";
}

Failure describe_failure(const std::exception& error, Recorder& recorder, Placer& placer,
                         CallStack stack, std::string_view without_values) {
  Failure failure{std::current_exception(), "failed: " + message_of(error), recorder.failed_op()};
  if (dynamic_cast<const NeedsData*>(&error) != nullptr) {
    failure.text = error.what();
  } else if (is_data_access(error)) {
    failure.text = describe_data_access(stack);
    failure.wants_pointer = true;
  } else if (recorder.counts && !recorder.counts->taken().empty()) {
    failure.text += fmt::format(
        " (Sizes that depend on values were assumed to be {}. Those of one mask and of its `~` are "
        "known to agree.)",
        fmt::join(recorder.counts->taken(), ", "));
  }
  if (!without_values.empty() && (failure.wants_pointer || !recorder.unknown_value.empty())) {
    failure.text = fmt::format(
        "{}. {}",
        failure.wants_pointer ? "takes a tensor's data pointer" : "reads " + recorder.unknown_value,
        without_values);
  }
  if (failure.op == kNone) failure.op = placer.observe(std::move(stack), "throw");
  if (failure.op >= 0) placer.op(failure.op).failed = true;
  return failure;
}

void run_call(Recorder& recorder, HookedRecording* hooked, std::span<const at::Tensor> inputs,
              std::span<const std::string> names, TracedCall call) {
  GraphData& graph = recorder.graph;
  std::vector<at::Tensor> lazy;
  std::unordered_map<const at::TensorImpl*, at::Tensor> proxies;
  for (size_t i = 0; i < inputs.size(); ++i) {
    at::Tensor& proxy = proxies[inputs[i].unsafeGetTensorImpl()];
    if (!proxy.defined()) proxy = recorder.add_input(inputs[i], names[i]);
    lazy.push_back(proxy);
    graph.inputs.push_back(recorder.bindings.value_of(proxy));
  }
  const Interception interception(hooked != nullptr ? static_cast<OpSink&>(*hooked) : recorder);
  if (hooked != nullptr) hooked->begin(lazy);
  std::vector<at::Tensor> results = call(lazy, graph.output_names);
  if (hooked != nullptr) hooked->finish(std::span(results).first(graph.output_names.size()));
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

void refuse_generator_use(Recorder& recorder, const SeedWatch& seed, bool failed) {
  const GraphData& graph = recorder.graph;
  if (std::ranges::any_of(graph.nodes, &NodeData::random) && seed.undo_reseeding()) {
    recorder.refuse(
        "calls manual_seed, which its graph would not repeat. Seed before the call, or call "
        "net(...).");
  }
  if (const auto node = failed ? std::nullopt : find_local_generator(graph)) {
    recorder.refuse(
        "draws from a generator of its own making, which its graph would not make anew. Keep the "
        "generator in a member, pass it in, or call net(...).",
        node);
  }
}

/// Leaves the model as it was, or as after one eager call.
void complete(const GraphData& graph, std::span<const at::Tensor> inputs, SideEffects& side_effects,
              const CaptureOptions& options) {
  const std::vector<Survivor> survivors = side_effects.survivors;
  if (!options.keeps_changes) side_effects.survivors.clear();
  if (side_effects.undone || options.spares_tensors) {
    if (!side_effects.undone && side_effects.unrepeatable) {
      log(LogLevel::kWarnings,
          "trace: forward was run again to check its graph, and {}. That cannot be put back, while "
          "the model's tensors stay as they were.",
          *side_effects.unrepeatable);
    }
    if (!survivors.empty()) carry_out(graph, inputs, survivors, {});
    return;
  }
  const auto has_effect = [&](const NodeData& node) {
    return node.random || std::ranges::any_of(node.writes, [&](ValueId written) {
             return graph.is_written_state(written);
           });
  };
  if (!options.counts_as_call &&
      (side_effects.unrepeatable || std::ranges::any_of(graph.nodes, has_effect))) {
    log(LogLevel::kWarnings,
        "trace: forward {}, and tracing cannot safely put that back. So the trace counts as a "
        "call: the model is as after one eager forward.",
        side_effects.unrepeatable.value_or("may have changed memory that cannot be seen"));
  }
  if (options.computes_all) return;
  carry_out(graph, inputs, survivors, {.writes = [](auto&) { return true; }, .draws = true});
}

}  // namespace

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

Capture capture(ModelView model, std::span<const at::Tensor> inputs,
                std::span<const std::string> names, TracedCall call,
                const CaptureOptions& options) {
  const LabelPtr& root = model.index->labels.front();
  log(LogLevel::kPhases, "tracing {} on {} tensors", root->class_name, inputs.size());
  const FastKernels::Ban exact;
  Watch watch(model);
  if (!model.modules.empty()) add_member_owners(model, *watch.members);

  const void* entry = __builtin_frame_address(0);
  Placer placer(*model.index, entry);
  Recorder recorder(entry, options.only_to_compare ? nullptr : &placer, model.tensors);
  std::optional<KnownResults> own_results;
  if (options.memory != nullptr) {
    options.memory->results.refresh();
    recorder.known_results = &options.memory->results;
  } else if (options.only_to_compare) {
    recorder.known_results = &own_results.emplace();
  }
  recorder.assume_unequal = options.assume_unequal;
  recorder.keeps_draws = options.keeps_draws;
  recorder.computes_all = options.computes_all;
  if (options.counts) recorder.counts.emplace(*options.counts);
  if (options.device) recorder.pretend_device(*options.device);
  GraphData& graph = recorder.graph;
  if (options.similar != nullptr) {
    graph.nodes.reserve(options.similar->nodes.size());
    graph.values.reserve(options.similar->values.size());
  }
  graph.root = std::make_shared<Scope>(model.outer, root);
  graph.attachments = std::move(model.attachments);
  std::optional<HookedRecording> hooked;
  std::optional<Precisions> precisions(std::in_place, *model.index, model.hooks.get());
  if (model.hooks) hooked.emplace(model, placer, recorder, *precisions);
  const SeedWatch seed;
  std::optional<Failure> failure;
  ThrowSite thrown;
  try {
    const RootScope lazy(&placer, graph.root, RootScope::Ops::kLazy);
    watch_throws(entry, thrown,
                 [&] { run_call(recorder, hooked ? &*hooked : nullptr, inputs, names, call); });
  } catch (const std::exception& error) {
    failure =
        describe_failure(error, recorder, placer, std::move(thrown.stack), options.without_values);
  } catch (...) {
    failure = {std::current_exception()};
  }
  if (hooked) hooked->stop();
  precisions.reset();
  const bool has_real_inputs = failure && recorder.has_real_inputs();
  if (options.computes_all) {
    recorder.refuse(
        "takes the data pointer of a tensor, and the graph does not show what it does with that. "
        "Use tensor ops or item(), move that code into a custom op, or call net(...).");
  }
  refuse_generator_use(recorder, seed, failure.has_value());
  std::vector<std::pair<at::Tensor, at::Tensor>> reshaped;
  // NOLINTNEXTLINE(bugprone-nondeterministic-pointer-iteration-order): each is handled by itself.
  for (const auto& [impl, outside] : recorder.bindings.outside()) {
    if (options.counts_as_call && same_storage(outside.original, outside.proxy))
      reshaped.emplace_back(outside.original, lazy_like(outside.proxy, outside.proxy.device()));
  }
  SideEffects side_effects = settle_side_effects(recorder, std::move(watch), model, options);

  log(LogLevel::kPhases, "placing {} ops", graph.nodes.size());
  const std::vector<Site> sites = options.memory != nullptr
                                      ? placer.place(model.outer, options.memory->sites)
                                      : placer.place(model.outer);
  const auto site_of = [&](int op) {
    return op >= 0       ? sites[op]
           : op == kNone ? Site{graph.root}
                         : hooked->site_of(op, sites, graph.root);
  };
  for (uint32_t n = 0; n < graph.nodes.size(); ++n) {
    NodeData& node = graph.nodes[n];
    node.site = site_of(recorder.op_of(NodeId{n}));
    if (node.backward) set_sites(*node.backward, node.site);
    if (logs(LogLevel::kOps))
      write_log(LogLevel::kOps, fmt::format("op {} in {}", node.name(), where(node.site)));
  }
  if (failure || !options.counts_as_call) complete(graph, inputs, side_effects, options);
  if (failure) {
    try {
      std::rethrow_exception(failure->error);
    } catch (const std::exception&) {
      std::string message = fmt::format("trace: {} {}", where(site_of(failure->op)), failure->text);
      if (failure->wants_pointer && has_real_inputs && side_effects.undone)
        std::throw_with_nested(NeedsPointers(std::move(message)));
      std::throw_with_nested(Error(std::move(message)));
    }
  }
  for (const ValueId output : graph.outputs) {
    if (graph[output].role == Role::kActivation) graph[output].role = Role::kOutput;
  }
  if (const auto& why = recorder.refusal())
    graph.refusal = fmt::format("graph: {} {}", where(site_of(why->op)), why->text);
  if (options.computes_all) side_effects.unrepeatable = "takes the data pointer of a tensor";
  return {GraphAccess::make(std::move(graph)),
          std::move(side_effects.assignments),
          std::move(side_effects.unrepeatable),
          std::move(side_effects.survivors),
          std::move(reshaped),
          side_effects.undone,
          std::move(side_effects.changed),
          std::move(side_effects.changes),
          recorder.counts ? recorder.counts->taken() : std::vector<int64_t>()};
}

}  // namespace blockgraph::detail
