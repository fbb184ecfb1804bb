#include "blockgraph/lazy/live/verify.h"

#include <c10/util/hash.h>

#include <algorithm>
#include <deque>
#include <map>
#include <unordered_set>

#include "blockgraph/lazy/graph/arguments.h"
#include "blockgraph/lazy/graph/cost.h"
#include "blockgraph/lazy/graph/effects.h"
#include "blockgraph/lazy/run/plan.h"
#include "blockgraph/lazy/tensor/dispatch_keys.h"
#include "blockgraph/lazy/tensor/lazy_tensor.h"
#include "blockgraph/lazy/tensor/storage.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

at::Tensor dense_on_cpu(const at::Tensor& tensor) {
  return tensor.detach().to_dense().cpu().resolve_conj().resolve_neg().contiguous();
}

uint64_t hash_of(std::span<const at::Tensor> tensors) {
  uint64_t hash = 0;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.is_nested() || tensor.is_meta() || is_lazy(tensor)) continue;
    const at::Tensor data = dense_on_cpu(tensor);
    const std::string_view bytes(static_cast<const char*>(data.const_data_ptr()), data.nbytes());
    hash = c10::get_hash(hash, data.sizes(), data.scalar_type(), bytes);
  }
  return hash;
}

/// Whether they agree to the precision that edits keep, relative to the largest finite element.
bool is_within_rounding(const at::Tensor& edited, const at::Tensor& traced) {
  const at::Tensor a = dense_on_cpu(edited);
  const at::Tensor b = dense_on_cpu(traced);
  if (a.sizes() != b.sizes() || a.dtype() != b.dtype()) return false;
  if (a.numel() == 0 || !(a.is_floating_point() || a.is_complex())) return a.equal(b);
  const double precision = a.element_size() < 4 ? 2e-2 : 1e-4;
  const auto largest = b.abs().nan_to_num(0, 0, 0).max().item<double>();
  return a.allclose(b, 0, precision * largest, /*equal_nan=*/true);
}

}  // namespace

Verification::Verification(const Runner& traced, std::span<const at::Tensor> inputs)
    : traced_(traced), graph_(GraphAccess::data(traced.graph())), inputs_(inputs) {
  // What such memory holds shows only in the ops that read it.
  std::vector<bool> uninitialised(graph_.writers.size());
  const auto is_unknown = [&](ValueId id) { return uninitialised[graph_[id].storage]; };
  outputs_ = traced.replay().rehearse(inputs, [&](NodeId id, auto /*operands*/, RunNode run) {
    const std::span<const at::Tensor> results = run();
    const NodeData& node = graph_[id];
    for (const ValueId output : node.outputs) {
      if (node.has(Fact::kUninitialised)) uninitialised[graph_[output].storage] = true;
    }
    if (node.kind == NodeData::Kind::kOp && !node.implied && !node.outputs.empty() &&
        !only_makes_views(graph_, node) && std::ranges::none_of(node.outputs, is_unknown))
      replayed_.emplace_back(id, hash_of(results));
  });
  for (at::Tensor& output : outputs_) output = output.detach();
  for (const auto& [generator, traced_state] : graph_.traced_draws) {
    generators_.emplace_back(generator, state_of(generator));
    set_state(generator, state_of(traced_state));
  }
}

