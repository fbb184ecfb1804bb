#include "blockgraph/blocks/train/micro_batches.h"

#include <c10/util/hash.h>

#include <algorithm>

#include "blockgraph/lazy/tensor/history.h"
#include "blockgraph/lazy/tensor/lazy_tensor.h"
#include "blockgraph/lazy/tensor/storage.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {

size_t first_occurrence(std::span<const at::Tensor> tensors, size_t position) {
  const auto is_it = [&](const at::Tensor& other) { return other.is_same(tensors[position]); };
  return std::ranges::find_if(tensors, is_it) - tensors.begin();
}

BatchSplit::BatchSplit(const PipelineCall& call, const PipelineOptions& options, bool has_stages)
    : call_(call),
      requested_(options.split_dims),
      count_(options.micro_batches.value_or(default_micro_batches(has_stages))),
      is_asked_for_(options.micro_batches.has_value()),
      has_default_dims_(options.split_dims.empty()),
      has_replicas_(options.replicas > 1),
      cut_(call.lengths.size()) {
  if (!requested_.empty() && requested_.size() != call.lengths.size()) {
    fail("pipeline: the call has {} arguments, but split_dims has {} entries.", call.lengths.size(),
         requested_.size());
  }
  if (!is_split()) return;
  count_samples();
  all_samples_ = samples_;
  count_ = static_cast<int>(std::clamp<int64_t>(samples_, 1, count_));
}

size_t BatchSplit::argument_of(const Leaves& arguments, size_t tensor) const {
  return std::ranges::upper_bound(arguments.ends, tensor) - arguments.ends.begin();
}

std::optional<int64_t> BatchSplit::dim_of(const Leaves& arguments, size_t tensor) const {
  const size_t argument = argument_of(arguments, tensor);
  const int64_t rank = arguments.tensors[tensor].dim();
  const std::optional<int64_t> dim = requested_.empty() ? 0 : requested_[argument];
  if (!dim || rank == 0 || cut_[argument]) return std::nullopt;
  if (*dim >= -rank && *dim < rank) return *dim < 0 ? *dim + rank : *dim;
  fail("pipeline: {} is {}, which has no dimension {} to split.", arguments.names[tensor],
       TensorType::of(arguments.tensors[tensor]).to_string(), *dim);
}

void BatchSplit::count_samples() {
  const Leaves& arguments = call_.whole.arguments;
  // For each tensor or list that is split: its name, its argument and its number of samples.
  struct Source {
    std::string name;
    size_t argument;
    int64_t samples;
  };
  std::vector<Source> sources;
  for (size_t a = 0; a < requested_.size(); ++a) {
    cut_[a] = requested_[a] == kListItems;
    if (cut_[a] && !call_.lengths[a])
      fail("pipeline: split_dims has kListItems for argument {}, which is no std::vector.", a);
    if (cut_[a]) sources.push_back({argument_name(a), a, static_cast<int64_t>(*call_.lengths[a])});
  }
  for (size_t i = 0; i < arguments.tensors.size(); ++i) {
    if (const std::optional<int64_t> dim = dim_of(arguments, i))
      sources.push_back(
          {arguments.names[i], argument_of(arguments, i), arguments.tensors[i].size(*dim)});
  }
  const auto is_list = [&](const Source& source) {
    return call_.lengths[source.argument].has_value();
  };
  const auto first_list = std::ranges::find_if(call_.lengths, &std::optional<size_t>::has_value);
  if (sources.empty() && first_list == call_.lengths.end())
    fail("pipeline: no argument has a tensor to split into micro-batches.");
  const auto plain = std::ranges::find_if_not(sources, is_list);
  const Source* first = plain != sources.end() ? &*plain
                        : sources.empty()      ? nullptr
                                               : sources.data();
  const auto other = std::ranges::find_if(
      sources, [&](const Source& source) { return source.samples != first->samples; });
  if (first != nullptr) samples_ = first->samples;
  if (first != nullptr && other == sources.end()) {
    counts_in_list_ = has_default_dims_ && is_list(*first);
    if (samples_ == 0 && !has_replicas_) fail("pipeline: {} has no samples.", first->name);
    return;
  }
  if (count_ > 1 || !has_default_dims_) {
    if (first == nullptr) fail("pipeline: no argument has a tensor to split into micro-batches.");
    fail(
        "pipeline: {} has {} samples, but {} has {}. Say in split_dims which arguments to split, "
        "and along which dimension.{}",
        first->name, samples_, other->name, other->samples,
        is_list(*other) ? " For a list with an item for each sample, that is bg::kListItems." : "");
  }
  // Nothing has to be cut, so the samples only weigh this replica's share.
  if (plain == sources.end()) samples_ = static_cast<int64_t>(**first_list);
  for (size_t a = 0; a < cut_.size(); ++a) {
    const auto differs = [&](const Source& source) {
      return source.argument == a && source.samples != samples_;
    };
    cut_[a] = call_.lengths[a] == static_cast<size_t>(samples_) &&
              (plain == sources.end() || std::ranges::any_of(sources, differs));
  }
}

