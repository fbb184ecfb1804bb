#include "blockgraph/lazy/distributed/gathered_weights.h"

#include "blockgraph/lazy/distributed/plain_ops.h"
#include "blockgraph/lazy/shapes/dispatch.h"
#include "blockgraph/lazy/tensor/storage.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

// A pointer could outlive the memory, so the storage hands out none between ops, gathered or not.
constexpr std::string_view kOnlyInOps =
    "this is a sharded parameter, which has data only while an op reads it. To take a pointer to "
    "it, use a clone, or set sharded(false) on it before the first call.";

}  // namespace

GatheredWeights::Memory::Memory(GatheredWeights& owner, size_t position,
                                const at::Tensor& parameter)
    : storage(parameter.storage()),
      shard(held_part_of(parameter)),
      part_bytes(shards_of(parameter)->layout.first_row(parameter.size(0), 1) *
                 (parameter.numel() / parameter.size(0)) *
                 static_cast<int64_t>(c10::elementSize(
                     shards_of(parameter)->travels_as.value_or(parameter.scalar_type())))),
      owner_(owner),
      position_(position) {
  rounded_to = shards_of(parameter)->travels_as;
}

void GatheredWeights::Memory::hold(at::Tensor whole) {
  whole_ = std::move(whole);
  storage.unsafeGetStorageImpl()->set_data_ptr_noswap(
      data_ptr(whole_.defined() ? whole_.mutable_data_ptr() : nullptr, storage.device()));
}

void GatheredWeights::Memory::open() {
  std::unique_lock lock(owner_.mutex_);
  if (!owner_.order_.is_under_way()) fail("{}", kSharded);
  const size_t unit = owner_.units_.unit_of[position_];
  // Backward runs without grad, but for the forward ops that it runs again.
  const bool recomputed = owner_.is_backward_ && at::GradMode::is_enabled();
  if (owner_.residency_->acquire(unit, recomputed, [&](size_t other) { owner_.drop(other); })) {
    const PlainOps plain;
    owner_.order_.reach({Exchange::Kind::kGather, static_cast<uint32_t>(unit)});
  }
  TORCH_CHECK(whole_.defined(), "a sharded parameter is missing, since its gather has failed.");
  if (readers_++ == 0) reopen_to_pointers(storage);
  std::ignore = lock.release();
}

void GatheredWeights::Memory::close() {
  const std::scoped_lock lock(std::adopt_lock, owner_.mutex_);
  if (--readers_ == 0) poison(storage, kOnlyInOps);
  owner_.residency_->release(owner_.units_.unit_of[position_]);
}

GatheredWeights::GatheredWeights(std::span<const at::Tensor> parameters, Group& replicas,
                                 ExchangeOrder& order)
    : group_(replicas), order_(order) {
  claim_upper_key();
  std::vector<UnitMember> members;
  for (const std::vector<at::Tensor>& same : group_tied(parameters)) {
    follow_shard_device(same);
    const at::Tensor& first = same.front();
    members.push_back({static_cast<int64_t>(first.nbytes()), first.scalar_type(), first.device()});
    memories_.emplace_back(*this, memories_.size(), first);
  }
  units_ = pack_into_units(members, replicas.size());
  residency_.emplace(units_);
  for (const at::Tensor& parameter : parameters) add_upper_key(*parameter.unsafeGetTensorImpl());
  for (Memory& memory : memories_) {
    memory.resting =
        std::move(memory.storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks());
    memory.hold({});
    poison(memory.storage, kOnlyInOps);
  }
}

GatheredWeights::~GatheredWeights() {
  for (Memory& memory : memories_) {
    memory.storage.unsafeGetStorageImpl()->set_data_ptr_noswap(std::move(memory.resting));
    poison(memory.storage, kSharded);
  }
}

// A unit travels as a matrix of bytes with a row for each replica, in which that replica's parts of
// the parameters lie one after the other.
void GatheredWeights::start_gather(size_t unit) {
  const std::vector<size_t>& members = units_.members[unit];
  int64_t row_bytes = 0;
  for (const size_t member : members) row_bytes += memories_[member].part_bytes;
  const at::Tensor rows =
      at::empty({group_.size(), row_bytes}, memories_[members[0]].shard.options().dtype(at::kByte));
  const at::Tensor own = rows[group_.rank()];
  for (int64_t offset = 0; const size_t member : members) {
    const at::Tensor& shard = memories_[member].shard;
    const at::Tensor bytes = as_vector(shard)
                                 .to(memories_[member].rounded_to.value_or(shard.scalar_type()))
                                 .view(at::kByte);
    own.narrow(0, offset, bytes.numel()).copy_(bytes);
    offset += memories_[member].part_bytes;
  }
  arriving_.emplace_back(unit, group_.all_gather(rows));
}

void GatheredWeights::finish_gather(bool wanted) {
  auto [unit, pending] = std::move(arriving_.front());
  arriving_.pop_front();
  const at::Tensor rows = group_.finish(std::move(pending));
  if (!wanted) return;
  for (int64_t offset = 0; const size_t member : units_.members[unit]) {
    Memory& memory = memories_[member];
    const at::Tensor bytes = rows.narrow(1, offset, memory.part_bytes).contiguous();
    memory.hold(memory.rounded_to ? bytes.view(*memory.rounded_to).to(memory.shard.scalar_type())
                                  : bytes);
    offset += memory.part_bytes;
  }
}

void GatheredWeights::drop(size_t unit) {
  for (const size_t member : units_.members[unit]) memories_[member].hold({});
}

void GatheredWeights::reset(bool backward) {
  residency_->clear([&](size_t unit) { drop(unit); });
  is_backward_ = backward;
}

at::Tensor gather_whole(Group& replicas, const at::Tensor& shard, int64_t rows) {
  const int64_t each = ShardLayout{0, replicas.size()}.first_row(rows, 1);
  at::DimVector sizes(shard.sizes());
  sizes[0] = each * replicas.size();
  const at::Tensor padded = at::empty(sizes, shard.options());
  padded.narrow(0, each * replicas.rank(), shard.size(0)).copy_(shard.detach());
  return replicas.finish(replicas.all_gather(padded)).narrow(0, 0, rows);
}

}  // namespace blockgraph::detail
