// Folds what scales and shifts each channel of a layer's result into the layer's weights.

#include <ranges>

#include "blockgraph/lazy/graph/type_checks.h"
#include "blockgraph/lazy/inference/inference_steps.h"

namespace blockgraph::detail {
namespace {

/// A layer whose weight and bias are literals.
struct Layer {
  size_t weight_position = 1, bias_position = 2;
  /// The dimension of the output channels in the weight, and in the result.
  int64_t weight_dim = 0, result_dim = 1;
  int64_t groups = 1;
};

/// x * scale + shift for each channel, in double precision.
struct Affine {
  at::Tensor scale, shift;
};

std::optional<Layer> layer_of(const Draft& draft, const NodeData& node) {
  if (node.kind != NodeData::Kind::kOp || !node.writes.empty() || node.outputs.size() != 1 ||
      node.modes.any_autocast())
    return std::nullopt;
  const auto rank = std::ssize(draft[node.outputs[0]].type.sizes);
  const auto is_one = [&](size_t position) {
    return node.arguments[position].constant.toScalar().equal(1);
  };
  Layer layer;
  if (node.is("linear")) {
    layer.result_dim = rank - 1;
  } else if (node.is("addmm") && node.arguments.size() == 5 && is_one(3) && is_one(4)) {
    layer = {.weight_position = 2, .bias_position = 0, .weight_dim = 1};
  } else if (node.has(Fact::kTransposedConvolution)) {
    layer = {.weight_dim = 1, .groups = node.arguments[6].constant.toInt()};
  } else if (!node.is("conv1d") && !node.is("conv2d") && !node.is("conv3d")) {
    return std::nullopt;
  }
  const at::Tensor weight = literal_of(draft, tensor_argument(node, layer.weight_position));
  const ValueId bias_id = tensor_argument(node, layer.bias_position);
  const at::Tensor bias = literal_of(draft, bias_id);
  const bool fits = weight.defined() && weight.has_storage() && weight.is_floating_point() &&
                    weight.dim() == (node.is("linear") ? 2 : rank) &&
                    (bias_id == kNoValue || (bias.defined() && bias.dim() == 1));
  return fits ? std::optional(layer) : std::nullopt;
}

/// What `node` does to `value`, if that is affine in each channel.
std::optional<Affine> affine_of(const Draft& draft, const NodeData& node, ValueId value,
                                int64_t dim) {
  const TensorType& type = draft[value].type;
  if (node.kind != NodeData::Kind::kOp || !node.writes.empty() || node.outputs.size() != 1 ||
      difference(draft[node.outputs[0]].type, type))
    return std::nullopt;
  for (const ValueId input : node.inputs) {
    if (input != value && !literal_of(draft, input).defined()) return std::nullopt;
  }
  const auto filled = [&](double number) {
    return at::full({type.sizes[dim]}, number, at::dtype(at::kDouble).device(type.device));
  };
  const auto get = [&](size_t position, double absent) {
    const at::Tensor tensor = literal_of(draft, tensor_argument(node, position));
    return tensor.defined() ? tensor.to(type.device, at::kDouble) : filled(absent);
  };
  if (std::ranges::count(node.inputs, value) != 1) return std::nullopt;
  if (node.is("batch_norm")) {
    if (dim != 1 || node.arguments[5].constant.toBool() || node.inputs[0] != value)
      return std::nullopt;
    const at::Tensor scale = get(1, 1) / (get(4, 1) + node.arguments[7].constant.toDouble()).sqrt();
    return Affine{scale, get(2, 0) - get(3, 0) * scale};
  }
  const bool adds = node.is("add") && node.arguments[2].constant.toScalar().equal(1);
  if ((!adds && !node.is("mul")) || node.inputs.size() != 2) return std::nullopt;
  const at::Tensor operand = get(node.inputs[0] == value ? 1 : 0, 0);
  const int64_t own_dim = dim - (std::ssize(type.sizes) - operand.dim());
  if (operand.numel() != 1 && (own_dim < 0 || operand.size(own_dim) != operand.numel()))
    return std::nullopt;
  const at::Tensor each = operand.reshape(-1) + filled(0);
  return adds ? Affine{filled(1), each} : Affine{each, filled(0)};
}

at::Tensor scaled(const at::Tensor& weight, const Layer& layer, const at::Tensor& scale) {
  // The weight of a transposed convolution is [groups * inputs, outputs of a group, ...].
  const at::Tensor grouped = weight.unflatten(0, {layer.groups, -1});
  at::DimVector shape(grouped.dim(), 1);
  shape[0] = layer.groups;
  shape[layer.weight_dim + 1] = -1;
  return at::empty_like(weight).copy_((grouped * scale.view(shape)).flatten(0, 1));
}

}  // namespace

void fold_into_layers(Draft& draft) {
  for (const NodeId id : draft.refresh()) {
    const auto layer = draft.is_erased(id) ? std::nullopt : layer_of(draft, draft[id]);
    if (!layer) continue;
    NodeData node = draft[id];
    std::vector<NodeId> folded;
    std::optional<Affine> all;
    ValueId result = node.outputs[0];
    for (auto next = sole_reader(draft, result); next; next = sole_reader(draft, result)) {
      const auto step = affine_of(draft, draft[*next], result, layer->result_dim);
      // An infinite weight would turn sums of either sign into NaN.
      if (!step || !step->scale.isfinite().all().item<bool>()) break;
      all = all ? Affine{all->scale * step->scale, all->shift * step->scale + step->shift} : step;
      folded.push_back(*next);
      result = draft[*next].outputs[0];
    }
    if (!all) continue;
    const ValueData weight = draft[tensor_argument(node, layer->weight_position)];
    const at::Tensor bias = literal_of(draft, tensor_argument(node, layer->bias_position));
    const at::Tensor shift = bias.defined() ? bias * all->scale + all->shift : all->shift;
    node.arguments[layer->weight_position].values = {draft.add_constant(
        scaled(weight.source.kept, *layer, all->scale), weight.name, weight.role)};
    node.arguments[layer->bias_position] = {
        .kind = Argument::Kind::kTensor,
        .values = {draft.add_constant(shift.to(weight.type.dtype))}};
    Draft::Batch batch = draft.begin_batch(id);
    draft.rewire(result, draft.emit(batch, std::move(node), TensorType(draft[result].type)));
    for (const NodeId old : folded | std::views::reverse) draft.erase(old);
    draft.erase(id);
  }
}

}  // namespace blockgraph::detail
