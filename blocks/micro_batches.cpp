#include "blockgraph/blocks/micro_batches.h"

#include <ATen/OpMathType.h>

#include <algorithm>
#include <bit>

#include "blockgraph/lazy/graph/batch_axes.h"
#include "blockgraph/lazy/tensor/history.h"
#include "blockgraph/lazy/tensor/lazy_tensor.h"
#include "blockgraph/lazy/tensor/storage.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {

BatchSplit::BatchSplit(const Leaves& arguments, const PipelineOptions& options, bool sums)
    : arguments_(arguments),
      count_(options.micro_batches),
      sums_(sums),
      is_default_(options.split_dims.empty()),
      has_replicas_(options.replicas > 1) {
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
    elements_ = std::min(elements_, tensor.numel());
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
  if (samples_ == 0 && !has_replicas_) fail("pipeline: {} has no samples.", *first);
  all_samples_ = samples_;
  count_ = static_cast<int>(std::clamp<int64_t>(samples_, 1, count_));
}

Statements BatchSplit::share_statements() const {
  return {
      {static_cast<uint64_t>(samples_), Statement::Among::kReplica, "the shapes of the arguments"},
      {static_cast<uint64_t>(elements_)}};
}

void BatchSplit::take_shares(const Link& link, const std::vector<std::vector<uint64_t>>& statements,
                             bool in_step) {
  all_samples_ = elements_ = 0;
  for (size_t rank = 0; rank < statements.size(); rank += link.size()) {
    const auto samples = static_cast<int64_t>(statements[rank].end()[-2]);
    all_samples_ += samples;
    elements_ += static_cast<int64_t>(statements[rank].back());
    if (in_step) count_ = static_cast<int>(std::clamp<int64_t>(samples, 1, count_));
  }
  if (all_samples_ == 0) fail("pipeline: no replica has any samples.");
}

double BatchSplit::loss_factor() const {
  return 1 / static_cast<double>(
                 std::bit_floor(static_cast<uint64_t>(std::max<int64_t>(elements_, 1))));
}

int64_t BatchSplit::start_of(int number) const {
  return number * (samples_ / count_) + std::min<int64_t>(number, samples_ % count_);
}

MicroBatch BatchSplit::micro_batch(int number) const {
  const int64_t size = size_of(number);
  MicroBatch batch{.weight = static_cast<double>(size) / static_cast<double>(all_samples_)};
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
  at::DimVector sizes = graph[result].type.sizes;
  if (size == 1 || std::ranges::count(sizes, size) != 1) return std::nullopt;
  const std::optional<BatchAxis> axis = batch_axes(graph, first_dim(), size)[index(result)];
  if (!axis || sizes[axis->dim] != size) return std::nullopt;
  for (int number = 0; number < count_; ++number) {
    const GraphData& other = batches[number].staged->graph();
    sizes[axis->dim] = size_of(number);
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
    for (size_t number = 1; sums_ && number < batches.size(); ++number) {
      const TensorType& other = type_in(batches[number].staged->graph());
      if (other.sizes == first.sizes) continue;
      fail(
          "pipeline: a metric is {} in one micro-batch and {} in another, so they cannot be added. "
          "Sum it over the samples.",
          first.to_string(), other.to_string());
    }
    if (sums_ || (first.sizes.empty() && at::isFloatingType(first.dtype))) continue;
    dim = 0;
    if (count_ == 1 && (!has_replicas_ || !first.sizes.empty())) continue;
    dim = plain_join_dim(batches, position);
    if (dim) continue;
    if (!unsplit) unsplit = whole();
    const TensorType& joined = type_in(GraphAccess::data(*unsplit));
    dim = std::ranges::mismatch(joined.sizes, first.sizes).in1 - joined.sizes.begin();
    bool fits = *dim < std::ssize(joined.sizes) && joined.sizes[*dim] == samples_;
    for (int number = 0; fits && number < count_; ++number) {
      at::DimVector part = joined.sizes;
      part[*dim] = size_of(number);
      fits = type_in(batches[number].staged->graph()).sizes == part;
    }
    if (fits) continue;
    fail(
        "pipeline: result {} is {} for {} samples and {} for {}, so its parts can be neither "
        "joined nor averaged. Return a tensor with one dimension for the samples, a scalar "
        "mean, or sums in a bg::Loss.",
        position, first.to_string(), start_of(1), joined.to_string(), samples_);
  }
}

at::Tensor BatchSplit::join(std::span<const MicroBatch> batches, size_t position) const {
  std::vector<at::Tensor> parts;
  for (const MicroBatch& batch : batches) parts.push_back(batch.outputs[position]);
  if (join_dims_[position])
    return parts.size() == 1 ? parts[0] : at::cat(parts, *join_dims_[position]);
  const at::ScalarType wide =
      parts[0].is_floating_point() ? at::toOpMathType(parts[0].scalar_type()) : at::kLong;
  const auto share_of = [&](size_t i) {
    return sums_ ? parts[i].to(wide, /*non_blocking=*/false, /*copy=*/true)
                 : parts[i].to(wide) * batches[i].weight;
  };
  // The mean of no samples is not a number.
  if (samples_ == 0 && !sums_) return at::zeros_like(parts[0], wide);
  at::Tensor sum = share_of(0);
  for (size_t i = 1; i < parts.size(); ++i) sum += share_of(i);
  return sum;
}

}  // namespace blockgraph::detail
