#include "blockgraph/lazy/trace/rules.h"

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

  std::shared_ptr<const ShapeRule> find(const c10::OperatorName& name) {
    const std::scoped_lock lock(mutex_);
    const auto found = rules_.find(name);
    return found == rules_.end() ? nullptr : found->second;
  }

  void set(const c10::OperatorName& name, ShapeRule rule) {
    const std::scoped_lock lock(mutex_);
    rules_[name] = std::make_shared<ShapeRule>(std::move(rule));
  }

  static c10::OperatorName parse(std::string_view op) {
    const size_t dot = op.find('.');
    return {std::string(op.substr(0, dot)), dot == op.npos ? "" : std::string(op.substr(dot + 1))};
  }

 private:
  Registry() {
    detail::RuleTable table;
    detail::add_layer_rules(table);
    for (auto& [op, rule] : table) set(parse(op), std::move(rule));
  }

  std::mutex mutex_;
  std::unordered_map<c10::OperatorName, std::shared_ptr<const ShapeRule>> rules_;
};

}  // namespace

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

std::shared_ptr<const ShapeRule> detail::find_rule(const c10::OperatorHandle& op) {
  return Registry::instance().find(op.operator_name());
}

}  // namespace blockgraph
