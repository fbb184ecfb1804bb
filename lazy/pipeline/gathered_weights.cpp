#include "blockgraph/lazy/pipeline/gathered_weights.h"

#include <c10/util/hash.h>

#include <algorithm>

#include "blockgraph/lazy/run/saved_tensors.h"
#include "blockgraph/lazy/tensor/shards.h"
#include "blockgraph/lazy/tensor/storage.h"

namespace blockgraph::detail {
namespace {

void drop_memory(const at::Storage& storage) {
  storage.unsafeGetStorageImpl()->set_data_ptr_noswap({nullptr, storage.device()});
  poison(storage,
         "this is a sharded parameter, which is whole only while the ops that read it run. Keep a "
         "clone of it, or do not shard it.");
}

at::Tensor as_vector(const at::Tensor& dense) {
  return dense.detach().as_strided({dense.numel()}, {1});
}

struct BeforeBackward : torch::autograd::FunctionPreHook {
  explicit BeforeBackward(std::function<void()> function) : call(std::move(function)) {}
  torch::autograd::variable_list operator()(
      const torch::autograd::variable_list& gradients) override {
    call();
    return gradients;
  }
  std::function<void()> call;
};

}  // namespace

std::vector<ParameterUse> GatheredWeights::sharded_uses(const StagedGraph& staged, int stage) {
  const GraphData& graph = staged.graph();
  const std::vector<NodeId>& nodes = staged.cut().nodes[stage];
  std::vector<ParameterUse> uses = parameter_uses(
      graph, nodes, [&](ValueId id) { return shards_of(graph[id].source.get()) != nullptr; });
  std::unordered_set<uint32_t> leaving;
  for (const ValueId output : graph.outputs) leaving.insert(graph[output].storage);
  for (const Transfer& transfer : staged.cut().transfers) {
    for (const ValueId value : transfer.values) leaving.insert(graph[value].storage);
  }
  for (ParameterUse& use : uses) {
    if (leaving.contains(graph[use.value].storage)) use.last = nodes.size();
  }
  return uses;
}

uint64_t GatheredWeights::digest(const PipelineStep& step) {
  uint64_t digest = 0;
  for (int stage = step.link->rank(); stage < step.stages() && step.has_shards;
       stage += step.link->size()) {
    const StagedGraph* last = nullptr;
    uint64_t of_batch = 0;
    for (const MicroBatch& batch : step.batches) {
      if (std::exchange(last, batch.staged.get()) != batch.staged.get()) {
        const std::vector<ParameterUse> uses = sharded_uses(*last, stage);
        of_batch = 0;
        for (const ShardPass pass : {ShardPass::kForward, ShardPass::kBackward}) {
          for (const ShardEvent& event :
               shard_events(last->graph(), uses, last->cut().nodes[stage].size(), pass)) {
            const ValueData& value = last->graph()[uses[event.item].value];
            of_batch = c10::get_hash(of_batch, event.kind, value.name, value.type.requires_grad);
          }
        }
      }
      digest = c10::hash_combine(digest, of_batch);
    }
  }
  return digest;
}

GatheredWeights::GatheredWeights(const PipelineStep& step, const Action& action,
                                 const StageWeights& weights)
    : step_(step), graph_(step.batches[action.micro_batch].staged->graph()) {
  const StagedGraph& staged = *step.batches[action.micro_batch].staged;
  nodes_ = staged.cut().nodes[action.stage].size();
  if (step.has_shards) uses_ = sharded_uses(staged, action.stage);
  for (const ParameterUse& use : uses_) {
    const at::Tensor parameter = graph_[use.value].source.get();
    const at::Tensor shard = weights.get(graph_[use.value], action.stage);
    const at::Storage storage(at::Storage::use_byte_size_t(), parameter.nbytes(),
                              at::DataPtr(nullptr, shard.device()));
    drop_memory(storage);
    items_.push_back(
        {over_storage(parameter, storage).set_requires_grad(parameter.requires_grad()), shard});
  }
}

at::Tensor GatheredWeights::find(ValueId source) const {
  const auto found = std::ranges::find(uses_, source, &ParameterUse::value);
  return found != uses_.end() ? items_[found - uses_.begin()].whole : at::Tensor();
}

void GatheredWeights::begin(ShardPass pass) {
  pass_ = pass;
  events_ = shard_events(graph_, uses_, nodes_, pass);
}

void GatheredWeights::reach(size_t position) {
  carry_out_until(pass_ == ShardPass::kForward ? position : nodes_ - 1 - position);
}

Around GatheredWeights::watch(Around outer) {
  if (empty()) return outer;
  return [this, outer = std::move(outer), position = size_t{0}](
             NodeId id, std::span<const at::Tensor> inputs, RunNode run) mutable {
    reach(position);
    const auto watched = [&] {
      const AutogradMark mark;
      const std::span<const at::Tensor> outputs = run();
      for (const AutogradNode& node : mark.nodes_since(inputs, outputs))
        node->add_pre_hook(std::make_unique<BeforeBackward>([this, position] { reach(position); }));
      return outputs;
    };
    outer ? outer(id, inputs, watched) : void(watched());
    ++position;
  };
}

void GatheredWeights::detach_outputs(std::vector<at::Tensor>& outputs) const {
  for (at::Tensor& output : outputs) {
    const auto holds_it = [&](const Item& item) { return same_storage(item.whole, output); };
    if (std::ranges::any_of(items_, holds_it)) output = output.clone();
  }
}

void GatheredWeights::end() {
  carry_out_until(std::numeric_limits<size_t>::max());
  const at::NoGradGuard no_grad;
  while (!reducing_.empty()) finish_oldest_reduction();
}

void GatheredWeights::carry_out_until(size_t time) {
  const at::NoGradGuard no_grad;
  for (; !events_.empty() && events_.front().time <= time; events_.pop_front()) {
    const auto [when, kind, item] = events_.front();
    if (kind == ShardEvent::Kind::kFetch) fetch(items_[item]);
    if (kind == ShardEvent::Kind::kAwait) step_.link->finish_swap(std::move(items_[item].arriving));
    if (kind == ShardEvent::Kind::kRetire) retire(item);
  }
}

std::vector<at::Tensor> GatheredWeights::parts_of(const at::Tensor& whole) const {
  const ShardLayout layout{step_.link->replica(), step_.link->replicas()};
  const int64_t rows = whole.size(0);
  std::vector<int64_t> starts;
  for (int replica = 1; replica < layout.replicas; ++replica)
    starts.push_back(layout.first_row(rows, replica) * (whole.numel() / rows));
  return as_vector(whole).tensor_split(starts);
}

void GatheredWeights::fetch(Item& item) {
  const at::Tensor memory =
      at::empty_strided(item.whole.sizes(), item.whole.strides(), item.shard.options());
  const std::vector<at::Tensor> parts = parts_of(memory);
  parts[step_.link->replica()].copy_(as_vector(item.shard));
  item.arriving = start_all_gather(*step_.link, parts);
  const at::Storage& storage = item.whole.storage();
  reopen_to_pointers(storage);
  storage.unsafeGetStorageImpl()->set_data_ptr_noswap(
      at::InefficientStdFunctionContext::makeDataPtr(
          memory.mutable_data_ptr(), [memory](void* /*data*/) {}, memory.device()));
}

void GatheredWeights::retire(size_t item) {
  const at::Tensor& whole = items_[item].whole;
  drop_memory(whole.storage());
  if (pass_ == ShardPass::kForward || pass_ == ShardPass::kInputBackward || !whole.requires_grad())
    return;
  const at::Tensor found = whole.grad();
  at::Tensor gradient = found;
  if (!found.defined() || found.is_sparse() || found.strides() != whole.strides()) {
    gradient =
        at::empty_strided(whole.sizes(), whole.strides(), items_[item].shard.options()).zero_();
    if (found.defined()) gradient.add_(found);
  }
  reducing_.push_back({item, found.defined(), ReduceScatter(*step_.link, parts_of(gradient))});
  whole.mutable_grad().reset();
  const auto bytes_under_way = [&] {
    size_t bytes = 0;
    for (const Reducing& each : reducing_) bytes += items_[each.item].whole.nbytes();
    return static_cast<int64_t>(bytes);
  };
  while (reducing_.size() > 1 && bytes_under_way() > kShardWindowBytes) finish_oldest_reduction();
}

void GatheredWeights::finish_oldest_reduction() {
  Reducing oldest = std::move(reducing_.front());
  reducing_.pop_front();
  const at::Tensor sum = std::move(oldest.reduction).finish();
  // Zeros stand in for a missing gradient. If nothing else came, no replica has one.
  if (!oldest.has_gradient && !sum.any().item<bool>()) return;
  const at::Tensor& shard = items_[oldest.item].shard;
  const at::Tensor rows = sum.as_strided(shard.sizes(), shard.strides());
  shard.mutable_grad() = shard.grad().defined() ? shard.grad().add_(rows) : rows.clone();
}

}  // namespace blockgraph::detail
