#pragma once

#include "blockgraph/lazy/hooks/hook_table.h"
#include "blockgraph/lazy/members/members.h"
#include "blockgraph/lazy/trace/outside_state.h"
#include "blockgraph/lazy/trace/recorder.h"
#include "blockgraph/lazy/trace/survivors.h"
#include "blockgraph/scope/error.h"

namespace blockgraph::detail {

/// What tracing needs to know of a model.
struct ModelView {
  const ModuleIndex* index = nullptr;
  /// What the root's scope inherits from.
  ScopePtr outer;
  ModelTensors tensors;
  std::vector<at::Tensor> registered;
  /// The modules whose members are watched. There are none for a pipeline's runs.
  Members::Modules modules;
  /// Why some of the members cannot be seen, if so.
  std::optional<std::string> blindness;
  /// This is null unless a block has a hook, or another precision than the root.
  std::shared_ptr<const HookTable> hooks;
  /// See `GraphData::attachments`.
  std::map<std::string, std::string> attachments;

  Members members() const { return {modules, registered, /*follows=*/!blindness}; }
};

/// Lets the modules that hold a tensor in a member count as its owners.
void add_member_owners(ModelView& model, const Members& members);

/// A Tensor member that forward assigns, which an exported file has as an output.
struct Assignment {
  /// This tells members apart, and must not be followed.
  const void* member = nullptr;
  /// The name of the module that has the member.
  std::string owner;
  /// A position among the graph's outputs; nullopt for an undefined tensor.
  std::optional<size_t> output;
};

/// One lazy run of forward.
struct Capture {
  Graph graph;
  std::vector<Assignment> assignments;
  /// What forward does that its graph cannot repeat, if anything. It continues "forward ".
  std::optional<std::string> unrepeatable;
  /// For a run that counts as a call: the tensors to fill once the graph has run.
  std::vector<Survivor> survivors;
  /// For such a run: the model's tensors to which the graph gives other memory or another shape,
  /// each with a lazy tensor as it will be.
  std::vector<std::pair<at::Tensor, at::Tensor>> reshaped;
  /// Whether the members are as they were before the run.
  bool undone = false;
  /// The addresses of the members that forward changed.
  std::vector<const void*> changed;
  /// What was undone, or can be after a run that counts as a call, if the options asked for it.
  MemberChanges changes;
  /// See `AssumedCounts::taken`.
  std::vector<int64_t> counts;
};

/// What the earlier captures of one model have found, with which a later one is quicker.
struct CaptureMemory {
  KnownResults results;
  KnownSites sites;
};

struct CaptureOptions {
  /// Whether attention's `equal(query, key)` may be taken as false without computing either.
  bool assume_unequal = true;
  /// Records as if the model and the inputs were on this device.
  std::optional<at::Device> device;
  /// Whether forward's C++ effects stay, since the caller goes on to run the graph.
  bool counts_as_call = false;
  /// Whether a draw whose value forward reads is made for good. See `Evaluator::keeps_draws`.
  bool keeps_draws = false;
  /// See `Recorder::computes_all`.
  bool computes_all = false;
  /// Whether the graph serves only to be compared with another. That is quicker: its nodes get no
  /// blocks and lines, and a repeated op is not inferred again.
  bool only_to_compare = false;
  /// A graph of about the size that this one will have, or null.
  const GraphData* similar = nullptr;
  CaptureMemory* memory = nullptr;
  /// Whether its writes and draws are left undone even if its C++ effects cannot be put back. That
  /// suits a trace which follows a call or another trace, and so has no setup to complete.
  bool spares_tensors = false;
  /// Whether the changes that are undone are kept, with their tensors computed where they can be.
  bool keeps_changes = false;
  /// If it is set, sizes that depend on lacking values are assumed, with these counts.
  std::optional<std::vector<int64_t>> counts = std::nullopt;
  /// If it is set, it follows the cause in place of a trace's remedies when forward needs values
  /// that it cannot have.
  std::string_view without_values;
  /// Destroys what the call returned besides its tensors. Empty if that is still needed.
  std::function<void()> drop_results;
  /// Whether another thread is waiting to call the model, and so may have written to it.
  std::function<bool()> others_wait;
};

/// Forward has taken the data pointer of a lazy tensor. The inputs are real and the model is as it
/// was, so a capture that `computes_all` can follow it.
class NeedsPointers : public Error {
 public:
  using Error::Error;
};

/// Returns the outputs, and puts `GraphData::output_names` in its second argument.
using TracedCall =
    c10::function_ref<std::vector<at::Tensor>(std::vector<at::Tensor>, std::vector<std::string>&)>;

/// Records `call` on lazy stand-ins for `inputs`. Unless that counts as a call, the model is then
/// as it was or, with a warning, as after one eager call. That also holds if it throws.
Capture capture(ModelView model, std::span<const at::Tensor> inputs,
                std::span<const std::string> names, TracedCall call, const CaptureOptions& options);

}  // namespace blockgraph::detail
