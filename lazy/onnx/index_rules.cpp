// Rules for the ops that read or write at the positions that a tensor holds.

#include <algorithm>

#include "blockgraph/lazy/onnx/rules.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail::lowering {
namespace {

Operand as_indices(Call& c, std::string_view name = "index") {
  return c.tensor(name).to(at::kLong);
}

/// These ops take a tensor without dimensions for a vector of one element.
Operand with_an_axis(const Operand& x) {
  return x.rank() > 0 ? x : Operand{unsqueeze(x, {0}), {1}};
}
Term shaped_as_result(Call& c, const Term& term) {
  return c.result_sizes().empty() ? reshape(term, {}) : term;
}

Term sizes_at_run_time(const Term& x) { return op_as(at::kLong, "Shape", {x}); }

/// Advanced indexing with tensors of integers. GatherND and ScatterND index the first axes, and put
/// the axes of the indices first. libtorch puts them where the indexed axes were, if those adjoin.
struct Indexing {
  explicit Indexing(Call& c) : x(c.self()) {
    std::vector<Operand> given;
    for (int64_t axis = 0; const Operand& index : c.tensors("indices")) {
      if (index && (index.dtype == at::kBool || index.dtype == at::kByte))
        throw Unsupported("has a rule for a mask only where it writes one value");
      if (index) {
        order.push_back(axis);
        given.push_back(index.to(at::kLong));
        index_rank = std::max(index_rank, index.rank());
      }
      ++axis;
    }
    count = std::ssize(given);
    if (order.back() - order.front() + 1 == count) before = order.front();
    for (int64_t axis = 0; axis < x.rank(); ++axis) {
      if (std::ranges::count(order, axis) == 0) order.push_back(axis);
    }
    Term zeros = given[0] * 0;
    for (const Operand& index : std::span(given).subspan(1)) zeros = zeros * index;
    std::vector<Term> columns;
    for (const Operand& index : given)
      columns.push_back(unsqueeze(count == 1 ? Term(index) : index + zeros, {-1}));
    first = given[0];
    tuples = concat(columns, index_rank);
  }

  /// Returns the order of axes that turns GatherND's result into libtorch's.
  Axes result_order() const {
    Axes axes = axes_between(0, index_rank + x.rank() - count);
    std::rotate(axes.begin(), axes.begin() + index_rank, axes.begin() + index_rank + before);
    return axes;
  }

  Term read() const {
    if (count == 1) return gather(x, before, first);
    return permute(op("GatherND", {permute(x, order), tuples}), result_order());
  }

  Operand x;
  /// The indexed axes, and then the others.
  Axes order;
  int64_t count = 0, index_rank = 0;
  /// How many axes of libtorch's result come before those of the indices.
  int64_t before = 0;
  Term first, tuples;
};

Axes inverse(const Axes& order) {
  Axes axes(order.size());
  for (int64_t i = 0; i < std::ssize(order); ++i) axes[order[i]] = i;
  return axes;
}

Results put_at_indices(Call& c) {
  const Operand x = c.self();
  const Operand values = c.tensor("values").to(x.dtype);
  const bool adds = c.flag("accumulate");
  c.ignore({"unsafe"});
  const std::vector<Operand> indices = c.tensors("indices");
  const Operand& mask = indices.back();
  const auto is_given = [](const Operand& index) { return bool(index); };
  if (std::ranges::count_if(indices, is_given) == 1 && mask && mask.dtype == at::kBool &&
      product(values.sizes) == 1) {
    const int64_t after = x.rank() - (std::ssize(indices) - 1) - mask.rank();
    const Term value = reshape(values, {});
    return where(unsqueeze(mask, axes_between(-after, 0)), adds ? x + value : value, x);
  }
  const Indexing indexing(c);
  const Axes order = indexing.result_order();
  // The values may have more axes than what they replace, if those have the size 1.
  const Term trimmed = squeeze(values, axes_between(0, values.rank() - std::ssize(order)));
  const Term updates =
      permute(op("Expand", {trimmed, sizes_at_run_time(indexing.read())}), inverse(order));
  const Term result = op("ScatterND", {permute(x, indexing.order), indexing.tuples, updates},
                         {{"reduction", adds ? "add" : "none"}});
  return permute(result, inverse(indexing.order));
}

std::string reduction_of(Call& c) {
  static const std::map<std::string, std::string> names{{"add", "add"},      {"sum", "add"},
                                                        {"multiply", "mul"}, {"prod", "mul"},
                                                        {"amax", "max"},     {"amin", "min"}};
  if (c.name().ends_with("_add")) return "add";
  if (!c.has("reduce")) return "none";
  const auto found = names.find(c.text("reduce"));
  if (found == names.end())
    throw Unsupported(fmt::format("has no rule for reduce={}", c.text("reduce")));
  return found->second;
}

Results scatter(Call& c) {
  const Operand x = with_an_axis(c.self());
  const Operand index = with_an_axis(as_indices(c));
  Term updates;
  if (c.has("src")) {
    const Operand source = with_an_axis(c.tensor("src"));
    updates = source.sizes == index.sizes ? Term(source)
                                          : op("Slice", {source, Sizes(x.rank(), 0), index.sizes});
  } else {
    updates = expand(c.term("value", x.dtype), index.sizes);
  }
  return shaped_as_result(c,
                          op("ScatterElements", {x, index, updates},
                             {{"axis", x.axis(c.integer("dim"))}, {"reduction", reduction_of(c)}}));
}

/// Writes whole slices along an axis, as index_copy does.
Results scatter_slices(Call& c) {
  const Operand x = with_an_axis(c.self());
  const int64_t axis = x.axis(c.integer("dim"));
  const Operand index = with_an_axis(as_indices(c));
  Sizes sizes = x.sizes;
  sizes[axis] = index.size(0);
  Term updates = c.term(c.has("source") ? "source" : "value", x.dtype);
  if (c.has("alpha") && !c.is("alpha", 1)) updates = updates * c.term("alpha", x.dtype);
  const Term places = expand(unsqueeze(index, axes_between(1, x.rank() - axis)), sizes);
  return shaped_as_result(c, op("ScatterElements", {x, places, expand(updates, sizes)},
                                {{"axis", axis}, {"reduction", reduction_of(c)}}));
}

Results scatter_by_mask(Call& c) {
  const Operand x = c.self();
  const Term mask = flatten(expand(c.term("mask", at::kBool), x.sizes));
  // The count of the mask so far is a position in the source, after an element that is put first.
  const Term counts = op("CumSum", {cast(mask, at::kLong), c.builder().scalar(0)});
  const Term source =
      concat({filled(c.builder(), 0, x.dtype, {1}), flatten(c.tensor("source"))}, 0);
  return reshape(where(mask, gather(source, 0, counts), flatten(x)), x.sizes);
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
  Term rows = gather(weight, 0, indices);
  if (c.has("per_sample_weights")) rows = rows * unsqueeze(c.tensor("per_sample_weights"), {1});
  const auto combine = [&](const Term& items, const Formula& width, double start, const char* how) {
    const Term all =
        op("ScatterND",
           {filled(builder, start, weight.dtype, {bags + 1, width}), unsqueeze(bag, {1}), items},
           {{"reduction", how}});
    return slice(all, 0, 0, bags);
  };
  const Term counts = combine(filled(builder, 1, weight.dtype, {indices.size(0), 1}), 1, 0, "add");
  if (mode == kMax)
    return where(equal(counts, 0), 0, combine(rows, weight.size(1), -kInfinity, "max"));
  const Term sums = combine(rows, weight.size(1), 0, "add");
  return mode == kMean ? sums / maximum(counts, 1) : sums;
}

/// Counts the boundaries that lie below each value.
Results find_buckets(Call& c) {
  const std::string_view list = c.has("boundaries") ? "boundaries" : "sorted_sequence";
  const at::ScalarType dtype = c.promoted({"self", list});
  const Operand boundaries = c.tensor(list).to(dtype);
  const Term values = unsqueeze(c.term("self", dtype), {-1});
  const Term rows = boundaries.rank() > 1 ? unsqueeze(boundaries, {-2}) : Term(boundaries);
  const bool from_right = c.flag("right") || (c.has("side") && c.text("side") == "right");
  c.ignore({"out_int32"});
  const Term is_below =
      from_right ? ~less(values, rows) : ~op_as(at::kBool, "LessOrEqual", {values, rows});
  return reduce("ReduceSum", cast(is_below, at::kLong), {-1}, false);
}

}  // namespace

