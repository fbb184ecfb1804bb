#include "blockgraph/lazy/graph/op_facts.h"

#include <c10/util/flat_hash_map.h>

#include <bitset>
#include <deque>

namespace blockgraph::detail {

std::string_view short_op(std::string_view name) {
  return OpFacts(name).is_aten() ? name.substr(name.rfind(':') + 1) : name;
}

std::string qualified_op(std::string_view name) {
  return (name.find("::") == name.npos ? "aten::" : "") + std::string(name);
}

std::optional<c10::OperatorHandle> KnownOp::find(const char* overload) const {
  return c10::Dispatcher::singleton().findSchema({qualified_op(name_), overload});
}

c10::OperatorHandle KnownOp::handle(const char* overload) const {
  return c10::Dispatcher::singleton().findSchemaOrThrow(qualified_op(name_).c_str(), overload);
}

bool OpFacts::has(Fact fact) const {
  struct Index {
    std::deque<std::string> names;
    ska::flat_hash_map<std::string_view, std::bitset<static_cast<size_t>(Fact::kNamed) + 1>> facts;
  };
  // It is never destroyed, since ops may still run while the program exits.
  static const Index* const index = [] {
    auto* made = new Index;
    for (const FactRow& row : kOpFacts) {
      for_each_name(row, [&](std::string_view name) {
        made->facts[made->names.emplace_back(qualified_op(name))].set(
            static_cast<size_t>(row.fact));
      });
    }
    return made;
  }();
  const auto found = index->facts.find(name_);
  return found != index->facts.end() && found->second[static_cast<size_t>(fact)];
}

// A custom Function's node is named by its class, which has no namespace to tell it from aten's.
bool OpFacts::is(KnownOp op) const {
  constexpr size_t kPrefix = std::string_view("aten::").size();
  return name_.size() == kPrefix + op.name().size() && name_.ends_with(op.name()) && is_aten();
}

}  // namespace blockgraph::detail
