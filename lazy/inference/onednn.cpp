// Maps products and convolutions to the oneDNN ops that libtorch carries.

#include <ATen/Context.h>

#include <ranges>
#include <unordered_set>

#include "blockgraph/lazy/graph/type_checks.h"
#include "blockgraph/lazy/inference/inference_steps.h"
#include "blockgraph/lazy/run/plan.h"
#include "blockgraph/lazy/run/replay.h"
#include "blockgraph/scope/logger.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

using c10::IValue;

at::Tensor call_op(KnownOp op, torch::jit::Stack stack) {
  op.handle().callBoxed(stack);
  return stack[0].toTensor();
}

bool suits_onednn(const Draft& draft, const NodeData& node) {
  return !node.modes.any_autocast() && std::ranges::all_of(node.inputs, [&](ValueId id) {
    const TensorType& type = draft[id].type;
    return type.dtype == at::kFloat && type.device.is_cpu() && type.numel() > 0 &&
           !is_written(draft, id) && type.strides.size() == type.sizes.size();
  });
}

/// What oneDNN does to a result before it stores it.
struct Epilogue {
  /// The nodes that the fused op replaces, in order.
  std::vector<NodeId> nodes;
  ValueId result = kNoValue;
  ValueId added = kNoValue;
  std::string activation = "none";
  c10::List<std::optional<at::Scalar>> scalars;
  std::string algorithm;
};

/// The other operand of a plain `result + other`.
std::optional<ValueId> addend_of(const Draft& draft, NodeId id, ValueId result) {
  const NodeData& node = draft[id];
  if (!node.is("add") || node.inputs.size() != 2 ||
      !node.arguments[2].constant.toScalar().equal(1) || !suits_onednn(draft, node) ||
      draft[node.outputs[0]].type.sizes != draft[result].type.sizes) {
    return std::nullopt;
  }
  return node.inputs[node.inputs[0] == result ? 1 : 0];
}

void take(Epilogue& epilogue, const Draft& draft, NodeId node) {
  epilogue.nodes.push_back(node);
  epilogue.result = draft[node].outputs[0];
}

void take_residual(Epilogue& epilogue, const Draft& draft,
                   const std::unordered_set<NodeId>& taken) {
  const auto next = sole_reader(draft, epilogue.result);
  const auto other =
      next && !taken.contains(*next) ? addend_of(draft, *next, epilogue.result) : std::nullopt;
  if (!other || draft[*other].type.sizes != draft[epilogue.result].type.sizes) return;
  epilogue.added = *other;
  take(epilogue, draft, *next);
}

void take_activation(Epilogue& epilogue, const Draft& draft) {
  // oneDNN's relu and clamp turn NaN into a number, so those stay ops of their own, in place.
  constexpr auto kNames =
      std::to_array<std::pair<KnownOp, const char*>>({{KnownOp("gelu"), "gelu"},
                                                      {KnownOp("silu"), "swish"},
                                                      {KnownOp("sigmoid"), "sigmoid"},
                                                      {KnownOp("tanh"), "tanh"},
                                                      {KnownOp("hardswish"), "hardswish"},
                                                      {KnownOp("leaky_relu"), "leaky_relu"}});
  const auto next = sole_reader(draft, epilogue.result);
  if (!next || !draft.is_pure(*next)) return;
  const auto name =
      std::ranges::find_if(kNames, [&](const auto& entry) { return draft[*next].is(entry.first); });
  if (name == kNames.end() || epilogue.added != kNoValue) return;
  if (draft[*next].is("leaky_relu") && draft[*next].arguments[1].constant.toScalar().equal(0))
    return;
  epilogue.activation = name->second;
  for (const Argument& argument : std::span(draft[*next].arguments).subspan(1)) {
    if (argument.constant.isString()) epilogue.algorithm = argument.constant.toStringRef();
    if (argument.constant.isScalar())
      epilogue.scalars.push_back(argument.constant.toScalar().toDouble());
  }
  take(epilogue, draft, *next);
}

