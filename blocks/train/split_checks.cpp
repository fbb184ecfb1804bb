#include "blockgraph/blocks/train/split_checks.h"

#include <c10/util/hash.h>

#include <numeric>

#include "blockgraph/blocks/trace/trace.h"
#include "blockgraph/scope/logger.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

constexpr size_t kMaxComparisons = 256;

bool are_all_means(const SampleFlow& flow) {
  return std::ranges::all_of(flow.sums, &SampleFlow::Sum::is_mean);
}

uint64_t digest_of_ops(const GraphData& graph, const SampleFlow& flow, int64_t samples) {
  uint64_t digest = samples == 1 ? 1 : 0;
  for (const SampleFlow::Sum& sum : flow.sums)
    digest = c10::get_hash(digest, index(sum.node), sum.is_mean, sum.is_divided);
  for (const NodeData& node : graph.nodes) digest = c10::get_hash(digest, node.name());
  return digest;
}

/// Returns a tensor with `kLargerTimes` copies of `input` along `dim`.
at::Tensor repeated(const at::Tensor& input, int64_t dim) {
  at::DimVector sizes(input.sizes());
  sizes[dim] *= kLargerTimes;
  const at::Tensor larger = is_lazy(input)
                                ? lazy_tensor(sizes, input.options())
                                : at::cat(std::vector(kLargerTimes, input.detach()), dim);
  return with_grad_like(larger, GradFlags::of(input));
}

}  // namespace

const GraphData* LargerCall::graph() {
  if (!std::exchange(has_tried_, true) && !split_.cuts_lists()) {
    std::vector<at::Tensor> inputs;
    for (const auto& [kind, dim] : split_.samples_in(0)) {
      const at::Tensor& input = inputs_[inputs.size()];
      const size_t first = first_occurrence(inputs_, inputs.size());
      inputs.push_back(first < inputs.size()                ? inputs[first]
                       : kind == InputSamples::Kind::kAlong ? repeated(input, dim)
                                                            : input);
    }
    std::optional<Gate::Alone> alone;
    if (!has_model_) alone.emplace(*Tree::of(root_).gate, "pipeline");
    try {
      graph_ = Trace(root_, split_.call_on(0, std::move(inputs)),
                     {.device = device_, .spares_tensors = true})
                   .graph();
    } catch (const Error& error) {
      log(LogLevel::kPhases, "forward cannot be traced on more samples: {}", message_of(error));
    }
  }
  return graph_ ? &GraphAccess::data(*graph_) : nullptr;
}

void MeanCounts::refuse(size_t batch, std::optional<NodeId> node) const {
  fail(
      "pipeline: {} is a mean over only some targets, of which the parts of this batch have "
      "different shares. So the average of their means is not the whole batch's. Return the sum "
      "and the count in a bg::Loss.",
      node ? batches_[batch].first.describe(*node) : "the loss");
}

uint64_t MeanCounts::check(std::span<const MicroBatch> batches) const {
  std::optional<uint64_t> first;
  for (size_t number = 0; number < batches_.size(); ++number) {
    uint64_t digest = 1;
    std::optional<NodeId> partial;
    for (const SampleFlow::Mean& mean : batches_[number].second) {
      const auto counted = batches[number].targets.find(mean.node);
      // Another rank runs that loss, or it has no targets to ignore.
      const int64_t terms =
          counted != batches[number].targets.end() ? counted->second.item<int64_t>() : mean.terms;
      if (terms == mean.measure) continue;
      const int64_t common = std::gcd(terms, mean.measure);
      digest = c10::get_hash(digest, terms / common, mean.measure / common) | 1;
      partial = mean.node;
    }
    if (number == 0) partial_ = partial;
    if (first.value_or(digest) != digest) partial ? refuse(number, partial) : refuse(0, partial_);
    first = digest;
  }
  return first.value_or(0);
}

void MeanCounts::compare(Ranks& ranks, const std::vector<std::vector<uint64_t>>& statements,
                         size_t position) const {
  std::vector<uint64_t> of_worker(ranks.workers());
  bool differ = false;
  for (size_t rank = 0; rank < statements.size(); ++rank) {
    const uint64_t digest = statements[rank][position];
    uint64_t& known = of_worker[rank % ranks.workers()];
    differ |= digest != 0 && known != 0 && digest != known;
    if (digest != 0) known = digest;
  }
  if (!differ) return;
  // A rank that has such a mean names it to the others.
  on_all_ranks(&ranks, "step", [&] {
    if (partial_) refuse(0, partial_);
  });
  refuse(0, std::nullopt);
}

