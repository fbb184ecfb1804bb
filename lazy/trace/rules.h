#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <map>
#include <memory>
#include <string>

#include "blockgraph/lazy/trace/shape_rule.h"

namespace blockgraph::detail {

/// The user's rule for `op`, else the built-in one, else null.
std::shared_ptr<const ShapeRule> find_rule(const c10::OperatorHandle& op);

/// By op name, with the overload after a dot. They are kept out of the dispatcher's Meta key, where
/// they would collide with Python's.
using RuleTable = std::map<std::string, ShapeRule, std::less<>>;
using Arguments = at::ArrayRef<c10::IValue>;
using Tensors = std::vector<at::Tensor>;

void add_layer_rules(RuleTable& rules);

}  // namespace blockgraph::detail