/// input * weight^T + bias, however it was written.
struct Product {
  ValueId input = kNoValue, weight = kNoValue, bias = kNoValue;
  bool transposed = true;
};

std::optional<Product> product_of(const Draft& draft, const NodeData& node) {
  std::optional<Product> product;
  if (!node.writes.empty()) return product;
  if (node.is("linear"))
    product = {node.inputs[0], node.inputs[1], tensor_argument(node, 2), false};
  if ((node.is("matmul") || node.is("mm")) && node.arguments.size() == 2)
    product = {node.inputs[0], node.inputs[1]};
  if (node.is("addmm") && node.arguments.size() == 5 &&
      node.arguments[3].constant.toScalar().equal(1) &&
      node.arguments[4].constant.toScalar().equal(1)) {
    product = {node.inputs[1], node.inputs[2], node.inputs[0]};
  }
  if (!product || !suits_onednn(draft, node) || draft[product->input].type.sizes.size() < 2)
    return std::nullopt;
  const at::Tensor weight = literal_of(draft, product->weight);
  return weight.defined() && weight.dim() == 2 ? product : std::nullopt;
}

bool is_bias_of(const Draft& draft, ValueId bias, ValueId result) {
  const at::Tensor tensor = literal_of(draft, bias);
  return tensor.defined() && tensor.dim() == 1 &&
         tensor.size(0) == draft[result].type.sizes.back() && tensor.is_contiguous();
}

std::function<void()> run_on_samples(const Draft& draft, std::span<const NodeId> nodes,
                                     ValueId result) {
  const auto plan = std::make_shared<Plan>(draft.graph(), nodes, std::span(&result, 1));
  std::vector<at::Tensor> sources;
  for (const ValueId source : plan->sources()) {
    const at::Tensor literal = literal_of(draft, source);
    sources.push_back(literal.defined() ? literal : sample_of(draft[source].type));
  }
  return [=] { plan->run(sources); };
}

ValueId emit_linear(Draft& draft, const Product& product, const Epilogue& epilogue) {
  const ValueData weight = draft[product.weight];
  const TensorType& input = draft[product.input].type;
  const at::Tensor matrix = product.transposed ? weight.source.kept.t() : weight.source.kept;
  const ValueId packed =
      draft.add_constant(call_op("mkldnn::_reorder_linear_weight",
                                 {matrix.contiguous(), input.numel() / input.sizes.back()}),
                         weight.name, weight.role);
  const NodeData& first = draft[epilogue.nodes[0]];
  NodeData node =
      epilogue.added != kNoValue
          ? make_node(KnownOp("mkldnn::_linear_pointwise").handle("binary"), first,
                      {product.input, epilogue.added, packed, product.bias, IValue("add")})
          : make_node(KnownOp("mkldnn::_linear_pointwise").handle(), first,
                      {product.input, packed, product.bias, IValue(epilogue.activation),
                       IValue(epilogue.scalars), IValue(epilogue.algorithm)});
  Draft::Batch batch = draft.begin_batch(epilogue.nodes.back());
  batch.site = first.site;
  return draft.emit(batch, std::move(node), TensorType(draft[epilogue.result].type));
}

class ChannelsLast {
 public:
  explicit ChannelsLast(Draft& draft) : draft_(draft) {}

  bool run() {
    const std::vector<NodeId> order = draft_.refresh();
    for (const NodeId id : order) match_convolution(id);
    for (const NodeId id : order) {
      if (const auto fused = fused_.find(id); fused != fused_.end()) {
        emit_convolution(fused->second);
      } else if (!taken_.contains(id) && can_follow(draft_[id])) {
        emit_follower(id);
      }
    }
    return !fused_.empty();
  }

 private:
  static TensorType channels_last(TensorType type) {
    type.strides = at::DimVector(c10::get_channels_last_strides_2d(at::IntArrayRef(type.sizes)));
    return type;
  }

