#include "blockgraph/lazy/shapes/rules.h"

#include <ATen/core/function_schema.h>

#include <mutex>
#include <unordered_map>

#include "blockgraph/scope/text.h"

namespace blockgraph {
namespace {

class Registry {
 public:
  static Registry& instance() {
    static auto* const registry = new Registry;  // A rule may hold what is gone at exit.
    return *registry;
  }

  struct Entry {
    std::shared_ptr<const ShapeRule> rule;
    detail::RuleTable::Condition applies = nullptr;
  };

  Entry find(const c10::OperatorName& name) {
    const std::scoped_lock lock(mutex_);
    const auto found = rules_.find(name);
    return found == rules_.end() ? Entry() : found->second;
  }

  void set(const c10::OperatorName& name, ShapeRule rule,
           detail::RuleTable::Condition applies = nullptr) {
    const std::scoped_lock lock(mutex_);
    rules_[name] = {std::make_shared<ShapeRule>(std::move(rule)), applies};
  }

  static c10::OperatorName parse(std::string_view op) {
    const size_t dot = op.find('.');
    return {std::string(op.substr(0, dot)), dot == op.npos ? "" : std::string(op.substr(dot + 1))};
  }

 private:
  Registry() {
    detail::RuleTable table = detail::built_in_rules();
    for (auto& [op, rule, applies] : table.entries) {
      set(parse(detail::qualified_op(op)), std::move(rule), applies);
    }
  }

  std::mutex mutex_;
  std::unordered_map<c10::OperatorName, Entry> rules_;
};

}  // namespace

detail::RuleTable detail::built_in_rules() {
  RuleTable table;
  add_cuda_rules(table);
  add_layer_rules(table);
  add_loss_rules(table);
  add_pointwise_rules(table);
  add_spatial_rules(table);
  add_spectral_rules(table);
  add_tensor_rules(table);
  return table;
}

void set_shape_rule(std::string_view op, ShapeRule rule) {
  const c10::OperatorName name = Registry::parse(op);
  if (!c10::Dispatcher::singleton().findSchema(name)) {
    detail::fail(
        "set_shape_rule: no op named {} is registered. Write it as namespace::name or "
        "namespace::name.overload, and load its library first.",
        op);
  }
  if (!rule) detail::fail("set_shape_rule: the rule for {} is empty.", op);
  Registry::instance().set(name, std::move(rule));
}

std::shared_ptr<const ShapeRule> detail::find_rule(const c10::OperatorHandle& op,
                                                   Arguments arguments) {
  const auto [rule, applies] = Registry::instance().find(op.operator_name());
  return applies == nullptr || applies(arguments) ? rule : nullptr;
}

at::DimVector detail::one_per_dimension(const c10::IValue& value, int64_t count,
                                        std::string_view name) {
  at::DimVector values = value.toDimVector();
  if (values.size() == 1) return at::DimVector(count, values[0]);
  TORCH_CHECK(std::ssize(values) == count, "expected ", name,
              " to be a single integer value or a list of ", count, " values, but got ", name, "=",
              at::IntArrayRef(values));
  return values;
}

void detail::check_same_dtype(const at::Tensor& tensor, const at::Tensor& other) {
  TORCH_CHECK(!other.defined() || other.dtype() == tensor.dtype(), "expected scalar type ",
              tensor.scalar_type(), " but found ", other.scalar_type());
}

}  // namespace blockgraph
