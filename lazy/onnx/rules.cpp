#include "blockgraph/lazy/onnx/rules.h"

#include <range/v3/range/conversion.hpp>
#include <range/v3/view/split.hpp>

#include "blockgraph/scope/text.h"

namespace blockgraph::detail::lowering {
namespace {

std::unordered_map<std::string, Rule> collect_rules() {
  std::unordered_map<std::string, Rule> table;
  for (const Rule& rule :
       joined({activation_rules(), index_rules(), layer_rules(), linear_algebra_rules(),
               loss_rules(), pointwise_rules(), pooling_rules(), random_rules(), reduction_rules(),
               resize_rules(), scatter_rules(), sequence_rules(), shape_rules(), sorting_rules(),
               spatial_rules(), spectral_rules()})) {
    for (const auto name : rule.ops | ranges::views::split(' ')) {
      const bool is_new = table.emplace(name | ranges::to<std::string>, rule).second;
      TORCH_INTERNAL_ASSERT(is_new, "an op of ", rule.ops, " has two rules");
    }
  }
  return table;
}

/// Whether this form of an op is decomposed, though another has a rule. For one, ONNX's LSTM has no
/// projections.
bool is_left_to_parts(const GraphData& graph, const NodeData& node) {
  if (node.is("repeat_interleave")) return node.op->operator_name().overload_name != "Tensor";
  if (!node.is("lstm")) return false;
  const ValueIds& state = node.arguments[*node.op->schema().argumentIndexWithName("hx")].values;
  return graph[state[0]].type.sizes.back() != graph[state[1]].type.sizes.back();
}

class UserCall : public OnnxCall {
 public:
  explicit UserCall(Call& call) : call_(call) {}

  OnnxValue value(std::string_view argument) override {
    if (!call_.has(argument)) {
      call_.constant(argument);  // This throws if the op has no such argument.
      throw Unsupported(fmt::format("was given no `{}`, for which its rule asks", argument));
    }
    return keep(call_.is_tensor(argument) ? call_.tensor(argument)
                                          : call_.term(argument, call_.dtype()));
  }

  std::vector<OnnxValue> values(std::string_view argument) override {
    std::vector<OnnxValue> all;
    for (const Operand& operand : call_.tensors(argument)) all.push_back(keep(operand));
    return all;
  }

  bool has(std::string_view argument) override { return call_.has(argument); }
  c10::IValue constant(std::string_view argument) override { return call_.constant(argument); }

  OnnxValue literal(const at::Tensor& tensor) override {
    return keep(call_.builder().weight(tensor.detach().clone()));
  }

  std::vector<OnnxValue> add(std::string_view op, const std::vector<OnnxValue>& inputs,
                             const OnnxAttributes& attributes, size_t outputs) override {
    TORCH_CHECK(outputs > 0, "a node needs an output");
    // The dtypes are not known here. Those of the results are set when the rule has returned.
    const std::vector dtypes(outputs, at::ScalarType::Undefined);
    std::vector<OnnxValue> made;
    for (const Term& term :
         call_.builder().node(op, terms_of(inputs), attributes, dtypes, /*pure=*/false))
      made.push_back(keep(term));
    return made;
  }

  std::vector<Term> terms_of(const std::vector<OnnxValue>& values) const {
    std::vector<Term> terms;
    for (const OnnxValue value : values) {
      TORCH_CHECK(static_cast<size_t>(value) < terms_.size(), "it uses a value of another call");
      terms.push_back(terms_[static_cast<size_t>(value)]);
    }
    return terms;
  }

 private:
  OnnxValue keep(const Term& term) {
    TORCH_CHECK(!is_complex(term), "a rule of yours cannot take complex numbers");
    terms_.push_back(term);
    return OnnxValue(terms_.size() - 1);
  }

  Call& call_;
  std::vector<Term> terms_;
};

}  // namespace

Rules joined(std::initializer_list<Rules> tables) {
  Rules all;
  for (const Rules& rules : tables) all.insert(all.end(), rules.begin(), rules.end());
  return all;
}

Rules keeping_dtype(Rules rules) {
  for (Rule& rule : rules) rule.widens = false;
  return rules;
}

Rules also_complex(Rules rules) {
  for (Rule& rule : rules) rule.takes_complex = true;
  return rules;
}

const Rule* find_rule(const GraphData& graph, const NodeData& node) {
  static const auto table = collect_rules();
  if (!node.is_aten() || is_left_to_parts(graph, node)) return nullptr;
  // With a condition alone, where is another op.
  const auto found = table.find(
      node.is("where") && node.arguments.size() == 1 ? "nonzero_numpy" : rule_name(node.name()));
  return found != table.end() ? &found->second : nullptr;
}

const OnnxRule* find_rule(const UserRules& rules, const NodeData& node) {
  if (rules.empty() || !node.op) return nullptr;
  auto found = rules.find(c10::toString(node.op->operator_name()));
  if (found == rules.end()) found = rules.find(node.name());
  return found != rules.end() ? &found->second : nullptr;
}

Results apply(const OnnxRule& rule, Call& call) {
  UserCall user(call);
  Results results;
  try {
    results = user.terms_of(rule(user));
  } catch (const Unsupported&) {
    throw;
  } catch (const std::exception& error) {
    throw Unsupported("has a rule that failed: " + message_of(error));
  }
  if (results.size() != call.results()) {
    throw Unsupported(fmt::format("has a rule that returns {} values for its {} tensors",
                                  results.size(), call.results()));
  }
  for (size_t i = 0; i < results.size(); ++i) {
    if (results[i].dtype == at::ScalarType::Undefined)
      results[i].dtype = call.graph().data[call.targets()[i]].type.dtype;
  }
  return results;
}

}  // namespace blockgraph::detail::lowering