MeanCounts SplitChecks::run(const BatchSplit& split, std::span<const BatchGraph> batches,
                            const ResultJoins& joins, size_t results, LargerCall& larger) {
  MeanCounts counts;
  if (!split.is_split() || split.samples() == 0) return counts;
  const bool trains = split.call().kind != PipelineCall::Kind::kForward;
  const auto follow = [&](const GraphData& graph, int number, int64_t samples) {
    const auto outputs = std::span(graph.outputs).first(trains ? 1 : results);
    std::vector<ValueId> averaged;
    for (size_t i = 0; i < outputs.size() && !split.call().returns_loss; ++i) {
      if (joins.is_reduced(i)) averaged.push_back(outputs[i]);
    }
    return follow_samples(graph, split.samples_in(number), samples, outputs, averaged);
  };
  SampleFlow flow;
  for (int number = 0; number < split.count(); ++number) {
    const BatchGraph& batch = batches[number];
    const int64_t samples = split.size_of(number);
    const auto compare = [&] {
      if (comparisons_.size() > kMaxComparisons) comparisons_.clear();
      const auto [entry, is_new] =
          comparisons_.try_emplace(digest_of_ops(*batch.graph, flow, samples));
      const GraphData* graph = is_new ? larger.graph() : nullptr;
      if (graph == nullptr || graph->outputs.size() < results) return entry->second;
      const int64_t more = kLargerTimes * split.size_of(0);
      const SampleFlow other = follow(*graph, 0, more);
      Comparison& found =
          entry->second = {true, other.weighted_mean.has_value(), !are_all_means(other)};
      if (other.mixing) found.mixing = graph->describe(*other.mixing);
      const auto is_mean = [&](const SampleFlow::Sum& own, const SampleFlow::Sum& theirs) {
        // It is 3 for a sum. A weight that is annealed from call to call moves it only a little.
        const double growth =
            theirs.scale * static_cast<double>(more) / (own.scale * static_cast<double>(samples));
        return own.is_mean || (std::abs(std::log(growth)) < std::log(kLargerTimes) / 2 &&
                               (own.is_divided || !theirs.follows_read));
      };
      if (other.sums.size() == flow.sums.size())
        found.are_means = std::ranges::equal(flow.sums, other.sums, is_mean);
      return found;
    };
    if (number == 0 || batch.graph != batches[number - 1].graph) {
      flow = follow(*batch.graph, number, samples);
      // Only its block shows that a product is that of an attention layer.
      if (flow.mixing && !has_warned_) {
        batch.place();
        flow = follow(*batch.graph, number, samples);
      }
      judge(split, batch, samples, flow, compare);
    }
    counts.add(batch, flow.means);
  }
  return counts;
}

void SplitChecks::judge(const BatchSplit& split, const BatchGraph& batch, int64_t samples,
                        SampleFlow flow, c10::function_ref<Comparison()> compare) {
  if (flow.sequence && split.has_default_dims()) {
    fail(
        "pipeline: {} takes dimension 0 of the arguments for time, and a split batch would cut its "
        "sequences there. Set split_dims to the dimension of each argument that holds the samples, "
        "which is 1 for [time, batch, width].",
        batch.describe(*flow.sequence));
  }
  // One sample could lie along any dimension of the size 1, and has no other to be mixed with. So
  // the larger call has the last word.
  const bool must_not_mix = split.count() > 1 && !split.is_asked_for();
  std::string mixing;
  if (samples == 1 && (must_not_mix || flow.mixing || flow.weighted_mean || !are_all_means(flow))) {
    if (const Comparison other = compare(); other.is_traced) {
      flow.mixing.reset();
      mixing = other.mixing;
      if (!other.weighs) flow.weighted_mean.reset();
      if (!other.doubts_sums) flow.sums.clear();
    }
  }
  const std::string_view part = split.count() > 1 ? "micro-batch" : "replica";
  if (flow.weighted_mean) {
    fail(
        "pipeline: {} is a mean that weighs or leaves out targets, and sees only those of one {}. "
        "So the average of such means is not the whole batch's. Return the sum and the count in a "
        "bg::Loss.",
        batch.describe(*flow.weighted_mean), part);
  }
  if (!are_all_means(flow)) {
    const auto undivided = std::ranges::find(flow.sums, false, &SampleFlow::Sum::is_divided);
    const bool are_divided = undivided == flow.sums.end();
    const bool is_bare = !are_divided && undivided->scale == 1;
    if (is_bare || !compare().are_means.value_or(are_divided)) {
      const auto blamed =
          are_divided ? std::ranges::find(flow.sums, false, &SampleFlow::Sum::is_mean) : undivided;
      fail(
          "pipeline: {} is a {} over the samples of one {}, but the function's result is averaged "
          "as a plain mean over them. Take the mean, or return the sum and what to divide it by in "
          "a bg::Loss.",
          batch.describe(blamed->node),
          are_divided ? "mean that is scaled by the batch's size, taken" : "sum", part);
    }
  }
  if (flow.mixing && (must_not_mix || !has_warned_)) mixing = batch.describe(*flow.mixing);
  if (mixing.empty()) return;
  if (must_not_mix) {
    fail(
        "pipeline: {} mixes samples, and would see only those of one of the {} micro-batches that "
        "stages get by default. Set micro_batches: to 1 for the whole batch's result, or to more "
        "if that of each part will do.",
        mixing, split.count());
  }
  if (std::exchange(has_warned_, true)) return;
  log(LogLevel::kWarnings,
      "pipeline: {} mixes samples, and sees only those of one {}. So the result is not that of the "
      "whole batch.",
      mixing, part);
}

}  // namespace blockgraph::detail
