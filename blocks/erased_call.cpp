#include "blockgraph/blocks/erased_call.h"

#include <ATen/EmptyTensor.h>

#include <algorithm>

namespace blockgraph::detail {

const at::Tensor& placeholder() {
  static const at::Tensor tensor = at::detail::empty_cpu({0}, at::kByte);
  return tensor;
}

bool note_changes(const Leaves& before, const Leaves& after, Outcome& outcome) {
  const auto is_same = [](const at::Tensor& a, const at::Tensor& b) { return a.is_same(b); };
  if (before.names == after.names && std::ranges::equal(before.tensors, after.tensors, is_same) &&
      std::ranges::equal(before.constants, after.constants, &Constant::is_same))
    return false;
  outcome.names.insert(outcome.names.end(), after.names.begin(), after.names.end());
  std::unordered_map<std::string_view, const Constant*> earlier;
  for (const Constant& constant : before.constants) earlier[constant.name] = &constant;
  for (const Constant& constant : after.constants) {
    const auto was = earlier.find(constant.name);
    if (was != earlier.end() && !was->second->is_same(constant))
      outcome.changed_constants.push_back(constant.name);
  }
  return true;
}

}  // namespace blockgraph::detail
