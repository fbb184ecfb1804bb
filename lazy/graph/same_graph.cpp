#include "blockgraph/lazy/graph/same_graph.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

bool is_same_scope(const Scope* a, const Scope* b) {
  for (; a != b; a = a->previous().get(), b = b->previous().get()) {
    if (a == nullptr || b == nullptr || a->call_number() != b->call_number()) return false;
    // A guard's region gets a config of its own in each trace.
    if (&a->config() != &b->config() &&
        (a->class_name() != "region" || a->path() != b->path() || a->config() != b->config()))
      return false;
  }
  return true;
}

/// Whether running either does the same, as far as its type and its source go.
bool is_like(const ValueData& a, const ValueData& b) {
  const TensorType& x = a.type;
  const TensorType& y = b.type;
  return x.sizes == y.sizes && x.strides == y.strides && x.dtype == y.dtype &&
         x.device == y.device && a.hooks.size() == b.hooks.size() &&
         is_same_source(a.source, b.source);
}

bool is_same_value(const ValueData& a, const ValueData& b) {
  return is_like(a, b) && a.type.requires_grad == b.type.requires_grad && a.role == b.role &&
         a.storage == b.storage && a.hooks.empty() &&
         (a.producer || a.role == Role::kInput || a.storage_offset == b.storage_offset);
}

/// Compares all but the nodes' places and the backwards of custom Functions.
bool is_same_op(const NodeData& a, const NodeData& b) {
  const auto same_argument = [](const Argument& x, const Argument& y) {
    return x.kind == y.kind && x.values == y.values && is_same_constant(x.constant, y.constant);
  };
  return a.kind == b.kind && a.op == b.op && a.function_name == b.function_name &&
         a.results == b.results && a.writes == b.writes && a.modes == b.modes &&
         a.saved_for_backward == b.saved_for_backward && is_same_constant(a.expected, b.expected) &&
         std::ranges::equal(a.arguments, b.arguments, same_argument);
}

bool is_same_node(const NodeData& a, const NodeData& b) {
  return is_same_op(a, b) && is_same_scope(a.site.scope.get(), b.site.scope.get()) &&
         a.site.location.line == b.site.location.line && a.site.placement == b.site.placement &&
         (a.backward && b.backward ? is_same_graph(*a.backward, *b.backward)
                                   : a.backward == b.backward);
}

}  // namespace

bool is_same_constant(const c10::IValue& a, const c10::IValue& b) {
  if (a.isDouble() && b.isDouble())
    return std::bit_cast<uint64_t>(a.toDouble()) == std::bit_cast<uint64_t>(b.toDouble());
  if (a.isTensor() || b.isTensor()) return a.isTensor() && b.isTensor();  // Both are undefined.
  if (a.isList() && b.isList())
    return std::ranges::equal(a.toListRef(), b.toListRef(), is_same_constant);
  if (a.isGenerator() && b.isGenerator()) return a.toGenerator() == b.toGenerator();
  return a.isInt() == b.isInt() && a.isBool() == b.isBool() && a.isDouble() == b.isDouble() &&
         a == b;
}

bool is_same_source(const Source& a, const Source& b) {
  if (a.member != nullptr || b.member != nullptr) return a.member == b.member;
  if (a.live != b.live || a.temporary != b.temporary || a.literal != b.literal ||
      a.kept.defined() != b.kept.defined())
    return false;
  if (!a.kept.defined() || a.kept.is_same(b.kept)) return true;
  if (!a.kept.has_storage() || !b.kept.has_storage())
    return a.literal && a.kept.layout() == b.kept.layout() &&
           a.kept.to_dense().equal(b.kept.to_dense());
  const at::Storage& x = a.kept.storage();
  const at::Storage& y = b.kept.storage();
  if (x.unsafeGetStorageImpl() == y.unsafeGetStorageImpl()) return true;
  const auto is_readable = [](const at::Storage& storage) {
    return storage.device().is_cpu() && storage.allocator() != c10::GetAllocator(at::kMeta);
  };
  return a.literal && is_readable(x) && is_readable(y) && x.nbytes() == y.nbytes() &&
         std::memcmp(x.data(), y.data(), x.nbytes()) == 0;
}

std::optional<std::string> first_difference(const GraphData& a, const GraphData& b,
                                            size_t results) {
  const auto is_alike = [&](ValueId id) { return id == kNoValue || is_like(a[id], b[id]); };
  const auto [in_a, in_b] =
      std::ranges::mismatch(a.nodes, b.nodes, [&](const NodeData& x, const NodeData& y) {
        return is_same_op(x, y) && std::ranges::all_of(x.inputs, is_alike) &&
               std::ranges::all_of(x.outputs, is_alike) &&
               (!x.backward ||
                !first_difference(*x.backward, *y.backward, x.backward->outputs.size()));
      });
  if (in_a != a.nodes.end()) return a.describe(NodeId(in_a - a.nodes.begin()));
  if (in_b != b.nodes.end()) return b.describe(NodeId(in_b - b.nodes.begin()));
  for (size_t i = 0; i < results; ++i) {
    if (i >= b.outputs.size() || a.outputs[i] != b.outputs[i] || !is_alike(a.outputs[i]))
      return fmt::format("result {}", i);
  }
  return std::nullopt;
}

bool is_same_graph(const GraphData& a, const GraphData& b) {
  return a.modes == b.modes && a.inputs == b.inputs && a.outputs == b.outputs &&
         a.stage_floors == b.stage_floors && std::ranges::equal(a.nodes, b.nodes, is_same_node) &&
         std::ranges::equal(a.values, b.values, is_same_value);
}

}  // namespace blockgraph::detail
