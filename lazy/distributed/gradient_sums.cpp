#include "blockgraph/lazy/distributed/gradient_sums.h"

#include <c10/util/hash.h>
#include <c10/util/strides.h>

#include <ranges>

#include "blockgraph/lazy/distributed/plain_ops.h"
#include "blockgraph/lazy/tensor/shards.h"

namespace blockgraph::detail {
namespace {

/// Each gradient in a unit begins at a multiple of this many elements, as kernels like it to.
constexpr int64_t kAlignedElements = 32;

/// A unit with a parameter that forward skipped is never completed. Past this many such units, the
/// oldest leaves as it is, so that whole gradients do not pile up.
constexpr size_t kMaxIncompleteUnits = 3;

/// Returns the strides that autograd gives the gradient of `parameter`.
at::DimVector gradient_strides(const at::Tensor& parameter) {
  return parameter.is_non_overlapping_and_dense() ? at::DimVector(parameter.strides())
                                                  : c10::contiguous_strides(parameter.sizes());
}

struct AfterAccumulating : torch::autograd::PostAccumulateGradHook {
  explicit AfterAccumulating(std::function<void()> function) : call(std::move(function)) {}
  void operator()(const at::Tensor& /*leaf*/) override { call(); }
  std::function<void()> call;
};

}  // namespace

GradientSums::GradientSums(std::vector<SummedParameter> parameters, Group& replicas,
                           ExchangeOrder& order)
    : parameters_(std::move(parameters)),
      group_(replicas),
      order_(order),
      present_(parameters_.size()) {
  add_units(/*sharded=*/true);
  add_units(/*sharded=*/false);
}

int64_t GradientSums::part_of(const SummedParameter& parameter) const {
  const at::Tensor& tensor = parameter.tensor;
  if (!parameter.is_sharded) return tensor.numel();
  return ShardLayout{0, group_.size()}.first_row(tensor.size(0), 1) *
         (tensor.numel() / tensor.size(0));
}

void GradientSums::add_units(bool sharded) {
  std::vector<size_t> chosen;
  std::vector<UnitMember> members;
  for (size_t p = 0; p < parameters_.size(); ++p) {
    if (parameters_[p].is_sharded != sharded) continue;
    const at::Tensor& tensor = parameters_[chosen.emplace_back(p)].tensor;
    members.push_back(
        {tensor.numel() * tensor.element_size(), tensor.scalar_type(), tensor.device()});
  }
  const Units packed = pack_into_units(members, group_.size());
  for (const std::vector<size_t>& positions : packed.members) {
    Unit& unit = units_.emplace_back(Unit{.is_sharded = sharded, .offsets = {0}});
    for (const size_t position : positions) {
      const SummedParameter& parameter = parameters_[unit.members.emplace_back(chosen[position])];
      const int64_t multiple = positions.size() > 1 ? kAlignedElements : 1;
      unit.offsets.push_back(unit.offsets.back() +
                             (part_of(parameter) + multiple - 1) / multiple * multiple);
      unit.leaves += parameter.leaves.size();
    }
  }
}

uint64_t GradientSums::digest() const {
  uint64_t digest = 0;
  for (const Unit& unit : units_) digest = c10::get_hash(digest, unit.is_sharded, unit.members);
  return digest;
}

void GradientSums::begin_backward(bool is_last) {
  for (size_t u = 0; u < units_.size(); ++u) {
    if (!units_[u].is_sharded && !is_last) continue;
    travelling_.push_back(u);
    for (const size_t member : units_[u].members) {
      for (const at::Tensor& leaf : parameters_[member].leaves) {
        torch::autograd::impl::set_post_acc_grad_hooks(
            leaf, std::make_unique<AfterAccumulating>([this, u] { on_gradient(u); }));
      }
    }
  }
}

void GradientSums::end_backward(bool failed) {
  std::vector<size_t> left;
  for (const size_t u : std::exchange(travelling_, {})) {
    for (const size_t member : units_[u].members) {
      for (const at::Tensor& leaf : parameters_[member].leaves)
        torch::autograd::impl::set_post_acc_grad_hooks(leaf, nullptr);
    }
    if (!failed) left.push_back(u);
  }
  const auto has_gradient = [&](size_t member) {
    return std::ranges::any_of(parameters_[member].leaves,
                               [](const at::Tensor& leaf) { return leaf.grad().defined(); });
  };
  // Backward comes to the last parameters first.
  for (const size_t u : left | std::views::reverse) {
    if (std::ranges::any_of(units_[u].members, has_gradient)) send(u);
  }
  // The next forward should have the memory of the gradients that are on their way.
  const PlainOps plain;
  while (sharded_bytes_under_way_ > 0) finish_oldest();
}

void GradientSums::on_gradient(size_t unit) {
  if (++units_[unit].ready >= units_[unit].leaves) return send(unit);
  if (!units_[unit].is_sharded) return;
  std::erase(incomplete_, unit);
  incomplete_.push_back(unit);
  if (incomplete_.size() > kMaxIncompleteUnits) send(incomplete_.front());
}

void GradientSums::send(size_t unit) {
  const PlainOps plain;
  order_.reach({Exchange::Kind::kReduce, static_cast<uint32_t>(unit)});
}

at::Tensor GradientSums::take_gradient(size_t parameter) {
  const at::Tensor& like = parameters_[parameter].tensor;
  at::Tensor sum;
  for (const at::Tensor& leaf : parameters_[parameter].leaves) {
    if (!leaf.grad().defined()) continue;
    const at::Tensor part = std::exchange(leaf.mutable_grad(), {}).to_dense().to(like.device());
    sum = sum.defined() ? sum.add_(part) : part;
    present_[parameter] = 1;
  }
  if (!sum.defined()) return sum;
  const at::DimVector strides = gradient_strides(like);
  return as_vector(sum.strides() == at::IntArrayRef(strides)
                       ? sum
                       : at::empty_strided(sum.sizes(), strides, sum.options()).copy_(sum));
}

// A unit travels as a matrix, with a row for each replica if it is sharded and otherwise one row.
at::Tensor GradientSums::pack(const Unit& unit) {
  const int64_t rows = unit.is_sharded ? group_.size() : 1;
  at::Tensor matrix;
  for (size_t i = 0; i < unit.members.size(); ++i) {
    const SummedParameter& parameter = parameters_[unit.members[i]];
    const at::Tensor gradient = take_gradient(unit.members[i]);
    if (unit.members.size() == 1 && gradient.defined() &&
        gradient.numel() == rows * unit.offsets.back())
      return gradient.view({rows, unit.offsets.back()});
    if (!matrix.defined())
      matrix = at::zeros({rows, unit.offsets.back()}, parameter.tensor.options());
    if (!gradient.defined() || gradient.numel() == 0) continue;
    const int64_t part = part_of(parameter);
    const int64_t full = gradient.numel() / part;
    const at::Tensor place = matrix.narrow(1, unit.offsets[i], part);
    place.narrow(0, 0, full).copy_(gradient.narrow(0, 0, full * part).view({full, part}));
    if (const int64_t rest = gradient.numel() - full * part; rest > 0)
      place[full].narrow(0, 0, rest).copy_(gradient.slice(0, full * part));
  }
  return matrix;
}

void GradientSums::reduce(size_t u) {
  Unit& unit = units_[u];
  unit.ready = 0;
  std::erase(incomplete_, u);
  const at::Tensor matrix = pack(unit);
  if (!unit.is_sharded) return void(under_way_.emplace_back(u, group_.all_reduce(matrix[0])));
  under_way_.emplace_back(u, group_.reduce_scatter(matrix));
  sharded_bytes_under_way_ += static_cast<int64_t>(matrix.nbytes());
  while (sharded_bytes_under_way_ > std::max<int64_t>(kShardWindowBytes, matrix.nbytes()))
    finish_oldest();
}

void GradientSums::finish_oldest() {
  auto [u, pending] = std::move(under_way_.front());
  under_way_.pop_front();
  Unit& unit = units_[u];
  if (unit.is_sharded) sharded_bytes_under_way_ -= static_cast<int64_t>(pending.input.nbytes());
  const at::Tensor sum = group_.finish(std::move(pending));
  unit.sum = unit.sum.defined() ? unit.sum.add_(sum) : sum;
}

std::vector<std::pair<at::Tensor, at::Tensor>> GradientSums::finish() {
  const PlainOps plain;
  while (!under_way_.empty()) finish_oldest();
  std::vector<std::pair<at::Tensor, at::Tensor>> sums;
  if (parameters_.empty()) return sums;
  const at::Tensor present = group_.finish_on_host(group_.all_reduce(at::tensor(present_)));
  for (Unit& unit : units_) {
    const at::Tensor row = std::exchange(unit.sum, {});
    for (size_t i = 0; i < unit.members.size(); ++i) {
      const size_t member = unit.members[i];
      if (present.const_data_ptr<int32_t>()[member] == 0) continue;
      const at::Tensor& parameter = parameters_[member].tensor;
      at::DimVector sizes(parameter.sizes());
      if (unit.is_sharded) sizes[0] = ShardLayout{group_.rank(), group_.size()}.own_rows(sizes[0]);
      const int64_t offset = row.storage_offset() + unit.offsets[i];
      sums.emplace_back(parameter,
                        row.as_strided(sizes, gradient_strides(parameter), offset).variable_data());
    }
  }
  return sums;
}

}  // namespace blockgraph::detail
