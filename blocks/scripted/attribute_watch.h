#pragma once

#include <ATen/core/ivalue.h>

#include <unordered_set>

namespace blockgraph::detail {

/// Remembers the attributes of a TorchScript module and of all that it holds. A lazy run must not
/// change them, since it would leave tensors without data there.
class AttributeWatch {
 public:
  explicit AttributeWatch(const c10::IValue& module) { remember(module, ""); }

  /// Puts back all that has changed, and returns the path of the first such attribute.
  std::optional<std::string> undo() const;

 private:
  /// An object, a list or a dict, with what it held. A dict's keys and values take turns.
  struct Container {
    c10::IValue value;
    std::string path;
    std::vector<c10::IValue> contents;
  };

  void remember(const c10::IValue& value, const std::string& path);

  std::vector<Container> containers_;
  std::unordered_set<const void*> seen_;
};

}  // namespace blockgraph::detail
