#include "blockgraph/lazy/graph/op_facts.h"

#include <gtest/gtest.h>

#include <set>

#include "blockgraph/lazy/shapes/rules.h"

namespace op_facts_test {

using namespace blockgraph::detail;

std::vector<c10::OperatorName> registered() { return c10::Dispatcher::singleton().getAllOpNames(); }

TEST(OpFacts, EveryNameIsInTheDispatcher) {
  std::set<std::string> names;
  for (const c10::OperatorName& name : registered()) names.insert(name.name);
  for (const FactRow& row : kOpFacts) {
    for_each_name(row, [&](std::string_view name) {
      const std::string qualified = qualified_op(name);
      EXPECT_TRUE(OpFacts(qualified).has(row.fact)) << name;
      EXPECT_TRUE(names.contains(qualified)) << name;
    });
  }
}

TEST(OpFacts, EveryShapeRuleIsForAnOverloadInTheDispatcher) {
  std::set<std::string> overloads;
  for (const c10::OperatorName& name : registered()) overloads.insert(c10::toString(name));
  for (const RuleTable::Entry& entry : built_in_rules().entries)
    EXPECT_TRUE(overloads.contains(qualified_op(entry.op))) << entry.op;
}

TEST(OpFacts, NamesAreMatchedWhole) {
  EXPECT_FALSE(OpFacts("aten::layer_norm").has(Fact::kUpdatesStatistics));
  EXPECT_FALSE(OpFacts("my_ops::dropout").has(Fact::kMayReturnInput));
  EXPECT_FALSE(OpFacts("my_ops::add").is("add"));
  EXPECT_FALSE(OpFacts("add").is("add"));
  EXPECT_FALSE(OpFacts("aten::add_").is("add"));
  EXPECT_TRUE(OpFacts("aten::add").is("add"));
}

/// A norm that a later libtorch adds may write to its statistics without its schema saying so.
TEST(OpFacts, EveryOpWithRunningStatisticsHasBeenJudged) {
  const std::set<std::string_view> only_read{
      "_batch_norm_no_update", "_batch_norm_with_update_functional",
      "_native_batch_norm_legit_functional", "_native_batch_norm_legit_no_training"};
  int judged = 0;
  for (const c10::OperatorName& name : registered()) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || !is_aten(*op) || !op->schema().argumentIndexWithName("running_mean") ||
        name.name.ends_with("_backward"))
      continue;
    EXPECT_NE(facts_of(*op).has(Fact::kUpdatesStatistics), only_read.contains(short_op(name.name)))
        << name;
    ++judged;
  }
  EXPECT_GT(judged, 10);
}

}  // namespace op_facts_test