  void match_convolution(NodeId id) {
    const NodeData& node = draft_[id];
    const auto is_literal = [&](ValueId value) { return literal_of(draft_, value).defined(); };
    if (!node.is("conv2d") || !node.arguments[4].constant.isIntList() ||
        !suits_onednn(draft_, node) || draft_[node.inputs[0]].type.sizes.size() != 4 ||
        !std::all_of(node.inputs.begin() + 1, node.inputs.end(), is_literal) ||
        (node.inputs.size() > 2 && !literal_of(draft_, node.inputs[2]).is_contiguous())) {
      return;
    }
    Epilogue epilogue;
    take(epilogue, draft_, id);
    take_residual(epilogue, draft_, taken_);
    take_activation(epilogue, draft_);
    taken_.insert(epilogue.nodes.begin(), epilogue.nodes.end());
    fused_.emplace(epilogue.nodes.back(), epilogue);
  }

  ValueId convert(Draft::Batch& batch, ValueId value, const TensorType& type,
                  at::MemoryFormat format, const NodeData& like) {
    if (!difference(draft_[value].type, type)) return value;
    return draft_.emit(batch, make_node(KnownOp("clone").handle(), like, {value, IValue(format)}),
                       type);
  }

  ValueId proxy_of(Draft::Batch& batch, ValueId value, const NodeData& like) {
    const auto [converted, is_new] = channels_last_.try_emplace(value);
    if (is_new)
      converted->second = convert(batch, value, channels_last(draft_[value].type),
                                  at::MemoryFormat::ChannelsLast, like);
    return converted->second;
  }

  /// The readers get a copy in the traced layout, which goes if they all take the converted
  /// instead.
  void replace(Draft::Batch& batch, const NodeData& node, std::span<const NodeId> old,
               ValueId result) {
    const TensorType type = draft_[result].type;
    const bool written = is_written(draft_, result);
    const ValueId converted = draft_.emit(batch, node, channels_last(type));
    const ValueId plain = convert(batch, converted, type, at::MemoryFormat::Contiguous, node);
    if (!written) channels_last_[plain] = converted;
    draft_.rewire(result, plain);
    for (const NodeId id : std::views::reverse(old)) draft_.erase(id);
  }

  void emit_convolution(const Epilogue& epilogue) {
    const NodeData convolution = draft_[epilogue.nodes[0]];
    Draft::Batch batch = draft_.begin_batch(epilogue.nodes.back());
    batch.site = convolution.site;
    const auto pair = [&](size_t position) {
      std::vector<int64_t> values = convolution.arguments[position].constant.toIntVector();
      values.resize(2, values[0]);
      return IValue(values);
    };
    const IValue stride = pair(3);
    const IValue padding = pair(4);
    const IValue dilation = pair(5);
    const IValue groups = convolution.arguments[6].constant;
    const ValueData weight = draft_[convolution.inputs[1]];
    const ValueId input = proxy_of(batch, convolution.inputs[0], convolution);
    const ValueId packed =
        draft_.add_constant(call_op("mkldnn::_reorder_convolution_weight",
                                    {weight.source.kept, padding, stride, dilation, groups,
                                     at::IntArrayRef(draft_[input].type.sizes)}),
                            weight.name, weight.role);
    const ValueId bias = tensor_argument(convolution, 2);
    const IValue activation(epilogue.activation);
    const IValue scalars(epilogue.scalars);
    const IValue algorithm(epilogue.algorithm);
    NodeData node;
    if (epilogue.added == kNoValue) {
      node = make_node(
          KnownOp("mkldnn::_convolution_pointwise").handle(), convolution,
          {input, packed, bias, padding, stride, dilation, groups, activation, scalars, algorithm});
    } else {
      // By now the add may read another value than when it was matched.
      const ValueId added = proxy_of(
          batch, *addend_of(draft_, epilogue.nodes[1], convolution.outputs[0]), convolution);
      node = make_node(KnownOp("mkldnn::_convolution_pointwise").handle("binary"), convolution,
                       {input, added, packed, bias, padding, stride, dilation, groups,
                        IValue("add"), IValue(), IValue(), scalars, IValue()});
    }
    replace(batch, node, epilogue.nodes, epilogue.result);
  }

