// Rules for attention, recurrent layers and packed sequences.

#include "blockgraph/lazy/onnx/rules.h"

namespace blockgraph::detail::lowering {
namespace {

/// Gives each group of the query's heads a copy of the head that it shares.
Operand repeat_heads(const Operand& x, const Formula& heads) {
  if (x.size(-3) == heads) return x;
  Sizes grouped = x.sizes;
  grouped.insert(grouped.end() - 2, heads / x.size(-3));
  Sizes sizes = x.sizes;
  sizes[x.axis(-3)] = heads;
  return {reshape(expand(unsqueeze(x, {-3}), grouped), sizes), sizes};
}

/// ONNX Runtime fuses the transpose and the scale into the first product.
Results attend(Call& c) {
  Builder& builder = c.builder();
  const Operand query = c.tensor("query");
  const Operand key = c.tensor("key");
  const Operand value = c.tensor("value");
  const bool shares_heads = c.flag("enable_gqa");
  const auto for_each_head = [&](const Operand& x) {
    return shares_heads ? repeat_heads(x, query.size(-3)) : x;
  };
  const Formula& width = query.size(-1);
  const Term scale = c.has("scale") ? c.term("scale", query.dtype)
                     : width.constant()
                         ? builder.constant(1 / std::sqrt(*width.constant()), query.dtype)
                         : cast(1 / op("Sqrt", {builder.scalar(width, at::kFloat)}), query.dtype);
  Operand keys = for_each_head(key);
  std::swap(keys.sizes[key.rank() - 1], keys.sizes[key.rank() - 2]);
  Term scores = matrix_product(query, {move_axis(keys, key.rank(), key.rank() - 1, key.rank() - 2),
                                       keys.sizes}) *
                scale;

  // The mask is both a boolean one, of what a query may see, and numbers that are added.
  Term sees;
  if (c.flag("is_causal"))
    sees = ~less(unsqueeze(arange(builder, query.size(-2)), {1}), arange(builder, key.size(-2)));
  const Operand mask = c.tensor("attn_mask");
  const bool adds = mask && mask.dtype != at::kBool;
  if (mask) {
    const Term open = adds ? ~(is_infinite(mask) & less(mask, 0)) : Term(mask);
    sees = sees ? sees & open : open;
  }
  // libtorch gives zeros for a query that may see no key. Its softmax would be NaN, which not every
  // engine lets a Where replace, so such a query sees all keys here.
  const Term is_blind =
      mask ? ~any_over(sees, {mask.rank() > 0 ? Axes{-1} : Axes{}, 0, true}) : Term();
  if (sees) {
    const Term zero = builder.constant(0, query.dtype);
    const Term bias = where(sees, adds ? cast(mask, query.dtype) : zero, -kInfinity);
    scores = scores + (mask ? where(is_blind, zero, bias) : bias);
  }
  if (!c.is("dropout_p", 0)) throw Unsupported("has no rule where it is told to drop");
  Sizes sizes = c.result_sizes();
  sizes.back() = key.size(-2);
  const Term result =
      matrix_product({op("Softmax", {scores}, {{"axis", -1}}), sizes}, for_each_head(value));
  return mask ? where(is_blind, 0, result) : result;
}

/// Returns which places of [time, batch] hold an element, from the batch sizes of a packed
/// sequence.
Term filled_places(const Term& batch_sizes, const Formula& batch) {
  return less(arange(*batch_sizes.builder, batch), unsqueeze(batch_sizes, {1}));
}

/// Returns the rows of `x`, which is [time, batch, ...], at those places.
Term packed(const Term& x, const Term& is_filled) {
  return op("GatherND", {x, permute(positions_of_true(is_filled), {1, 0})});
}

/// Puts the rows of `data` at those places, and `padding` at the others.
Term unpacked(const Operand& data, const Term& is_filled, const Term& padding) {
  Sizes row = data.sizes;
  row[0] = 1;
  const Term flags = cast(flatten(is_filled), at::kLong);
  const Term places = op("CumSum", {flags, data.builder->scalar(0)}) * flags;
  return gather(concat({expand(padding, row), data}, 0), 0,
                op("Reshape", {places, shape_of(is_filled)}));
}

Results pack_sequences(Call& c) {
  const Operand x = c.self();
  const Term lengths = c.tensor("lengths");
  const Term steps = arange(reduce("ReduceMax", lengths, {0}, false));
  const Term is_filled = less(unsqueeze(steps, {1}), lengths);
  return {packed(c.flag("batch_first") ? move_axis(x, x.rank(), 0, 1) : Term(x), is_filled),
          reduce("ReduceSum", cast(is_filled, at::kLong), {1}, false)};
}

Results pad_sequences(Call& c) {
  c.ignore({"total_length"});
  const Operand data = c.self();
  const bool is_batch_first = c.flag("batch_first");
  const Formula length = c.result_sizes()[is_batch_first ? 1 : 0];
  const Term more = filled(c.builder(), 0, at::kLong, {length});
  const Term is_filled = filled_places(
      slice(concat({c.tensor("batch_sizes"), more}, 0), 0, 0, length), c.result_sizes(1)[0]);
  const Term x = unpacked(data, is_filled, c.term("padding_value", data.dtype));
  return {is_batch_first ? move_axis(x, data.rank() + 1, 0, 1) : x,
          reduce("ReduceSum", cast(is_filled, at::kLong), {0}, false)};
}

/// One kind of recurrent layer in ONNX's terms.
struct Recurrence {
  std::string_view type;
  /// For each of ONNX's gates, its position among libtorch's.
  Axes gates;
  OnnxAttributes attributes;
};

Recurrence recurrence_of(const std::string& name, int64_t directions) {
  if (name == "lstm") return {"LSTM", {0, 3, 1, 2}, {}};
  if (name == "gru") return {"GRU", {1, 0, 2}, {{"linear_before_reset", 1}}};
  const std::vector<std::string> activations(directions, name == "rnn_relu" ? "Relu" : "Tanh");
  return {"RNN", {0}, {{"activations", activations}}};
}

Results recur(Call& c) {
  if (c.flag("train") && !c.is("dropout", 0))
    throw Unsupported("has no rule where it is told to train");
  c.ignore({"dropout"});
  const int64_t directions = c.flag("bidirectional") ? 2 : 1;
  const int64_t tensors_each = c.flag("has_biases") ? 4 : 2;
  const std::vector<Operand> parameters = c.tensors("params");
  const std::vector<Operand> initial =
      c.name() == "lstm" ? c.tensors("hx") : std::vector{c.tensor("hx")};
  const auto hidden = initial[0].size(-1).constant();
  if (!hidden) throw Unsupported("has no rule where the hidden size follows a named dimension");
  Recurrence recurrence = recurrence_of(c.name(), directions);
  recurrence.attributes.insert(
      recurrence.attributes.end(),
      {{"hidden_size", *hidden}, {"direction", directions == 2 ? "bidirectional" : "forward"}});

  // Returns a layer's parameters at these positions, with ONNX's order of gates and a row a
  // direction.
  const auto stacked = [&](int64_t layer, const Axes& positions) {
    std::vector<Term> rows;
    for (int64_t direction = 0; direction < directions; ++direction) {
      std::vector<Term> gates;
      for (const int64_t position : positions) {
        const Term& all = parameters[(layer * directions + direction) * tensors_each + position];
        for (const int64_t gate : recurrence.gates)
          gates.push_back(slice(all, 0, gate * *hidden, (gate + 1) * *hidden));
      }
      rows.push_back(unsqueeze(concat(gates, 0), {0}));
    }
    return concat(rows, 0);
  };

  const Axes order = c.flag("batch_first") ? Axes{1, 0, 2} : Axes{0, 1, 2};
  Term x = permute(c.self(), order);
  Term is_filled;
  Term lengths;
  if (c.has("batch_sizes")) {
    is_filled = filled_places(c.tensor("batch_sizes"), initial[0].size(1));
    lengths = reduce("ReduceSum", cast(is_filled, at::kInt), {0}, false);
    x = unpacked(c.self(), is_filled, c.builder().constant(0, x.dtype));
  }
  // ONNX Runtime's recurrent kernels turn NaN into a number. In libtorch it reaches all later
  // steps, and with a second layer that goes backwards also the earlier ones.
  const Term has_nan = cast(any_over(is_nan(x), {{2}, 0, true}), at::kInt);
  const auto is_reached = [&](int64_t backwards) {
    return less(0, op("CumSum", {has_nan, c.builder().scalar(0)}, {{"reverse", backwards}}));
  };
  const Term has_any = less(0, reduce("ReduceSum", has_nan, {0}, true));
  Term is_spoiled = is_reached(0);
  if (directions == 2) {
    is_spoiled =
        c.integer("num_layers") > 1
            ? has_any
            : where(less(arange(c.builder(), 2 * *hidden), *hidden), is_spoiled, is_reached(1));
  }
  // They also stop the process on an empty batch, so one that may be empty gets one more sequence.
  const bool adds_sequence = !is_filled && c.builder().may_be_zero(initial[0].size(1));
  const auto with_extra = [&](const Term& term) {
    return adds_sequence ? op("Pad", {term, Sizes{0, 0, 0, 0, 1, 0}}) : term;
  };
  const auto without_extra = [&](const Term& term) {
    return adds_sequence ? slice(term, 1, 0, -1) : term;
  };
  x = with_extra(x);
  std::vector<std::vector<Term>> last(initial.size());
  for (int64_t layer = 0; layer < c.integer("num_layers"); ++layer) {
    const auto state = [&](size_t which) {
      return which < initial.size() ? slice(with_extra(initial[which]), 0, layer * directions,
                                            (layer + 1) * directions)
                                    : Term();
    };
    const std::vector<Term> outputs =
        ops_as(std::vector(1 + initial.size(), x.dtype), recurrence.type,
               {x, stacked(layer, {0}), stacked(layer, {1}),
                tensors_each == 4 ? stacked(layer, {2, 3}) : Term(), lengths, state(0), state(1)},
               recurrence.attributes);
    // A size of 0 stands for the one that the tensor has.
    x = op("Reshape", {permute(outputs[0], {0, 2, 1, 3}), Sizes{0, 0, directions * *hidden}});
    for (size_t which = 0; which < last.size(); ++which) last[which].push_back(outputs[1 + which]);
  }
  x = where(is_spoiled, std::nan(""), without_extra(x));
  Results results = is_filled ? packed(x, is_filled) : permute(x, order);
  for (const std::vector<Term>& layers : last)
    results.push_back(where(has_any, std::nan(""), without_extra(concat(layers, 0))));
  return results;
}

}  // namespace

Rules sequence_rules() {
  return {{"scaled_dot_product_attention", attend},
          {"lstm gru rnn_tanh rnn_relu", recur},
          {"_pack_padded_sequence", pack_sequences},
          {"_pad_packed_sequence", pad_sequences}};
}

}  // namespace blockgraph::detail::lowering