void Verification::check_edited(const Runner& edited, size_t results) const {
  const GraphData& graph = GraphAccess::data(edited.graph());
  const std::vector<at::Tensor> outputs = edited.replay().rehearse(inputs_, {});
  size_t wrong = 0;
  while (wrong < results && is_within_rounding(outputs[wrong], outputs_[wrong])) ++wrong;
  if (wrong == results) return;

  // An edit keeps the place of each node, by which the two graphs can be laid side by side.
  using Place = std::tuple<const Scope*, uint32_t, std::string_view>;
  const auto place_of = [](const NodeData& node) {
    return Place(node.site.scope.get(), node.site.location.line, node.name());
  };
  std::map<Place, std::deque<at::Tensor>> expected;
  traced_.replay().rehearse(inputs_, [&](NodeId id, auto /*operands*/, RunNode run) {
    const std::span<const at::Tensor> made = run();
    if (!made.empty()) expected[place_of(graph_[id])].push_back(made[0].detach().clone());
  });
  std::optional<NodeId> first;
  edited.replay().rehearse(inputs_, [&](NodeId id, auto /*operands*/, RunNode run) {
    const std::span<const at::Tensor> made = run();
    std::deque<at::Tensor>& same = expected[place_of(graph[id])];
    if (first || made.empty() || same.empty()) return;
    if (!is_within_rounding(made[0], same.front())) first = id;
    same.pop_front();
  });
  fail(
      "verify: result {} of the edited graph differs from eager's by more than rounding, and {} is "
      "the first that is known to. The edit, or weights that have changed since it, are the cause.",
      wrong, first ? graph.describe(*first) : graph.describe(graph.outputs[wrong]));
}

void Verification::on_op(const c10::OperatorHandle& op, Stack& stack, int /*number*/, Run /*run*/) {
  const UnseenOps unseen;
  Effects effects;
  note_effects(op, stack, effects);
  if (is_set_data(op)) effects.written = {stack[0].toTensor()};
  for (const at::Tensor& written : effects.written) {
    if (!made_.contains(storage_of(written)) && written.has_storage())
      backups_.emplace_back(written);
  }
  if (effects.random) {
    const NodeData node{.arguments = describe_arguments(stack, [](auto&) { return kNoValue; })};
    const at::Generator generator = generator_of(node, result_device(op, stack));
    generators_.emplace_back(generator, state_of(generator));
  }
  std::unordered_set<const void*> given;
  for_each_tensor(stack, [&](const at::Tensor& input) { given.insert(storage_of(input)); });
  op.callBoxed(stack);
  std::vector<at::Tensor> results;
  for_each_tensor(stack, [&](const at::Tensor& result) {
    results.push_back(result);
    if (!result.has_storage() || given.contains(storage_of(result))) return;
    made_.try_emplace(storage_of(result), result.storage().getWeakStorageImpl());
  });
  eager_.push_back({op, hash_of(results)});
}

void Verification::undo_eager() {
  for (auto backup = backups_.rbegin(); backup != backups_.rend(); ++backup) backup->restore();
  for (auto state = generators_.rbegin(); state != generators_.rend(); ++state)
    set_state(state->first, state->second);
}

void Verification::check_eager(std::span<const at::Tensor> results) const {
  constexpr std::string_view kCause =
      "Forward depends on something that has changed since the trace, such as a member or a "
      "global, or the op is not deterministic. Trace again, or pass that in as an argument.";
  // Eager also runs ops that are no nodes, as printing does, so a node may match a later op.
  auto next = eager_.begin();
  for (const auto& [id, hash] : replayed_) {
    const auto same_op = [&](const Step& step) { return step.op == *graph_[id].op; };
    const auto match = std::find_if(
        next, eager_.end(), [&](const Step& step) { return same_op(step) && step.hash == hash; });
    if (match == eager_.end()) {
      fail("verify: {} is the first node that differs from eager, which {}. {}",
           graph_.describe(id),
           std::any_of(next, eager_.end(), same_op) ? "gets other values there"
                                                    : "does not run that op there",
           kCause);
    }
    next = match + 1;
  }
  for (size_t i = 0; i < results.size(); ++i) {
    if (i < outputs_.size() && hash_of(results.subspan(i, 1)) == hash_of({&outputs_[i], 1}))
      continue;
    fail("verify: every node agrees with eager, but result {} does not{}. {}", i,
         i < outputs_.size() ? ", which here is " + graph_.describe(graph_.outputs[i]) : "",
         kCause);
  }
}

}  // namespace blockgraph::detail
