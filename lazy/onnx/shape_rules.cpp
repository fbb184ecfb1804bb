// Rules for the ops that make, view, copy, join and pad tensors.

#include <algorithm>

#include "blockgraph/lazy/onnx/rules.h"

namespace blockgraph::detail::lowering {
namespace {

constexpr int64_t kToTheEnd = std::numeric_limits<int64_t>::max();

/// For the ops whose other arguments say nothing that the result's type does not.
Operand self_alone(Call& c) {
  c.ignore_rest();
  return c.self();
}

Term fill_result(Call& c, const Term& value) {
  c.ignore_rest();
  return expand(value, c.result_sizes());
}

Results split(Call& c) {
  const Operand x = self_alone(c);
  const int64_t axis = x.axis(c.integer("dim"));
  if (c.results() == 1) return x;
  Sizes lengths;
  for (size_t i = 0; i < c.results(); ++i) lengths.push_back(c.result_sizes(i)[axis]);
  return ops_as(std::vector(c.results(), x.dtype), "Split", {x, lengths}, {{"axis", axis}});
}

Results join(Call& c) {
  const auto rank = std::ssize(c.result_sizes());
  const int64_t axis = c10::maybe_wrap_dim(c.integer("dim"), rank);
  std::vector<Term> parts;
  for (const Operand& part : c.tensors("tensors")) {
    if (c.name() == "stack") parts.push_back(unsqueeze(cast(part, c.dtype()), {axis}));
    // Whatever the others' rank, cat passes over a tensor of the sizes [0].
    if (c.name() == "cat" && part.rank() == rank) parts.push_back(cast(part, c.dtype()));
  }
  return concat(parts, axis);
}

Results narrow(Call& c) {
  const Operand x = c.self();
  const int64_t axis = x.axis(c.integer("dim"));
  const Formula given = c.size("start");
  const Formula is_negative = min(max(0 - given, 0), 1);
  const Formula start = given + is_negative * x.size(axis);
  return slice(x, axis, start, start + c.size("length"));
}

/// Returns the diagonal of `x` that the arguments `offset`, `dim1` and `dim2` name, which has
/// `sizes`.
Term diagonal_of(Call& c, const Operand& x, Sizes sizes) {
  const Axes pair{x.axis(c.integer("dim1")), x.axis(c.integer("dim2"))};
  Axes order = axes_between(0, x.rank());
  std::erase_if(order, [&](int64_t axis) { return axis == pair[0] || axis == pair[1]; });
  order.insert(order.end(), pair.begin(), pair.end());
  const Formula& columns = x.size(pair[1]);
  const Formula offset = c.size("offset");
  const Formula length = std::exchange(sizes.back(), x.size(pair[0]) * columns);
  const Term places =
      arange(c.builder(), length) * (columns + 1) + max(offset, (0 - offset) * columns);
  return gather(reshape(permute(x, order), sizes), x.rank() - 2, places);
}

Term slice_of(Call& c, const Operand& x) {
  const Formula start = c.has("start") ? c.size("start") : 0;
  const Formula end = c.has("end") ? c.size("end") : kToTheEnd;
  return slice(x, x.axis(c.integer("dim")), start, end, c.size("step"));
}

Term selection_of(Call& c, const Operand& x) {
  return gather(x, x.axis(c.integer("dim")), c.term("index", at::kLong));
}

/// Puts `source` where a view of `x` lies.
Term scatter_into_view(const Operand& x, const Term& source,
                       c10::function_ref<Term(const Operand&)> view) {
  const Term places = view({positions(*x.builder, x.sizes), x.sizes});
  return overwrite(x, x.sizes, places, cast(source, x.dtype));
}

Results take_windows(Call& c) {
  const Operand x = c.self();
  if (x.rank() == 0) return reshape(self_alone(c), c.result_sizes());
  const int64_t axis = x.axis(c.integer("dimension"));
  const Term starts = arange(c.builder(), c.result_sizes()[axis]) * c.size("step");
  const Term places = unsqueeze(starts, {1}) + arange(c.builder(), c.size("size"));
  return move_axis(gather(x, axis, places), x.rank() + 1, axis + 1, x.rank());
}

/// Strides and offsets are known only for a fixed shape.
Results take_strided(Call& c) {
  const GraphData& data = c.graph().data;
  const ValueData& from = data[c.node().inputs[0]];
  const ValueData& to = data[c.targets()[0]];
  if (c.graph().fit != nullptr) throw Unsupported("has no rule with named dimensions");
  const int64_t first = to.storage_offset - from.storage_offset;
  int64_t last = first;
  Term places = c.builder().scalar(first);
  for (size_t axis = 0; axis < to.type.sizes.size(); ++axis) {
    places =
        unsqueeze(places, {-1}) + arange(c.builder(), to.type.sizes[axis]) * to.type.strides[axis];
    last += (to.type.sizes[axis] - 1) * to.type.strides[axis];
  }
  const bool is_dense =
      at::empty_strided(from.type.sizes, from.type.strides, at::kMeta).is_contiguous();
  if (!is_dense || first < 0 || last >= from.type.numel())
    throw Unsupported("has a rule only where it stays within a contiguous tensor");
  return gather(flatten(self_alone(c)), 0, places);
}

Results roll(Call& c) {
  const Operand x = c.self();
  const Axes dims = c.integers("dims");
  const auto rotate = [](const Term& term, int64_t axis, const Formula& size,
                         const Formula& shift) {
    const Formula cut = size - (shift % max(size, 1) + size) % max(size, 1);
    return concat({slice(term, axis, cut, size), slice(term, axis, 0, cut)}, axis);
  };
  const Sizes shifts = c.sizes("shifts");
  if (dims.empty()) return reshape(rotate(flatten(x), 0, product(x.sizes), shifts[0]), x.sizes);
  Term result = x;
  for (size_t i = 0; i < dims.size(); ++i)
    result = rotate(result, x.axis(dims[i]), x.size(dims[i]), shifts[i]);
  return result;
}

Results pad(Call& c) {
  const Operand x = c.self();
  const Sizes amounts = c.sizes(c.has("pad") ? "pad" : "padding");
  Sizes pads(2 * x.rank(), 0);
  // libtorch lists both ends of each axis from the last. ONNX lists all beginnings and then all
  // ends.
  for (int64_t i = 0; i < std::ssize(amounts); ++i)
    pads[(i % 2 + 1) * x.rank() - 1 - i / 2] = amounts[i];
  return padded(x, pads, c.has("mode") ? c.text("mode") : c.name(), c.term("value", x.dtype));
}

Results count_up(Call& c) {
  const at::ScalarType dtype = at::isFloatingType(c.dtype()) ? at::kDouble : at::kLong;
  c.ignore({"end"});
  Term numbers = arange(c.builder(), c.result_sizes()[0]);
  if (c.has("step") && !c.is("step", 1)) numbers = cast(numbers, dtype) * c.term("step", dtype);
  if (c.has("start") && !c.is("start", 0)) numbers = cast(numbers, dtype) + c.term("start", dtype);
  return numbers;
}

/// libtorch counts the first half up from the start and the second down from the end, so that both
/// ends are exact. For integers it truncates those ends first.
Results space_evenly(Call& c) {
  const Formula steps = c.size("steps");
  const auto end_of = [&](std::string_view name) {
    return cast(c.term(name, c.has("base") ? at::kDouble : c.dtype()), at::kDouble);
  };
  const Term step = (end_of("end") - end_of("start")) / max(steps - 1, 1);
  const Term places = cast(arange(c.builder(), steps), at::kDouble);
  const Term numbers = where(less(places, max(steps / 2, 1)), end_of("start") + places * step,
                             end_of("end") - (steps - 1 - places) * step);
  return c.has("base") ? op("Pow", {c.term("base", at::kDouble), numbers}) : numbers;
}

Results list_triangle(Call& c) {
  const Term gaps =
      arange(c.builder(), c.size("col")) - unsqueeze(arange(c.builder(), c.size("row")), {1});
  const Formula offset = c.size("offset");
  return positions_of_true(c.name() == "tril_indices" ? ~less(offset, gaps) : ~less(gaps, offset));
}

/// Splits the last three axes into `parts`, puts those in `order`, and joins them to the result's.
Term shuffle_pixels(Call& c, const Sizes& parts, const Axes& order) {
  const Operand x = c.self();
  const int64_t outer = x.rank() - 3;
  Sizes sizes = x.sizes_between(0, outer);
  sizes.insert(sizes.end(), parts.begin(), parts.end());
  Axes all = axes_between(0, outer);
  for (const int64_t axis : order) all.push_back(outer + axis);
  return reshape(permute(reshape(x, sizes), all), c.result_sizes());
}

Rules view_rules() {
  return {
      {"alias clone contiguous data detach lift_fresh lift_fresh_copy requires_grad resolve_conj "
       "resolve_neg to _to_copy type_as",
       [](Call& c) { return Term(self_alone(c)); }},
      {"view _unsafe_view view_as reshape reshape_as flatten unflatten ravel squeeze",
       [](Call& c) {
         const Operand x = self_alone(c);
         return x.sizes == c.result_sizes() ? Term(x) : reshape(x, c.result_sizes());
       }},
      {"unsqueeze", [](Call& c) { return unsqueeze(c.self(), {c.integer("dim")}); }},
      {"expand expand_as",
       [](Call& c) {
         const Operand x = self_alone(c);
         return x.sizes == c.result_sizes() ? Term(x) : expand(x, c.result_sizes());
       }},
      {"permute",
       [](Call& c) {
         const Operand x = c.self();
         Axes order = c.integers("dims");
         for (int64_t& axis : order) axis = x.axis(axis);
         return permute(x, order);
       }},
      {"transpose t",
       [](Call& c) {
         const Operand x = c.self();
         const int64_t first = x.axis(c.has("dim0") ? c.integer("dim0") : 0);
         const int64_t second = x.axis(c.has("dim1") ? c.integer("dim1") : -1);
         Axes order = axes_between(0, x.rank());
         if (first != second) std::swap(order[first], order[second]);
         return permute(x, order);
       }},
      {"slice",
       [](Call& c) {
         const Operand x = self_alone(c);
         return c.result_sizes() == x.sizes ? Term(x) : slice_of(c, x);
       }},
      {"narrow narrow_copy", narrow},
      {"select", [](Call& c) { return selection_of(c, c.self()); }},
      {"split split_with_sizes chunk unsafe_split unsafe_split_with_sizes unsafe_chunk", split},
      {"unbind",
       [](Call& c) {
         Results slices;
         const int64_t axis = c.self().axis(c.integer("dim"));
         for (int64_t i = 0; std::cmp_less(i, c.results()); ++i)
           slices.push_back(gather(c.self(), axis, c.builder().scalar(i)));
         return slices;
       }},
      {"diagonal", [](Call& c) { return diagonal_of(c, c.self(), c.result_sizes()); }},
      {"unfold", take_windows},
      {"as_strided", take_strided},
  };
}

Rules factory_rules() {
  return {
      // What is uninitialised may as well be zeros.
      {"zero zeros zeros_like new_zeros empty empty_like empty_strided new_empty new_empty_strided",
       [](Call& c) { return fill_result(c, c.builder().constant(0, c.dtype())); }},
      {"resize resize_as",
       [](Call& c) {
         const Operand x = self_alone(c);
         return x.sizes == c.result_sizes() ? Term(x)
                                            : fill_result(c, c.builder().constant(0, c.dtype()));
       }},
      {"ones ones_like new_ones",
       [](Call& c) { return fill_result(c, c.builder().constant(1, c.dtype())); }},
      {"full full_like new_full",
       [](Call& c) { return fill_result(c, c.term("fill_value", c.dtype())); }},
      {"fill", [](Call& c) { return fill_result(c, c.term("value", c.dtype())); }},
      {"scalar_tensor", [](Call& c) { return c.term("s", c.dtype()); }},
      {"copy",
       [](Call& c) {
         c.ignore({"self"});
         const Operand from = c.tensor("src").to(c.dtype());
         return from.sizes == c.result_sizes() ? Term(from) : expand(from, c.result_sizes());
       }},
      {"tril_indices triu_indices", list_triangle},
      {"eye",
       [](Call& c) {
         c.ignore_rest();
         const Sizes sizes = c.result_sizes();
         return equal(unsqueeze(arange(c.builder(), sizes[0]), {1}), arange(c.builder(), sizes[1]));
       }},
  };
}

}  // namespace

Rules shape_rules() {
  const Rules rules{
      {"cat stack", join},
      {"repeat",
       [](Call& c) {
         const Sizes repeats = c.sizes("repeats");
         return op("Tile",
                   {unsqueeze(c.self(), axes_between(0, std::ssize(repeats) - c.self().rank())),
                    repeats});
       }},
      {"flip",
       [](Call& c) {
         const Operand x = c.self();
         Term result = x;
         for (const int64_t dim : c.integers("dims")) {
           if (x.rank() > 0) result = slice(result, x.axis(dim), -1, -kToTheEnd, -1);
         }
         return result;
       }},
      {"roll", roll},
      {"slice_scatter",
       [](Call& c) {
         return scatter_into_view(c.self(), c.tensor("src"),
                                  [&](const Operand& x) { return slice_of(c, x); });
       }},
      {"select_scatter",
       [](Call& c) {
         return scatter_into_view(c.self(), c.tensor("src"),
                                  [&](const Operand& x) { return selection_of(c, x); });
       }},
      {"diagonal_scatter",
       [](Call& c) {
         const Operand source = c.tensor("src");
         return scatter_into_view(
             c.self(), source, [&](const Operand& x) { return diagonal_of(c, x, source.sizes); });
       }},
      {"diagonal_copy", [](Call& c) { return diagonal_of(c, c.self(), c.result_sizes()); }},
      {"fill_diagonal",
       [](Call& c) {
         const Operand x = c.self();
         const Term rows = unsqueeze(arange(c.builder(), x.size(0)), axes_after(0, x.rank()));
         Term is_on = equal(rows, arange(c.builder(), x.size(-1)));
         for (int64_t axis = 1; axis + 1 < x.rank(); ++axis)
           is_on = is_on & equal(rows, unsqueeze(arange(c.builder(), x.size(axis)),
                                                 axes_after(axis, x.rank())));
         return where(is_on, c.term("fill_value", x.dtype), x);
       }},
      {"diag_embed",
       [](Call& c) {
         const Operand zeros{filled(c.builder(), 0, c.dtype(), c.result_sizes()), c.result_sizes()};
         return scatter_into_view(
             zeros, c.self(), [&](const Operand& x) { return diagonal_of(c, x, c.self().sizes); });
       }},
      {"tril triu",
       [](Call& c) {
         return op("Trilu", {c.self(), c.term("diagonal", at::kLong)},
                   {{"upper", int64_t{c.name() == "triu"}}});
       }},
      {"pad constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d "
       "replication_pad2d replication_pad3d",
       pad},
      {"pixel_shuffle",
       [](Call& c) {
         const Operand x = c.self();
         const int64_t n = c.integer("upscale_factor");
         return shuffle_pixels(c, {x.size(-3) / (n * n), n, n, x.size(-2), x.size(-1)},
                               {0, 3, 1, 4, 2});
       }},
      {"pixel_unshuffle",
       [](Call& c) {
         const Operand x = c.self();
         const int64_t n = c.integer("downscale_factor");
         return shuffle_pixels(c, {x.size(-3), x.size(-2) / n, n, x.size(-1) / n, n},
                               {0, 2, 4, 1, 3});
       }},
      {"channel_shuffle",
       [](Call& c) {
         const Operand x = c.self();
         const Formula groups = c.size("groups");
         const Term channels =
             permute(positions(c.builder(), {groups, x.size(1) / groups}), {1, 0});
         return gather(x, 1, flatten(channels));
       }},
  };
  const Rules ranges{{"arange", count_up}, {"linspace logspace", space_evenly}};
  return keeping_dtype(
      joined({also_complex(joined({rules, view_rules(), factory_rules()})), ranges}));
}

}  // namespace blockgraph::detail::lowering
