// Rules for the ops that read at the positions that a tensor holds, or that find such positions.

#include <algorithm>

#include "blockgraph/lazy/onnx/indexing.h"

namespace blockgraph::detail::lowering {
namespace {

/// Returns a vector of positions for each axis of the mask.
Results true_coordinates(const Operand& mask) {
  const Term all = positions_of_true(with_an_axis(mask));
  Results vectors;
  for (int64_t axis = 0; axis < std::max<int64_t>(mask.rank(), 1); ++axis)
    vectors.push_back(gather(all, 0, mask.builder->scalar(axis)));
  return vectors;
}

Results list_true(Call& c) {
  const Operand x = c.self();
  const Term rows = permute(positions_of_true(with_an_axis(x)), {1, 0});
  if (!c.has("size")) return x.rank() > 0 ? rows : slice(rows, 1, 0, 0);
  const Formula count = c.size("size");
  const Term fill = expand(c.term("fill_value", at::kLong), {count, with_an_axis(x).rank()});
  return slice(slice(concat({rows, fill}, 0), 0, 0, count), 1, 0, x.rank());
}

Results select_by_mask(Call& c) {
  const Term mask = op("Expand", {c.tensor("mask"), shape_of(c.self())});
  const Term values = op("Expand", {c.self(), shape_of(mask)});
  return gather(flatten(values), 0, flatten(positions_of_true(flatten(mask))));
}

/// Returns the position of each item as often as the argument `repeats` says.
Results repeat_positions(Call& c) {
  c.ignore({"output_size"});
  const Term ends = op("CumSum", {as_indices(c, "repeats"), c.builder().scalar(0)});
  const Formula total = c.result_sizes()[0];
  const Term starts = op("ScatterElements",
                         {filled(c.builder(), 0, at::kLong, {total + 1}), ends,
                          filled(c.builder(), 1, at::kLong, c.tensor("repeats").sizes)},
                         {{"reduction", "add"}});
  return slice(op("CumSum", {starts, c.builder().scalar(0)}), 0, 0, total);
}

Results embed_bags(Call& c) {
  constexpr int64_t kMean = 1;
  constexpr int64_t kMax = 2;
  c.ignore({"scale_grad_by_freq", "sparse", "include_last_offset"});
  Builder& builder = c.builder();
  const Operand weight = c.tensor("weight");
  const Operand indices = as_indices(c, "indices");
  const int64_t mode = c.integer("mode");
  const Formula bags = c.result_sizes()[0];
  // An index belongs to the last bag that begins at or before it. One more bag takes the padding
  // and what lies beyond the last offset, and is dropped.
  const Term has_begun =
      ~less(unsqueeze(arange(builder, indices.size(0)), {1}), as_indices(c, "offsets"));
  Term bag = reduce("ReduceSum", cast(has_begun, at::kLong), {1}, false) - 1;
  if (c.has("padding_idx") && (c.name() == "embedding_bag" || !c.is("padding_idx", -1))) {
    const Formula padding = (c.size("padding_idx") + weight.size(0)) % weight.size(0);
    bag = where(equal(indices, padding), bags, bag);
  }
  bag = where(less(bag, 0), bags, bag);
  Term rows = wide(gather(weight, 0, indices));
  if (c.has("per_sample_weights"))
    rows = rows * unsqueeze(wide(c.tensor("per_sample_weights")), {1});
  const auto combine = [&](const Term& items, const Formula& width, double start, const char* how) {
    const Term all =
        op("ScatterND",
           {filled(builder, start, rows.dtype, {bags + 1, width}), unsqueeze(bag, {1}), items},
           {{"reduction", how}});
    return slice(all, 0, 0, bags);
  };
  const Term counts = combine(filled(builder, 1, rows.dtype, {indices.size(0), 1}), 1, 0, "add");
  if (mode == kMax)
    return where(equal(counts, 0), 0, combine(rows, weight.size(1), -kInfinity, "max"));
  const Term sums = combine(rows, weight.size(1), 0, "add");
  return mode == kMean ? sums / maximum(counts, 1) : sums;
}

Results gather_elements(Call& c) {
  c.ignore({"sparse_grad"});
  const Operand x = with_an_axis(c.self());
  const Operand index = with_an_axis(as_indices(c));
  const int64_t axis = x.axis(c.integer("dim"));
  // The indices may be fewer along the other axes, which OpenVINO does not allow. It would
  // remove a Slice here.
  Term cut = x;
  for (int64_t other = 0; other < x.rank(); ++other) {
    if (other != axis && x.size(other) != index.size(other))
      cut = gather(cut, other, arange(c.builder(), index.size(other)));
  }
  return shaped_as_result(c, op("GatherElements", {cut, index}, {{"axis", axis}}));
}

}  // namespace

Indexing::Indexing(Call& c) : x(c.self()) {
  std::vector<Term> given;
  for (int64_t axis = 0; const Operand& index : c.tensors("indices")) {
    const bool is_mask = index && (index.dtype == at::kBool || index.dtype == at::kByte);
    if (is_mask && index.rank() == 0)
      throw Unsupported("has no rule for a mask without dimensions");
    for (const Term& part : is_mask ? true_coordinates(index) : Results(cast(index, at::kLong))) {
      if (part) {
        order.push_back(axis);
        given.push_back(part);
        index_rank = std::max(index_rank, is_mask ? 1 : index.rank());
      }
      ++axis;
    }
  }
  count = std::ssize(given);
  if (order.back() - order.front() + 1 == count) before = order.front();
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    if (std::ranges::count(order, axis) == 0) order.push_back(axis);
  }
  first = given[0];
  Term widest = first;
  for (const Term& index : std::span(given).subspan(1))
    widest = op("Expand", {widest, shape_of(index)});
  std::vector<Term> columns;
  for (const Term& index : given)
    columns.push_back(
        unsqueeze(count == 1 ? index : op("Expand", {index, shape_of(widest)}), {index_rank}));
  tuples = concat(columns, index_rank);
}

Axes Indexing::result_order() const {
  Axes axes = axes_between(0, index_rank + x.rank() - count);
  std::rotate(axes.begin(), axes.begin() + index_rank, axes.begin() + index_rank + before);
  return axes;
}

Term Indexing::read() const {
  if (count == 1) return gather(x, before, first);
  return permute(op("GatherND", {permute(x, order), tuples}), result_order());
}

Rules index_rules() {
  return keeping_dtype(also_complex({
      {"embedding",
       [](Call& c) {
         c.ignore({"padding_idx", "scale_grad_by_freq", "sparse"});
         return gather(c.self(), 0, c.tensor("indices"));
       }},
      {"embedding_bag _embedding_bag _embedding_bag_forward_only", embed_bags},
      {"index _unsafe_index", [](Call& c) { return Indexing(c).read(); }},
      {"index_select",
       [](Call& c) {
         const Operand x = with_an_axis(c.self());
         return shaped_as_result(c,
                                 gather(x, x.axis(c.integer("dim")), with_an_axis(as_indices(c))));
       }},
      {"gather", gather_elements},
      {"take", [](Call& c) { return gather(flatten(c.self()), 0, as_indices(c)); }},
      {"masked_select", select_by_mask},
      {"nonzero argwhere nonzero_static", list_true},
      {"nonzero_numpy", [](Call& c) { return true_coordinates(c.self()); }},
      {"repeat_interleave", repeat_positions},
      {"one_hot",
       [](Call& c) {
         c.ignore({"num_classes"});
         return equal(unsqueeze(c.self(), {-1}), arange(c.builder(), c.result_sizes().back()));
       }},
  }));
}

}  // namespace blockgraph::detail::lowering
