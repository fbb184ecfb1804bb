#include "blockgraph/blocks/micro_batches.h"

#include <algorithm>

#include "blockgraph/lazy/trace/lazy_tensor.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {

BatchSplit::BatchSplit(const Leaves& arguments, const PipelineOptions& options)
    : arguments_(arguments), count_(options.micro_batches) {
  const auto& stated = options.split_dims;
  if (!stated.empty() && stated.size() != arguments.ends.size()) {
    fail("pipeline: the call has {} arguments, but split_dims has {} entries.",
         arguments.ends.size(), stated.size());
  }
  const std::string* first = nullptr;
  for (size_t i = 0; i < arguments.tensors.size(); ++i) {
    const at::Tensor& tensor = arguments.tensors[i];
    const std::string& name = arguments.names[i];
    const size_t argument = std::ranges::upper_bound(arguments.ends, i) - arguments.ends.begin();
    std::optional<int64_t>& dim = dims_.emplace_back(stated.empty() ? 0 : stated[argument]);
    if (tensor.dim() == 0) dim.reset();
    if (!dim) continue;
    if (*dim < -tensor.dim() || *dim >= tensor.dim()) {
      fail("pipeline: {} is {}, which has no dimension {} to split.", name,
           TensorType::of(tensor).to_string(), *dim);
    }
    if (*dim < 0) *dim += tensor.dim();
    if (first == nullptr) {
      first = &name;
      samples_ = tensor.size(*dim);
      first_dim_ = *dim;
    } else if (tensor.size(*dim) != samples_) {
      fail(
          "pipeline: {} has {} samples, but {} has {}. Say in split_dims which arguments to split, "
          "and along which dimension.",
          *first, samples_, name, tensor.size(*dim));
    }
  }
  if (first == nullptr) fail("pipeline: no argument has a tensor to split into micro-batches.");
  if (samples_ < count_) {
    fail(
        "pipeline: {} has {} samples, too few for {} micro-batches. Pass more, or lower "
        "micro_batches.",
        *first, samples_, count_);
  }
}

int64_t BatchSplit::start_of(int number) const {
  return number * (samples_ / count_) + std::min<int64_t>(number, samples_ % count_);
}

MicroBatch BatchSplit::micro_batch(int number) const {
  const int64_t size = start_of(number + 1) - start_of(number);
  MicroBatch batch{.weight = static_cast<double>(size) / static_cast<double>(samples_)};
  for (size_t i = 0; i < dims_.size(); ++i) {
    const at::Tensor& whole = arguments_.tensors[i];
    size_t twin = 0;  // Forward can tell whether it got one tensor twice.
    while (!arguments_.tensors[twin].is_same(whole) || dims_[twin] != dims_[i]) ++twin;
    if (twin < i) {
      batch.origins.push_back(batch.origins[twin]);
      batch.inputs.push_back(batch.inputs[twin]);
      continue;
    }
    const at::Tensor origin = dims_[i] ? whole.narrow(*dims_[i], start_of(number), size) : whole;
    at::Tensor input = origin.variable_data();
    if (dims_[i] && !origin.is_non_overlapping_and_dense()) {
      input = is_lazy(whole) ? lazy_tensor(origin.sizes(), origin.options())
                             : input.clone(at::MemoryFormat::Contiguous);
    }
    batch.origins.push_back(origin);
    batch.inputs.push_back(
        input.set_requires_grad(whole.requires_grad() && at::GradMode::is_enabled()));
  }
  return batch;
}

std::optional<int64_t> BatchSplit::join_dim(std::span<const MicroBatch> batches,
                                            size_t position) const {
  const auto type_in = [&](int number) -> const TensorType& {
    const GraphData& graph = batches[number].staged->graph();
    return graph[graph.outputs[position]].type;
  };
  if (type_in(0).sizes.empty() && at::isFloatingType(type_in(0).dtype)) return std::nullopt;
  for (const int64_t dim : {first_dim_, int64_t{0}}) {
    bool fits = dim < std::ssize(type_in(0).sizes);
    for (int number = 0; fits && number < count_; ++number)
      fits = type_in(number).sizes[dim] % (start_of(number + 1) - start_of(number)) == 0;
    if (fits) return dim;
  }
  fail(
      "pipeline: result {} is {} for a micro-batch of {}, so it can be neither joined nor "
      "averaged. "
      "Return a tensor with the samples along dimension {}, or a floating-point mean.",
      position, type_in(0).to_string(), start_of(1), first_dim_);
}

at::Tensor BatchSplit::join(std::span<const MicroBatch> batches, size_t position) const {
  std::vector<at::Tensor> parts;
  for (const MicroBatch& batch : batches) parts.push_back(batch.outputs[position]);
  if (const auto dim = join_dim(batches, position)) return at::cat(parts, *dim);
  at::Tensor mean = parts[0] * batches[0].weight;
  for (size_t i = 1; i < parts.size(); ++i) mean += parts[i] * batches[i].weight;
  return mean;
}

}  // namespace blockgraph::detail
