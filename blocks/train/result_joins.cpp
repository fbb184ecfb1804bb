#include "blockgraph/blocks/train/result_joins.h"

#include <ATen/OpMathType.h>
#include <c10/util/hash.h>

#include <algorithm>

#include "blockgraph/blocks/train/split_checks.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

const TensorType& type_in(const GraphData& graph, size_t position) {
  return graph[graph.outputs.at(position)].type;
}

}  // namespace

ResultJoins::ResultJoins(const BatchSplit& split, std::span<const GraphData* const> graphs,
                         size_t results, Larger larger)
    : split_(split) {
  const bool sums = split.call().returns_loss;
  for (size_t position = 0; position < results; ++position) {
    const TensorType& first = type_in(*graphs[0], position);
    for (size_t number = 1; sums && number < graphs.size(); ++number) {
      const TensorType& other = type_in(*graphs[number], position);
      if (other.sizes == first.sizes) continue;
      fail(
          "pipeline: a metric is {} in one micro-batch and {} in another, so they cannot be added. "
          "Sum it over the samples.",
          first.to_string(), other.to_string());
    }
    std::optional<int64_t>& dim = dims_.emplace_back();
    if (sums || (first.sizes.empty() && at::isFloatingType(first.dtype))) continue;
    const bool is_kept_whole = split.count() == 1 && (!split.is_split() || !first.sizes.empty());
    dim = is_kept_whole ? 0 : find_dim(graphs, position, larger);
  }
}

// The dimension to which the ops take the samples, if no other has their number for its size.
std::optional<int64_t> ResultJoins::plain_dim(std::span<const GraphData* const> graphs,
                                              size_t position) const {
  const GraphData& graph = *graphs[0];
  const int64_t size = split_.size_of(0);
  at::DimVector sizes = type_in(graph, position).sizes;
  if (std::ranges::count(sizes, size) != 1) return std::nullopt;
  std::vector<std::optional<int64_t>> dims;
  for (const auto& [kind, dim] : split_.samples_in(0))
    dims.push_back(kind == InputSamples::Kind::kAlong ? std::optional(dim) : std::nullopt);
  const std::optional<BatchAxis> axis =
      batch_axes(graph, dims, size)[index(graph.outputs[position])];
  if (!axis || sizes[axis->dim] != size) return std::nullopt;
  for (int number = 0; number < split_.count(); ++number) {
    sizes[axis->dim] = split_.size_of(number);
    if (type_in(*graphs[number], position).sizes != sizes) return std::nullopt;
  }
  return axis->dim;
}

int64_t ResultJoins::find_dim(std::span<const GraphData* const> graphs, size_t position,
                              Larger larger) const {
  const int64_t size = split_.size_of(0);
  const std::optional<int64_t> plain = plain_dim(graphs, position);
  // One sample could as well lie along any other dimension of the size 1.
  if (plain && size > 1) return *plain;
  const TensorType& first = type_in(*graphs[0], position);
  const GraphData* other = first.sizes.empty() ? nullptr : larger();
  if (other == nullptr && plain) return *plain;
  std::string compared;
  if (other != nullptr && position < other->outputs.size()) {
    const TensorType& type = type_in(*other, position);
    const int64_t dim = std::ranges::mismatch(type.sizes, first.sizes).in1 - type.sizes.begin();
    bool fits = dim < std::ssize(type.sizes) && type.sizes[dim] == kLargerTimes * size;
    for (int number = 0; fits && number < split_.count(); ++number) {
      at::DimVector part = type.sizes;
      part[dim] = split_.size_of(number);
      fits = type_in(*graphs[number], position).sizes == part;
    }
    if (fits) return dim;
    compared = fmt::format(" and {} for {}", type.to_string(), kLargerTimes * size);
  }
  fail(
      "pipeline: result {} is {} for {} samples{}, so its parts can be neither joined nor "
      "averaged. Return a tensor with one dimension for the samples, a scalar mean, or sums in a "
      "bg::Loss.",
      position, first.to_string(), size, compared);
}

uint64_t ResultJoins::digest(const GraphData& graph, std::span<const std::string> names) const {
  uint64_t digest = 0;
  for (size_t position = 0; position < dims_.size(); ++position) {
    if (is_reduced(position))
      digest =
          c10::get_hash(digest, names[position], at::IntArrayRef(type_in(graph, position).sizes));
  }
  return digest;
}

std::vector<at::Tensor> ResultJoins::join(std::span<const MicroBatch> batches) const {
  const bool sums = split_.call().returns_loss;
  std::vector<at::Tensor> results;
  for (size_t position = 0; position < dims_.size(); ++position) {
    std::vector<at::Tensor> parts;
    for (const MicroBatch& batch : batches) parts.push_back(batch.outputs[position]);
    if (dims_[position]) {
      results.push_back(parts.size() == 1 ? parts[0] : at::cat(parts, *dims_[position]));
      continue;
    }
    const at::ScalarType wide =
        parts[0].is_floating_point() ? at::toOpMathType(parts[0].scalar_type()) : at::kLong;
    const auto share_of = [&](size_t i) {
      return sums ? parts[i].to(wide, /*non_blocking=*/false, /*copy=*/true)
                  : parts[i].to(wide) * batches[i].weight;
    };
    // The mean of no samples is not a number.
    at::Tensor& sum = results.emplace_back(
        split_.samples() == 0 && !sums ? at::zeros_like(parts[0], wide) : share_of(0));
    for (size_t i = 1; i < parts.size(); ++i) sum += share_of(i);
  }
  return results;
}

std::vector<at::Tensor*> ResultJoins::reduced_among(std::vector<at::Tensor>& results) const {
  std::vector<at::Tensor*> reduced;
  for (size_t position = 0; position < dims_.size(); ++position) {
    if (is_reduced(position)) reduced.push_back(&results[position]);
  }
  return reduced;
}

void ResultJoins::narrow(std::vector<at::Tensor>& results, const MicroBatch& first) const {
  for (size_t position = 0; position < dims_.size() && !split_.call().returns_loss; ++position) {
    if (is_reduced(position))
      results[position] = results[position].to(first.outputs[position].scalar_type());
  }
}

}  // namespace blockgraph::detail
