#include "blockgraph/lazy/graph/cost.h"

#include <c10/util/accumulate.h>

#include <algorithm>
#include <bit>
#include <map>
#include <unordered_map>

#include "blockgraph/lazy/graph/type_checks.h"

namespace blockgraph::detail {
namespace {

struct Operands {
  const GraphData& graph;
  const NodeData& node;

  const TensorType& operator[](size_t i) const { return graph[node.arguments[i].values[0]].type; }
  const c10::IValue& constant(size_t i) const { return node.arguments[i].constant; }
  int64_t outputs() const { return graph[node.outputs[0]].type.numel(); }
};

int64_t last_size(const TensorType& type) { return type.sizes.empty() ? 1 : type.sizes.back(); }
int64_t rows(const TensorType& type) {
  return type.numel() / std::max<int64_t>(last_size(type), 1);
}
int64_t filter_size(const TensorType& weight) {
  return c10::multiply_integers(weight.sizes.begin() + 1, weight.sizes.end());
}

int64_t convolution_cost(const Operands& x) { return x.outputs() * filter_size(x[1]); }
int64_t transposed(const Operands& x) { return x[0].numel() * filter_size(x[1]); }
int64_t any_convolution(const Operands& x) {
  return x.constant(6).toBool() ? transposed(x) : convolution_cost(x);
}
int64_t product(const Operands& x) { return x.outputs() * last_size(x[0]); }
int64_t added_product(const Operands& x) { return x.outputs() * last_size(x[1]); }
int64_t bilinear(const Operands& x) { return x.outputs() * filter_size(x[2]); }
/// The scores have the broadcast batch of the query and the key, and the result may have a larger
/// one.
int64_t attention(const Operands& x) {
  const auto batch = [](const TensorType& type) {
    return at::IntArrayRef(type.sizes).slice(0, type.sizes.size() - 2);
  };
  const at::IntArrayRef query = batch(x[0]);
  const at::IntArrayRef key = batch(x[1]);
  int64_t scores = x[0].sizes[query.size()] * x[1].sizes[key.size()];
  for (size_t i = 1; i <= std::max(query.size(), key.size()); ++i)
    scores *= std::max(i <= query.size() ? query[query.size() - i] : 1,
                       i <= key.size() ? key[key.size() - i] : 1);
  return scores * last_size(x[0]) + x.outputs() * x[1].sizes[key.size()];
}

/// A vector at either end counts as a row or a column.
int64_t matrix_chain(const Operands& x) {
  const ValueIds& matrices = x.node.arguments[0].values;
  std::vector<int64_t> sizes{rows(x.graph[matrices[0]].type)};
  for (const ValueId id : matrices) sizes.push_back(last_size(x.graph[id].type));
  if (x.graph[matrices.back()].type.sizes.size() == 1) sizes.back() = 1;
  const size_t count = matrices.size();
  // The least cost of the matrices from one position to another.
  std::vector<std::vector<int64_t>> least(count, std::vector<int64_t>(count));
  for (size_t first = count; first-- > 0;) {
    for (size_t last = first + 1; last < count; ++last) {
      int64_t& best = least[first][last] = std::numeric_limits<int64_t>::max();
      for (size_t cut = first; cut < last; ++cut) {
        best = std::min(best, least[first][cut] + least[cut + 1][last] +
                                  sizes[first] * sizes[cut + 1] * sizes[last + 1]);
      }
    }
  }
  return least.front().back();
}

/// By repeated squaring.
int64_t matrix_power(const Operands& x) {
  const auto power = static_cast<uint64_t>(std::abs(x.constant(1).toInt()));
  const int64_t products =
      power < 2 ? 0 : static_cast<int64_t>(std::bit_width(power)) + std::popcount(power) - 2;
  return products * product(x);
}

int64_t cell(const Operands& x) { return rows(x[0]) * (x[2].numel() + x[3].numel()); }

/// Every weight matrix meets every step of every sequence once.
int64_t recurrent(const Operands& x) {
  const size_t weights = x.node.op->operator_name().overload_name == "data" ? 3 : 2;
  int64_t per_step = 0;
  for (const ValueId id : x.node.arguments[weights].values) {
    if (x.graph[id].type.sizes.size() == 2) per_step += x.graph[id].type.numel();
  }
  return rows(x[0]) * per_step;
}

int64_t tensordot(const Operands& x) {
  int64_t count = x.outputs();
  const auto rank = std::ssize(x[0].sizes);
  for (const int64_t dim : x.constant(2).toIntVector()) count *= x[0].sizes[(dim + rank) % rank];
  return count;
}

/// Contracts from the left, as libtorch does without a path.
int64_t einsum(const Operands& x) {
  std::string equation = x.constant(0).toStringRef();
  std::erase(equation, ' ');
  const ValueIds& operands = x.node.arguments[1].values;
  std::map<int, int64_t> sizes;  // By letter, or by minus the place in an ellipsis from its right.
  int64_t count = 0;
  size_t at = 0;
  for (size_t i = 0; i < operands.size(); ++i) {
    const size_t end = std::min(equation.find_first_of(",-", at), equation.size());
    const std::string_view term = std::string_view(equation).substr(at, end - at);
    const auto& shape = x.graph[operands[i]].type.sizes;
    size_t dim = 0;
    const auto note = [&](int label) { sizes[label] = std::max(sizes[label], shape[dim++]); };
    for (size_t c = 0; c < term.size(); c += term[c] == '.' ? 3 : 1) {
      if (term[c] != '.') note(term[c]);
      if (term[c] != '.') continue;
      for (auto left = static_cast<int>(shape.size() + 3 - term.size()); left > 0;) note(-left--);
    }
    at = end + 1;
    if (i == 0) continue;
    int64_t pairs = 1;
    for (const auto& [label, size] : sizes) pairs *= size;
    count += pairs;
    std::erase_if(sizes, [&](const auto& entry) {
      return entry.first > 0 && equation.find(static_cast<char>(entry.first), at) == equation.npos;
    });
  }
  return count;
}

}  // namespace

int64_t multiply_adds(const GraphData& graph, const NodeData& node) {
  const Operands operands{graph, node};
  if (node.has(Fact::kConvolution)) return convolution_cost(operands);
  if (node.has(Fact::kTransposedConvolution)) return transposed(operands);
  if (node.has(Fact::kProduct) || node.has(Fact::kMatrixProduct)) return product(operands);
  if (node.has(Fact::kAddedMatrixProduct)) return added_product(operands);
  if (node.has(Fact::kRecurrentLayer)) return recurrent(operands);
  if (node.has(Fact::kRecurrentCell)) return cell(operands);
  if (node.has(Fact::kAnyConvolution)) return any_convolution(operands);
  if (node.has(Fact::kMatrixChain)) return matrix_chain(operands);
  if (node.is("matrix_power") || node.is("linalg_matrix_power")) return matrix_power(operands);
  if (node.is("addbmm") || node.is("addbmm_")) return operands[1].numel() * last_size(operands[2]);
  if (node.is("conv_tbc")) return operands.outputs() * rows(operands[1]);
  if (node.is("bilinear")) return bilinear(operands);
  if (node.is("tensordot")) return tensordot(operands);
  if (node.is("einsum")) return einsum(operands);
  if (node.has(Fact::kAttention)) return attention(operands);
  return 0;
}

bool is_uncounted(const NodeData& node) {
  const bool custom = node.kind == NodeData::Kind::kOp && !node.is_aten();
  return custom || node.has(Fact::kHeavy);
}

bool only_makes_views(const GraphData& graph, const NodeData& node) {
  return node.writes.empty() && !node.outputs.empty() &&
         std::ranges::all_of(node.outputs,
                             [&](ValueId id) { return graph[id].view_of.has_value(); });
}

double estimated_cost(const GraphData& graph, const NodeData& node, double per_byte) {
  if (only_makes_views(graph, node)) return 0;
  double bytes = 0;
  for (const ValueId id : node.outputs) bytes += bytes_of(graph[id].type);
  // A look-up reads few of its table's rows, and a product's weights count among its multiply-adds.
  for (const ValueId id : node.inputs) {
    if (graph.base_of(id).role != Role::kParameter) bytes += bytes_of(graph[id].type);
  }
  return multiply_adds(graph, node) + per_byte * bytes;
}

int64_t activation_bytes(const GraphData& graph, const NodeData& node) {
  int64_t bytes = 0;
  for (const ValueId id : node.outputs) {
    if (!graph[id].view_of) bytes += bytes_of(graph[id].type);
  }
  return bytes;
}

}  // namespace blockgraph::detail