  bool can_follow(const NodeData& node) const {
    return node.kind == NodeData::Kind::kOp && node.writes.empty() && !node.random &&
           node.results.size() == 1 &&
           (is_elementwise(*node.op) || node.has(Fact::kKeepsChannelsLast)) &&
           draft_[node.results[0]].type.sizes.size() == 4 && !draft_.alias_of(node.results[0]) &&
           std::ranges::any_of(node.inputs,
                               [&](ValueId id) { return channels_last_.contains(id); });
  }

  void emit_follower(NodeId id) {
    NodeData node = draft_[id];
    for (Argument& argument : node.arguments) {
      for (ValueId& value : argument.values) {
        if (const auto converted = channels_last_.find(value); converted != channels_last_.end())
          value = converted->second;
      }
    }
    Draft::Batch batch = draft_.begin_batch(id);
    replace(batch, node, {&id, 1}, node.results[0]);
  }

  Draft& draft_;
  /// The fused epilogues, by their last node.
  std::unordered_map<NodeId, Epilogue> fused_;
  std::unordered_set<NodeId> taken_;
  /// Maps values to copies with the channels last. Nothing writes to either.
  std::unordered_map<ValueId, ValueId> channels_last_;
};

}  // namespace

bool has_onednn() {
  return at::hasMKLDNN() && at::globalContext().userEnabledMkldnn() &&
         KnownOp("mkldnn::_convolution_pointwise_").find("binary");
}

void pack_linears(Draft& draft) {
  std::map<std::string, bool> is_faster;
  for (const NodeId id : draft.refresh()) {
    auto product = draft.is_erased(id) ? std::nullopt : product_of(draft, draft[id]);
    if (!product) continue;
    Epilogue epilogue;
    take(epilogue, draft, id);
    if (const auto next =
            product->bias == kNoValue ? sole_reader(draft, epilogue.result) : std::nullopt) {
      const auto other = addend_of(draft, *next, epilogue.result);
      if (other && is_bias_of(draft, *other, epilogue.result)) {
        product->bias = *other;
        take(epilogue, draft, *next);
      }
    }
    if (product->bias != kNoValue && !is_bias_of(draft, product->bias, epilogue.result)) continue;
    take_residual(epilogue, draft, {});
    take_activation(epilogue, draft);

    const std::string kind = fmt::format(
        "{} by {}, {} ops, {}", draft[product->input].type.to_string(),
        draft[product->weight].type.to_string(), epilogue.nodes.size(), epilogue.activation);
    const auto [known, is_new] = is_faster.try_emplace(kind, true);
    if (!known->second) continue;
    const size_t mark = draft.mark();
    const ValueId fused = emit_linear(draft, *product, epilogue);
    if (is_new) {
      const std::array actions{run_on_samples(draft, epilogue.nodes, epilogue.result),
                               run_on_samples(draft, {&*draft[fused].producer, 1}, fused)};
      const std::vector<double> times = time_each(actions);
      log(LogLevel::kPhases, "{}: packed, it is {:.2f} times as fast", kind, times[0] / times[1]);
      known->second = times[1] < times[0];
    }
    if (!known->second) {
      draft.revert(mark);
      continue;
    }
    draft.rewire(epilogue.result, fused);
    for (const NodeId node : std::views::reverse(epilogue.nodes)) draft.erase(node);
  }
}

bool pack_convolutions(Draft& draft) { return ChannelsLast(draft).run(); }

}  // namespace blockgraph::detail
