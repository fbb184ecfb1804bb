#include "blockgraph/lazy/inference/pending_value.h"

#include <algorithm>
#include <cstring>
#include <ranges>

namespace blockgraph::detail {
namespace {

/// Whether the value is still to be computed, for one reader only.
bool can_fuse(const PendingValue::Ptr& value) {
  return value.use_count() == 1 && !value->is_done();
}

}  // namespace

PendingValue::PendingValue(Kind kind, at::IntArrayRef sizes, Inputs inputs)
    : kind(kind), sizes(sizes), numel(c10::multiply_integers(sizes)), inputs(std::move(inputs)) {
  for (const Ptr& input : this->inputs) {
    depth = std::max(depth, input->depth + 1);
    borrowed_elements += input->borrowed_elements;
    if (kind == Kind::kStep) operands += input->operands;
  }
  if (kind == Kind::kStep && this->inputs.size() > 1 && this->inputs[1]->numel == numel) ++operands;
}

PendingValue::Ptr PendingValue::borrow(const at::Tensor& tensor) {
  auto value = std::make_shared<PendingValue>(Kind::kDone, tensor.sizes());
  value->borrowed = tensor;
  value->borrowed_elements = value->numel;
  return value;
}

const float* PendingValue::data() const {
  return borrowed.defined() ? borrowed.const_data_ptr<float>() : mutable_data();
}

PendingValue::Ptr ValueComputer::empty(at::IntArrayRef sizes) {
  auto value = std::make_shared<PendingValue>(PendingValue::Kind::kDone, sizes);
  value->memory = arena_->take(value->numel * sizeof(float));
  return value;
}

void ValueComputer::settle(PendingValue& value, int64_t limit) {
  // These bound the depth of the recursion, and the memory that waiting takes.
  constexpr int kMostDepth = 48;
  constexpr int kMostOperands = 3;
  constexpr int64_t kMostShrinking = 8;
  const auto is_large = [&](const PendingValue::Ptr& input) {
    return input->numel > kMostShrinking * value.numel + limit;
  };
  if (value.borrowed_elements > limit || value.depth > kMostDepth ||
      value.operands > kMostOperands || std::ranges::any_of(value.inputs, is_large))
    return compute(value);
  copy_borrowed(value);
}

void ValueComputer::copy_borrowed(PendingValue& value) {
  if (std::exchange(value.borrowed_elements, 0) == 0) return;
  for (const PendingValue::Ptr& input : value.inputs) copy_borrowed(*input);
  if (!value.borrowed.defined()) return;
  value.memory = arena_->take(value.numel * sizeof(float));
  std::memcpy(value.memory.get(), value.data(), value.numel * sizeof(float));
  value.borrowed.reset();
}

c10::SmallVector<kernels::Step, 8> ValueComputer::Chain::steps() const {
  c10::SmallVector<kernels::Step, 8> all;
  for (const PendingValue* link : links | std::views::reverse) {
    all.push_back(link->step);
    if (link->inputs.size() > 1) all.back().operand.data = link->input(1);
  }
  return all;
}

ValueComputer::Chain ValueComputer::chain_of(PendingValue& value) {
  using Kind = kernels::Step::Kind;
  Chain chain{.base = &value};
  for (; chain.base->kind == PendingValue::Kind::kStep; chain.base = chain.base->inputs[0].get()) {
    PendingValue& link = *chain.links.emplace_back(chain.base);
    if (link.inputs.size() == 1) continue;
    const bool commutes = (link.step.kind == Kind::kAdd || link.step.kind == Kind::kMultiply) &&
                          link.inputs[1]->numel == link.numel;
    if (commutes && !can_fuse(link.inputs[0]) && can_fuse(link.inputs[1]))
      std::swap(link.inputs[0], link.inputs[1]);
    compute(*link.inputs[1]);
  }
  return chain;
}

void ValueComputer::compute(PendingValue& value) {
  if (value.is_done()) return;
  at::DataPtr memory = evaluate(value, nullptr);
  value = PendingValue(PendingValue::Kind::kDone, value.sizes);
  value.memory = std::move(memory);
}

at::DataPtr ValueComputer::evaluate(PendingValue& value, float* y) {
  Chain chain = chain_of(value);
  // The first value that has another reader is stored. Later ones are left pending even if they
  // have one, since that is usually a temporary of forward's, and otherwise their steps are quick.
  bool is_alone = true;
  for (size_t count = chain.links.size(); count > 0 && is_alone; --count) {
    const PendingValue::Ptr& input = chain.links[count - 1]->inputs[0];
    is_alone = input.use_count() == 1;
    if (is_alone) continue;
    chain.links.resize(count);
    chain.base = input.get();
    compute(*input);
  }
  PendingValue& base = *chain.base;
  const bool joins = base.kind == PendingValue::Kind::kJoin;
  for (const PendingValue::Ptr& input : base.inputs) {
    if (!joins) compute(*input);
  }
  const bool in_place = y == nullptr && is_alone && base.memory;
  at::DataPtr memory;
  if (y == nullptr && !in_place) memory = arena_->take(value.numel * sizeof(float));
  if (y == nullptr) y = static_cast<float*>((in_place ? base.memory : memory).get());

  const PendingValue& first = base.is_done() ? *chain.links.back() : base;
  const KernelLog::Timer timer(log, first.op, first.name);
  for (const PendingValue* link : chain.links) timer.include(link->op);
  const auto steps = chain.steps();
  if (joins) join(base, y);
  if (base.kernel) {
    base.kernel(base, steps, y);
  } else {
    kernels::apply(steps, joins ? y : base.data(), value.numel, y);
  }
  return in_place ? std::move(base.memory) : std::move(memory);
}

void ValueComputer::join(const PendingValue& value, float* y) {
  for (const PendingValue::Ptr& part : value.inputs) {
    const int64_t width = part->numel / value.rows;
    if (value.rows == 1 && can_fuse(part)) {
      evaluate(*part, y);
    } else {
      compute(*part);
      kernels::copy(std::array{value.rows, width}, part->data(), std::array<int64_t, 2>{width, 1},
                    y, std::array<int64_t, 2>{value.numel / value.rows, 1});
    }
    y += width;
  }
}

}  // namespace blockgraph::detail
