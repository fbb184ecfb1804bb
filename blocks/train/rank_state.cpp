#include "blockgraph/blocks/train/rank_state.h"

#include <c10/util/hash.h>

#include "blockgraph/lazy/graph/devices.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

PipelineOptions checked(PipelineOptions options) {
  if (const auto count = options.micro_batches; count && (count < 1 || count > kMaxMicroBatches))
    fail("pipeline: micro_batches is {}, and must be from 1 to {}.", *count, kMaxMicroBatches);
  if (options.workers && *options.workers < 1)
    fail("pipeline: workers is {}, and must be at least 1.", *options.workers);
  const int ranks = options.backend ? options.backend->getSize() : 1;
  if (options.replicas < 1 || ranks % options.replicas != 0) {
    fail(
        "pipeline: replicas is {}, and must divide the world size, which is {}.{}",
        options.replicas, ranks,
        options.backend ? "" : " Start several processes, and set backend to bg::connect_ranks().");
  }
  if (options.backend && options.workers && options.workers != ranks / options.replicas) {
    fail("pipeline: workers is {}, but the world size is {}. Leave workers unset.",
         *options.workers, ranks);
  }
  if (options.timeout.count() <= 0 || options.timeout > std::chrono::years(1))
    fail("pipeline: the timeout is {} ms, and must be from 1 ms to a year.",
         options.timeout.count());
  for (at::Device& device : options.devices) device = resolved(device);
  return options;
}

}  // namespace

std::optional<at::Device> own_device(const PipelineOptions& options) {
  const size_t worker =
      options.backend ? options.backend->getRank() % (options.backend->getSize() / options.replicas)
                      : 0;
  return worker < options.devices.size() ? std::optional(options.devices[worker]) : std::nullopt;
}

RankState::RankState(const Block& model, PipelineOptions given)
    : root(model),
      options(checked(std::move(given))),
      ranks(options.backend
                ? std::make_unique<Ranks>(options.backend, options.store, options.timeout,
                                          own_device(options), options.replicas)
                : nullptr),
      sharding({ranks ? ranks->replica() : 0, options.replicas}) {
  if (options.replicas > 1) replicas.emplace(*ranks);
}

bool RankState::runs_in_step() const {
  const auto is_sharded = [](const BlockData& block) {
    return block.type == BlockType::kParameter && block.scope->sharded();
  };
  return replicas &&
         (norms.digest() != 0 || std::ranges::any_of(Tree::of(root).blocks, is_sharded));
}

Statement RankState::same_options(const PipelineCall& call, bool has_stages) const {
  return {c10::get_hash(options.schedule, options.micro_batches.value_or(0), options.timeline,
                        options.replicas, runs_in_step(), norms.digest(), call.returns_loss,
                        has_stages, loss_scale.is_on),
          Statement::Among::kAll,
          "the stages, the schedule, the number of micro-batches, the replicas, the sharding, the "
          "norms, the precision or the timeline"};
}

Statements RankState::same_tensors() {
  return {{sharding.plan(holdings->part()), Statement::Among::kWorker,
           "the parameters that are sharded"},
          {replicas ? replicas->digest(*holdings) : 0, Statement::Among::kWorker,
           "the parameters and buffers of a stage, or which are frozen"}};
}

}  // namespace blockgraph::detail
