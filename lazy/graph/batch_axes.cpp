#include "blockgraph/lazy/graph/batch_axes.h"

#include <c10/util/strides.h>

#include <algorithm>
#include <unordered_map>

namespace blockgraph::detail {
namespace {

using MaybeAxis = std::optional<BatchAxis>;

const c10::IValue* constant_named(const NodeData& node, std::string_view name) {
  if (!node.op) return nullptr;
  const auto position = node.op->schema().argumentIndexWithName(name);
  return position ? &node.arguments[*position].constant : nullptr;
}

/// The dimension that the labels of an einsum's operand and result give to `dim` of that operand.
std::optional<int64_t> through_labels(std::string from, int64_t from_rank, std::string to,
                                      int64_t to_rank, int64_t dim) {
  // Each dimension under an ellipsis gets a label of its own, counted from the right.
  const auto expand = [](std::string& labels, int64_t rank) {
    const size_t dots = labels.find("...");
    if (dots == std::string::npos) return;
    labels.erase(dots, 3);
    for (char label = 1; std::ssize(labels) < rank; ++label) labels.insert(dots, 1, label);
  };
  expand(from, from_rank);
  expand(to, to_rank);
  const size_t found = to.find(from.at(dim));
  return found != std::string::npos ? std::optional<int64_t>(found) : std::nullopt;
}

std::optional<int64_t> through_einsum(std::string equation, size_t operand, int64_t from_rank,
                                      int64_t to_rank, int64_t dim) {
  std::erase(equation, ' ');
  const size_t arrow = equation.find("->");
  const std::string operands = equation.substr(0, arrow);
  std::string result;
  if (arrow != std::string::npos) {
    result = equation.substr(arrow + 2);
  } else {
    if (operands.find("...") != std::string::npos) result = "...";
    for (char label = 'A'; label <= 'z'; ++label) {
      if (std::ranges::count(operands, label) == 1) result += label;
    }
  }
  size_t begin = 0;
  for (size_t i = 0; i < operand; ++i) begin = operands.find(',', begin) + 1;
  return through_labels(operands.substr(begin, operands.find(',', begin) - begin), from_rank,
                        result, to_rank, dim);
}

class BatchTracker {
 public:
  BatchTracker(const GraphData& graph, int64_t samples)
      : graph_(graph), samples_(samples), axes_(graph.values.size()) {}

  std::vector<MaybeAxis> track(std::span<const std::optional<int64_t>> dims) {
    for (size_t i = 0; i < dims.size(); ++i) {
      if (dims[i]) axes_[index(graph_.inputs[i])] = {*dims[i], 1};
    }
    for (const NodeData& node : graph_.nodes) {
      for (size_t result = 0; result < node.outputs.size(); ++result) {
        const ValueId output = node.outputs[result];
        const MaybeAxis axis = axes_[index(output)] = derive(node, result);
        if (axis && !node.writes.empty() && !graph_[output].type.strides.empty())
          written_[graph_[output].storage] = step_of(*axis, graph_[output].type.strides);
      }
    }
    return std::move(axes_);
  }

 private:
  /// The distance from one sample to the next.
  static int64_t step_of(BatchAxis axis, at::IntArrayRef strides) {
    return strides[axis.dim] * axis.inner;
  }

  /// The dimension that spans all the samples, if they lie `step` apart.
  MaybeAxis spanning(at::IntArrayRef sizes, at::IntArrayRef strides, int64_t step) const {
    MaybeAxis merged;
    for (int64_t dim = 0; dim < std::ssize(strides) && step > 0; ++dim) {
      if (strides[dim] == step && sizes[dim] == samples_) return BatchAxis{dim, 1};
      if (!merged && strides[dim] > 0 && step % strides[dim] == 0 &&
          strides[dim] * sizes[dim] % (step * samples_) == 0)
        merged = {dim, step / strides[dim]};
    }
    return merged;
  }

  /// A tensor that was filled through its views has samples too, though no op made it from any.
  MaybeAxis axis_of(ValueId id) const {
    const auto written = written_.find(graph_[id].storage);
    if (axes_[index(id)] || written == written_.end()) return axes_[index(id)];
    return spanning(graph_[id].type.sizes, graph_[id].type.strides, written->second);
  }

  MaybeAxis derive(const NodeData& node, size_t result) const {
    const ValueData& output = graph_[node.outputs[result]];
    const bool view = output.view_of && node.writes.empty();
    MaybeAxis whole;
    for (size_t operand = 0; operand < node.inputs.size(); ++operand) {
      const ValueData& input = graph_[node.inputs[operand]];
      const MaybeAxis axis = axis_of(node.inputs[operand]);
      // The other operands of view_as and the like lend their shape alone.
      const bool lends_shape =
          view ? input.storage != output.storage : node.has(Fact::kReshapes) && operand > 0;
      if (!axis || lends_shape) continue;
      const TensorType& from = input.type;
      const TensorType& to = output.type;
      MaybeAxis found;
      if (node.has(Fact::kReshapes) && from.numel() > 0) {
        found = spanning(to.sizes, c10::contiguous_strides(to.sizes),
                         step_of(*axis, c10::contiguous_strides(from.sizes)));
      } else if (input.storage == output.storage &&
                 (view || from.sizes != to.sizes || from.strides != to.strides) &&
                 from.dtype == to.dtype && !from.strides.empty() && from.strides[axis->dim] > 0) {
        found = spanning(to.sizes, to.strides, step_of(*axis, from.strides));
      } else if (const auto dim = computed_dim(node, operand, result, axis->dim)) {
        found = {*dim, axis->inner};
      }
      if (found) return found;
      // A batch of one cannot be mixed, so whatever has a dimension is of that sample.
      if (samples_ == 1 && to.numel() > 0 && !to.sizes.empty()) whole = {0, to.sizes[0]};
    }
    return whole;
  }

