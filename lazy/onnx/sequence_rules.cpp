// Rules for attention and recurrent layers.

#include "blockgraph/lazy/onnx/rules.h"

namespace blockgraph::detail::lowering {
namespace {

/// Gives each group of the query's heads a copy of the head that it shares.
Term repeat_heads(const Operand& x, const Formula& heads) {
  if (x.size(-3) == heads) return x;
  Sizes grouped = x.sizes;
  grouped.insert(grouped.end() - 2, heads / x.size(-3));
  Sizes sizes = x.sizes;
  sizes[x.axis(-3)] = heads;
  return reshape(expand(unsqueeze(x, {-3}), grouped), sizes);
}

/// ONNX Runtime fuses the transpose and the scale into the first product.
Results attend(Call& c) {
  Builder& builder = c.builder();
  const Operand query = c.tensor("query");
  const Operand key = c.tensor("key");
  const Operand value = c.tensor("value");
  const bool shares_heads = c.flag("enable_gqa");
  const auto for_each_head = [&](const Operand& x) {
    return shares_heads ? repeat_heads(x, query.size(-3)) : Term(x);
  };
  const Formula& width = query.size(-1);
  const Term scale = c.has("scale") ? c.term("scale", query.dtype)
                     : width.constant()
                         ? builder.constant(1 / std::sqrt(*width.constant()), query.dtype)
                         : cast(1 / op("Sqrt", {builder.scalar(width, at::kFloat)}), query.dtype);
  const Term keys = move_axis(for_each_head(key), key.rank(), key.rank() - 1, key.rank() - 2);
  Term scores = op("MatMul", {query, keys}) * scale;

  const auto as_bias = [&](const Term& mask) {
    return mask.dtype == at::kBool ? where(mask, builder.constant(0, query.dtype), -kInfinity)
                                   : cast(mask, query.dtype);
  };
  Term bias;
  if (c.flag("is_causal"))
    bias = as_bias(
        ~less(unsqueeze(arange(builder, query.size(-2)), {1}), arange(builder, key.size(-2))));
  const Operand mask = c.tensor("attn_mask");
  if (mask) bias = bias ? bias + as_bias(mask) : as_bias(mask);
  if (bias) scores = scores + bias;
  const Term result = op("MatMul", {op("Softmax", {scores}, {{"axis", -1}}), for_each_head(value)});
  if (!mask) return result;
  // libtorch gives zeros for a query that may see no key, where the softmax gives NaN.
  return where(
      equal(reduce("ReduceMax", bias, mask.rank() > 0 ? Axes{-1} : Axes{}, true), -kInfinity), 0,
      result);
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
  c.ignore({"dropout", "train"});
  const Operand input = c.tensor("input");
  if (!input) throw Unsupported("has no rule for packed sequences (pass the padded ones)");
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

  const bool is_batch_first = c.flag("batch_first");
  const Axes order = is_batch_first ? Axes{1, 0, 2} : Axes{0, 1, 2};
  Term x = permute(input, order);
  std::vector<std::vector<Term>> last(initial.size());
  for (int64_t layer = 0; layer < c.integer("num_layers"); ++layer) {
    const auto state = [&](size_t which) {
      return which < initial.size()
                 ? slice(initial[which], 0, layer * directions, (layer + 1) * directions)
                 : Term();
    };
    const std::vector<Term> outputs =
        ops_as(std::vector(1 + initial.size(), x.dtype), recurrence.type,
               {x, stacked(layer, {0}), stacked(layer, {1}),
                tensors_each == 4 ? stacked(layer, {2, 3}) : Term(), Term(), state(0), state(1)},
               recurrence.attributes);
    x = reshape(permute(outputs[0], {0, 2, 1, 3}),
                {input.size(order[0]), input.size(order[1]), directions * *hidden});
    for (size_t which = 0; which < last.size(); ++which) last[which].push_back(outputs[1 + which]);
  }
  Results results = permute(x, order);
  for (const std::vector<Term>& layers : last) results.push_back(concat(layers, 0));
  return results;
}

}  // namespace

std::vector<Rule> sequence_rules() {
  return {{"scaled_dot_product_attention", attend}, {"lstm gru rnn_tanh rnn_relu", recur}};
}

}  // namespace blockgraph::detail::lowering