std::vector<Rule> index_rules() {
  return {
      {"embedding",
       [](Call& c) {
         c.ignore({"padding_idx", "scale_grad_by_freq", "sparse"});
         return gather(c.self(), 0, c.tensor("indices"));
       }},
      {"embedding_bag _embedding_bag _embedding_bag_forward_only", embed_bags},
      {"index _unsafe_index", [](Call& c) { return Indexing(c).read(); }},
      {"index_put _index_put_impl", put_at_indices},
      {"index_select",
       [](Call& c) {
         const Operand x = with_an_axis(c.self());
         return shaped_as_result(c,
                                 gather(x, x.axis(c.integer("dim")), with_an_axis(as_indices(c))));
       }},
      {"index_copy index_add index_fill index_reduce", scatter_slices},
      {"gather",
       [](Call& c) {
         c.ignore({"sparse_grad"});
         const Operand x = with_an_axis(c.self());
         const OnnxAttributes axis{{"axis", x.axis(c.integer("dim"))}};
         return shaped_as_result(c, op("GatherElements", {x, with_an_axis(as_indices(c))}, axis));
       }},
      {"scatter scatter_add scatter_reduce", scatter},
      {"masked_scatter", scatter_by_mask},
      {"take", [](Call& c) { return gather(flatten(c.self()), 0, as_indices(c)); }},
      {"put",
       [](Call& c) {
         const Term flat =
             op("ScatterElements",
                {flatten(c.self()), flatten(as_indices(c)), flatten(c.tensor("source"))},
                {{"reduction", c.flag("accumulate") ? "add" : "none"}});
         return reshape(flat, c.result_sizes());
       }},
      {"one_hot",
       [](Call& c) {
         c.ignore({"num_classes"});
         return equal(unsqueeze(c.self(), {-1}), arange(c.builder(), c.result_sizes().back()));
       }},
      {"isin",
       [](Call& c) {
         c.ignore({"assume_unique"});
         const std::string_view what = c.has("elements") ? "elements" : "element";
         const std::string_view among = c.has("test_elements") ? "test_elements" : "test_element";
         const at::ScalarType dtype = c.promoted({what, among});
         const Term matches =
             equal(unsqueeze(c.term(what, dtype), {-1}), flatten(c.term(among, dtype)));
         const Term is_missing =
             equal(reduce("ReduceSum", cast(matches, at::kLong), {-1}, false), 0);
         return c.flag("invert") ? is_missing : ~is_missing;
       }},
      {"bucketize searchsorted", find_buckets},
  };
}

}  // namespace blockgraph::detail::lowering