  /// Where dimension `dim` of an operand goes in a result that is no view of it.
  std::optional<int64_t> computed_dim(const NodeData& node, size_t operand, size_t result,
                                      int64_t dim) const {
    const auto& from = graph_[node.inputs[operand]].type.sizes;
    const auto& to = graph_[node.outputs[result]].type.sizes;
    const int64_t rank = std::ssize(from);
    const int64_t growth = std::ssize(to) - rank;
    const auto first_fit = [&](std::initializer_list<int64_t> dims) -> std::optional<int64_t> {
      for (const int64_t d : dims) {
        if (d >= 0 && d < std::ssize(to) && to[d] == from[dim]) return d;
      }
      return std::nullopt;
    };

    if (node.is("einsum")) {
      return through_einsum(constant_named(node, "equation")->toStringRef(), operand, rank,
                            std::ssize(to), dim);
    }
    if (result > 0 && node.has(Fact::kRecurrentLayer)) return first_fit({1});
    if (node.has(Fact::kMatrixProduct) || node.has(Fact::kAddedMatrixProduct)) {
      const size_t after = node.inputs.size() - 1 - operand;
      const int64_t summed = after == 1 ? rank - 1 : std::max<int64_t>(rank - 2, 0);
      if (after < 2 && dim == summed) return std::nullopt;
      return first_fit({growth < 0 ? std::min(dim, std::ssize(to) - 1) : dim + growth});
    }
    if (node.has(Fact::kConcatenates) && to[dim] != from[dim]) {
      // Two batches end to end, as for proxy networks, have two entries for each sample.
      const bool alike = std::ranges::all_of(node.inputs, [&](ValueId other) {
        const MaybeAxis axis = axis_of(other);
        return axis && axis->dim == dim && axis->inner == axis_of(node.inputs[operand])->inner;
      });
      return alike ? std::optional(dim) : std::nullopt;
    }
    if (const c10::IValue* along = constant_named(node, "dim"); along != nullptr && growth != 0) {
      // A reduction drops these dimensions, and stack adds one.
      const std::vector<int64_t> dims = along->isInt()       ? std::vector{along->toInt()}
                                        : along->isIntList() ? along->toIntVector()
                                                             : std::vector<int64_t>();
      int64_t shifted = dim;
      for (int64_t d : dims) {
        if (d < 0) d += std::max(rank, std::ssize(to));
        if (growth < 0 && d == dim) return std::nullopt;
        if (d <= dim) shifted += growth < 0 ? -1 : 1;
      }
      return first_fit({shifted});
    }
    // Broadcasting adds dimensions in front, and a look-up such as embedding behind.
    const bool broadcasts =
        (node.op && node.op->hasTag(at::Tag::pointwise)) || node.has(Fact::kBroadcasts);
    return broadcasts ? first_fit({dim + growth}) : first_fit({dim, dim + growth});
  }

  const GraphData& graph_;
  int64_t samples_;
  std::vector<MaybeAxis> axes_;
  /// For each storage that samples were written to, their step.
  std::unordered_map<uint32_t, int64_t> written_;
};

}  // namespace

std::vector<std::optional<BatchAxis>> batch_axes(const GraphData& graph, int64_t dim,
                                                 int64_t samples) {
  std::vector<std::optional<int64_t>> dims;
  for (const ValueId input : graph.inputs) {
    const auto& sizes = graph[input].type.sizes;
    const bool has_samples = dim < std::ssize(sizes) && sizes[dim] == samples;
    dims.push_back(has_samples ? std::optional(dim) : std::nullopt);
  }
  return batch_axes(graph, dims, samples);
}

std::vector<std::optional<BatchAxis>> batch_axes(const GraphData& graph,
                                                 std::span<const std::optional<int64_t>> dims,
                                                 int64_t samples) {
  return BatchTracker(graph, samples).track(dims);
}

at::Tensor batch_first(const at::Tensor& tensor, BatchAxis axis, int64_t samples) {
  const int64_t outer = tensor.size(axis.dim) / (samples * axis.inner);
  return tensor.unflatten(axis.dim, {outer, samples, axis.inner})
      .squeeze(axis.dim + 2)
      .movedim(axis.dim + 1, 0)
      .squeeze(axis.dim + 1);
}

bool only_rearranges(const GraphData& graph, const NodeData& node) {
  const auto is_view = [&](ValueId id) { return graph[id].view_of.has_value(); };
  return node.has(Fact::kReshapes) || node.has(Fact::kRearrangesInPlace) ||
         (node.writes.empty() && std::ranges::all_of(node.outputs, is_view));
}

}  // namespace blockgraph::detail