Statements BatchSplit::share_statements() const {
  uint64_t lengths = 0;
  for (const std::optional<size_t>& length : call_.lengths)
    lengths = counts_in_list_ ? c10::get_hash(lengths, length.value_or(0)) : 0;
  return {
      {static_cast<uint64_t>(samples_), Statement::Among::kReplica, "the shapes of the arguments"},
      {lengths}};
}

void BatchSplit::take_shares(const Ranks& ranks,
                             const std::vector<std::vector<uint64_t>>& statements, bool in_step) {
  all_samples_ = 0;
  for (size_t rank = 0; rank < statements.size(); rank += ranks.workers()) {
    const auto samples = static_cast<int64_t>(statements[rank][0]);
    all_samples_ += samples;
    if (in_step) count_ = static_cast<int>(std::clamp<int64_t>(samples, 1, count_));
    if (statements[rank][1] != statements[0][1]) {
      fail(
          "pipeline: the replicas do not agree on whether their lists or the tensors in those hold "
          "the samples. Set split_dims, with bg::kListItems for a list with an item for each "
          "sample.");
    }
  }
  if (all_samples_ == 0) fail("pipeline: no replica has any samples.");
}

int64_t BatchSplit::start_of(int number) const {
  return number * (samples_ / count_) + std::min<int64_t>(number, samples_ % count_);
}

const Invocation& BatchSplit::with_items_of(int number) const {
  if (count_ == 1 || !cuts_lists()) return call_.whole;
  if (const auto known = shortened_.find(number); known != shortened_.end()) return known->second;
  return shortened_.emplace(number, call_.with_items(cut_, start_of(number), start_of(number + 1)))
      .first->second;
}

MicroBatch BatchSplit::micro_batch(int number) const {
  const Leaves& arguments = with_items_of(number).arguments;
  const int64_t size = size_of(number);
  MicroBatch batch{.weight = static_cast<double>(size) / static_cast<double>(all_samples_)};
  const auto cut_along = [&](size_t i) { return count_ > 1 ? dim_of(arguments, i) : std::nullopt; };
  for (size_t i = 0; i < arguments.tensors.size(); ++i) {
    const at::Tensor& whole = arguments.tensors[i];
    const std::optional<int64_t> dim = cut_along(i);
    size_t first = 0;  // Forward can tell whether it got one tensor twice.
    while (!arguments.tensors[first].is_same(whole) || cut_along(first) != dim) ++first;
    if (first < i) {
      batch.origins.push_back(batch.origins[first]);
      batch.inputs.push_back(batch.inputs[first]);
      continue;
    }
    const at::Tensor origin = dim ? whole.narrow(*dim, start_of(number), size) : whole;
    at::Tensor input = origin.variable_data();
    if (dim && !origin.is_non_overlapping_and_dense()) {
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

Invocation BatchSplit::call_on(int number, std::vector<at::Tensor> inputs) const {
  Invocation call = with_items_of(number);
  call.arguments.tensors = std::move(inputs);
  return call;
}

std::vector<InputSamples> BatchSplit::samples_in(int number) const {
  using enum InputSamples::Kind;
  const Leaves& arguments = with_items_of(number).arguments;
  std::vector<InputSamples> inputs(arguments.tensors.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const std::string& name = arguments.names[i];
    if (cut_[argument_of(arguments, i)]) {
      inputs[i] = {kItem, std::stoll(name.substr(name.find('[') + 1))};
    } else if (const std::optional<int64_t> dim = dim_of(arguments, i)) {
      inputs[i] = {arguments.tensors[i].size(*dim) == samples_ ? kAlong : kRows, *dim};
    }
  }
  return inputs;
}

void BatchSplit::check_write(int number, size_t position, const std::string& writer) const {
  const Leaves& arguments = with_items_of(number).arguments;
  const auto refuse = [&](const std::string& which) {
    fail("pipeline: {} writes to {}, which {}. Write to a clone, and return what you need of it.",
         writer, arguments.names[position], which);
  };
  const at::Tensor& written = arguments.tensors[position];
  if (count_ > 1 && !dim_of(arguments, position) && !cut_[argument_of(arguments, position)])
    refuse("every micro-batch gets whole");
  if (written.requires_grad() && at::GradMode::is_enabled() && !written.is_leaf())
    refuse("has a history that a pipeline cannot extend");
  for (size_t other = 0; other < arguments.tensors.size(); ++other) {
    const bool is_same = arguments.tensors[other].is_same(written) &&
                         (count_ == 1 || dim_of(arguments, other) == dim_of(arguments, position));
    if (!is_same && same_storage(written, arguments.tensors[other]))
      refuse("shares memory with " + arguments.names[other]);
  }
}

void BatchSplit::check_writes(int number, const GraphData& graph) const {
  for (size_t i = 0; i < graph.inputs.size(); ++i) {
    const std::vector<NodeId>& writers = graph.writers[graph[graph.inputs[i]].storage];
    if (!writers.empty()) check_write(number, i, graph.describe(writers[0]));
  }
}

}  // namespace blockgraph::detail
