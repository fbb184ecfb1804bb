#include "blockgraph/blocks/micro_batches.h"

#include <ATen/OpMathType.h>

#include <algorithm>

#include "blockgraph/lazy/graph/batch_axes.h"
#include "blockgraph/lazy/tensor/history.h"
#include "blockgraph/lazy/tensor/lazy_tensor.h"
#include "blockgraph/lazy/tensor/storage.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {

BatchSplit::BatchSplit(const Leaves& arguments, const PipelineOptions& options)
    : arguments_(arguments), count_(options.micro_batches) {
  const auto& requested = options.split_dims;
  if (!requested.empty() && requested.size() != arguments.ends.size()) {
    fail("pipeline: the call has {} arguments, but split_dims has {} entries.",
         arguments.ends.size(), requested.size());
  }
  const std::string* first = nullptr;
  for (size_t i = 0; i < arguments.tensors.size(); ++i) {
    const at::Tensor& tensor = arguments.tensors[i];
    const std::string& name = arguments.names[i];
    const size_t argument = std::ranges::upper_bound(arguments.ends, i) - arguments.ends.begin();
    std::optional<int64_t>& dim = dims_.emplace_back(requested.empty() ? 0 : requested[argument]);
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
    size_t first = 0;  // Forward can tell whether it got one tensor twice.
    while (!arguments_.tensors[first].is_same(whole) || dims_[first] != dims_[i]) ++first;
    if (first < i) {
      batch.origins.push_back(batch.origins[first]);
      batch.inputs.push_back(batch.inputs[first]);
      continue;
    }
    const at::Tensor origin = dims_[i] ? whole.narrow(*dims_[i], start_of(number), size) : whole;
    at::Tensor input = origin.variable_data();
    if (dims_[i] && !origin.is_non_overlapping_and_dense()) {
      input = is_lazy(whole) ? lazy_tensor(origin.sizes(), origin.options())
                             : input.clone(at::MemoryFormat::Contiguous);
    }
    batch.origins.push_back(origin);
    batch.inputs.push_back(with_grad_like(
        input, {whole.requires_grad() && at::GradMode::is_enabled(), whole.is_leaf()}));
  }
  batch.written.resize(batch.inputs.size());
  return batch;
}

void BatchSplit::check_writes(const GraphData& graph) const {
  for (size_t i = 0; i < dims_.size(); ++i) {
    const std::vector<NodeId>& writers = graph.writers[graph[graph.inputs[i]].storage];
    if (writers.empty()) continue;
    const auto refuse = [&](const std::string& which) {
      fail("pipeline: {} writes to {}, which {}. Write to a clone, and return what you need of it.",
           graph.describe(writers[0]), arguments_.names[i], which);
    };
    const at::Tensor& written = arguments_.tensors[i];
    if (!dims_[i] && count_ > 1) refuse("every micro-batch gets whole");
    if (graph[graph.inputs[i]].type.requires_grad && !written.is_leaf())
      refuse("has a history that a pipeline cannot extend");
    for (size_t other = 0; other < dims_.size(); ++other) {
      const bool is_same = arguments_.tensors[other].is_same(written) && dims_[other] == dims_[i];
      if (!is_same && same_storage(written, arguments_.tensors[other]))
        refuse("shares memory with " + arguments_.names[other]);
    }
  }
}

// The dimension to which the ops take the samples, if no other has their number for its size.
std::optional<int64_t> BatchSplit::plain_join_dim(std::span<const MicroBatch> batches,
                                                  size_t position) const {
  const GraphData& graph = batches[0].staged->graph();
  const ValueId result = graph.outputs.at(position);
  const int64_t size = start_of(1);
  const auto split = std::ranges::find_if(dims_, &std::optional<int64_t>::has_value);
  at::DimVector sizes = graph[result].type.sizes;
  if (size == 1 || std::ranges::count(sizes, size) != 1) return std::nullopt;
  const std::optional<BatchAxis> axis = batch_axes(graph, **split, size)[index(result)];
  if (!axis || sizes[axis->dim] != size) return std::nullopt;
  for (int number = 0; number < count_; ++number) {
    const GraphData& other = batches[number].staged->graph();
    sizes[axis->dim] = start_of(number + 1) - start_of(number);
    if (other[other.outputs.at(position)].type.sizes != sizes) return std::nullopt;
  }
  return axis->dim;
}

void BatchSplit::plan_joins(std::span<const MicroBatch> batches, size_t results,
                            c10::function_ref<Graph()> whole) {
  std::optional<Graph> unsplit;
  for (size_t position = 0; position < results; ++position) {
    const auto type_in = [&](const GraphData& graph) -> const TensorType& {
      return graph[graph.outputs.at(position)].type;
    };
    const TensorType& first = type_in(batches[0].staged->graph());
    std::optional<int64_t>& dim = join_dims_.emplace_back();
    if (count_ == 1 || (first.sizes.empty() && at::isFloatingType(first.dtype))) continue;
    dim = plain_join_dim(batches, position);
    if (dim) continue;
    if (!unsplit) unsplit = whole();
    const TensorType& joined = type_in(GraphAccess::data(*unsplit));
    dim = std::ranges::mismatch(joined.sizes, first.sizes).in1 - joined.sizes.begin();
    bool fits = *dim < std::ssize(joined.sizes) && joined.sizes[*dim] == samples_;
    for (int number = 0; fits && number < count_; ++number) {
      at::DimVector part = joined.sizes;
      part[*dim] = start_of(number + 1) - start_of(number);
      fits = type_in(batches[number].staged->graph()).sizes == part;
    }
    if (fits) continue;
    fail(
        "pipeline: result {} is {} for {} samples and {} for {}, so its parts can be neither "
        "joined nor averaged. Return a tensor with one dimension for the samples, or a scalar "
        "mean.",
        position, first.to_string(), start_of(1), joined.to_string(), samples_);
  }
}

at::Tensor BatchSplit::join(std::span<const MicroBatch> batches, size_t position) const {
  std::vector<at::Tensor> parts;
  for (const MicroBatch& batch : batches) parts.push_back(batch.outputs[position]);
  if (parts.size() == 1) return parts[0];
  if (join_dims_[position]) return at::cat(parts, *join_dims_[position]);
  const at::ScalarType wide = at::toOpMathType(parts[0].scalar_type());
  at::Tensor mean = parts[0].to(wide) * batches[0].weight;
  for (size_t i = 1; i < parts.size(); ++i) mean += parts[i].to(wide) * batches[i].weight;
  return mean.to(parts[0].scalar_type());
}

}  // namespace blockgraph::detail
