#include "blockgraph/lazy/trace/assumed_counts.h"

#include <ATen/ExpandUtils.h>

#include <algorithm>

#include "blockgraph/lazy/graph/same_graph.h"
#include "blockgraph/lazy/tensor/dispatch_keys.h"
#include "blockgraph/lazy/tensor/history.h"
#include "blockgraph/lazy/tensor/lazy_storage.h"
#include "blockgraph/lazy/trace/recorder.h"

namespace blockgraph::detail {
namespace {

bool is_mask(const at::Tensor& index) {
  return index.defined() && (index.scalar_type() == at::kBool || index.scalar_type() == at::kByte);
}

bool lacks_values(Recorder& recorder, const at::Tensor& tensor) {
  try {
    recorder.evaluate(recorder.read(tensor));
    return false;
  } catch (const NeedsData&) {
    return true;
  }
}

/// Returns a contiguous lazy tensor on the device of `like`.
at::Tensor lazy_result(at::IntArrayRef sizes, const at::Tensor& like, at::ScalarType dtype) {
  return make_lazy(sizes, c10::contiguous_strides(sizes), dtype, like.device());
}

/// Returns such a tensor with the dtype of `like`, which requires grad if any of `arguments` does.
at::Tensor lazy_values(at::IntArrayRef sizes, const at::Tensor& like, const Stack& arguments) {
  at::Tensor result = lazy_result(sizes, like, like.scalar_type());
  bool requires_grad = false;
  for_each_tensor(arguments, [&](const at::Tensor& x) { requires_grad |= x.requires_grad(); });
  if (requires_grad && c10::GradMode::is_enabled()) require_grad_as_non_leaf(result);
  return result;
}

bool is_unwritten(const GraphData& graph, ValueId id) {
  return graph.writers[graph[id].storage].empty();
}

/// Whether the same few ops make both values, as when forward writes `score > 0` twice.
bool is_computed_alike(const GraphData& graph, ValueId a, ValueId b, int depth = 4) {
  if (a == kNoValue || b == kNoValue) return a == b;
  const auto is_written_later = [&](ValueId id) {
    const std::vector<NodeId>& writers = graph.writers[graph[id].storage];
    return !writers.empty() && writers.back() != graph[id].producer;
  };
  if (is_written_later(a) || is_written_later(b)) return false;
  if (a == b) return true;
  const auto first = graph[a].producer;
  const auto second = graph[b].producer;
  if (!first || !second) return false;
  const NodeData& x = graph[*first];
  const NodeData& y = graph[*second];
  const auto is_alike = [&](const Argument& left, const Argument& right) {
    return is_same_constant(left.constant, right.constant) &&
           std::ranges::equal(left.values, right.values, [&](ValueId u, ValueId v) {
             return is_computed_alike(graph, u, v, depth - 1);
           });
  };
  return depth > 0 && x.op && x.op == y.op && !x.random && x.outputs.size() == 1 &&
         std::ranges::equal(x.arguments, y.arguments, is_alike);
}

/// Gives the results of a recurrent layer or of padding, on packed data.
void run_on_packed(const c10::OperatorHandle& op, Stack& stack, int64_t batch) {
  const at::Tensor data = stack[0].toTensor();
  if (facts_of(op).is("_pad_packed_sequence")) {
    const int64_t longest = stack[1].toTensor().size(0);
    const int64_t length = stack[4].toInt() > 0 ? stack[4].toInt() : longest;
    TORCH_CHECK(length >= longest,
                "Expected total_length to be at least the length of the longest sequence");
    at::DimVector sizes(data.sizes());
    sizes[0] = batch;
    sizes.insert(sizes.begin(), length);
    const at::Tensor padded = lazy_values(sizes, data, stack);
    if (stack[2].toBool()) {
      at::DimVector strides(padded.strides());
      std::swap(sizes[0], sizes[1]);
      std::swap(strides[0], strides[1]);
      padded.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
    }
    stack = {padded, lazy_result({batch}, stack[1].toTensor(), at::kLong)};
    return;
  }
  const auto state =
      stack[2].isTensor() ? std::vector{stack[2].toTensor()} : stack[2].toTensorVector();
  const int64_t directions = stack.back().toBool() ? 2 : 1;
  Stack results{lazy_values({data.size(0), directions * state[0].size(2)}, data, stack)};
  for (const at::Tensor& part : state) results.emplace_back(lazy_values(part.sizes(), data, stack));
  stack = std::move(results);
}

}  // namespace

int64_t AssumedCounts::choose(int64_t least, int64_t most) const {
  const int64_t wanted = taken_.size() < wanted_.size() ? wanted_[taken_.size()] : kMost;
  if (wanted == kMost) return most;
  return wanted <= most ? std::max(wanted, least) : least + wanted % (most - least + 1);
}

int64_t AssumedCounts::count_true(const GraphData& graph, ValueId mask, int64_t repeats) {
  const int64_t all = graph[mask].type.numel() * repeats;
  if (all == 0) repeats = 1;
  // This goes back to the mask of which this one is a rearrangement, a repetition or the opposite.
  bool is_opposite = false;
  while (graph[mask].producer && is_unwritten(graph, mask)) {
    const NodeData& node = graph[*graph[mask].producer];
    const bool negates =
        (node.is("logical_not") || node.is("bitwise_not")) && graph[mask].type.dtype == at::kBool;
    const bool expands = node.is("expand") || node.is("expand_as") || node.is("broadcast_to");
    if (!(negates || expands || node.has(Fact::kReshapes)) ||
        !is_unwritten(graph, node.inputs[0]) ||
        graph[node.inputs[0]].type.dtype != graph[mask].type.dtype)
      break;
    is_opposite ^= negates;
    mask = node.inputs[0];
  }
  const int64_t elements = graph[mask].type.numel();
  repeats = elements > 0 ? all / elements : 0;
  const size_t writes = graph.writers[graph[mask].storage].size();
  const auto known = std::ranges::find_if(masks_, [&](const Mask& other) {
    return other.writes == writes &&
           (other.value == mask || is_computed_alike(graph, other.value, mask));
  });
  if (known != masks_.end())
    return repeats * (is_opposite ? elements - known->count : known->count);
  const int64_t found = repeats > 0 ? choose(0, all) / repeats : 0;
  masks_.push_back({mask, writes, is_opposite ? elements - found : found});
  return taken_.emplace_back(found * repeats);
}

// A mask stands for one vector of positions along each of its axes.
void AssumedCounts::index(Recorder& recorder, const c10::OperatorHandle& op, Stack& stack) {
  const at::Tensor self = stack[0].toTensor();
  c10::List<std::optional<at::Tensor>> indices;
  for (const c10::IValue& item : stack[1].toListRef()) {
    const at::Tensor given = item.isTensor() ? item.toTensor() : at::Tensor();
    if (!is_mask(given)) {
      indices.push_back(given.defined() ? std::optional(given) : std::nullopt);
      continue;
    }
    const auto axis = static_cast<int64_t>(indices.size());
    TORCH_CHECK_INDEX(
        axis + given.dim() <= self.dim() && self.sizes().slice(axis, given.dim()) == given.sizes(),
        "The shape of the mask ", given.sizes(), " at index ", axis,
        " does not match the shape of the indexed tensor ", self.sizes());
    const int64_t count = count_true(recorder.graph, recorder.read(given));
    for (int64_t i = 0; i < given.dim(); ++i)
      indices.push_back(lazy_result({count}, given, at::kLong));
  }
  stack[1] = indices;
  run_lazily(op, stack);
}

// There are two counts: the length of the longest sequence, and the sum of all lengths.
at::Tensor AssumedCounts::pack(Stack& stack) {
  const at::Tensor padded = stack[0].toTensor();
  const at::Tensor lengths = stack[1].toTensor();
  const int64_t time = stack[2].toBool() ? 1 : 0;
  TORCH_CHECK(padded.numel() > 0, "Cannot pack empty tensors.");
  const int64_t batch = padded.size(1 - time);
  TORCH_CHECK(lengths.sizes().equals({batch}), "Expected `len(lengths)` to be equal to batch_size");
  const int64_t longest = taken_.emplace_back(choose(1, padded.size(time)));
  const int64_t total = taken_.emplace_back(choose(longest + batch - 1, longest * batch));
  std::vector<int64_t> batch_sizes;
  for (int64_t left = total; std::ssize(batch_sizes) < longest; left -= batch_sizes.back())
    batch_sizes.push_back(std::min(batch, left - (longest - std::ssize(batch_sizes) - 1)));
  at::DimVector sizes(padded.sizes().slice(1));
  sizes[0] = total;
  stack = {lazy_values(sizes, padded, stack), lazy_result({longest}, lengths, at::kLong)};
  const RealOps real;
  return at::tensor(batch_sizes);
}

bool AssumedCounts::run(Recorder& recorder, const c10::OperatorHandle& op, Stack& stack,
                        at::Tensor& lengths) {
  const OpFacts facts = facts_of(op);
  if (op.schema().is_mutable() || stack.empty() || !stack[0].isTensor()) return false;
  const GraphData& graph = recorder.graph;
  const at::Tensor self = stack[0].toTensor();
  const bool gives_vectors = facts.is("nonzero_numpy") || (facts.is("where") && stack.size() == 1);
  if ((facts.has(Fact::kListsPositions) || gives_vectors) && lacks_values(recorder, self)) {
    const int64_t count = count_true(graph, recorder.read(self));
    std::vector<at::Tensor> vectors(std::max<int64_t>(self.dim(), 1));
    for (at::Tensor& vector : vectors) vector = lazy_result({count}, self, at::kLong);
    stack = {gives_vectors ? c10::IValue(vectors)
                           : make_lazy({count, self.dim()}, {1, count}, at::kLong, self.device())};
    return true;
  }
  if (facts.is("masked_select") && lacks_values(recorder, stack[1].toTensor())) {
    const at::Tensor mask = stack[1].toTensor();
    const int64_t all =
        c10::multiply_integers(at::infer_size_dimvector(self.sizes(), mask.sizes()));
    const int64_t repeats = all / std::max<int64_t>(mask.numel(), 1);
    stack = {lazy_values({count_true(graph, recorder.read(mask), repeats)}, self, stack)};
    return true;
  }
  if (facts.is("index")) {
    // Where only some masks lack values, the others' counts are assumed too.
    bool lacks = false;
    for_each_tensor(stack[1], [&](const at::Tensor& given) {
      lacks = lacks || (is_mask(given) && given.dim() > 0 && lacks_values(recorder, given));
    });
    if (lacks) index(recorder, op, stack);
    return lacks;
  }
  if (facts.is("_pack_padded_sequence") && lacks_values(recorder, stack[1].toTensor())) {
    lengths = pack(stack);
    return true;
  }
  const bool is_packed =
      facts.has(Fact::kRecurrentLayer) && op.operator_name().overload_name == "data";
  if (!is_packed && !facts.is("_pad_packed_sequence")) return false;
  const ValueId batch_sizes = recorder.read(stack[1].toTensor());
  const auto producer = graph[batch_sizes].producer;
  if (!producer || !graph[*producer].is("_pack_padded_sequence") || !graph[*producer].assumes_sizes)
    return false;
  run_on_packed(op, stack, graph[graph[*producer].inputs[1]].type.sizes[0]);
  return true;
}

}  // namespace blockgraph::detail
