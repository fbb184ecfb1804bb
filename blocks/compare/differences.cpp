#include "blockgraph/blocks/compare/differences.h"

#include <ATen/ATen.h>
#include <torch/nn/module.h>

#include <range/v3/view/iota.hpp>
#include <range/v3/view/zip.hpp>
#include <set>

#include "blockgraph/lazy/graph/type_checks.h"
#include "blockgraph/lazy/tensor/lazy_tensor.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

constexpr double kIncomparable = std::numeric_limits<double>::infinity();

/// Infinities and NaNs have to lie in the same places, and count for nothing else. Nor does a
/// mask's huge number that both have, beside which any difference would look small.
double relative_difference(const at::Tensor& a, const at::Tensor& b) {
  constexpr double kLeastFill = 9999;
  if (!a.sizes().equals(b.sizes())) return kIncomparable;
  if (a.numel() == 0) return 0;
  const at::ScalarType wide = a.is_complex() || b.is_complex() ? at::kComplexDouble : at::kDouble;
  const at::Tensor x = a.to_dense().cpu().to(wide), y = b.to_dense().cpu().to(wide);
  const at::Tensor same = (x == y) | (x.isnan() & y.isnan());
  const auto apart = (x - y).abs().masked_fill(same, 0).max().item<double>();
  if (apart == 0) return 0;
  const auto scale =
      y.abs().masked_fill(~y.isfinite() | (same & (y.abs() >= kLeastFill)), 0).max().item<double>();
  return std::isfinite(apart) && scale > 0 ? apart / scale : kIncomparable;
}

void add_note(std::vector<std::string>& notes, std::string note) {
  if (std::ranges::count(notes, note) == 0) notes.push_back(std::move(note));
}

std::string shapes_text(const at::Tensor& a, const at::Tensor& b) {
  return fmt::format("[{}] against [{}]", fmt::join(a.sizes(), ", "), fmt::join(b.sizes(), ", "));
}

/// A setting as text. One integer stands for a list of equal ones, so such lists are shown as one.
std::string setting_text(const c10::IValue& value) {
  if (value.isDouble()) return fmt::format("{:.7g}", value.toDouble());
  if (value.isString()) return value.toStringRef();
  if (value.isBool()) return fmt::to_string(value.toBool());
  if (value.isIntList()) {
    const std::vector<int64_t> items = value.toIntVector();
    if (std::set(items.begin(), items.end()).size() == 1) return fmt::to_string(items[0]);
  }
  return c10::str(value);
}

/// The nodes that a call runs itself, by their op.
std::map<std::string, std::vector<Node>> own_nodes(const Graph& graph, const BlockCall& call) {
  std::map<std::string, std::vector<Node>> nodes;
  for (const size_t position : ranges::views::iota(call.begin, call.end)) {
    const Node& node = graph.node(NodeId(position));
    std::string_view name = node.op_name();
    if (name.ends_with('_')) name.remove_suffix(1);
    if (&node.scope() == call.scope) nodes[std::string(name)].push_back(node);
  }
  return nodes;
}

}  // namespace

std::optional<double> difference_of_tensors(std::span<const at::Tensor> a,
                                            std::span<const at::Tensor> b, bool in_order,
                                            std::vector<std::string>& notes) {
  if (a.empty() || b.empty()) return std::nullopt;
  std::optional<double> largest;
  if (in_order) {
    if (a.size() != b.size()) {
      add_note(notes, fmt::format("{} tensors against {}", a.size(), b.size()));
      largest = kIncomparable;
    }
    for (const auto& [ours, theirs] : ranges::views::zip(a, b)) {
      if (!ours.sizes().equals(theirs.sizes())) add_note(notes, shapes_text(ours, theirs));
      if (ours.dtype() != theirs.dtype())
        add_note(notes, fmt::format("{} against {}", dtype_name(ours.scalar_type()),
                                    dtype_name(theirs.scalar_type())));
      largest = std::max(largest.value_or(0), ours.is_floating_point() == theirs.is_floating_point()
                                                  ? relative_difference(ours, theirs)
                                                  : kIncomparable);
    }
    return largest;
  }
  const at::Tensor* previous = nullptr;
  for (const at::Tensor& ours : a) {
    std::optional<double> closest;
    const at::Tensor* match = nullptr;
    for (const at::Tensor& theirs : b) {
      if (!ours.sizes().equals(theirs.sizes()) ||
          ours.is_floating_point() != theirs.is_floating_point())
        continue;
      const double difference = relative_difference(ours, theirs);
      if (!closest || difference < closest || (difference == closest && match <= previous))
        std::tie(closest, match) = std::pair(difference, &theirs);
    }
    if (match != nullptr && previous != nullptr && match < previous &&
        match->sizes() == previous->sizes())
      add_note(notes, std::string(kOtherOrder));
    if (match != nullptr) previous = match;
    largest = std::max(largest, closest);
  }
  if (!largest) add_note(notes, shapes_text(a.front(), b.front()));
  return largest.value_or(kIncomparable);
}

void note_other_weights(const Block& a, const Block& b, double tolerance,
                        std::vector<std::string>& notes) {
  const auto tensors_of = [](const Block& block) {
    const torch::nn::Module& module = *block.origin().module;
    auto tensors = module.named_parameters(/*recurse=*/false);
    for (const auto& buffer : module.named_buffers(/*recurse=*/false))
      tensors.insert(buffer.key(), buffer.value());
    return tensors;
  };
  const auto others = tensors_of(b);
  for (const auto& item : tensors_of(a)) {
    const at::Tensor& ours = item.value();
    const at::Tensor* theirs = others.find(item.key());
    if (!ours.defined() || theirs == nullptr || !theirs->defined() || is_lazy(ours) ||
        is_lazy(*theirs) || relative_difference(ours, *theirs) <= tolerance)
      continue;
    const bool is_transposed =
        ours.dim() == 2 && relative_difference(ours.t(), *theirs) <= tolerance;
    add_note(notes, fmt::format("{} {}", item.key(),
                                is_transposed ? "is transposed"
                                : ours.sizes().equals(theirs->sizes())
                                    ? "has other values"
                                    : "is " + shapes_text(ours, *theirs)));
  }
}

void note_other_settings(const Graph& graph_a, const BlockCall& a, const Graph& graph_b,
                         const BlockCall& b, std::vector<std::string>& notes) {
  static const std::set<std::string_view> kSettings{
      "align_corners", "approximate", "ceil_mode", "count_include_pad",
      "dilation",      "dropout_p",   "eps",       "groups",
      "is_causal",     "kernel_size", "momentum",  "negative_slope",
      "pad",           "padding",     "scale",     "stride",
      "train",         "training"};
  const auto others = own_nodes(graph_b, b);
  for (const auto& [op, ours] : own_nodes(graph_a, a)) {
    const auto theirs = others.find(op);
    if (theirs == others.end() || theirs->second.size() != ours.size()) continue;
    for (const auto& [our_node, their_node] : ranges::views::zip(ours, theirs->second)) {
      const std::vector<Attribute> attributes = their_node.attributes();
      for (const auto& [name, value] : our_node.attributes()) {
        const auto other = std::ranges::find(attributes, name, &Attribute::name);
        if (!kSettings.contains(name) || other == attributes.end()) continue;
        const std::string our_text = setting_text(value), their_text = setting_text(other->value);
        // An empty stride stands for the kernel's size.
        if (our_text != their_text && our_text != "[]" && their_text != "[]")
          add_note(notes, fmt::format("{} is {} against {}", name, our_text, their_text));
      }
    }
  }
}

}  // namespace blockgraph::detail
